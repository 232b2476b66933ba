//! Each exporter's checkpoint against the output of the model's own class, on every device.
//!
//! Paths are relative to the repository's root, so that the binary also runs on another machine.

#[path = "checkpoints/activations.rs"]
mod activations;
#[path = "support/device.rs"]
mod device;
#[path = "checkpoints/export.rs"]
mod export;
#[path = "checkpoints/fixture.rs"]
mod fixture;
#[path = "checkpoints/generated.rs"]
mod generated;
#[path = "checkpoints/real_size.rs"]
mod real_size;
#[path = "checkpoints/token_table.rs"]
mod token_table;

use libtest_mimic::{Arguments, Failed, Trial};
use nibble_moe::{Block, DType, Device, Layer, Route, Tensor, Weights};
use nibble_moe_checkpoint::{narrow, widen};
use nibble_moe_codegen::spec::{Definition, Projection};
use nibble_moe_tools::verify::dequantized;

use fixture::{Fixture, floats, within};

/// Each folder, with its file of expected values and the most tensor-parallel ranks that its scale
/// blocks allow, up to 3.
const FIXTURES: [(&str, &str, usize); 40] = [
    ("autoround_by_expert", "expected", 3),
    ("autoround_fp8_rows", "expected", 3),
    ("autoround_int2_int3", "expected", 2),
    ("autoround_int4_awq", "expected", 2),
    ("autoround_int4_int8_asym", "expected", 2),
    ("autoround_mxfp4_mxfp8", "expected", 2),
    ("autoround_mxint4", "expected", 2),
    ("autoround_nvfp4", "expected", 3),
    ("awq_int4_qwen3", "expected", 1),
    ("bf16_fused_qwen35", "expected", 2),
    ("ct_fp8_block", "expected", 2),
    ("ct_int2_int3", "expected", 2),
    ("ct_int4_asym_deepseek_v3", "expected", 2),
    ("ct_int4_kimi_k2", "expected", 2),
    ("ct_int8", "expected", 2),
    ("ct_mxfp4_qwen3", "expected", 2),
    ("ct_mxfp8", "expected", 2),
    ("ct_nvfp4_glm5", "expected", 3),
    ("ct_nvfp4a16_mtp_qwen35", "expected", 2),
    ("ct_nvfp4a16_mtp_qwen35", "expected_mtp", 2),
    ("fp8_block_deepseek_v3", "expected", 1),
    ("gptq_int4_qwen3", "expected", 2),
    ("gptq_int8", "expected", 2),
    ("modelopt_fp8_block", "expected", 2),
    ("modelopt_int4", "expected", 2),
    ("modelopt_int8", "expected", 3),
    ("modelopt_nvfp4_nemotron_h", "expected", 3),
    ("modelopt_nvfp4_qwen3", "expected", 3),
    ("modelopt_nvfp4_split_scales_mixtral", "expected", 3),
    ("modelopt_w4a16_mixed_qwen35", "expected", 3),
    ("mxfp4_deepseek_v4", "expected", 3),
    ("mxfp4_gpt_oss", "expected", 3),
    ("quark_fp8", "expected", 3),
    ("quark_int4", "expected", 2),
    ("quark_int4_fp8", "expected", 3),
    ("quark_int4_order", "expected", 2),
    ("quark_int4_rows", "expected", 3),
    ("quark_int8", "expected", 2),
    ("quark_mxfp4", "expected", 2),
    ("quark_nvfp4", "expected", 3),
];
/// Every rank's shape costs a GPU a compilation, and cutting is the same for every device.
const SPLIT_ON_GPU: &str = "mxfp4_gpt_oss";

type Outcome = Result<(), Failed>;
type Test = fn(&Fixture, &Device) -> Outcome;

