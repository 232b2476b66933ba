//! Writing files whole or not at all, and never over what a command reads.

use std::{
    fs,
    path::{self, Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use nibble_moe::Checkpoint;
use nibble_moe_runtime::files::replace_file;

/// A failure leaves an older file whole.
pub(crate) fn write(path: &Path, contents: &[u8]) -> Result<()> {
    replace_file(path, contents).with_context(|| format!("cannot write {}", path.display()))
}

/// Whether writing to `output` would replace or create `file`, through any links.
pub(crate) fn lands_on(output: &Path, file: &Path) -> bool {
    resolved(output).is_some_and(|output| Some(output) == resolved(file))
}

/// Absolute and without links, though its end need not exist.
pub(crate) fn resolved(path: &Path) -> Option<PathBuf> {
    fs::canonicalize(path).ok().or_else(|| {
        let path = path::absolute(path).ok()?;
        Some(resolved(path.parent()?)?.join(path.file_name()?))
    })
}

pub(crate) fn spare_file(output: &Path, what: &str, file: Option<&Path>) -> Result<()> {
    let is_spared = !file.is_some_and(|file| lands_on(output, file));
    ensure!(is_spared, "writing {} would replace the {what}; name another", output.display());
    Ok(())
}

/// Refuses outputs that would replace a `.moe` file, or one that it uses.
pub(crate) fn spare_declarations(
    outputs: impl IntoIterator<Item = PathBuf>,
    file: &Path,
) -> Result<()> {
    let declarations = nibble_moe::parse_file(file)?;
    for output in outputs {
        let mut read = nibble_moe_dsl::files_of(&declarations).iter();
        read.try_for_each(|it| spare_file(&output, "declaration", Some(it)))?;
    }
    Ok(())
}

/// Refuses an output that the next reading of `model` would take for a part of it. That includes
/// files which are not there yet: a shard, a `model.safetensors` that hides the index, or settings.
pub(crate) fn spare_checkpoint(output: &Path, model: &Path, checkpoint: &Checkpoint) -> Result<()> {
    let (folder, shards) = (checkpoint.folder(), checkpoint.files.shard_paths());
    let Some(target) = resolved(output) else { return Ok(()) };
    let is_read_by_name = |path: &Path| {
        let is_special =
            path.ends_with("model.safetensors") || path.extension() == Some("json".as_ref());
        path.file_name().is_some_and(|name| is_special && lands_on(output, &folder.join(name)))
    };
    let present = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    // A model's name in the Hugging Face cache leads through a reference, unless it is a path.
    let references = fs::canonicalize(folder.join("../../refs"))
        .ok()
        .filter(|_| !model.exists() || model.join("refs").is_dir());
    let takes_its_name =
        !model.exists() && resolved(model).is_some_and(|it| target.starts_with(it));
    let is_read = takes_its_name
        || present.chain([target.clone()]).any(|path| is_read_by_name(&path))
        || shards.iter().chain([&model]).any(|path| lands_on(output, path))
        || references.is_some_and(|references| target.starts_with(references));
    ensure!(
        !is_read,
        "{} would replace or hide a file of the checkpoint; name another",
        output.display()
    );
    Ok(())
}
