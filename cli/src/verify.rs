//! `nibble-moe verify`

use std::{io::Write, path::PathBuf};

use anyhow::{Context, Result, ensure};
use nibble_moe::Device;
use nibble_moe_runtime::internal::declaring_tuned;

use crate::declared::Declared;

/// Compare the kernels with the CPU device on seeded data. Needs a GPU.
#[derive(clap::Args)]
pub(crate) struct Verify {
    #[command(flatten)]
    declared: Declared,
    /// A file from `tune` to take schedules from.
    #[arg(long, value_name = "TUNING.toml")]
    tuning: Option<PathBuf>,
}

impl Verify {
    pub fn execute(self, out: &mut impl Write) -> Result<()> {
        let layers = self.declared.layers()?;
        let device = Device::cuda(0).context(
            "cannot compare the kernels with the CPU device, since there is no GPU to run them on \
             (`emit --format cubin` checks that they compile)",
        )?;
        let (shape, mut failed) = (&self.declared.shape, Vec::new());
        for spec in &layers {
            // Declared, so that the token counts that are tried reach every tuned schedule.
            let tuned =
                self.tuning.as_ref().map(|file| declaring_tuned(spec, shape, &device, file));
            let report = nibble_moe_runtime::verify(
                tuned.transpose()?.as_ref().unwrap_or(spec),
                shape,
                &device,
            )
            .with_context(|| format!("cannot verify `{}`", spec.name()))?;
            writeln!(out, "{report}")?;
            failed.extend((!report.passed()).then_some(spec.name()));
        }
        ensure!(failed.is_empty(), "kernels differ from the CPU device: {}", failed.join(", "));
        Ok(())
    }
}