fn main() {
    let gpu = device::gpu().inspect_err(|why| println!("GPU tests are ignored: {why}"));
    let (cpu, no_gpu) = (Ok(Device::cpu()), gpu.is_err() && !device::is_required());
    let mut trials = Vec::new();
    for (folder, expected, ranks) in FIXTURES {
        let suffix = expected.trim_start_matches("expected");
        let tests: [(&str, Test, _, bool); 6] = [
            ("cpu", matches_the_model, &cpu, true),
            ("gpu", matches_the_model, &gpu, true),
            ("cpu::routed", routed_experts_match_the_model, &cpu, true),
            ("cpu::dequantized", dequantizes_exactly, &cpu, suffix.is_empty()),
            ("cpu::ranks", ranks_sum_to_the_model, &cpu, true),
            ("gpu::ranks", ranks_sum_to_the_model, &gpu, folder == SPLIT_ON_GPU),
        ];
        for (group, test, device, _) in tests.into_iter().filter(|test| test.3) {
            let (absent, device) = (no_gpu && device.is_err(), device.clone());
            let test = move || test(&Fixture::open(folder, expected, ranks)?, &device?);
            trials.push(
                Trial::test(format!("{group}::{folder}{suffix}"), test).with_ignored_flag(absent),
            );
        }
    }
    for (group, device) in [("cpu", &cpu), ("gpu", &gpu)] {
        let mut add = |name: &str, test: Box<dyn FnOnce(&Device) -> Outcome + Send>| {
            let (absent, device) = (no_gpu && device.is_err(), device.clone());
            let trial = Trial::test(format!("{group}::generated::{name}"), move || test(&device?));
            trials.push(trial.with_ignored_flag(absent));
        };
        for case in generated::CASES {
            add(case.0, Box::new(move |device| generated::encoding(case, device)));
        }
        add("latent", Box::new(generated::latent));
        add("llama4", Box::new(generated::llama4));
        add("gpt_oss", Box::new(generated::gpt_oss));
    }
    trials.extend(activations::trials(&gpu, no_gpu));
    trials.push(Trial::test("cpu::a_token_table_needs_its_ids", token_table::needs_its_ids));
    let large = move || real_size::loads_and_runs(&gpu?);
    trials.push(Trial::test("gpu::a_block_of_real_size", large).with_ignored_flag(no_gpu));
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}

fn build(weights: &Weights, tokens: usize, device: &Device) -> nibble_moe::Result<Block> {
    let builder = Block::builder(weights.spec(), weights.shape());
    builder.tensors(weights.tensors()).max_tokens(tokens).build(device)
}

fn matches_the_model(fixture: &Fixture, device: &Device) -> Outcome {
    let weights = fixture.checkpoint.block(&fixture.prefix)?;
    let declaration = weights.declaration().ok_or("nothing was inferred")?;
    assert_eq!(nibble_moe::parse(declaration)?.layers(), [weights.spec()]);
    let (x, shape) = (fixture.input(&weights)?.to(device)?, weights.shape());
    let block = build(&weights, x.shape()[0], device)?;

    let zeros = |dtype, width| Tensor::zeros(device, dtype, &[x.shape()[0], width]);
    let (mut ids, mut chosen) =
        (zeros(DType::I32, shape.top_k())?, zeros(DType::F32, shape.top_k())?);
    let (mut logits, mut routed) =
        (zeros(DType::F32, shape.experts())?, zeros(x.dtype(), shape.hidden())?);
    let call = block.call(&x).record_routing(&mut ids, &mut chosen);
    let output = call.record_logits(&mut logits).record_routed(&mut routed).run()?;

    fixture.within("router_logits", &logits.to_vec()?, 1e-5)?;
    let (ids, chosen) = by_id(ids.to_vec()?, chosen.to_vec()?, shape.top_k());
    let (want_ids, want_weights) = (fixture.values("topk_ids")?, fixture.values("topk_weights")?);
    let (want_ids, want_weights) = by_id(want_ids, want_weights, shape.top_k());
    assert_eq!(ids, want_ids);
    within("topk_weights", &chosen, &want_weights, 1e-5)?;
    fixture.within("routed_output", &floats(&routed)?, 0.01)?;
    fixture.within("output", &floats(&output)?, 0.01)?;
    // Plain calls take the shortest launch sequence, and one token the shortest kernels.
    let first = floats(&block.call(&x.rows(0..1)?).run()?)?;
    within("one token's output", &first, &fixture.values("output")?[..first.len()], 0.01)
}

