//! `nibble-moe emit`

mod earlier;

use std::{
    collections::BTreeMap,
    fs,
    io::Write,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use nibble_moe::{Arch, Emitted, Spec};
use nibble_moe_codegen::{kernel_paths, kernels_of};
use nibble_moe_runtime::Compiler;

use crate::{declared::Items, output};

/// By their paths within an item's folder.
type Files = BTreeMap<String, Vec<u8>>;

/// Write the kernels of a file's declarations. Needs no GPU.
#[derive(clap::Args)]
pub(crate) struct Emit {
    #[command(flatten)]
    items: Items,
    /// The GPU architecture, such as sm_90a or sm_120.
    #[arg(long)]
    arch: Arch,
    /// Also write the kernels of dispatch and combine between so many ranks. A layer that declares
    /// `dispatch` gets them anyway, for 2.
    #[arg(long, value_name = "COUNT")]
    ranks: Option<usize>,
    /// What to write.
    #[arg(long)]
    format: Format,
    /// Where to write. Each item gets a folder of its name there.
    ///
    /// An earlier run's other kernels are removed from it, and so are those of items that this file
    /// no longer has.
    #[arg(long, visible_alias = "output", value_name = "DIR")]
    out: PathBuf,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    /// Source, with the headers that it includes.
    Cuda,
    /// Virtual assembly, from NVRTC.
    Ptx,
    /// Machine code, from NVRTC.
    Cubin,
}

fn is_layer(spec: &Spec) -> bool {
    !spec.is_block() && !spec.is_linear()
}

/// A folder goes with its last file.
fn remove(file: &Path) -> Result<()> {
    fs::remove_file(file).with_context(|| format!("cannot remove {}", file.display()))?;
    file.parent().map(fs::remove_dir);
    Ok(())
}

impl Emit {
    pub fn execute(self, out: &mut impl Write) -> Result<()> {
        // Every item is generated before any is written, so that a failure leaves nothing.
        let (declared, mut items) = (self.items.read()?, Vec::new());
        ensure!(
            self.ranks.is_none() || declared.iter().any(|(spec, _)| is_layer(spec)),
            "--ranks is given, but {} has no `pub layer`",
            self.items.file.display()
        );
        for (spec, shape) in declared {
            let emitted = match self.ranks.filter(|_| is_layer(&spec)) {
                Some(ranks) => spec.emit_for_ranks(&shape, self.arch, ranks),
                None => spec.emit(&shape, self.arch),
            };
            let made = emitted.and_then(|it| Ok((self.files(&it, self.format)?, it)));
            let (mut files, emitted) =
                made.with_context(|| format!("cannot emit `{}`", spec.name()))?;
            let folder = self.out.join(spec.name());
            let stale = self.stale(&folder, &emitted, &files);
            files.insert(earlier::RECORD.into(), earlier::record(&folder, &self.items.file));
            items.push((stale, files, folder, spec));
        }
        let outputs =
            items.iter().flat_map(|(_, files, folder, _)| files.keys().map(|it| folder.join(it)));
        output::spare_declarations(outputs, &self.items.file)?;
        if self.format != Format::Cuda {
            Compiler::find()?.note(self.arch).inspect(|note| tracing::warn!("{note}"));
        }
        let mut abandoned = earlier::folders_of(&self.items.file, &self.out);
        for (stale, files, folder, spec) in items {
            abandoned.retain(|it| *it != folder);
            let (name, shown) = (spec.name(), folder.display());
            for (file, contents) in &files {
                let path = folder.join(file);
                let parent = path.parent().unwrap_or(&folder);
                fs::create_dir_all(parent)
                    .with_context(|| format!("cannot create {}", parent.display()))?;
                output::write(&path, contents)?;
            }
            stale.iter().try_for_each(|path| remove(path))?;
            writeln!(out, "{name}: wrote {} files for {} to {shown}", files.len(), self.arch)?;
        }
        for folder in abandoned {
            let formats = Format::value_variants().iter();
            let files = formats.flat_map(|&format| earlier::files(&folder, format).into_keys());
            for file in files.chain([earlier::RECORD.into()]) {
                remove(&folder.join(file))?;
            }
            writeln!(out, "removed the kernels in {}, whose item is gone", folder.display())?;
        }
        Ok(())
    }

    /// An earlier run's files, unless they are replaced, or are these kernels in another format.
    fn stale(&self, folder: &Path, emitted: &Emitted, new: &Files) -> Vec<PathBuf> {
        let mut stale = Vec::new();
        for &format in Format::value_variants() {
            let old = earlier::files(folder, format);
            let is_current = || self.files(emitted, format).is_ok_and(|files| files == old);
            if format == self.format || !(old.is_empty() || is_current()) {
                stale.extend(
                    old.keys().filter(|it| !new.contains_key(*it)).map(|it| folder.join(it)),
                );
            }
        }
        stale
    }

    fn files(&self, emitted: &Emitted, format: Format) -> nibble_moe::Result<Files> {
        if format == Format::Cuda {
            return Ok(emitted.files().map(|(name, text)| (name, text.into())).collect());
        }
        let kernels = kernels_of(emitted);
        let compiled = Compiler::find()?.compile_all(kernels, self.arch)?;
        let files = kernel_paths(emitted).zip(compiled).map(|(path, compiled)| match format {
            Format::Ptx => (format!("{path}.ptx"), compiled.ptx.into()),
            _ => (format!("{path}.cubin"), compiled.cubin),
        });
        Ok(files.collect())
    }
}
