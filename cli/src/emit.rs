//! `nibble-moe emit`

use std::{fs, io::Write, path::PathBuf};

use anyhow::{Context, Result};
use nibble_moe::{Arch, Emitted};
use nibble_moe_codegen::{kernel_paths, kernels_of};
use nibble_moe_runtime::Compiler;

use crate::declared::Items;

/// Write the kernels of a file's declarations. Needs no GPU.
#[derive(clap::Args)]
pub(crate) struct Emit {
    #[command(flatten)]
    items: Items,
    /// The GPU architecture, such as sm_90a or sm_120.
    #[arg(long)]
    arch: Arch,
    /// What to write.
    #[arg(long)]
    format: Format,
    /// Where to write. Each item gets a folder of its name there.
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    /// Source, with the headers that it includes.
    Cuda,
    /// Virtual assembly, from NVRTC.
    Ptx,
    /// Machine code, from NVRTC.
    Cubin,
}

impl Emit {
    pub fn execute(self, out: &mut impl Write) -> Result<()> {
        // Every item is generated before any is written, so that a failure leaves nothing.
        let mut items = Vec::new();
        for (spec, shape) in self.items.read()? {
            let files = spec.emit(&shape, self.arch).and_then(|e| self.files(&e));
            items.push((files.with_context(|| format!("cannot emit `{}`", spec.name()))?, spec));
        }
        if self.format != Format::Cuda {
            Compiler::find()?.note(self.arch).inspect(|note| tracing::warn!("{note}"));
        }
        for (files, spec) in items {
            let (name, folder) = (spec.name(), self.out.join(spec.name()));
            let shown = folder.display();
            for (file, contents) in &files {
                let path = folder.join(file);
                let parent = path.parent().unwrap_or(&folder);
                fs::create_dir_all(parent)
                    .with_context(|| format!("cannot create {}", parent.display()))?;
                crate::output::write(&path, contents)?;
            }
            writeln!(out, "{name}: wrote {} files for {} to {shown}", files.len(), self.arch)?;
        }
        Ok(())
    }

    fn files(&self, emitted: &Emitted) -> nibble_moe::Result<Vec<(String, Vec<u8>)>> {
        if self.format == Format::Cuda {
            return Ok(emitted.files().map(|(name, text)| (name, text.into())).collect());
        }
        let kernels = kernels_of(emitted);
        let compiled = Compiler::find()?.compile_all(kernels, self.arch)?;
        let files = kernel_paths(emitted).zip(compiled).map(|(path, compiled)| match self.format {
            Format::Ptx => (format!("{path}.ptx"), compiled.ptx.into()),
            _ => (format!("{path}.cubin"), compiled.cubin),
        });
        Ok(files.collect())
    }
}
