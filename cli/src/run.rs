//! `nibble-moe run`

use std::{
    fs,
    io::Write,
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};
use half::bf16;
use nibble_moe::{DType, Device, Error, Layer, Route, RoutedExperts, Shape, Tensor};
use nibble_moe_checkpoint::TensorFile;
use nibble_moe_runtime::verify::{Batch, Kind};
use safetensors::{Dtype, tensor::TensorView};

const RANDOM_TOKENS: usize = 16;
/// Longer inputs run in parts, which bounds the workspace.
const MAX_TOKENS: usize = 8192;

/// Run the routed experts of a checkpoint's MoE block.
#[derive(clap::Args)]
pub(crate) struct Run {
    /// A Hugging Face model folder.
    checkpoint: PathBuf,
    /// The block's tensor prefix, such as model.layers.3.mlp. Needed if there are several.
    #[arg(long, value_name = "PREFIX")]
    block: Option<String>,
    /// A file with `hidden_states`, BF16 [tokens, hidden]. Without it, seeded random tokens.
    #[arg(long, value_name = "IN.safetensors")]
    input: Option<PathBuf>,
    /// Where to write `routed_output`, `topk_ids` and `topk_weights`.
    #[arg(long, value_name = "OUT.safetensors")]
    output: PathBuf,
    /// Where to compute.
    #[arg(long, default_value = "auto")]
    device: Choice,
    /// A file from `tune` to take schedules from.
    #[arg(long, value_name = "TUNING.toml")]
    tuning: Option<PathBuf>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Choice {
    /// The first GPU if kernels can run on it, or else the CPU.
    Auto,
    /// The CPU.
    Cpu,
    /// The first GPU.
    Cuda,
}

impl Run {
    pub fn execute(self, out: &mut impl Write) -> Result<()> {
        if let (Some(input), Ok(output)) = (&self.input, fs::canonicalize(&self.output)) {
            let same = fs::canonicalize(input).is_ok_and(|input| input == output);
            ensure!(!same, "--output would replace the input, {}; name another", input.display());
        }
        ensure!(
            !is_part_of(&self.checkpoint, &self.output),
            "--output would replace {}, a file of the checkpoint; name another",
            self.output.display()
        );
        let (block, experts) = crate::subject::open_block(&self.checkpoint, self.block.as_deref())?;
        let shape = experts.shape();
        let x = self.input.as_deref().map_or_else(|| random_tokens(shape), read_tokens)?;
        let logits = experts.router_logits(&x)?;
        let (tokens, hidden, top_k) = (x.shape()[0], shape.hidden(), shape.top_k());
        ensure!(
            x.shape()[1] == hidden,
            "`{block}` has latent projections (`moe_latent_size`), which `run` cannot apply; \
             load its experts through the library and pass them the projected tokens"
        );

        let (i, e) = (shape.intermediate(), shape.experts());
        writeln!(out, "block: {block} (H={hidden}, I={i}, E={e}, k={top_k})")?;
        let (device, layer) = self.prepare(&experts, tokens.clamp(1, MAX_TOKENS), out)?;
        let mut results = Results { hidden, top_k, ..Results::default() };
        for start in (0..tokens).step_by(MAX_TOKENS) {
            let part = |all: &Tensor| all.rows(start..tokens.min(start + MAX_TOKENS))?.to(&device);
            results.append(&layer, &part(&x)?, &part(&logits)?)?;
        }
        crate::output::write(&self.output, &results.serialize()?)?;
        Ok(writeln!(out, "wrote {tokens} tokens to {}", self.output.display())?)
    }

