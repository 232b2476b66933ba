//! Writing files whole or not at all.

use std::path::Path;

use anyhow::{Context, Result};
use nibble_moe_runtime::internal::replace_file;

/// A failure leaves an older file whole.
pub(crate) fn write(path: &Path, contents: &[u8]) -> Result<()> {
    replace_file(path, contents).with_context(|| format!("cannot write {}", path.display()))
}
