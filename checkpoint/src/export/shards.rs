//! Safetensors files whose headers are written first, so that any thread can fill in any tensor.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap},
    fs::File,
    io::{self, Write},
    os::unix::fs::FileExt,
    path::Path,
};

use serde_json::json;

use super::files;
use crate::files::Stored;

/// The most that a file holds, unless one tensor is larger.
pub(super) const SHARD_BYTES: u64 = 4 << 30;

/// What a tensor's type and shape call for.
pub(super) fn bytes_of(tensor: &Stored) -> u64 {
    (tensor.shape.iter().product::<usize>() * tensor.dtype.bitsize() / 8) as u64
}

pub(super) struct Shards {
    /// Each with where its data starts.
    files: Vec<(File, u64)>,
    /// Each tensor's file, and where it starts in that data.
    places: HashMap<String, (usize, u64)>,
}

impl Shards {
    /// Creates the files, and the index if there are several. The bytes of `entries` are not read.
    pub fn create(folder: &Path, entries: Vec<Stored>, shard_bytes: u64) -> io::Result<Self> {
        let total_size: u64 = entries.iter().map(bytes_of).sum();
        let (mut groups, mut filled) = (Vec::<Vec<Stored>>::new(), 0);
        for entry in entries {
            if groups.is_empty() || filled + bytes_of(&entry) > shard_bytes {
                groups.push(Vec::new());
                filled = 0;
            }
            filled += bytes_of(&entry);
            groups.last_mut().expect("one was added").push(entry);
        }

        let (count, mut weight_map) = (groups.len(), BTreeMap::new());
        let mut shards = Self { files: Vec::new(), places: HashMap::new() };
        for (group, number) in groups.into_iter().zip(1..) {
            let name = match count {
                1 => "model.safetensors".into(),
                _ => format!("model-{number:05}-of-{count:05}.safetensors"),
            };
            weight_map.extend(group.iter().map(|entry| (entry.name.clone(), name.clone())));
            shards.add(File::create_new(folder.join(name))?, group)?;
        }
        if count > 1 {
            let index =
                json!({ "metadata": { "total_size": total_size }, "weight_map": weight_map });
            let path = folder.join("model.safetensors.index.json");
            files::write(&path, &mut format!("{index:#}\n").as_bytes())?;
        }
        Ok(shards)
    }

    fn add(&mut self, mut file: File, mut entries: Vec<Stored>) -> io::Result<()> {
        // The format allows no gaps, so only this order aligns every tensor.
        entries.sort_by_key(|entry| Reverse(entry.dtype.bitsize()));
        let (mut header, mut end) = (json!({ "__metadata__": { "format": "pt" } }), 0);
        for entry @ Stored { name, dtype, shape, .. } in &entries {
            if self.places.insert(name.clone(), (self.files.len(), end)).is_some() {
                return Err(io::Error::other(format!("two tensors would be called `{name}`")));
            }
            let offsets = [end, end + bytes_of(entry)];
            header[name] = json!({ "dtype": dtype, "shape": shape, "data_offsets": offsets });
            end = offsets[1];
        }
        let mut header = header.to_string().into_bytes();
        header.resize(header.len().next_multiple_of(8), b' ');
        let length = header.len() as u64;
        file.write_all(&length.to_le_bytes())?;
        file.write_all(&header)?;
        self.files.push((file, 8 + length));
        Ok(())
    }

    /// Some of a tensor's bytes, from `offset` on.
    pub fn write(&self, name: &str, offset: usize, bytes: &[u8]) -> io::Result<()> {
        let (file, start) = self.places[name];
        let (file, data) = &self.files[file];
        file.write_all_at(bytes, data + start + offset as u64)
    }

    /// Some file systems report a full disk only now.
    pub fn finish(self) -> io::Result<()> {
        self.files.iter().try_for_each(|(file, _)| file.sync_all())
    }
}

#[cfg(test)]
mod tests {
    use safetensors::Dtype;

    use super::*;
    use crate::model::Checkpoint;

    #[test]
    fn tensors_written_in_any_order_are_read_back_aligned_through_the_index() {
        let sizes = [
            ("a", Dtype::U8, 3),
            ("b", Dtype::F32, 2),
            ("c", Dtype::I64, 5),
            ("d", Dtype::BF16, 1),
        ];
        let entries = sizes.map(|(name, dtype, size): (&str, Dtype, usize)| {
            let data = (name.as_bytes()[0]..).take(size * dtype.bitsize() / 8).collect();
            Stored { name: format!("m.{name}"), dtype, shape: vec![size], data }
        });
        let folder = tempfile::tempdir().unwrap();
        let shards = Shards::create(folder.path(), entries.to_vec(), 16).unwrap();
        for entry in entries.iter().rev() {
            shards.write(&entry.name, 1, &entry.data[1..]).unwrap();
            shards.write(&entry.name, 0, &entry.data[..1]).unwrap();
        }
        shards.finish().unwrap();

        assert!(folder.path().join("model-00003-of-00003.safetensors").exists());
        std::fs::write(folder.path().join("config.json"), "{}").unwrap();
        let read = Checkpoint::open(folder.path()).unwrap().folder;
        for entry in entries {
            let stored =
                read.get(&entry.name).unwrap().expect(&[entry.dtype], &entry.shape).unwrap();
            assert_eq!(stored.data, entry.data);
            assert_eq!(stored.data.as_ptr().addr() % (entry.dtype.bitsize() / 8), 0);
        }
    }
}
