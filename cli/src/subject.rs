//! What `tune` and `bench` work on: a file's declarations, or a part of a checkpoint.

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::builder::RangedU64ValueParser;
use nibble_moe::{Device, Shape, Spec, Weights};
use nibble_moe_tools::measure::MOST_TOKENS as MOST_TIMED_TOKENS;

use crate::{
    declared::{self, HeldExperts, Sizes, Widths},
    device::DeviceChoice,
    output::spare_checkpoint,
    part::Part,
};

#[derive(clap::Args)]
pub(crate) struct Subjects {
    /// Declarations, of which every `pub` item is used, or a Hugging Face model folder.
    #[arg(value_name = "FILE.moe|CHECKPOINT")]
    path: PathBuf,
    /// For declarations: hidden size, intermediate size, experts and top-k. A linear maps H values
    /// to I.
    #[arg(long, value_name = "H,I,E,K", conflicts_with_all = Part::OF_A_CHECKPOINT)]
    shape: Option<Sizes>,
    #[command(flatten)]
    widths: Widths,
    #[command(flatten)]
    held: HeldExperts,
    #[command(flatten)]
    part: Part,
}

pub(crate) struct Subject {
    pub spec: Spec,
    pub shape: Shape,
    /// A checkpoint's weights.
    pub weights: Option<Weights>,
}

impl Subjects {
    /// `output` is what the command will write.
    pub fn open(&self, output: Option<&Path>) -> Result<Vec<Subject>> {
        declared::check_source(&self.path, self.shape.is_some())?;
        let Some(sizes) = self.shape else {
            let checkpoint = self.part.open(&self.path)?;
            output.map_or(Ok(()), |output| spare_checkpoint(output, &self.path, &checkpoint))?;
            let (_, weights) = self.part.load(&checkpoint)?;
            // Timing has no token ids, so the router chooses.
            let spec = weights.spec().needing_ids(false);
            let (spec, shape) = (self.part.with_invariance(spec), weights.shape().clone());
            return Ok(vec![Subject { spec, shape, weights: Some(weights) }]);
        };
        let items = declared::read(&self.path, sizes, &self.widths)?;
        let subject = |(spec, shape): (Spec, Shape)| {
            let shape = self.held.of(&spec, shape)?;
            let spec = match self.part.activations {
                Some(activations) => spec.with_activations(activations)?,
                None => spec,
            };
            Ok(Subject { spec: self.part.with_invariance(spec), shape, weights: None })
        };
        items.into_iter().map(subject).collect()
    }
}

pub(crate) fn token_count() -> RangedU64ValueParser<usize> {
    (1..=MOST_TIMED_TOKENS as u64).into()
}

pub(crate) fn gpu(choice: &DeviceChoice) -> Result<Device> {
    choice.gpu("cannot time kernels, since there is no GPU to run them on")
}
