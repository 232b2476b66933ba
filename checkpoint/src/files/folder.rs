//! The tensors of a model folder, whichever files hold them.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    fs,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, OnceLock},
};

use itertools::Itertools;

use super::{
    Config, Document, NOT_FOR_TRANSFORMERS, Node, Stored, TensorFile, WEIGHTS_FILE, limits,
    locate::stays_inside,
    tensor_file::{check_name, starting_with, unreadable},
};
use crate::{Error, Result};

const SINGLE_FILE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
const INSIDE: &str = "a file inside the model's folder";

/// A tensor's name, and the position of its shard.
type Entry = (String, usize);

#[derive(Clone)]
pub(crate) struct Folder {
    pub path: PathBuf,
    /// Sorted by name, so that a module's tensors are adjacent.
    entries: Arc<[Entry]>,
    pub shards: Arc<[Shard]>,
    /// A host's tensors. With these, no shard is read.
    given: Option<Arc<HashMap<String, Stored>>>,
    /// Where the name of each tensor that is asked for goes.
    asked: Option<Arc<Mutex<BTreeSet<String>>>>,
}

/// Mapped on first use, so that one block of a large model needs only its own shards.
pub(crate) struct Shard {
    pub path: PathBuf,
    file: OnceLock<Result<TensorFile>>,
}

impl Folder {
    pub fn open(path: &Path, config: &Config) -> Result<Self> {
        let setting = config.root().get(WEIGHTS_FILE);
        let named = setting.optional(Node::text)?;
        let is_there = |name: &&str| path.join(name).symlink_metadata().is_ok();
        let name = named.filter(|&name| name != NOT_FOR_TRANSFORMERS);
        let name = name.or_else(|| [SINGLE_FILE, INDEX].into_iter().find(is_there));
        let (entries, shards) = match name {
            None => {
                let others = other_weights(path);
                let problem = format!("it has neither {SINGLE_FILE} nor {INDEX}{others}");
                return Err(unreadable(path, problem));
            }
            Some(name) if !stays_inside(name) => return Err(setting.must_be(INSIDE)),
            Some(name) if name.ends_with(".safetensors") => single(path.join(name))?,
            Some(name) if name.ends_with(".safetensors.index.json") => sharded(path, name)?,
            Some(_) => return Err(setting.must_be("a .safetensors file or its index")),
        };
        let (entries, shards) = (entries.into(), shards.into());
        Ok(Self { path: path.into(), entries, shards, given: None, asked: None })
    }

    /// One that has just these tensors, and no files.
    pub fn of_tensors(path: &Path, tensors: Vec<Stored>) -> Self {
        let entries = tensors.iter().map(|it| (it.name.clone(), 0)).sorted().dedup().collect();
        let (path, shards) = (path.into(), [].into());
        Self { path, entries, shards, given: None, asked: None }.holding(tensors)
    }

    /// The same names, with these tensors in place of the files'.
    pub fn holding(&self, tensors: impl IntoIterator<Item = Stored>) -> Self {
        let given = tensors.into_iter().map(|it| (it.name.clone(), it)).collect();
        Self { shards: [].into(), given: Some(Arc::new(given)), ..self.clone() }
    }

    /// The same, noting in `asked` which tensors are asked for.
    pub fn watched(&self, asked: Arc<Mutex<BTreeSet<String>>>) -> Self {
        Self { asked: Some(asked), ..self.clone() }
    }

    pub fn names_starting_with(&self, start: &str) -> impl Iterator<Item = &str> + use<'_> {
        starting_with(&self.entries, start).iter().map(|entry| entry.0.as_str())
    }

    pub fn has(&self, name: &str) -> bool {
        self.names_starting_with(name).next() == Some(name)
    }

    pub fn get(&self, name: &str) -> Result<Stored> {
        let entry = starting_with(&self.entries, name).first().filter(|entry| entry.0 == name);
        self.tensor(entry.ok_or_else(|| self.missing(name))?)
    }

    pub fn missing(&self, name: &str) -> Error {
        Error::checkpoint(format!("{} has no tensor `{name}`", self.path.display()))
    }

    /// What follows a module's name and the dot in the name of each of its tensors, in order.
    pub fn suffixes(&self, module: &str) -> impl Iterator<Item = &str> + use<'_> {
        let start = module.len() + 1;
        self.names_starting_with(&format!("{module}.")).map(move |name| &name[start..])
    }

    pub fn has_module(&self, module: &str) -> bool {
        self.suffixes(module).next().is_some()
    }

    /// The matrix whose tensors are called `name`, a dot and a suffix.
    pub fn module(&self, name: &str) -> Result<Module<'_>> {
        let tensor = |entry: &Entry| Ok((entry.0[name.len() + 1..].into(), self.tensor(entry)?));
        let tensors = starting_with(&self.entries, &format!("{name}.")).iter().map(tensor);
        Ok(Module { folder: self, name: name.into(), tensors: tensors.collect::<Result<_>>()? })
    }

    /// Refuses a tensor that one of a module's shards holds but the index omits, since nothing
    /// else would see it. Shards that were not needed so far stay closed.
    pub fn refuse_unindexed(&self, module: &str) -> Result<()> {
        let prefix = format!("{module}.");
        let entries = starting_with(&self.entries, &prefix);
        for position in entries.iter().map(|entry| entry.1).dedup().unique() {
            let Some(Shard { path, file }) = self.shards.get(position) else { continue };
            let Some(Ok(file)) = file.get() else { continue };
            // Both are sorted, so one pass over the entries serves all names.
            let mut indexed = entries.iter();
            let mut names = file.names_starting_with(&prefix);
            if let Some(name) = names.find(|name| !indexed.any(|entry| entry.0 == *name)) {
                return Err(Error::checkpoint(format!(
                    "{} holds `{name}`, but {INDEX} does not list it, and ignoring it could change \
                     the result; use the index that was written with this shard",
                    path.display()
                )));
            }
        }
        Ok(())
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.entries.iter().map(|entry| entry.0.as_str())
    }

    /// Keeps a pass over a whole model from making all of it resident.
    pub fn release_pages(&self) {
        self.open_files().for_each(TensorFile::release_pages);
    }

    pub fn open_files(&self) -> impl Iterator<Item = &TensorFile> {
        self.shards.iter().filter_map(|shard| shard.file.get()?.as_ref().ok())
    }

    fn tensor(&self, (name, position): &Entry) -> Result<Stored> {
        if let Some(Ok(mut asked)) = self.asked.as_deref().map(Mutex::lock) {
            asked.insert(name.clone());
        }
        if let Some(given) = &self.given {
            let missing = || Error::checkpoint(format!("`{name}` is not among the given tensors"));
            return given.get(name).cloned().ok_or_else(missing);
        }
        let shard = &self.shards[*position];
        let file = shard.file.get_or_init(|| match shard.path.exists() {
            true => TensorFile::open(&shard.path),
            false => Err(Error::checkpoint(format!(
                "the shard {} is missing, and {INDEX} says that it holds `{name}`; download it",
                shard.path.display()
            ))),
        });
        file.as_ref().map_err(Error::clone)?.tensor(name)
    }
}

