//! `nibble-moe check`

use std::{io::Write, path::PathBuf};

use anyhow::{Context, Result};
use nibble_moe::Arch;

use crate::declared::{self, Sizes, Widths};

/// Report every mistake in a file of declarations. Needs no GPU and no NVRTC.
#[derive(clap::Args)]
pub(crate) struct Check {
    /// The declarations.
    #[arg(value_name = "FILE.moe")]
    file: PathBuf,
    /// Also check each `pub` item's blocks, layouts and tiles at these sizes.
    #[arg(long, value_name = "H,I,E,K")]
    shape: Option<Sizes>,
    #[command(flatten)]
    widths: Widths,
    /// The GPU architecture that the tiles must fit at those sizes.
    #[arg(long, default_value = "sm_90a", requires = "shape")]
    arch: Arch,
}

impl Check {
    pub fn execute(self, out: &mut impl Write) -> Result<()> {
        let file = self.file.display();
        let specs = match self.shape {
            None => nibble_moe::parse_file(&self.file)?.layers().to_vec(),
            Some(sizes) => {
                let items = declared::read(&self.file, sizes, &self.widths)?;
                for (spec, shape) in &items {
                    let name = spec.name();
                    spec.emit(shape, self.arch).with_context(|| format!("`{name}` in {file}"))?;
                }
                items.into_iter().map(|(spec, _)| spec).collect()
            }
        };
        writeln!(out, "{file}: no mistakes")?;
        for spec in &specs {
            writeln!(out, "  pub {} {}", declared::keyword(spec), spec.name())?;
        }
        Ok(())
    }
}
