//! Runs a checkpoint's block on the kernels that `build.rs` compiled, and compares the result with
//! the model's own output, which each test checkpoint has in `expected.safetensors`.
//!
//! `MODEL=/path/to/checkpoint cargo run -- /path/to/checkpoint`

use std::{env, error::Error, fs};

use nibble_moe::{Block, Bundle, Checkpoint, DType, Device, Tensor, bf16};
use safetensors::SafeTensors;

static KERNELS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/kernels.bundle"));

fn main() -> Result<(), Box<dyn Error>> {
    let checkpoint = Checkpoint::open(env::args_os().nth(1).ok_or("name a checkpoint's folder")?)?;
    let weights = checkpoint.block(&checkpoint.choose_block(None)?)?;
    let bundle = Bundle::from_bytes(KERNELS)?;
    println!("This program holds {bundle}");

    let path = checkpoint.folder().join("expected.safetensors");
    let file = fs::read(&path).map_err(|why| format!("cannot read {}: {why}", path.display()))?;
    let file = SafeTensors::deserialize(&file)?;
    let load = |name, dtype| -> Result<Tensor, Box<dyn Error>> {
        let view = file.tensor(name)?;
        Ok(Tensor::from_bytes(dtype, view.shape(), view.data().to_vec())?)
    };
    let (x, expected) = (load("hidden_states", DType::Bf16)?, load("output", DType::F32)?);
    let tokens = x.shape()[0];

    let device = Device::cuda(0).unwrap_or_else(|why| {
        println!("No GPU, so the CPU device computes the block, with no kernels: {why}");
        Device::cpu()
    });
    let builder = Block::builder(weights.spec(), weights.shape()).tensors(weights.tensors());
    // SAFETY: the bundle is as `build.rs` made it.
    let block = unsafe { builder.bundle(&bundle) }.max_tokens(tokens).build(&device)?;
    let output = block.call(&x.to(&device)?).run()?;

    let error = relative_error(&output.to_vec()?, &expected.to_vec()?);
    println!("Ran {tokens} tokens on {device}, {:.2}% from the model's own output.", 100.0 * error);
    if error < 0.01 { Ok(()) } else { Err("that is over the 1% allowed for BF16 rounding".into()) }
}

fn relative_error(output: &[bf16], expected: &[f32]) -> f32 {
    let errors = output.iter().zip(expected).map(|(y, e)| (y.to_f32() - e).powi(2));
    (errors.sum::<f32>() / expected.iter().map(|e| e * e).sum::<f32>()).sqrt()
}
