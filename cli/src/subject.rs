//! What `tune` and `bench` work on: a file's declarations, or a checkpoint's block.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::builder::RangedU64ValueParser;
use nibble_moe::{Checkpoint, Device, Shape, Spec, Weights};
use nibble_moe_runtime::internal::MOST_TIMED_TOKENS;

use crate::{
    declared::{self, Sizes, Widths},
    device::DeviceChoice,
};

#[derive(clap::Args)]
pub(crate) struct Subjects {
    /// Declarations, of which every `pub` item is used, or a Hugging Face model folder.
    #[arg(value_name = "FILE.moe|CHECKPOINT")]
    path: PathBuf,
    /// For declarations: hidden size, intermediate size, experts and top-k. A linear maps H values
    /// to I.
    #[arg(long, value_name = "H,I,E,K")]
    shape: Option<Sizes>,
    #[command(flatten)]
    widths: Widths,
    /// For declarations: how many of the experts this GPU holds. By default, all.
    #[arg(long, value_name = "COUNT", requires = "shape")]
    local_experts: Option<usize>,
    /// For a checkpoint: the block's tensor prefix. Needed if there are several.
    #[arg(long, value_name = "PREFIX", conflicts_with = "shape")]
    block: Option<String>,
}

pub(crate) struct Subject {
    pub spec: Spec,
    pub shape: Shape,
    /// A checkpoint's weights.
    pub weights: Option<Weights>,
}

impl Subjects {
    pub fn open(&self) -> Result<Vec<Subject>> {
        let path = self.path.display();
        let Some(sizes) = self.shape else {
            ensure!(
                !self.path.is_file(),
                "{path} is not a checkpoint's folder, so it needs --shape"
            );
            let checkpoint = Checkpoint::open(&self.path)?.by_token_id();
            let weights = checkpoint.block(&choose_block(&checkpoint, self.block.as_deref())?)?;
            let (spec, shape) = (weights.spec(), weights.shape().clone());
            return Ok(vec![Subject { spec, shape, weights: Some(weights) }]);
        };
        ensure!(!self.path.is_dir(), "{path} is a folder, and a checkpoint takes no --shape");
        let items = declared::read(&self.path, sizes, &self.widths)?;
        let subject = |(spec, mut shape): (Spec, Shape)| {
            if let Some(count) = self.local_experts.filter(|_| !spec.is_linear()) {
                shape = shape.to_builder().local_experts(0..count).build()?;
            }
            Ok(Subject { spec, shape, weights: None })
        };
        items.into_iter().map(subject).collect()
    }
}

/// The block that `--block` names, or else the only one.
pub(crate) fn choose_block(checkpoint: &Checkpoint, prefix: Option<&str>) -> Result<String> {
    match checkpoint.choose_block(prefix) {
        Err(error) if prefix.is_none() && checkpoint.blocks().len() > 1 => {
            Err(error).context("--block is needed")
        }
        chosen => Ok(chosen?),
    }
}

pub(crate) fn token_count() -> RangedU64ValueParser<usize> {
    (1..=MOST_TIMED_TOKENS as u64).into()
}

pub(crate) fn gpu(choice: &DeviceChoice) -> Result<Device> {
    choice.gpu("cannot time kernels, since there is no GPU to run them on")
}
