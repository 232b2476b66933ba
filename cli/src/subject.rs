//! What `tune` and `bench` work on: a file's declarations, or a checkpoint's block.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::builder::RangedU64ValueParser;
use nibble_moe::{Checkpoint, Device, RoutedExperts, Shape, Spec};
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
    pub experts: Option<RoutedExperts>,
}

impl Subjects {
    pub fn open(&self) -> Result<Vec<Subject>> {
        let path = self.path.display();
        let Some(sizes) = self.shape else {
            ensure!(self.path.exists(), "{path} does not exist");
            ensure!(self.path.is_dir(), "{path} is not a checkpoint's folder, so it needs --shape");
            let (_, experts) = open_block(&self.path, self.block.as_deref())?;
            let (spec, shape) = (experts.spec(), experts.shape().clone());
            return Ok(vec![Subject { spec, shape, experts: Some(experts) }]);
        };
        ensure!(!self.path.is_dir(), "{path} is a folder, and a checkpoint takes no --shape");
        let items = declared::read(&self.path, sizes, &self.widths)?;
        let subject = |(spec, mut shape): (Spec, Shape)| {
            if let Some(count) = self.local_experts.filter(|_| !spec.is_linear()) {
                shape = shape.to_builder().local_experts(0..count).build()?;
            }
            Ok(Subject { spec, shape, experts: None })
        };
        items.into_iter().map(subject).collect()
    }
}

/// The prefix and the experts of the block that is named, or of the only one.
pub(crate) fn open_block(folder: &Path, block: Option<&str>) -> Result<(String, RoutedExperts)> {
    let checkpoint = Checkpoint::open(folder)?;
    let block = match (block, checkpoint.blocks()) {
        (Some(block), _) => block,
        (None, [block]) => block,
        (None, blocks) => bail!(
            "{} has {} MoE blocks; choose one with --block:\n  {}",
            folder.display(),
            blocks.len(),
            blocks.join("\n  ")
        ),
    };
    Ok((block.into(), checkpoint.routed_experts(block)?))
}

pub(crate) fn token_count() -> RangedU64ValueParser<usize> {
    (1..=MOST_TIMED_TOKENS as u64).into()
}

pub(crate) fn gpu(choice: &DeviceChoice) -> Result<Device> {
    choice.gpu().context("cannot time kernels, since there is no GPU to run them on")
}
