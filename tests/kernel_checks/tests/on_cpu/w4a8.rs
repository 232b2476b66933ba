//! 4-bit weights under FP8 activations: MXFP4's as they are, and others rounded to E4M3.

use std::collections::BTreeMap;

use nibble_moe_codegen::{Arch, ScaleLayout};
use nibble_moe_runtime::Tensor;
use nibble_moe_tools::verify::{Kind, synthetic_tensors};

use crate::{
    MAIN_LOOPS, SEEDS,
    activations::{TILING, check_chains, mistaken},
    layer::{Layer, Route},
    layers::check,
    sizes, spec,
    values::bytes_of,
};

/// Replaces each byte of a tensor, given its place and its old value.
pub fn edit(tensors: &mut BTreeMap<String, Tensor>, name: &str, new: impl Fn(usize, u8) -> u8) {
    let old = tensors.get_mut(name).unwrap();
    let bytes = Vec::from_iter((0..).zip(bytes_of(old)).map(|(at, it)| new(at, it)));
    *old = Tensor::from_bytes(old.dtype(), old.shape(), bytes).unwrap();
}

pub const W4A8: &str = "weights: MxFp4 as Bf16, bias: true, activations: MxFp8";

/// Odd counts of units that end in half a unit, and an input that is too long to hold in registers.
#[test]
fn w4a8_multiplies_in_fp8_on_hopper_alone() {
    for (rest, widths, input) in [
        ("epilogue: SwiGlu, routing: Llama4", [288, 160], None),
        ("epilogue: Relu2, output: F32", [4128, 64], Some(ScaleLayout::Swizzled8x4)),
    ] {
        let layer_with = |tile_tokens| {
            let tiling = TILING.replace("Down, tile_rows: 128", "Down, tile_rows: 256");
            let spec = spec(&format!("{W4A8}, {rest}, {}", tiling.replace("24", tile_tokens)));
            let shape = sizes([widths[0], widths[1], 3, 2]).build().unwrap();
            let mut layer = Layer::new(&spec, &shape, &[]);
            layer.quantized_input = input;
            layer
        };
        for (tile_tokens, kernel) in [("24", "quantizing_sort_fp8"), ("72", "quantize_input_fp8")] {
            let mut layer = layer_with(tile_tokens);
            let mut batch = layer.batch(45);
            batch.ids[..2].fill(-1);
            check(&mut layer, &batch, [Route::TopK; 3], kernel);
        }
        check_chains(&mut layer_with("24"), &MAIN_LOOPS[1..]);
    }
}

/// Rows far apart in size are no obstacle, and nor is any scale on a block of zeros.
#[test]
fn scales_too_far_apart_within_a_row_take_the_16_bit_path() {
    let (spec, shape) =
        (spec(&format!("{W4A8}, epilogue: SwiGlu, {TILING}")), sizes([64, 96, 3, 2]));
    let shape = shape.build().unwrap();
    for (spread, in_fp8) in [(11, true), (12, false)] {
        let mut tensors = synthetic_tensors(&spec, &shape, Kind::Varied, 1).unwrap();
        let top = |row: usize| 140 - (row % 40) as u8;
        edit(&mut tensors, "down.scale", |at, _| {
            [top(at / 3), top(at / 3) - spread, 60 + at as u8 % 100][at % 3]
        });
        // In every other row the first block is nearly empty, so that errors in the second show.
        edit(&mut tensors, "down.weight", |at, old| match at % 48 {
            0 => 0x11,
            1..16 if at / 48 % 2 == 0 => 0,
            1..32 => old,
            _ => 0x80,
        });
        let mut layer = Layer::of_tensors(&spec, &shape, &[], &tensors);
        for seed in SEEDS {
            let names = layer.check(&layer.batch(20), Route::TopK, seed).unwrap();
            assert_eq!(names.iter().any(|name| name.ends_with("_fp8")), in_fp8, "{names:?}");
        }
    }
}

