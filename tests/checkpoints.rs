//! Each exporter's checkpoint against the output of the model's own class, on every device.
//!
//! Paths are relative to the repository's root, so that the binary also runs on another machine.

use half::bf16;
use libtest_mimic::{Arguments, Failed, Trial};
use nibble_moe::{Checkpoint, DType, Device, Layer, Route, Tensor};
use nibble_moe_checkpoint::TensorFile;

const CHECKPOINTS: [(&str, &str); 10] = [
    ("ct_int4_kimi_k2", "model.layers.1.mlp"),
    ("ct_mxfp4_qwen3", "model.layers.0.mlp"),
    ("ct_nvfp4_glm5", "model.layers.1.mlp"),
    ("ct_nvfp4a16_mtp_qwen35", "model.language_model.layers.0.mlp"),
    ("modelopt_nvfp4_nemotron_h", "backbone.layers.1.mixer"),
    ("modelopt_nvfp4_qwen3", "model.layers.0.mlp"),
    ("modelopt_nvfp4_split_scales_mixtral", "model.layers.0.block_sparse_moe"),
    ("modelopt_w4a16_mixed_qwen35", "model.language_model.layers.0.mlp"),
    ("mxfp4_deepseek_v4", "layers.1.ffn"),
    ("mxfp4_gpt_oss", "model.layers.0.mlp"),
];

fn main() {
    let gpu = Device::cuda(0).inspect_err(|why| println!("GPU tests are ignored: {why}"));
    let required = std::env::var("NIBBLE_MOE_REQUIRE_GPU").is_ok_and(|value| value == "1");
    let mut trials = Vec::new();
    for (kind, device) in [("cpu", Ok(Device::cpu())), ("gpu", gpu)] {
        for (name, block) in CHECKPOINTS {
            let (absent, device) = (device.is_err() && !required, device.clone());
            let test = move || matches_the_model(name, block, &device?);
            trials.push(Trial::test(format!("{kind}::{name}"), test).with_ignored_flag(absent));
        }
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}

fn matches_the_model(name: &str, block: &str, device: &Device) -> Result<(), Failed> {
    let folder = format!("tests/fixtures/{name}");
    let file = TensorFile::open(format!("{folder}/expected.safetensors").as_ref())?;
    let expected = |name, dtype| {
        let stored = file.tensor(name)?;
        Tensor::from_bytes(dtype, &stored.shape, stored.data)
    };
    let x = expected("hidden_states", DType::Bf16)?;
    let (tokens, want_ids) = (x.shape()[0], expected("topk_ids", DType::I32)?);

    let experts = Checkpoint::open(&folder)?.routed_experts(block)?;
    let layer = Layer::builder(experts.spec(), experts.shape())
        .tensors(experts.tensors())
        .max_tokens(tokens)
        .build(device)?;
    let logits = experts.router_logits(&x)?;
    let mut ids = Tensor::zeros(device, DType::I32, want_ids.shape())?;
    let mut weights = Tensor::zeros(device, DType::F32, want_ids.shape())?;
    let output = layer
        .call(&x.to(device)?, Route::logits(&logits.to(device)?))
        .record_routing(&mut ids, &mut weights)
        .run()?;

    let floats = |name| expected(name, DType::F32)?.to_vec::<f32>();
    within("router_logits", &logits.to_vec()?, &floats("router_logits")?, 1e-5)?;
    let top_k = experts.shape().top_k();
    let (ids, weights) = by_id(ids.to_vec()?, weights.to_vec()?, top_k);
    let (want_ids, want_weights) = by_id(want_ids.to_vec()?, floats("topk_weights")?, top_k);
    assert_eq!(ids, want_ids);
    within("topk_weights", &weights, &want_weights, 1e-5)?;
    let output: Vec<_> = output.to_vec()?.into_iter().map(bf16::to_f32).collect();
    within("routed_output", &output, &floats("routed_output")?, 0.01)
}

/// Orders each token's slots by expert, since slot order is no part of the result.
fn by_id(ids: Vec<i32>, weights: Vec<f32>, top_k: usize) -> (Vec<i32>, Vec<f32>) {
    let mut slots: Vec<_> = ids.into_iter().zip(weights).collect();
    slots.chunks_mut(top_k).for_each(|token| token.sort_by_key(|slot| slot.0));
    slots.into_iter().unzip()
}

fn within(name: &str, actual: &[f32], expected: &[f32], bound: f32) -> Result<(), Failed> {
    assert_eq!(actual.len(), expected.len());
    let miss: f32 = actual.iter().zip(expected).map(|(a, e)| (a - e).powi(2)).sum();
    let error = (miss / expected.iter().map(|e| e * e).sum::<f32>()).sqrt();
    if error < bound {
        return Ok(());
    }
    Err(format!("`{name}` has a relative L2 error of {error}, over {bound}").into())
}
