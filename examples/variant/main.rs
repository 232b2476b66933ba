//! A host program that loads a declared variant and runs it, on a GPU if there is one.
//!
//! `cargo run --example variant`

mod declaration;

use declaration::SoftCapped;
use nibble_moe::{DType, Device, Layer, Result, Route, Tensor, bf16};

const TOKENS: usize = 3;

fn main() -> Result<()> {
    let device = Device::cuda(0).unwrap_or_else(|why| {
        println!("No GPU, so the CPU device computes the layer: {why}");
        Device::cpu()
    });
    let (spec, shape) = (SoftCapped::spec(), declaration::shape()?);
    let (hidden, experts) = (shape.hidden(), shape.experts());

    // The spec lists the tensors that it needs. Here every weight is (9 - 8) / 64.
    let mut tensors = Vec::new();
    for wanted in spec.tensors(&shape)? {
        println!("{:<16}{:<6}{:?}", wanted.name(), wanted.dtype(), wanted.shape());
        let tensor = match wanted.dtype() {
            DType::U8 => filled(wanted.shape(), 0x99u8)?,
            _ => filled(wanted.shape(), bf16::from_f32(1.0 / 64.0))?,
        };
        tensors.push((wanted.name().to_owned(), tensor));
    }

    // Prepare once: this compiles the kernels and packs the weights.
    let layer = Layer::builder(spec, &shape).tensors(tensors).max_tokens(64).build(&device)?;
    let (mut workspace, stream) = (layer.workspace()?, device.stream()?);
    let x = filled(&[TOKENS, hidden], bf16::ONE)?.to(&device)?;
    let logits = Tensor::zeros(&device, DType::F32, &[TOKENS, experts])?;
    let mut out = Tensor::zeros(&device, DType::Bf16, &[TOKENS, hidden])?;

    // Launch as often as needed: this neither compiles, allocates nor waits.
    layer.call(&x, Route::logits(&logits)).launch(&mut out, &mut workspace, &stream)?;
    stream.synchronize()?;

    // Gate and up are both 256 / 64, and the second matrix multiplies by 128 / 64.
    let gate = 2.0 * (4.0f32 / 2.0).tanh();
    let expected = gate / (1.0 + (-gate).exp()) * 4.0 * 2.0;
    let output: Vec<bf16> = out.to_vec()?;
    println!("On {device} the outputs are {}; in FP32 the formula gives {expected}.", output[0]);
    assert!(output.iter().all(|y| (y.to_f32() / expected - 1.0).abs() < 0.01));
    Ok(())
}

fn filled<T: nibble_moe::Element>(shape: &[usize], value: T) -> Result<Tensor> {
    Tensor::from_slice(shape, &vec![value; shape.iter().product()])
}
