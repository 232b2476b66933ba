//! Writing a user's file whole or not at all.

use std::{
    fs::{self, Permissions},
    io::{self, Write},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use tempfile::NamedTempFile;

/// Writes beside `path` and renames, so that a failure leaves an older file whole.
pub fn replace_file(path: &Path, contents: &[u8]) -> io::Result<()> {
    Draft::beside(path)?.finish(contents)
}

/// A file that will replace another. Dropping it leaves nothing behind.
pub(crate) struct Draft {
    file: NamedTempFile,
    target: PathBuf,
    pub folder: PathBuf,
}

impl Draft {
    pub fn beside(path: &Path) -> io::Result<Self> {
        // Renaming would replace a link or a device itself.
        let target = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
        let folder = target.parent().filter(|_| target.is_file() || !target.exists());
        let folder = folder.ok_or_else(|| io::Error::other("it is not a regular file"))?.to_owned();
        let less_umask = Permissions::from_mode(0o666);
        let file = tempfile::Builder::new().permissions(less_umask).tempfile_in(&folder)?;
        Ok(Self { file, target, folder })
    }

    pub fn finish(mut self, contents: &[u8]) -> io::Result<()> {
        self.file.write_all(contents)?;
        if let Ok(old) = fs::metadata(&self.target) {
            self.file.as_file().set_permissions(old.permissions())?;
        }
        self.file.persist(&self.target)?;
        Ok(())
    }
}
