//! Replacing weights under a captured graph.

use std::ops::Range;

use nibble_moe_codegen::DType;
use nibble_moe_runtime::{Block, Device, Layer, Route, Tensor};

use crate::support::*;

/// Some experts' tensors, with their results multiplied by `factor`.
fn experts(prefix: &str, ids: Range<usize>, factor: f32) -> Tensors {
    let gains = [1.0, 2.0, 3.0, 4.0].map(|gain| factor * gain / INTERMEDIATE as f32);
    let scaled = ("down.scale", filled(&[EXPERTS, HIDDEN, INTERMEDIATE / 32], &gains));
    let tensors = weights().into_iter().chain([scaled]);
    tensors.map(|(name, it)| (format!("{prefix}{name}"), it.rows(ids.clone()).unwrap())).collect()
}

#[test]
fn one_graph_follows_weights_a_then_b_then_a() {
    // So far apart that B's scales would be refused beside what is left of A's.
    let (a, b) = (2f32.powi(60), 2f32.powi(-50));
    for device in devices() {
        let layer = builder().tensors(experts("", 0..EXPERTS, a)).build(&device).unwrap();
        let (mut setup, stream) = (Setup::of(layer), device.stream().unwrap());
        let graph = stream.capture(|stream| setup.launch(stream)).unwrap();
        graph.launch(&stream).unwrap();
        assert_eq!(row_values(&setup.out), EXPECTED.map(|value| value * a));
        for factor in [b, a] {
            setup.layer.replace_weights(experts("", 0..EXPERTS, factor)).unwrap();
            graph.launch(&stream).unwrap();
            assert_eq!(row_values(&setup.out), EXPECTED.map(|value| value * factor));
        }
    }
}

#[test]
fn only_the_named_experts_change() {
    let shape = shape().to_builder().local_experts(1..EXPERTS).build().unwrap();
    for device in devices() {
        let layer = Layer::builder(spec("routing: DeepSeekV3"), &shape).max_tokens(MAX_TOKENS);
        let bias = Tensor::from_slice(&[EXPERTS], &[0.0, 0.0, 1.0, 1.0f32]).unwrap();
        let layer = layer.tensors(experts("", 1..EXPERTS, 1.0)).tensors([("routing.bias", bias)]);
        let mut setup = Setup::of(layer.build(&device).unwrap());
        assert_eq!(setup.run().unwrap(), [2.0, 24.0]);
        setup.layer.replace_experts(2..3, experts("", 2..3, 4.0)).unwrap();
        assert_eq!(setup.run().unwrap(), [2.0, 96.0]);
        let on_device = experts("", 3..4, 2.0).into_iter();
        let on_device = on_device.map(|(name, tensor)| (name, tensor.to(&device).unwrap()));
        setup.layer.replace_experts(3..4, on_device).unwrap();
        assert_eq!(setup.run().unwrap(), [4.0, 96.0]);

        // The selection bias still chooses experts 2 and 3.
        let logits = Tensor::zeros(&device, DType::F32, &[2, EXPERTS]).unwrap();
        let out = setup.layer.call(&setup.x, Route::logits(&logits)).run().unwrap();
        assert_eq!(row_values(&out), [10.0, 40.0]);
    }
}

#[test]
fn some_experts_get_new_global_scales_and_parameters() {
    let spec = declared(
        "epilogue Scaled(gate, up; gain) { gain * gate * up }
         pub layer Fused {
             weights: MxInt4 { global: Multiplier } as Bf16,
             gate_up: GateFirst,
             epilogue: Scaled { gain: PerExpert },
         }",
    );
    let tensors = |ids: Range<usize>, global_scale: &[f32], gain: f32| {
        let (count, rows) = (ids.len(), 2 * INTERMEDIATE);
        let floats = |values: &[f32]| {
            let shape = &[count, 2][..values.len()];
            Tensor::from_slice(shape, &values.repeat(count)).unwrap()
        };
        let ones = vec![0x11u8; count * rows * HIDDEN / 2];
        let mut tensors = experts("", ids, 1.0);
        tensors.retain(|name, _| name.starts_with("down."));
        tensors.extend([
            (
                "gate_up.weight".into(),
                Tensor::from_slice(&[count, rows, HIDDEN / 2], &ones).unwrap(),
            ),
            ("gate_up.scale".into(), filled(&[count, rows, 2], &vec![1.0 / HIDDEN as f32; count])),
            ("gate_up.global_scale".into(), floats(global_scale)),
            ("down.global_scale".into(), floats(&[1.0])),
            ("epilogue.gain".into(), floats(&[gain])),
        ]);
        tensors
    };
    for device in devices() {
        let layer = Layer::builder(spec.clone(), &shape()).max_tokens(MAX_TOKENS);
        let layer = layer.tensors(tensors(0..EXPERTS, &[1.0], 1.0)).build(&device).unwrap();
        let mut setup = Setup::of(layer);
        assert_eq!(setup.run().unwrap(), EXPECTED);
        setup.layer.replace_experts(2..4, tensors(2..4, &[2.0, 8.0], 0.25)).unwrap();
        assert_eq!(setup.run().unwrap(), [1.0 + 2.0 * 4.0, 24.0 * 4.0]);
    }
}

