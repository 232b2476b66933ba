//! One mapped safetensors file.

use std::{
    fmt,
    fs::File,
    path::{Path, PathBuf},
};

use bytes::Bytes;
use half::{bf16, f16};
use memmap2::Mmap;
use safetensors::{Dtype, SafeTensorError, SafeTensors, tensor::Metadata};

use crate::{Error, Result};

/// A safetensors file, mapped into memory.
#[derive(Debug)]
pub struct TensorFile {
    path: PathBuf,
    header: Metadata,
    data: Bytes,
}

impl TensorFile {
    /// Maps a file and checks its header.
    pub fn open(path: &Path) -> Result<Self> {
        let failed = |error| unreadable(path, error);
        let file = File::open(path).map_err(failed)?;
        if !file.metadata().map_err(failed)?.is_file() {
            return Err(unreadable(path, "it is not a regular file"));
        }
        // SAFETY: the mapping is only read, as plain bytes. As with every safetensors reader,
        // the file must not be rewritten in place meanwhile, which `Checkpoint` documents.
        let bytes = Bytes::from_owner(unsafe { Mmap::map(&file) }.map_err(failed)?);
        refuse_lfs_pointer(path, &bytes)?;
        let (_, header) = SafeTensors::read_metadata(&bytes).map_err(|error| {
            let problem = match error {
                SafeTensorError::HeaderTooSmall
                | SafeTensorError::InvalidHeaderLength
                | SafeTensorError::MetadataIncompleteBuffer => format!(
                    "it is truncated or damaged: its {} bytes are not what its header describes; \
                     download it again",
                    bytes.len()
                ),
                other => format!("it is not a safetensors file ({other})"),
            };
            unreadable(path, problem)
        })?;
        let data = bytes.slice(bytes.len() - header.data_len()..);
        Ok(Self { path: path.into(), header, data })
    }

    pub(crate) fn names(&self) -> Vec<String> {
        self.header.offset_keys()
    }

    /// A view of one tensor.
    pub fn tensor(&self, name: &str) -> Result<Stored> {
        let info = self.header.info(name).ok_or_else(|| {
            Error::Checkpoint(format!("{} has no tensor `{name}`", self.path.display()))
        })?;
        let data = self.data.slice(info.data_offsets.0..info.data_offsets.1);
        Ok(Stored { name: name.into(), dtype: info.dtype, shape: info.shape.clone(), data })
    }
}

pub(crate) fn unreadable(path: &Path, problem: impl fmt::Display) -> Error {
    Error::Checkpoint(format!("cannot read {}: {problem}", path.display()))
}

/// A clone without Git LFS leaves a few lines of text in place of each large file.
pub(crate) fn refuse_lfs_pointer(path: &Path, contents: &[u8]) -> Result<()> {
    if contents.starts_with(b"version https://git-lfs") {
        return Err(unreadable(path, "it is a Git LFS pointer; fetch it with `git lfs pull`"));
    }
    Ok(())
}

/// A tensor as its file holds it.
#[derive(Debug, Clone)]
pub struct Stored {
    /// Its name in the file.
    pub name: String,
    /// Its element type.
    pub dtype: Dtype,
    /// Its dimensions.
    pub shape: Vec<usize>,
    /// Its bytes, which keep the file mapped.
    pub data: Bytes,
}

impl Stored {
    /// The bytes of a tensor that must have one of these types, and this shape.
    pub(crate) fn expect(&self, dtypes: &[Dtype], shape: &[usize]) -> Result<Bytes> {
        if dtypes.contains(&self.dtype) && self.shape == shape {
            return Ok(self.data.clone());
        }
        let dtypes: Vec<_> = dtypes.iter().map(Dtype::to_string).collect();
        Err(Error::Checkpoint(format!(
            "{self}, but its format and the sizes in config.json call for {} {shape:?}",
            dtypes.join(" or ")
        )))
    }

    /// One FP32 number, which exporters store with shape `[]` or `[1]`.
    pub(crate) fn scalar(&self) -> Result<Bytes> {
        self.expect(&[Dtype::F32], if self.shape.is_empty() { &[] } else { &[1] })
    }

    /// The values of an unquantized tensor of this shape.
    pub(crate) fn floats(&self, shape: &[usize]) -> Result<Vec<f32>> {
        let data = self.expect(&[Dtype::BF16, Dtype::F16, Dtype::F32], shape)?;
        let halves = data.as_chunks().0.iter();
        Ok(match self.dtype {
            Dtype::BF16 => halves.map(|&bytes| bf16::from_le_bytes(bytes).to_f32()).collect(),
            Dtype::F16 => halves.map(|&bytes| f16::from_le_bytes(bytes).to_f32()).collect(),
            _ => data.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect(),
        })
    }
}

/// A clause such as "`gate.weight` is BF16 [8, 256]".
impl fmt::Display for Stored {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}` is {} {:?}", self.name, self.dtype, self.shape)
    }
}