    /// Builds the layer on the chosen device, and says which that is.
    fn prepare(
        &self,
        experts: &RoutedExperts,
        max_tokens: usize,
        out: &mut impl Write,
    ) -> Result<(Device, Layer)> {
        let build = |device: Device| {
            let mut builder = Layer::builder(experts.spec(), experts.shape());
            if let Some(file) = &self.tuning {
                builder = builder.tuning(file);
            }
            let layer = builder.tensors(experts.tensors()).max_tokens(max_tokens).build(&device)?;
            Ok((device, layer))
        };
        let (device, layer) = match self.device {
            Choice::Cpu => build(Device::cpu()),
            Choice::Cuda => Device::cuda(0).and_then(build),
            Choice::Auto => match Device::cuda(0).and_then(build) {
                Err(why @ (Error::Device(_) | Error::Arch(_) | Error::Compiler(_))) => {
                    writeln!(out, "falling back to the CPU: {why}")?;
                    build(Device::cpu())
                }
                built => built,
            },
        }?;
        writeln!(out, "device: {device}")?;
        Ok((device, layer))
    }
}

/// Whether the checkpoint's folder holds or links to this file, and it is no earlier output.
fn is_part_of(checkpoint: &Path, file: &Path) -> bool {
    let Ok(file) = fs::canonicalize(file) else { return false };
    let mut entries = fs::read_dir(checkpoint).into_iter().flatten().flatten();
    entries.any(|entry| fs::canonicalize(entry.path()).is_ok_and(|path| path == file))
        && TensorFile::open(&file).and_then(|it| it.tensor("routed_output")).is_err()
}

fn read_tokens(path: &Path) -> Result<Tensor> {
    let stored = TensorFile::open(path)?.tensor("hidden_states")?;
    let file = path.display();
    ensure!(stored.dtype == Dtype::BF16, "in {file}, {stored}, but must be BF16; convert it");
    Ok(Tensor::from_bytes(DType::Bf16, &stored.shape, stored.data)?)
}

fn random_tokens(shape: &Shape) -> Result<Tensor> {
    let batch = Batch::synthetic(shape, Kind::Varied, RANDOM_TOKENS, 0);
    Ok(Tensor::from_slice(&[RANDOM_TOKENS, shape.hidden()], &batch.x)?)
}

/// The contents of the output file.
#[derive(Default)]
struct Results {
    hidden: usize,
    top_k: usize,
    output: Vec<f32>,
    /// Each token's ids and weights, by falling weight.
    slots: Vec<(i32, f32)>,
}

impl Results {
    fn append(&mut self, layer: &Layer, x: &Tensor, logits: &Tensor) -> Result<()> {
        let zeros = |dtype| Tensor::zeros(&x.device(), dtype, &[x.shape()[0], self.top_k]);
        let (mut ids, mut weights) = (zeros(DType::I32)?, zeros(DType::F32)?);
        let call = layer.call(x, Route::logits(logits)).record_routing(&mut ids, &mut weights);
        self.output.extend(call.run()?.to_vec()?.into_iter().map(bf16::to_f32));

        // The router fills slots by rank, which a selection bias makes differ from the weight.
        let mut slots: Vec<(i32, f32)> = ids.to_vec()?.into_iter().zip(weights.to_vec()?).collect();
        slots.chunks_mut(self.top_k).for_each(|token| token.sort_by(|a, b| b.1.total_cmp(&a.1)));
        self.slots.extend(slots);
        Ok(())
    }

    fn serialize(&self) -> Result<Vec<u8>> {
        let (ids, weights): (Vec<_>, Vec<_>) = self.slots.iter().copied().unzip();
        let tokens = self.output.len() / self.hidden;
        let view = |dtype, width, bytes| TensorView::new(dtype, vec![tokens, width], bytes);
        let tensors = [
            ("routed_output", view(Dtype::F32, self.hidden, bytemuck::cast_slice(&self.output))?),
            ("topk_ids", view(Dtype::I32, self.top_k, bytemuck::cast_slice(&ids))?),
            ("topk_weights", view(Dtype::F32, self.top_k, bytemuck::cast_slice(&weights))?),
        ];
        Ok(safetensors::serialize(tensors, None)?)
    }
}