fn routed_experts_match_the_model(fixture: &Fixture, device: &Device) -> Outcome {
    let weights = fixture.checkpoint.routed_experts(&fixture.prefix)?;
    let layer = Layer::builder(weights.spec(), weights.shape()).tensors(weights.tensors());
    let (x, logits) = (fixture.input(&weights)?, fixture.values::<f32>("router_logits")?);
    let logits = Tensor::from_slice(&[x.shape()[0], weights.shape().experts()], &logits)?;
    let output = layer.build(device)?.call(&x, Route::logits(&logits)).run()?;
    fixture.within("routed_output", &floats(&output)?, 0.01)
}

fn dequantizes_exactly(fixture: &Fixture, _: &Device) -> Outcome {
    let weights = fixture.checkpoint.routed_experts(&fixture.prefix)?;
    let (spec, expert) = (weights.spec(), fixture.values::<i32>("dequant_expert")?[0] as usize);
    for &projection in Definition::of(&spec).projections() {
        let name = format!("dequant_{}", format!("{projection:?}").to_lowercase());
        let mut expected = match fixture.values::<f32>(&name) {
            // The smaller fixtures keep only this one.
            Err(_) if projection != Projection::Down => continue,
            expected => expected?,
        };
        let element = Definition::of(&spec).matrix(projection.gemm()).format.element;
        if element.bits() == 16 {
            let dtype = element.dtype();
            expected = widen(dtype, &narrow(dtype, expected.into_iter())).collect();
        }
        let tensors = weights.tensors().collect();
        let found = dequantized(&spec, weights.shape(), &tensors, projection, expert)?;
        if fixture.has_other_order {
            let is_near = |(a, b): (&f32, &f32)| a.to_bits().abs_diff(b.to_bits()) <= 2;
            assert!(found.iter().zip(&expected).all(is_near), "`{name}` differs");
        } else {
            assert!(found == expected, "`{name}` differs");
        }
    }
    Ok(())
}

fn ranks_sum_to_the_model(fixture: &Fixture, device: &Device) -> Outcome {
    let splits = [(fixture.ranks, 1), (1, 3), (fixture.ranks.min(2), 2)];
    for &(tensor, expert) in &splits[..if device.is_cuda() { 1 } else { 3 }] {
        let mut sum = vec![0.0; fixture.values::<f32>("output")?.len()];
        for rank in 0..tensor * expert {
            let checkpoint = fixture.checkpoint.clone().tensor_parallel(rank % tensor, tensor);
            let weights =
                checkpoint.expert_parallel(rank / tensor, expert).block(&fixture.prefix)?;
            let x = fixture.input(&weights)?.to(device)?;
            let output = floats(&build(&weights, x.shape()[0], device)?.call(&x).run()?)?;
            sum.iter_mut().zip(output).for_each(|(sum, part)| *sum += part);
        }
        fixture.within("output", &sum, 0.01)?;
    }
    let too_many = fixture.checkpoint.clone().tensor_parallel(0, fixture.ranks + 1);
    assert!(fixture.ranks == 3 || too_many.block(&fixture.prefix).is_err());
    Ok(())
}

/// Orders each token's slots by expert, since slot order is no part of the result.
fn by_id(ids: Vec<i32>, weights: Vec<f32>, top_k: usize) -> (Vec<i32>, Vec<f32>) {
    let mut slots: Vec<_> = ids.into_iter().zip(weights).collect();
    slots.chunks_mut(top_k).for_each(|token| token.sort_by_key(|slot| slot.0));
    slots.into_iter().unzip()
}
