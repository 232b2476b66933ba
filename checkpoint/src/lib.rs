//! A Hugging Face model folder as a `Spec`, a `Shape` and views of its mapped tensors.
//!
//! `survey` finds a block's matrices from headers alone, with `family` saying what to look for and
//! `exporters` how each is stored. `declare` writes down what was found, `shard` cuts out a rank's
//! part, and `views` reads it.
//!
//! This crate is internal. Only what `nibble-moe` re-exports is kept stable.

mod config;
mod declare;
mod exporters;
mod family;
mod file;
mod folder;
mod grid;
mod input_scales;
mod json;
mod limits;
mod locate;
mod matrix;
mod mlp;
mod names;
mod read;
mod shard;
mod stored;
mod survey;
mod tensor_names;
mod unknown;
mod views;

use std::{panic, path::Path, thread};

pub use file::TensorFile;
pub use locate::locate;
pub use read::{Description, Loaded};
pub use shard::{Rank, Shard};
pub use stored::{Stored, narrow, widen};
pub use views::{Progress, TensorView};

use config::Config;
use exporters::Exporters;
use family::Family;
use folder::{Folder, Listing};
use names::Names;
use nibble_moe_codegen::{Activations, Error, Shape, Spec};

type Result<T> = std::result::Result<T, Error>;

/// An open model folder.
#[derive(Debug)]
pub struct Checkpoint {
    config: Config,
    family: Option<&'static Family>,
    /// Before a user's own replace them.
    names: Names<'static>,
    exporters: Exporters,
    folder: Folder,
}

/// What to read under a name.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    /// A whole MoE block.
    Block,
    /// Its routed experts, as a layer.
    Experts,
    /// One matrix.
    Linear,
}

/// How to read it.
#[derive(Clone, Default)]
pub struct Options {
    /// The part to read.
    pub shard: Shard,
    /// In place of the family's.
    pub declaration: Option<Spec>,
    /// In place of the declaration's, or of BF16.
    pub activations: Option<Activations>,
    /// Roles, with names in place of the family's.
    pub names: Vec<(String, String)>,
    /// In place of the configuration's.
    pub sizes: Option<Shape>,
    /// Whether the host can serve a block that chooses experts by token id.
    pub by_token_id: bool,
    /// Called as tensors are read.
    pub progress: Option<Progress>,
}

impl Checkpoint {
    /// Reads the configuration and tensor names of whatever [`locate`] finds. Shards are mapped when
    /// first needed.
    pub fn open(model: &Path) -> Result<Self> {
        Self::open_for(model, &Options::default())
    }

    /// The same, but too many blocks under the options' names are refused before anything is sorted.
    pub fn open_for(model: &Path, options: &Options) -> Result<Self> {
        let (path, container) = (locate(model)?, Names::USUAL.with(&options.names)?.experts);
        let settings = || {
            let config = Config::read(&path)?;
            Ok((Exporters::of(&config)?, config))
        };
        let (listing, settings): (_, Result<_>) =
            join(|| Listing::read(&path, container), settings);
        let (listing, (exporters, config)) = (listing?, settings?);
        let folder = Folder::new(&path, listing)?;
        let family = Family::of(&config);
        let names = family.map_or(Names::USUAL, |family| family.names_in(&folder));
        Ok(Self { family, config, names, exporters, folder })
    }

    /// The folder that holds `config.json`.
    pub fn path(&self) -> &Path {
        &self.folder.path
    }

    /// The `model_type` of its configuration.
    pub fn model_type(&self) -> Option<&str> {
        self.config.root().get("model_type").text().ok()
    }

    fn names<'a>(&self, options: &'a Options) -> Result<Names<'a>> {
        self.names.with(&options.names)
    }

    /// The tensor prefix of each MoE block, in layer order. There is at least one.
    pub fn blocks(&self, options: &Options) -> Result<Vec<String>> {
        let container = self.names(options)?.experts;
        let prefixes = tensor_names::block_prefixes(self.folder.names(), container);
        let mut blocks = Vec::from_iter(prefixes.map_err(|it| file::unreadable(self.path(), it))?);
        blocks.sort_by_cached_key(|prefix| natural_order(prefix));
        match blocks.is_empty() {
            true => Err(self.no_blocks(container)),
            false => Ok(blocks.into_iter().map(String::from).collect()),
        }
    }

    /// The block that is named, or else the only one.
    pub fn choose_block(&self, block: Option<&str>, options: &Options) -> Result<String> {
        let mut blocks = self.blocks(options)?;
        match block.map(|block| block.trim_end_matches('.')) {
            Some(block) if blocks.iter().any(|known| known == block) => Ok(block.into()),
            Some(block) => Err(self.no_such_block(block, options)),
            None if blocks.len() == 1 => Ok(blocks.remove(0)),
            None => Err(Error::usage(format!(
                "{} has {} MoE blocks; choose one by its prefix:\n  {}",
                self.path().display(),
                blocks.len(),
                blocks.join("\n  ")
            ))),
        }
    }

    fn no_such_block(&self, block: &str, options: &Options) -> Error {
        self.blocks(options).map_or_else(std::convert::identity, |blocks| {
            Error::checkpoint(format!(
                "the checkpoint has no MoE block `{block}`; use one of:\n  {}",
                blocks.join("\n  ")
            ))
        })
    }

    /// The modules that are language-model heads with tensors of their own.
    pub fn heads(&self) -> Vec<String> {
        let usual = ["lm_head", "language_model.lm_head", "head"].into_iter();
        usual.filter(|name| !self.folder.module(name).is_empty()).map(String::from).collect()
    }
}

/// Runs both at once. Unlike rayon's, it leaves no thread behind, so the host can still fork.
fn join<A, B: Send>(first: impl FnOnce() -> A, second: impl FnOnce() -> B + Send) -> (A, B) {
    thread::scope(|scope| {
        let second = scope.spawn(second);
        (first(), second.join().unwrap_or_else(|panic| panic::resume_unwind(panic)))
    })
}

/// Puts `layers.2` before `layers.10`.
fn natural_order(prefix: &str) -> Vec<(Option<u64>, String)> {
    prefix.split('.').map(|part| (part.parse().ok(), part.into())).collect()
}

fn unsuitable_sizes(error: Error) -> Error {
    Error::checkpoint(format!("the sizes in config.json cannot be run: {error}"))
}
