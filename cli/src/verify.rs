//! `nibble-moe verify`

use std::io::Write;

use anyhow::{Context, Result, ensure};
use nibble_moe::Device;

use crate::declared::Declared;

/// Compare the kernels with the CPU device on seeded data. Needs a GPU.
#[derive(clap::Args)]
pub(crate) struct Verify {
    #[command(flatten)]
    declared: Declared,
}

impl Verify {
    pub fn execute(self, out: &mut impl Write) -> Result<()> {
        let layers = self.declared.layers()?;
        let device = Device::cuda(0).context(
            "cannot compare the kernels with the CPU device, since there is no GPU to run them on \
             (`emit --format cubin` checks that they compile)",
        )?;
        let mut failed = Vec::new();
        for spec in &layers {
            let report = nibble_moe_runtime::verify(spec, &self.declared.shape, &device)
                .with_context(|| format!("cannot verify `{}`", spec.name()))?;
            writeln!(out, "{report}")?;
            failed.extend((!report.passed()).then_some(spec.name()));
        }
        ensure!(failed.is_empty(), "kernels differ from the CPU device: {}", failed.join(", "));
        Ok(())
    }
}
