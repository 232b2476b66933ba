//! `nibble-moe verify`

use std::{io::Write, path::PathBuf};

use anyhow::{Context, Result, ensure};
use nibble_moe::Verifier;

use crate::{
    declared::{HeldExperts, Items},
    device::DeviceChoice,
};

/// Compare the kernels with the CPU device on seeded data. Needs a GPU.
#[derive(clap::Args)]
pub(crate) struct Verify {
    #[command(flatten)]
    items: Items,
    #[command(flatten)]
    held: HeldExperts,
    /// The largest call to try. By default 8193 tokens, or fewer for a very wide output.
    #[arg(long, value_name = "COUNT")]
    max_tokens: Option<usize>,
    /// A file from `tune` to take schedules from.
    #[arg(long, value_name = "TUNING.toml")]
    tuning: Option<PathBuf>,
    #[command(flatten)]
    device: DeviceChoice,
}

impl Verify {
    pub fn execute(self, out: &mut impl Write) -> Result<()> {
        let held = |(spec, whole)| self.held.of(&spec, whole).map(|shape| (spec, shape));
        let items = self.items.read()?.into_iter().map(held).collect::<Result<Vec<_>>>()?;
        let device = self.device.gpu(
            "cannot compare the kernels with the CPU device, since there is no GPU to run them on \
             (`emit --format cubin` checks that they compile)",
        )?;
        let mut failed = Vec::new();
        for (spec, shape) in &items {
            let verifier = Verifier::new(spec.clone(), shape);
            let verifier = self.tuning.iter().fold(verifier, Verifier::tuning);
            let verifier = self.max_tokens.into_iter().fold(verifier, Verifier::max_tokens);
            let verification = verifier
                .run(&device)
                .with_context(|| format!("cannot verify `{}`", spec.name()))?;
            writeln!(out, "{verification}")?;
            failed.extend((!verification.passed()).then_some(spec.name()));
        }
        ensure!(failed.is_empty(), "kernels differ from the CPU device: {}", failed.join(", "));
        Ok(())
    }
}
