//! Writing files whole or not at all.

use std::{
    fs::{self, Permissions},
    io::{self, Write},
    os::unix::fs::PermissionsExt,
    path::Path,
};

use anyhow::{Context, Result};

/// Writes beside `path` and renames, so that a failure leaves an older file whole.
pub(crate) fn write(path: &Path, contents: &[u8]) -> Result<()> {
    replace(path, contents).with_context(|| format!("cannot write {}", path.display()))
}

fn replace(path: &Path, contents: &[u8]) -> io::Result<()> {
    // Renaming would replace a link or a device itself.
    let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
    let folder = path.parent().filter(|_| path.is_file() || !path.exists());
    let folder = folder.ok_or_else(|| io::Error::other("it is not a regular file"))?;
    let less_umask = Permissions::from_mode(0o666);
    let mut draft = tempfile::Builder::new().permissions(less_umask).tempfile_in(folder)?;
    draft.write_all(contents)?;
    draft.persist(&path)?;
    Ok(())
}
