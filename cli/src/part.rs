//! The options that say which part of a model `run`, `tune` and `bench` work on, and in what mode.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use nibble_moe::{Activations, Checkpoint, Spec, Weights};
use nibble_moe_checkpoint::{Rank, Shard};

#[derive(clap::Args)]
pub(crate) struct Part {
    /// The block's tensor prefix, such as model.layers.3.mlp. Needed if there are several.
    #[arg(long, value_name = "PREFIX")]
    block: Option<String>,
    /// One matrix of the checkpoint, such as lm_head, in place of a block.
    #[arg(long, value_name = "MODULE", conflicts_with = "block")]
    pub linear: Option<String>,
    /// A file with the model's family, or with a `pub block` to compute in place of the family's.
    #[arg(long, value_name = "FILE.moe")]
    pub declaration: Option<PathBuf>,
    /// One rank's part of each expert's width in the checkpoint. Ranks count from 0.
    #[arg(long, value_name = "RANK/RANKS", default_value = "0/1", value_parser = parse_rank)]
    tensor_parallel: Rank,
    /// One rank's range of the checkpoint's experts.
    #[arg(long, value_name = "RANK/RANKS", default_value = "0/1", value_parser = parse_rank)]
    expert_parallel: Rank,
    /// The activations: bf16, fp8, mxfp8 or nvfp4. Without it bf16, or as is declared.
    #[arg(long, value_name = "MODE")]
    pub activations: Option<Activations>,
    /// Give each token the same bits whatever the other tokens are.
    #[arg(long)]
    batch_invariant: bool,
}

impl Part {
    /// The ids of the options that only a checkpoint can take.
    pub const OF_A_CHECKPOINT: [&str; 5] =
        ["block", "linear", "declaration", "tensor_parallel", "expert_parallel"];

    pub fn open(&self, model: &Path) -> Result<Checkpoint> {
        let mut checkpoint = Checkpoint::open(model)?.by_token_id();
        checkpoint.options.shard =
            Shard { tensor: self.tensor_parallel, expert: self.expert_parallel };
        checkpoint.options.activations = self.activations;
        self.declaration.iter().try_fold(checkpoint, |it, file| self.declare(it, file))
    }

    /// Takes the file's families, and its one `pub` item of the kind that is being read. A block
    /// beats the layers beside it.
    fn declare(&self, checkpoint: Checkpoint, file: &Path) -> Result<Checkpoint> {
        let declarations = nibble_moe::parse_file(file)?;
        let (mut specs, families) = (declarations.layers().to_vec(), declarations.families());
        specs.retain(|spec| spec.is_linear() == self.linear.is_some());
        if specs.iter().any(Spec::is_block) {
            specs.retain(Spec::is_block);
        }
        let checkpoint = families.iter().cloned().fold(checkpoint, Checkpoint::family);
        let kind = if self.linear.is_some() { "linear" } else { "block" };
        match &specs[..] {
            [] if !families.is_empty() => Ok(checkpoint),
            [only] => Ok(checkpoint.declaration(only.clone())),
            _ => bail!(
                "{} must have a `family` or one `pub {kind}` to run, but has {}",
                file.display(),
                specs.len()
            ),
        }
    }

    /// The linear or the block, with its name.
    pub fn load(&self, checkpoint: &Checkpoint) -> Result<(String, Weights)> {
        if let Some(module) = &self.linear {
            return Ok((module.clone(), checkpoint.linear(module)?));
        }
        let prefix = match checkpoint.choose_block(self.block.as_deref()) {
            Err(error) if self.block.is_none() && checkpoint.blocks().is_ok() => {
                return Err(error).context("--block is needed");
            }
            chosen => chosen?,
        };
        let weights = checkpoint.block(&prefix)?;
        Ok((prefix, weights))
    }

    pub fn with_invariance(&self, spec: Spec) -> Spec {
        if self.batch_invariant { spec.with_batch_invariance() } else { spec }
    }
}

fn parse_rank(text: &str) -> Result<Rank> {
    let numbers = text.split_once('/').and_then(|(a, b)| a.parse().ok().zip(b.parse().ok()));
    let rank = numbers.map(|(index, count)| Rank { index, count });
    rank.context("expected a rank and the number of ranks, such as 0/4")
}
