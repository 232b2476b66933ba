//! The tensors of a model folder, whichever files hold them.

use std::{
    collections::BTreeMap,
    fs,
    ops::Bound,
    path::{Component, Path, PathBuf},
    sync::OnceLock,
};

use crate::{Error, Result, Stored, TensorFile, file::unreadable, json::Document};

const SINGLE_FILE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

#[derive(Debug)]
pub(crate) struct Folder {
    path: PathBuf,
    /// Each tensor's position in `shards`.
    shard_of: BTreeMap<String, usize>,
    shards: Vec<Shard>,
}

/// Mapped on first use, so that one block of a large model needs only its own shards.
#[derive(Debug)]
struct Shard {
    path: PathBuf,
    file: OnceLock<Result<TensorFile>>,
}

impl Folder {
    pub fn open(path: &Path) -> Result<Self> {
        if !fs::metadata(path).map_err(|error| unreadable(path, error))?.is_dir() {
            return Err(unreadable(path, "it is a file; name the folder that holds config.json"));
        }
        let mut folder = Self { path: path.into(), shard_of: BTreeMap::new(), shards: Vec::new() };
        let (single, index) = (path.join(SINGLE_FILE), path.join(INDEX));
        if single.exists() {
            let file = TensorFile::open(&single)?;
            folder.shard_of.extend(file.names().into_iter().map(|name| (name, 0)));
            folder.shards.push(Shard { path: single, file: Ok(file).into() });
        } else if index.exists() {
            folder.read_index(&Document::read(&index)?)?;
        } else {
            let problem = format!(
                "it has neither {SINGLE_FILE} nor {INDEX}; \
                 weights must be safetensors, not GGUF or pickle (.bin, .pt)"
            );
            return Err(unreadable(path, problem));
        }
        Ok(folder)
    }

    fn read_index(&mut self, index: &Document) -> Result<()> {
        let map = index.root().get("weight_map");
        let entries = map.entries()?;
        if entries.is_empty() {
            return Err(map.must_be("an object that gives each tensor's file"));
        }
        let mut positions = BTreeMap::new();
        for (tensor, entry) in entries {
            // Links are followed, since the Hugging Face cache is made of them.
            let file = Path::new(entry.text()?);
            if !file.components().all(|c| matches!(c, Component::Normal(_) | Component::CurDir)) {
                return Err(entry.must_be("a file inside the model's folder"));
            }
            let position = *positions.entry(file).or_insert_with(|| {
                self.shards.push(Shard { path: self.path.join(file), file: OnceLock::new() });
                self.shards.len() - 1
            });
            self.shard_of.insert(tensor.into(), position);
        }
        Ok(())
    }

    /// What follows `prefix` in each tensor name that starts with it, in order.
    pub fn names_under<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = &'a str> {
        let names = self.shard_of.range::<str, _>((Bound::Included(prefix), Bound::Unbounded));
        names.map_while(move |(name, _)| name.strip_prefix(prefix))
    }

    /// The tensors whose names are `name`, a dot and a suffix.
    pub fn module(&self, name: String) -> Module<'_> {
        let suffixes = self.names_under(&format!("{name}.")).map(String::from).collect();
        Module { folder: self, name, suffixes }
    }

    fn tensor(&self, name: &str) -> Result<Stored> {
        let position = self.shard_of.get(name).ok_or_else(|| {
            Error::Checkpoint(format!("{} has no tensor `{name}`", self.path.display()))
        })?;
        let shard = &self.shards[*position];
        let file = shard.file.get_or_init(|| match shard.path.exists() {
            true => TensorFile::open(&shard.path),
            false => Err(Error::Checkpoint(format!(
                "the shard {} is missing, and {INDEX} says that it holds `{name}`; download it",
                shard.path.display()
            ))),
        });
        file.as_ref().map_err(Error::clone)?.tensor(name)
    }
}

/// The tensors of one projection or router.
pub(crate) struct Module<'a> {
    folder: &'a Folder,
    pub name: String,
    pub suffixes: Vec<String>,
}

impl Module<'_> {
    pub fn has(&self, suffix: &str) -> bool {
        self.suffixes.iter().any(|present| present == suffix)
    }

    pub fn tensor(&self, suffix: &str) -> Result<Stored> {
        self.folder.tensor(&format!("{}.{suffix}", self.name))
    }

    /// Refuses any other tensor, since leaving it out could change the result.
    pub fn allow_only(&self, known: &[&str]) -> Result<()> {
        match self.suffixes.iter().find(|suffix| !known.contains(&suffix.as_str())) {
            None => Ok(()),
            Some(suffix) => Err(Error::Unsupported(format!(
                "`{}.{suffix}` is not supported, and ignoring it could change the result; \
                 such a module may hold only: {}",
                self.name,
                known.join(", ")
            ))),
        }
    }
}