fn single(path: PathBuf) -> Result<(Vec<Entry>, Vec<Shard>)> {
    let file = TensorFile::open(&path)?;
    let entries = file.names_starting_with("").map(|name| (name.into(), 0)).collect();
    Ok((entries, vec![Shard { path, file: Ok(file).into() }]))
}

fn sharded(folder: &Path, index: &str) -> Result<(Vec<Entry>, Vec<Shard>)> {
    let path = folder.join(index);
    let index = Document::read::<{ limits::INDEX_VALUES }>(&path, limits::INDEX_BYTES)?;
    let map = index.root().get("weight_map");
    let (mut entries, mut shards, mut positions) = (Vec::new(), Vec::new(), HashMap::new());
    for (tensor, file) in map.optional(Node::entries)?.ok_or_else(|| map.must_be("an object"))? {
        check_name(tensor).map_err(|problem| unreadable(&path, problem))?;
        let name = file.text()?;
        let position = *positions.entry(name).or_insert(shards.len());
        if position == limits::SHARDS {
            return Err(unreadable(&path, format!("it names more than {position} shards")));
        }
        if position == shards.len() {
            // Links are followed, since the Hugging Face cache is made of them.
            stays_inside(name).then_some(()).ok_or_else(|| file.must_be(INSIDE))?;
            shards.push(Shard { path: folder.join(name), file: OnceLock::new() });
        }
        entries.push((tensor.into(), position));
    }
    Ok((entries, shards))
}

/// A clause about the weights that a folder has in place of those that were looked for.
fn other_weights(folder: &Path) -> String {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let described = entries.filter_map(|entry| {
        let name = entry.file_name().into_string().ok()?;
        Some(match name.rsplit_once('.')?.1 {
            "gguf" => format!("; {name} is GGUF, but weights must be safetensors"),
            "bin" | "pt" | "pth" | "ckpt" | "pkl" => {
                format!("; {name} is a pickle file, but weights must be safetensors")
            }
            "safetensors" => format!("; if {name} holds them, rename it or download its index"),
            _ => return None,
        })
    });
    // Weights of another kind say more than a stray safetensors file does.
    described.min_by_key(|clause| (clause.starts_with("; if "), clause.clone())).unwrap_or_default()
}

/// The tensors of one matrix, by what a linear module calls each.
#[derive(Clone)]
pub(crate) struct Module<'a> {
    pub folder: &'a Folder,
    pub name: String,
    pub tensors: BTreeMap<String, Stored>,
}

impl Module<'_> {
    pub fn suffixes(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    pub fn has(&self, suffix: &str) -> bool {
        self.tensors.contains_key(suffix)
    }

    pub fn tensor(&self, suffix: &str) -> Result<Stored> {
        let missing = || self.folder.missing(&format!("{}.{suffix}", self.name));
        self.tensors.get(suffix).cloned().ok_or_else(missing)
    }

    /// The tensor of its weights, and what it is called.
    pub fn weights(&self) -> Result<(&'static str, Stored)> {
        match ["weight_packed", "qweight", "weight"].into_iter().find(|it| self.has(it)) {
            Some(suffix) => Ok((suffix, self.tensor(suffix)?)),
            None => Err(Error::checkpoint(format!(
                "`{}` has no weights: expected `weight`, `weight_packed` or `qweight`, but found [{}]",
                self.name,
                self.tensors.keys().join(", ")
            ))),
        }
    }

    /// Refuses any other tensor, since leaving it out could change the result.
    pub fn allow_only(&self, known: &[&str]) -> Result<()> {
        let Some(suffix) = self.suffixes().find(|it| !known.contains(it)) else { return Ok(()) };
        Err(Error::unsupported(format!(
            "`{}.{suffix}` is not supported, and ignoring it could change the result; such a module \
             may hold only: {}",
            self.name,
            known.iter().unique().join(", ")
        )))
    }
}
