//! A Hugging Face model folder as a `Spec`, a `Shape` and views of its mapped tensors.
//!
//! This crate is internal. Only what `nibble-moe` re-exports is kept stable.

mod config;
mod experts;
mod exporters;
mod family;
mod file;
mod folder;
mod json;
mod router;

use std::path::Path;

pub use experts::{Data, Experts, TensorView};
pub use file::{Stored, TensorFile};
pub use router::Router;

use config::Config;
use exporters::Exporters;
use family::Family;
use folder::Folder;
use nibble_moe_codegen::Error;

type Result<T> = std::result::Result<T, Error>;

/// An open model folder.
#[derive(Debug)]
pub struct Checkpoint {
    config: Config,
    family: &'static Family,
    exporters: Exporters,
    folder: Folder,
    blocks: Vec<String>,
}

impl Checkpoint {
    /// Reads a folder's configuration and tensor names. Shards are mapped when first needed.
    pub fn open(path: &Path) -> Result<Self> {
        let folder = Folder::open(path)?;
        let config = Config::read(path)?;
        let (family, exporters) = (Family::of(&config)?, Exporters::of(&config)?);

        let mut blocks: Vec<_> = folder
            .names_under("")
            .filter_map(|name| Some(name.split_once(".experts.")?.0))
            .collect();
        blocks.dedup();
        blocks.sort_by_cached_key(|prefix| natural_order(prefix));
        if blocks.is_empty() {
            return Err(Error::Checkpoint(format!(
                "{} has no MoE block: no tensor's name contains `.experts.`",
                path.display()
            )));
        }
        let blocks = blocks.into_iter().map(String::from).collect();
        Ok(Self { config, family, exporters, folder, blocks })
    }

    /// The tensor prefix of each MoE block, in layer order. There is at least one.
    pub fn blocks(&self) -> &[String] {
        &self.blocks
    }

    /// The routed experts of one block.
    pub fn experts(&self, block: &str) -> Result<Experts> {
        if !self.blocks.iter().any(|known| known == block) {
            return Err(Error::Checkpoint(format!(
                "the checkpoint has no MoE block `{block}`; use one of:\n  {}",
                self.blocks.join("\n  ")
            )));
        }
        Experts::read(self, block)
    }
}

/// Puts `layers.2` before `layers.10`.
fn natural_order(prefix: &str) -> Vec<(Option<u64>, String)> {
    prefix.split('.').map(|part| (part.parse().ok(), part.into())).collect()
}
