//! `nibble-moe compile`

use std::{
    fs,
    io::Write,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use clap::builder::RangedU64ValueParser;
use indicatif::HumanBytes;
use nibble_moe::{Activations, Arch, Bundle, Bundler, Shape, Spec};
use nibble_moe_checkpoint::{Description, Options, Rank, Scope, Shard};
use nibble_moe_codegen::Target;
use rayon::prelude::*;

use crate::declared::{self, Sizes, Widths};

const MOST_RANKS: u64 = 1024;

/// Compile kernels into a bundle, which a host loads with no NVRTC. Needs no GPU.
#[derive(clap::Args)]
pub(crate) struct Compile {
    /// Declarations, of which every `pub` item is used, or a Hugging Face model, of which every
    /// MoE block is.
    #[arg(value_name = "FILE.moe|CHECKPOINT", required_unless_present = "from")]
    source: Option<PathBuf>,
    /// Start from all that this bundle was made for, by this release or an earlier one.
    #[arg(long, value_name = "BUNDLE")]
    from: Option<PathBuf>,
    /// An architecture such as sm_90a, or with a card's number of SMs, sm_89:58. May be repeated.
    #[arg(long, value_name = "ARCH[:SMS]", value_delimiter = ',', value_parser = parse_card)]
    #[arg(required_unless_present = "from")]
    arch: Vec<(Arch, u32)>,
    /// For declarations: hidden size, intermediate size, experts and top-k. A linear maps H values
    /// to I. May be repeated.
    #[arg(long, value_name = "H,I,E,K", requires = "source")]
    shape: Vec<Sizes>,
    #[command(flatten)]
    widths: Widths,
    /// For a checkpoint: a file that declares its family, if that is not built in.
    #[arg(long, value_name = "FILE.moe", requires = "source", conflicts_with = "shape")]
    declaration: Option<PathBuf>,
    /// For a checkpoint: also one matrix, such as lm_head. May be repeated.
    #[arg(long, value_name = "MODULE", requires = "source", conflicts_with = "shape")]
    linear: Vec<String>,
    /// For a checkpoint: each of this many parts of an expert's width.
    #[arg(long, value_name = "RANKS", requires = "source", conflicts_with = "shape")]
    #[arg(value_parser = ranks())]
    tensor_ranks: Option<usize>,
    /// Each of this many ranges of the experts.
    #[arg(long, value_name = "RANKS", requires = "source", value_parser = ranks())]
    expert_ranks: Option<usize>,
    /// The activations: bf16, fp8, mxfp8 or nvfp4. By default, bf16 or what is declared.
    #[arg(long, value_name = "MODE", requires = "source")]
    activations: Option<Activations>,
    /// For hosts that ask for batch invariance where it is not declared.
    #[arg(long, requires = "source")]
    batch_invariant: bool,
    /// The most tokens in one call. By default, 8192.
    #[arg(long, value_name = "COUNT")]
    max_tokens: Option<usize>,
    /// A file from `tune`, to keep in the bundle with the kernels that it chooses.
    #[arg(long, value_name = "TUNING.toml")]
    tuning: Option<PathBuf>,
    /// Where to write. An existing file is replaced only if it is a bundle.
    #[arg(long, visible_alias = "output", value_name = "BUNDLE")]
    out: PathBuf,
}

impl Compile {
    pub fn execute(self, out: &mut impl Write) -> Result<()> {
        let shown = self.out.display();
        let is_taken = fs::metadata(&self.out).is_ok_and(|it| !it.is_file() || it.len() > 0);
        ensure!(
            !is_taken || nibble_moe_runtime::bundle::is_bundle(&self.out),
            "--out would replace {shown}, which is not a bundle; name another"
        );
        let mut bundler = match &self.from {
            Some(old) => Bundler::from_bundle(&Bundle::open(old)?)?,
            None => Bundler::new(),
        };
        self.source.iter().try_for_each(|it| declared::check_source(it, !self.shape.is_empty()))?;
        let items = match &self.source {
            Some(model) if self.shape.is_empty() => self.of_checkpoint(model)?,
            Some(file) => self.of_declarations(file)?,
            None => Vec::new(),
        };
        for (spec, shape) in items {
            let spec = if self.batch_invariant { spec.with_batch_invariance() } else { spec };
            bundler = bundler.item(spec, &shape);
        }
        let bundler = self.arch.iter().fold(bundler, |it, &(arch, sms)| it.card(arch, sms));
        let bundler = self.max_tokens.into_iter().fold(bundler, Bundler::max_tokens);
        let bundle = self.tuning.iter().fold(bundler, Bundler::tuning).compile()?;
        bundle.save(&self.out)?;
        let size = HumanBytes(bundle.as_bytes().len() as u64);
        Ok(writeln!(out, "wrote {size} to {shown}: {bundle}")?)
    }

    fn shards(&self) -> impl Iterator<Item = Shard> + use<> {
        let ranks = |count: Option<usize>| {
            let count = count.unwrap_or(1);
            (0..count).map(move |index| Rank { index, count })
        };
        let experts = ranks(self.expert_ranks);
        ranks(self.tensor_ranks)
            .flat_map(move |tensor| experts.clone().map(move |expert| Shard { tensor, expert }))
    }

    fn of_declarations(&self, file: &Path) -> Result<Vec<(Spec, Shape)>> {
        let mut items = Vec::new();
        for &sizes in &self.shape {
            for (spec, shape) in declared::read(file, sizes, &self.widths)? {
                let spec = match self.activations {
                    Some(activations) => spec.with_activations(activations)?,
                    None => spec,
                };
                if spec.is_linear() {
                    items.push((spec, shape));
                    continue;
                }
                for shard in self.shards() {
                    let local = shard.local_experts(shape.experts())?;
                    items.push((spec.clone(), shape.to_builder().local_experts(local).build()?));
                }
            }
        }
        Ok(items)
    }

    /// Reads headers only.
    fn of_checkpoint(&self, model: &Path) -> Result<Vec<(Spec, Shape)>> {
        let checkpoint = declared::open(model, self.declaration.as_deref())?;
        crate::output::spare_checkpoint(&self.out, model, &checkpoint)?;
        let describe = |name: &str, scope, shard| {
            let activations = self.activations;
            let options = Options { shard, activations, ..checkpoint.options.clone() };
            let Description { spec, shape, .. } =
                checkpoint.files.describe(name, scope, &options)?;
            Ok((spec, shape))
        };
        let blocks = checkpoint.blocks()?;
        let whole = blocks.par_iter().map(|name| describe(name, Scope::Block, Shard::default()));
        let whole: Vec<_> = whole.collect::<Result<_>>()?;
        // A model's blocks are nearly all alike, and then so are their shards.
        let mut items = Vec::new();
        for (index, name) in blocks.iter().enumerate() {
            if !whole[..index].contains(&whole[index]) {
                for shard in self.shards() {
                    items.push(describe(name, Scope::Block, shard)?);
                }
            }
        }
        for module in &self.linear {
            items.push(describe(module, Scope::Linear, Shard::default())?);
        }
        Ok(items)
    }
}

fn ranks() -> RangedU64ValueParser<usize> {
    (1..=MOST_RANKS).into()
}

fn parse_card(text: &str) -> Result<(Arch, u32)> {
    let Some((arch, sms)) = text.split_once(':') else {
        return Ok(text.parse().map(|arch| (arch, Target::reference(arch).sm_count))?);
    };
    let sms = sms.parse().context("expected a number of SMs after the colon, as in sm_89:58")?;
    Ok((arch.parse()?, sms))
}
