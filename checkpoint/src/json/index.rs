//! A shard index, collected as it is parsed. A tree of its millions of strings would take a second.

use std::{collections::HashMap, path::Path};

use super::{Node, Value, parse};
use crate::{Result, file::unreadable, limits, locate::stays_inside};

pub(super) const KEY: &str = "weight_map";

/// The map from tensors to shards, in the order written.
#[derive(Default)]
pub(crate) struct Index {
    /// End to end.
    names: String,
    /// The length of each name, and the position of its shard.
    tensors: Vec<(usize, usize)>,
    /// Their files, by position.
    pub shards: Vec<String>,
    positions: HashMap<String, usize>,
    /// The first entry whose file cannot be taken. Mistakes of syntax are reported before it.
    refused: Option<(String, Value)>,
}

impl Index {
    pub fn read(path: &Path) -> Result<Self> {
        let (root, index) = parse::<{ limits::INDEX_VALUES }, true>(path, limits::INDEX_BYTES)?;
        let value = root.iter().rfind(|entry| entry.0 == KEY).map_or(&Value::Null, |it| &it.1);
        let map = Node { file: &path.display().to_string(), path: KEY.into(), value };
        if !matches!(value, Value::Object(_)) {
            return Err(map.must_be("an object"));
        }
        let Some((tensor, value)) = &index.refused else { return Ok(index) };
        let file = map.child(tensor, value);
        // Each condition of `position_of` has its message here; `text` checks the type and length.
        Err(match stays_inside(file.text()?) {
            true => unreadable(path, format!("it names more than {} shards", limits::SHARDS)),
            false => file.must_be("a file inside the model's folder"),
        })
    }

    /// Each name, with the position of its shard.
    pub fn tensors(&self) -> impl Iterator<Item = (&str, usize)> + Clone {
        self.tensors.iter().scan(self.names.as_str(), |rest, &(length, shard)| {
            let name;
            (name, *rest) = rest.split_at(length);
            Some((name, shard))
        })
    }

    pub(super) fn push(&mut self, tensor: String, file: Value) {
        let Some(shard) = self.position_of(&file) else {
            self.refused.get_or_insert((tensor, file));
            return;
        };
        self.names.push_str(&tensor);
        self.tensors.push((tensor.len(), shard));
    }

    fn position_of(&mut self, file: &Value) -> Option<usize> {
        let Value::Text(file) = file else { return None };
        self.positions.get(file).copied().or_else(|| {
            let position = self.shards.len();
            // Links are followed, since the Hugging Face cache is made of them.
            let is_new_shard =
                file.len() <= limits::NAME && position < limits::SHARDS && stays_inside(file);
            is_new_shard.then(|| {
                self.shards.push(file.clone());
                self.positions.insert(file.clone(), position);
                position
            })
        })
    }
}