#[test]
fn refused_weights_leave_the_old_ones_whole() {
    for device in devices() {
        let mut setup = Setup::new(&device);
        // The first matrix is sound, and differs from the old one.
        let mut broken = experts("", 0..EXPERTS, f32::NAN);
        broken.insert("up.scale".into(), filled(&[EXPERTS, INTERMEDIATE, 2], &[1.0; EXPERTS]));
        let layer = &setup.layer;
        assert_refused(layer.replace_weights(broken), &["`down.scale`"]);
        assert_refused(layer.replace_experts(2..4, experts("", 2..4, f32::NAN)), &["`down.scale`"]);
        let too_many = layer.replace_experts(2..3, experts("", 2..4, 2.0));
        assert_refused(too_many, &["`up.weight` is U8 [2, 32, 32], but must be U8 [1, 32, 32]"]);
        let absent = layer.replace_experts(3..5, experts("", 2..4, 2.0));
        assert_refused(absent, &["`ids` is 3..5", "0..4"]);
        assert_eq!(setup.run().unwrap(), EXPECTED);
        setup.layer.replace_weights(experts("", 0..EXPERTS, 2.0)).unwrap();
        assert_eq!(setup.run().unwrap(), EXPECTED.map(|value| 2.0 * value));
    }
}

#[test]
fn a_block_replaces_all_its_parts_or_none() {
    // It takes two BF16 terms, and only the second prefers experts 0 and 2 to the others.
    let fine = [1.0 + 1.0 / 512.0, 1.0, 1.0 + 1.0 / 512.0, 1.0f32].map(|value| [value; HIDDEN]);
    let with_router = |values: &[f32]| {
        let mut tensors = block_weights(HIDDEN);
        tensors.insert(
            "router.weight".into(),
            Tensor::from_slice(&[EXPERTS, HIDDEN], values).unwrap(),
        );
        tensors
    };
    let build = |device: &Device, tensors: Tensors| {
        let block = Block::builder(block_spec("Bf16", SHARED), &shape()).max_tokens(MAX_TOKENS);
        block.tensors(tensors).build(device).unwrap()
    };
    for device in devices() {
        let block = build(&device, with_router(&fine.concat()));
        let Setup { x, mut out, .. } = Setup::new(&device);
        let (mut workspace, stream) = (block.workspace().unwrap(), device.stream().unwrap());
        let graph =
            stream.capture(|it| block.call(&x).launch(&mut out, &mut workspace, it)).unwrap();
        let replay = || graph.launch(&stream).map(|()| row_values(&out)).unwrap();
        assert_eq!(replay(), [10.0, 40.0]);

        // The shared expert is packed last.
        let mut broken = block_weights(HIDDEN);
        broken.extend(experts("experts.", 0..EXPERTS, 2.0));
        let nan = filled(&[HIDDEN, INTERMEDIATE], &[f32::NAN; HIDDEN]);
        broken.insert("shared.down.weight".into(), nan);
        assert_refused(block.replace_weights(broken), &["the block's `shared`", "`down.weight`"]);
        assert_eq!(replay(), [10.0, 40.0]);

        block.replace_weights(block_weights(HIDDEN)).unwrap();
        assert_eq!(replay(), [11.0, 44.0]);
        block.replace_experts(1..2, experts("experts.", 1..2, 4.0)).unwrap();
        assert_eq!(replay(), [14.0, 56.0]);
        block.replace_weights(with_router(&fine.concat())).unwrap();
        assert_eq!(replay(), [10.0, 40.0]);

        let coarse = build(&device, block_weights(HIDDEN));
        let finer = coarse.replace_weights(with_router(&fine.concat()));
        assert_refused(finer, &["takes 2 terms in BF16", "was built with 1"]);
    }
}