#[test]
fn mistakes_on_the_fp8_path_are_caught() {
    let spec = spec(&format!("{W4A8}, epilogue: SwiGlu, {TILING}"));
    let mut layer = Layer::new(&spec, &sizes([1056, 288, 3, 2]).build().unwrap(), &[]);
    let batch = layer.batch(20);
    layer.check(&batch, Route::TopK, SEEDS[0]).unwrap();
    for (kernel, right, wrong) in [
        ("down", "0x14100C08", "0x13100C08"),
        ("down", "SHORTFALL = 0x1p-6f", "SHORTFALL = 0x1.08p-6f"),
        ("gate_up", "0x4443 - block", "0x4442 + block"),
        ("gate_up", "load_produced(call.token_of_row + row), call.tokens", "row, call.tokens"),
        ("sort", "sync_threads<THREADS>(1 + team);", ""),
        ("fp8_intermediate", "0x7362 : 0x5140", "0x7362 : 0x1504"),
    ] {
        let source = mistaken(kernel, right, wrong);
        let outcome = layer.check_sources(&batch, Route::TopK, SEEDS[0], &source);
        assert!(outcome.is_err_and(|report| report.contains("wrong output")), "{wrong}");
    }
}

#[test]
fn mxfp4_takes_fp32_scales_for_its_rows_too() {
    let fields = W4A8.replace("MxFp8", "Fp8 { per: Row }");
    let spec = spec(&format!("{fields}, epilogue: SwiGlu, {TILING}"));
    let mut layer = Layer::new(&spec, &sizes([288, 160, 3, 2]).build().unwrap(), &[]);
    let batch = layer.batch(20);
    check(&mut layer, &batch, [Route::TopK; 3], "_w8_fp8");
}

/// The rows of the second matrix lie up to 2^19 apart, so that weights become subnormal, and zero.
/// Some have negative scales, or scales of zero.
#[test]
fn other_weights_are_rounded_alike_on_every_main_loop() {
    type Scale = fn(usize, u8) -> u8;
    let of_16_bits: Scale =
        |at, old| [old, (0x3C - at / 24 % 10) as u8 | (at as u8 & 4) << 5][at % 2];
    let of_e4m3: Scale = |at, _| [(at / 4 % 0x50) as u8, 0x80 | (at % 0x50) as u8][at / 320 % 2];
    for (weights, scale) in [
        ("MxInt4 as Bf16", of_16_bits),
        ("NvFp4 as Bf16", of_e4m3),
        ("MxInt4 { element: Uint4, scale: F16 per 64 } as F16", |at, old| {
            [old, 0x2C - (at / 2 % 45) as u8][at % 2]
        }),
        ("MxFp4 as F16", |at, _| 124 - (at / 2 % 20) as u8),
    ] {
        let spec = spec(&format!(
            "weights: {weights}, activations: Fp8 {{ per: Row }}, epilogue: SwiGlu, {TILING}"
        ));
        let shape = sizes([320, 64, 3, 1]).build().unwrap();
        let mut tensors = synthetic_tensors(&spec, &shape, Kind::Varied, 1).unwrap();
        edit(&mut tensors, "down.scale", scale);
        let mut layer = Layer::of_tensors(&spec, &shape, &[], &tensors);
        for (arch, tokens, kernel) in
            [(Arch::Sm90a, 3, "per_slot"), (Arch::Sm90a, 20, "_w8_fp8"), (Arch::Sm80, 20, "128x24")]
        {
            layer.arch = arch;
            let batch = layer.batch(tokens);
            check(&mut layer, &batch, [Route::TopK; 3], kernel);
        }
    }
}

#[test]
fn mistakes_in_rounding_weights_are_caught() {
    let fields = "weights: NvFp4 as Bf16, activations: Fp8 { per: Row }, epilogue: SwiGlu";
    let spec = spec(&format!("{fields}, {TILING}"));
    let mut layer = Layer::new(&spec, &sizes([288, 96, 3, 2]).build().unwrap(), &[]);
    for (tokens, right, wrong) in [
        (20, "front * sixteen + 0x00800080", "front * sixteen + 0x00700070"),
        (20, "permute_bytes(front, back, 0x7351)", "permute_bytes(front, back, 0x7531)"),
        (3, "(weights + 0x00080008) & 0xFFF0FFF0", "weights"),
    ] {
        let batch = layer.batch(tokens);
        layer.check(&batch, Route::TopK, SEEDS[0]).unwrap();
        let source = mistaken("down", right, wrong);
        let outcome = layer.check_sources(&batch, Route::TopK, SEEDS[0], &source);
        assert!(outcome.is_err_and(|report| report.contains("wrong output")), "{wrong}");
    }
}
