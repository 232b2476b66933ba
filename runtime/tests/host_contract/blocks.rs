//! Blocks and linears.

use half::{bf16, f16};
use nibble_moe_codegen::{DType, Shape};
use nibble_moe_runtime::{Block, Device, Layer, Linear, Result, Tensor};

use crate::support::*;

fn build(device: &Device, fields: &str, shape: &Shape, tensors: Tensors) -> Result<Block> {
    let builder = Block::builder(block_spec("Bf16", fields), shape);
    builder.max_tokens(MAX_TOKENS).tensors(tensors).build(device)
}

fn tokens(device: &Device, hidden: usize) -> Tensor {
    filled(&[2, hidden], &[1.0, 2.0]).to(device).unwrap()
}

#[test]
fn a_block_adds_its_gated_shared_expert_and_records_its_steps() {
    for device in devices() {
        let zeros = |dtype, width| Tensor::zeros(&device, dtype, &[2, width]).unwrap();
        let (block, x) = (
            build(&device, SHARED, &shape(), block_weights(HIDDEN)).unwrap(),
            tokens(&device, HIDDEN),
        );
        assert_eq!(row_values(&block.call(&x).run().unwrap()), [11.0, 44.0]);

        let (mut ids, mut weights) = (zeros(DType::I32, 2), zeros(DType::F32, 2));
        let (wide, mut routed) = (zeros(DType::F32, EXPERTS + 1), zeros(DType::Bf16, HIDDEN));
        let mut logits = wide.columns(1..EXPERTS + 1).unwrap();
        let call = block.call(&x).record_routing(&mut ids, &mut weights);
        let out = call.record_logits(&mut logits).record_routed(&mut routed).run().unwrap();
        assert_eq!(row_values(&out), [11.0, 44.0]);
        assert_eq!(row_values(&routed), [3.0, 12.0]);
        assert_eq!(ids.to_vec::<i32>().unwrap(), [1, 3, 1, 3]);
        assert_close(&weights, &[0.5; 4]);
        assert_close(&wide, &[0.0, 0.0, 5.0, 0.0, 5.0, 0.0, 0.0, 10.0, 0.0, 10.0]);

        let mut tensors = block_weights(HIDDEN);
        tensors.insert("shared_gate.weight".into(), filled(&[1, HIDDEN], &[0.0]));
        let half_open = build(&device, SHARED, &shape(), tensors).unwrap();
        assert_eq!(row_values(&half_open.call(&x).run().unwrap()), [7.0, 28.0]);
    }
}

#[test]
fn a_block_takes_the_hosts_ids_in_place_of_its_routers_choice() {
    for device in devices() {
        let block = build(&device, SHARED, &shape(), block_weights(HIDDEN)).unwrap();
        let ids = Tensor::from_slice(&[2, 2], &[0, 2, 2, -1]).unwrap().to(&device).unwrap();
        let out = block.call(&tokens(&device, HIDDEN)).ids(&ids).run().unwrap();
        assert_eq!(row_values(&out), [2.0 + 8.0, 12.0 + 32.0]);
    }
}

#[test]
fn latent_projections_surround_only_the_routed_experts() {
    const WIDE: usize = 2 * HIDDEN;
    let shape = shape().to_builder().hidden(WIDE).latent(HIDDEN).build().unwrap();
    let mut tensors = block_weights(WIDE);
    tensors.extend([
        ("latent_down.weight".into(), filled(&[HIDDEN, WIDE], &[2.0 / WIDE as f32; HIDDEN])),
        ("latent_up.weight".into(), filled(&[WIDE, HIDDEN], &[0.5 / HIDDEN as f32; WIDE])),
    ]);
    for device in devices() {
        let fields = format!("{SHARED} latent: {{ weights: Bf16 }}");
        let block = build(&device, &fields, &shape, tensors.clone()).unwrap();
        let mut routed = Tensor::zeros(&device, DType::Bf16, &[2, HIDDEN]).unwrap();
        let out = block.call(&tokens(&device, WIDE)).record_routed(&mut routed).run().unwrap();
        assert_eq!(row_values(&routed), [12.0, 48.0]);
        assert_eq!(row_values(&out), [6.0 + 8.0, 24.0 + 32.0]);
    }
}

