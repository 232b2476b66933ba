//! What `tune` and `bench` work on: a file's declarations, or a checkpoint's block.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::builder::RangedU64ValueParser;
use nibble_moe::{Checkpoint, Device, RoutedExperts, Shape, Spec};
use nibble_moe_runtime::internal::MOST_TIMED_TOKENS;

use crate::declared::{Declared, parse_shape};

#[derive(clap::Args)]
pub(crate) struct Subjects {
    /// Declarations, of which every `pub` item is used, or a Hugging Face model folder.
    #[arg(value_name = "FILE.moe|CHECKPOINT")]
    path: PathBuf,
    /// For declarations: hidden size, intermediate size, experts and top-k.
    #[arg(long, value_name = "H,I,E,K", value_parser = parse_shape)]
    shape: Option<Shape>,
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
        let Some(whole) = &self.shape else {
            ensure!(self.path.exists(), "{path} does not exist");
            ensure!(self.path.is_dir(), "{path} is not a checkpoint's folder, so it needs --shape");
            let (_, experts) = open_block(&self.path, self.block.as_deref())?;
            let (spec, shape) = (experts.spec(), experts.shape().clone());
            return Ok(vec![Subject { spec, shape, experts: Some(experts) }]);
        };
        ensure!(!self.path.is_dir(), "{path} is a folder, and a checkpoint takes no --shape");
        let shape = Shape::builder()
            .hidden(whole.hidden())
            .intermediate(whole.intermediate())
            .experts(whole.experts())
            .top_k(whole.top_k())
            .local_experts(0..self.local_experts.unwrap_or(whole.experts()))
            .build()?;
        let layers = Declared { file: self.path.clone(), shape: shape.clone() }.layers()?;
        Ok(layers
            .into_iter()
            .map(|spec| Subject { spec, shape: shape.clone(), experts: None })
            .collect())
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

pub(crate) fn gpu() -> Result<Device> {
    Device::cuda(0).context("cannot time kernels, since there is no GPU to run them on")
}
