//! Kernels that were compiled ahead of time, with what they were made from.
//!
//! A cubin is found by a digest of the source that this release generates, so a bundle of another
//! release or declaration can only miss, never give the wrong kernel.

mod container;
mod manifest;
mod recipe;
mod serve;

use std::{collections::BTreeMap, fmt, path::Path, sync::Arc};

use bytes::Bytes;
pub use container::is_bundle;
use manifest::Manifest;
pub use recipe::Recipe;
pub(crate) use serve::Loader;

use crate::{Error, Result, files::replace_file, jit::Key, tuning::TuningFile};

/// Compiled kernels, which [`Builder::bundle`](crate::Builder::bundle) loads with no NVRTC. Clones
/// share them. It displays what it holds.
#[derive(Clone, derive_more::Debug)]
#[debug("Bundle({self})")]
pub struct Bundle(Arc<Contents>);

struct Contents {
    /// What messages call it.
    label: String,
    bytes: Bytes,
    manifest: Manifest,
    tuning: Option<TuningFile>,
    cubins: BTreeMap<Key, Bytes>,
}

impl Bundle {
    /// Reads a file of at most 256 MiB, and checks that it is whole.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        Self::parse(format!("the bundle {}", path.display()), container::read(path))
    }

    /// The same from memory, such as that of `include_bytes!`, with no copy.
    pub fn from_bytes(bytes: impl AsRef<[u8]> + Send + 'static) -> Result<Self> {
        Self::parse("the bundle".into(), Ok(Bytes::from_owner(bytes)))
    }

    fn parse(label: String, bytes: Result<Bytes, String>) -> Result<Self> {
        let unreadable = |problem| Error::bundle(format!("cannot read {label}: {problem}"));
        let bytes = bytes.map_err(unreadable)?;
        let (manifest, cubins) = container::unpack(&bytes).map_err(unreadable)?;
        let manifest = Manifest::parse(&manifest).map_err(unreadable)?;
        let tuning = manifest.tuning.clone().map(|text| TuningFile::parse(label.as_ref(), text));
        let tuning = tuning.transpose()?;
        Ok(Self(Arc::new(Contents { label, bytes, manifest, tuning, cubins })))
    }

    /// What its file holds.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0.bytes
    }

    /// Writes it whole or not at all.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        replace_file(path, self.as_bytes()).map_err(|error| {
            Error::bundle(format!("cannot write the bundle {}: {error}", path.display()))
        })
    }

    pub(crate) fn tuning(&self) -> Option<&TuningFile> {
        self.0.tuning.as_ref()
    }
}

/// For people. The text may change in any release.
impl fmt::Display for Bundle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Contents { manifest, cubins, tuning, .. } = &*self.0;
        let Manifest { release, nvrtc: [major, minor], max_tokens, .. } = manifest;
        let count = cubins.len();
        write!(f, "{count} kernels from nibble-moe {release} and NVRTC {major}.{minor}")?;
        write!(f, "\n  for {}", manifest.describe_cards())?;
        let tuned = if tuning.is_some() { ", with a tuning file" } else { "" };
        write!(f, "\n  up to {max_tokens} tokens{tuned}")?;
        manifest.describe_items().try_for_each(|item| write!(f, "\n  {item}"))
    }
}
