//! Runs a checkpoint's block through a declaration of it, and compares it with the model's own output.
//!
//! From the repository's root: `cargo run --example demo`

use std::{error::Error, fs};

use half::bf16;
use nibble_moe::{Block, Checkpoint, DType, Device, Tensor};
use safetensors::SafeTensors;

const MODEL: &str = "tests/fixtures/mxfp4_gpt_oss";

fn main() -> Result<(), Box<dyn Error>> {
    let declarations = nibble_moe::parse(include_str!("gpt_oss.moe"))?;
    let spec = declarations.layer("GptOss").ok_or("gpt_oss.moe does not declare `GptOss`")?;
    // `weights.spec()` would do as well: the checkpoint implies the same declaration.
    let weights = Checkpoint::open(MODEL)?.block("model.layers.0.mlp")?;

    let device = Device::cuda(0).unwrap_or_else(|why| {
        println!("No GPU, so the CPU device computes the block: {why}");
        Device::cpu()
    });
    let block =
        Block::builder(spec.clone(), weights.shape()).tensors(weights.tensors()).build(&device)?;

    let file = fs::read(format!("{MODEL}/expected.safetensors"))?;
    let file = SafeTensors::deserialize(&file)?;
    let load = |name, dtype| -> Result<Tensor, Box<dyn Error>> {
        let view = file.tensor(name)?;
        Ok(Tensor::from_bytes(dtype, view.shape(), view.data().to_vec())?)
    };
    let x = load("hidden_states", DType::Bf16)?.to(&device)?;
    let output: Vec<bf16> = block.call(&x).run()?.to_vec()?;

    let expected: Vec<f32> = load("output", DType::F32)?.to_vec()?;
    let miss: f32 = output.iter().zip(&expected).map(|(y, e)| (y.to_f32() - e).powi(2)).sum();
    let error = (miss / expected.iter().map(|e| e * e).sum::<f32>()).sqrt();
    println!("Ran {} tokens of {MODEL} on {device}.", x.shape()[0]);
    println!("Relative L2 error against the model's own output: {:.2}%", 100.0 * error);
    if error < 0.01 { Ok(()) } else { Err("that is over the 1% allowed for BF16 rounding".into()) }
}
