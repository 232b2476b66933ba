//! Runs a batch through a model's first MoE block, as one module of a candle model.
//!
//! `cargo run -p nibble-moe-candle --example block -- MODEL [bf16|mxfp8|nvfp4]`

use candle_core::{DType, Device, Module, Tensor};
use nibble_moe::{Block, Checkpoint};
use nibble_moe_candle::Moe;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let model = arguments.next().ok_or("name a model's folder")?;
    let activations = arguments.next().as_deref().unwrap_or("bf16").parse()?;
    let device = Device::cuda_if_available(0)?;

    let checkpoint = Checkpoint::open(model)?.activations(activations);
    let weights = checkpoint.block(&checkpoint.blocks()?[0])?;
    let builder = Block::builder(weights.spec(), weights.shape()).tensors(weights.tensors());
    let block = Moe::build(builder.max_tokens(64), &device)?;

    let x = Tensor::randn(0f32, 1.0, (2, 5, block.shape().hidden()), &device)?;
    let x = x.to_dtype(DType::BF16)?;
    let y = (&x + block.forward(&x)?)?;
    println!(
        "{:?} on {:?}, ending in\n{}",
        y.shape(),
        device.location(),
        y.get(1)?.get(4)?.narrow(0, 0, 8)?
    );
    Ok(())
}