#[test]
fn an_fp32_router_and_its_bias_reach_the_logits_with_every_bit() {
    let rng = &mut fastrand::Rng::with_seed(1);
    let mut random =
        |count, size: f32| Vec::from_iter((0..count).map(|_| size * (1.0 + rng.f32())));
    // F16 holds no value as small as the first, nor as large as the second.
    for (precision, size) in [("Bf16", 0.01), ("F16", 1e-9), ("F16", 1e6)] {
        let (router, bias) = (random(EXPERTS * HIDDEN, size), random(EXPERTS, 1.0));
        // The first token is zero, and the second picks out a column.
        let x = Vec::from_iter((0..2 * HIDDEN).map(|index| f32::from(index == HIDDEN + 7)));
        let x = match precision {
            "F16" => {
                Tensor::from_slice(&[2, HIDDEN], &Vec::from_iter(x.into_iter().map(f16::from_f32)))
            }
            _ => {
                Tensor::from_slice(&[2, HIDDEN], &Vec::from_iter(x.into_iter().map(bf16::from_f32)))
            }
        };
        let logits = |device: &Device, bias: &[f32]| {
            let mut tensors = block_weights(HIDDEN);
            tensors.retain(|name, _| name.starts_with("experts."));
            tensors.extend([
                ("router.weight".into(), Tensor::from_slice(&[EXPERTS, HIDDEN], &router).unwrap()),
                ("router.bias".into(), Tensor::from_slice(&[EXPERTS], bias).unwrap()),
            ]);
            let block = Block::builder(block_spec(precision, "router: { bias: true }"), &shape());
            let block = block.max_tokens(2).tensors(tensors).build(device).unwrap();
            let mut logits = Tensor::zeros(device, DType::F32, &[2, EXPERTS]).unwrap();
            let x = x.as_ref().unwrap().to(device).unwrap();
            block.call(&x).record_logits(&mut logits).run().unwrap();
            logits.to_vec::<f32>().unwrap()
        };
        for device in devices() {
            let column = Vec::from_iter(router.chunks(HIDDEN).map(|row| row[7]));
            assert_eq!(
                logits(&device, &[0.0; EXPERTS])[EXPERTS..],
                column,
                "{precision} on {device}"
            );
            assert_eq!(logits(&device, &bias)[..EXPERTS], bias, "{precision} on {device}");
        }
    }
}

#[test]
fn a_blocks_faults_name_the_tensor_or_the_part() {
    for device in devices() {
        let refused = |name: &str, tensor: Tensor, parts: &[&str]| {
            let mut tensors = block_weights(HIDDEN);
            tensors.insert(name.into(), tensor);
            assert_refused(build(&device, SHARED, &shape(), tensors), parts);
        };
        let bytes = Tensor::zeros(&device, DType::U8, &[EXPERTS, HIDDEN]).unwrap();
        refused("router.weight", bytes, &["`router.weight` is U8", "BF16, F16 or F32 [4, 64]"]);
        let nan = filled(&[1, HIDDEN], &[f32::NAN]);
        refused("shared_gate.weight", nan, &["`shared_gate.weight` holds NaN"]);
        let nan = filled(&[EXPERTS, INTERMEDIATE, 2], &[f32::NAN; EXPERTS]);
        refused("experts.up.scale", nan, &["the block's `experts`", "`up.scale`"]);

        let odd = shape().to_builder().shared(40).build().unwrap();
        let built = build(&device, SHARED, &odd, block_weights(HIDDEN));
        assert_refused(built, &["the block's `shared`", "is 40", "multiple of 16"]);

        let block = build(&device, SHARED, &shape(), block_weights(HIDDEN)).unwrap();
        let x = tokens(&device, HIDDEN);
        let overlapping = block.call(&x).record_routed(&mut x.clone()).run();
        assert_refused(overlapping, &["`routed` overlaps `x`"]);
        let narrow = block.call(&x).record_logits(&mut x.clone()).run();
        assert_refused(narrow, &["`recorded logits` is BF16 [2, 64], but must be F32 [2, 4]"]);
    }
}

#[test]
fn a_linear_multiplies_by_its_one_matrix() {
    let spec = declared("pub linear Head { weights: Bf16 as Bf16, bias: true, output: F32 }");
    let gains = Vec::from_iter((0..24).map(|row| row as f32));
    let tensors = [("weight", filled(&[24, HIDDEN], &gains)), ("bias", filled(&[24], &[0.5; 24]))];
    for device in devices() {
        let linear = Linear::builder(spec.clone(), &Shape::linear(HIDDEN, 24).unwrap());
        let linear = linear.max_tokens(2).tensors(tensors.clone()).build(&device).unwrap();
        let out = linear.call(&tokens(&device, HIDDEN)).run().unwrap();
        let row = |value: f32| gains.iter().map(move |gain| gain * value * HIDDEN as f32 + 0.5);
        assert_eq!(out.shape(), [2, 24]);
        assert_eq!(out.to_vec::<f32>().unwrap(), Vec::from_iter(row(1.0).chain(row(2.0))));
    }
}

#[test]
fn a_declaration_is_built_only_as_what_it_is() {
    let (cpu, linear) = (Device::cpu(), declared("pub linear Head { weights: NvFp4 as Bf16 }"));
    let built = Layer::builder(block_spec("Bf16", ""), &shape()).build(&cpu);
    assert_refused(built, &["`Whole` is a block, not a layer; build it with `Block::builder`"]);
    let built = Block::builder(linear, &shape()).build(&cpu);
    assert_refused(built, &["`Head` is a linear, not a block; build it with `Linear::builder`"]);
    let built = Linear::builder(spec(""), &shape()).build(&cpu);
    assert_refused(built, &["`Square` is a layer, not a linear; build it with `Layer::builder`"]);
}
