//! FP8 weights under FP8 activations, whose codes are multiplied as they are.

use nibble_moe_codegen::{
    Arch, Shape, Spec,
    spec::{Body, Definition},
};
use nibble_moe_tools::verify::{Kind, synthetic_tensors};

use crate::{
    MAIN_LOOPS, SEEDS,
    activations::{TILING, mistaken},
    declared,
    layer::{Layer, Output, Route},
    layers::check,
    sizes, spec,
    w4a8::edit,
};

/// The first GEMM's rows end within a group, its stages hold two groups, and the first is short. One
/// warp of the second GEMM loads several tokens' scales.
#[test]
fn w8a8_multiplies_the_codes_on_both_main_loops() {
    for (fields, first_tile) in [
        ("Fp8Block as Bf16, activations: Fp8 { per: 128 }", "tile_tokens: 8, tile_k: 256"),
        (
            "Fp8Block { scale: Ue8m0 per 128 } as F16, activations: Fp8 { per: 128 }",
            "tile_tokens: 104",
        ),
        (
            "Fp8Block { scale: Bf16 per Row } as Bf16, activations: Fp8 { per: Row }",
            "tile_tokens: 24",
        ),
        ("Fp8 as F16, activations: Fp8 { per: Layer }", "tile_tokens: 72"),
    ] {
        let tiling = TILING
            .replace("tile_tokens: 24", first_tile)
            .replace("128, tile_tokens: 16", "128, tile_tokens: 48");
        let spec = spec(&format!(
            "weights: {fields}, epilogue: SwiGlu, bias: true, routing: Llama4, {tiling}"
        ));
        let hidden = if fields.contains("Ue8m0") { 256 } else { 336 };
        let shape = sizes([hidden, 256, 3, 2]).local_experts(1..3).build().unwrap();
        let mut layer = Layer::new(&spec, &shape, &[]);
        let tiled = MAIN_LOOPS.map(|arch| (arch, 160, "_fp8"));
        for (arch, tokens, kernel) in [(Arch::Sm90a, 2, "per_slot")].into_iter().chain(tiled) {
            layer.arch = arch;
            let batch = layer.batch(tokens.min(20)).resized(tokens);
            check(&mut layer, &batch, [Route::TopK; 3], kernel);
        }
    }
}

#[test]
fn the_bound_catches_mistakes_in_the_scales_of_w8a8() {
    let spec =
        spec(&format!("weights: Fp8Block as Bf16, activations: Fp8, epilogue: SwiGlu, {TILING}"));
    let mut layer = Layer::new(&spec, &sizes([256, 256, 2, 1]).build().unwrap(), &[]);
    let batch = layer.batch(9);
    for (kernel, right, wrong) in [
        ("gate_up", "row_scale(slab, i % 4 / 2)", "row_scale(slab, 0)"),
        ("gate_up", "+ 1 + first_unit / GROUP_UNITS", "+ 1"),
        ("down", "token_scales[i % 2]", "token_scales[0]"),
        ("intermediate", "(first + i) = own.scale;", "(first + i) = own.scale * 1.02f;"),
    ] {
        let source = mistaken(kernel, right, wrong);
        let outcome = layer.check_sources(&batch, Route::TopK, SEEDS[0], &source);
        assert!(outcome.is_err_and(|report| report.contains("wrong output")), "{wrong}");
    }
}

/// One, two and four warpgroups share a group, and slabs do and do not share their scales.
#[test]
fn tiles_of_whole_groups_quantize_their_own_results() {
    let per_128 = "activations: Fp8 { per: 128 }";
    for (fields, tile, intermediate) in [
        (format!("Fp8Block as Bf16, {per_128}, epilogue: SwiGlu"), "256, tile_tokens: 96", 256),
        (
            format!("Fp8Block as F16, {per_128}, epilogue: SwiGlu, gate_up: GateFirst"),
            "256, tile_tokens: 32",
            240,
        ),
        (
            format!("Fp8Block {{ scale: F32 per [64, 128] }} as Bf16, {per_128}, epilogue: Relu2"),
            "256, tile_tokens: 24",
            384,
        ),
        (
            "Fp8 as Bf16, activations: Fp8 { per: Layer }, epilogue: SwiGlu".into(),
            "256, tile_tokens: 16, warps: 16",
            128,
        ),
    ] {
        let spec = spec(&format!("weights: {fields}, tiling: [Tile {{ tile_rows: {tile} }}]"));
        let shape = sizes([256, intermediate, 3, 2]).local_experts(1..3).build().unwrap();
        let mut layer = Layer::new(&spec, &shape, &[]);
        for (tokens, launches) in [(11, 4), (130, 4 + usize::from(tile.contains("96")))] {
            let mut batch = layer.batch(tokens.min(20)).resized(tokens);
            batch.ids[..2].fill(-1);
            batch.x[0] = half::bf16::NAN;
            let names = layer.check(&batch, Route::TopK, SEEDS[tokens % 2]).unwrap();
            assert_eq!(names.len(), launches, "{names:?}");
            assert_eq!(names[1].ends_with("_fp8_sorting"), tokens <= 64, "{names:?}");
        }
    }
}

/// A whole unit of each product's columns is padding, on the FP8 loops and on Ampere's.
#[test]
fn widths_are_padded_to_whole_groups() {
    for per in ["128", "Row"] {
        let spec = spec(&format!(
            "weights: Fp8Block as Bf16, activations: Fp8 {{ per: {per} }}, epilogue: SwiGlu, bias: true"
        ));
        let mut layer = Layer::new(&spec, &sizes([192, 64, 3, 2]).build().unwrap(), &[]);
        let tiled = MAIN_LOOPS.map(|arch| (arch, 9, "_fp8"));
        let others = [(Arch::Sm90a, 1, "per_slot"), (Arch::Sm80, 9, "quantize_panels")];
        for (arch, tokens, kernel) in others.into_iter().chain(tiled) {
            layer.arch = arch;
            let batch = layer.batch(tokens);
            check(&mut layer, &batch, [Route::TopK; 3], kernel);
        }
    }
}

#[test]
fn mistakes_in_quantizing_results_are_caught() {
    let spec = spec("weights: Fp8Block as Bf16, activations: Fp8, epilogue: SwiGlu");
    let mut layer = Layer::new(&spec, &sizes([128, 256, 2, 1]).build().unwrap(), &[]);
    let batch = layer.batch(9);
    for (right, wrong) in [
        ("ALL_LANES, magnitudes, 16)", "ALL_LANES, magnitudes, 8)"),
        ("sync_team();\n#pragma unroll 1", "\n#pragma unroll 1"),
        ("ROW_BYTES), own.scale);", "ROW_BYTES), own.scale * 1.02f);"),
    ] {
        let source = mistaken("gate_up", right, wrong);
        let outcome = layer.check_sources(&batch, Route::TopK, SEEDS[0], &source);
        assert!(outcome.is_err_and(|report| report.contains("wrong output")), "{wrong}");
    }
}

/// Blocks of a group lie up to 2^20 apart, and the one with the largest scale may hold only zeros.
#[test]
fn mxfp8_weights_take_one_scale_for_each_group() {
    let spec = spec(&format!(
        "weights: MxFp8 as Bf16, activations: MxFp8, epilogue: SwiGlu, bias: true, {TILING}"
    ));
    let shape = sizes([288, 160, 3, 2]).build().unwrap();
    let mut tensors = synthetic_tensors(&spec, &shape, Kind::Varied, 1).unwrap();
    let is_empty = |block: usize| block.is_multiple_of(7);
    let scale = |at, old: u8| if is_empty(at) { 150 } else { old - (at * at % 21) as u8 };
    edit(&mut tensors, "down.scale", scale);
    edit(&mut tensors, "down.weight", |at, old| if is_empty(at / 32) { old & 0x80 } else { old });
    let mut layer = Layer::of_tensors(&spec, &shape, &[], &tensors);
    let tiled = MAIN_LOOPS.map(|arch| (arch, 20, "_w8_fp8"));
    for (arch, tokens, kernel) in [(Arch::Sm90a, 2, "per_slot")].into_iter().chain(tiled) {
        layer.arch = arch;
        let batch = layer.batch(tokens);
        check(&mut layer, &batch, [Route::TopK; 3], kernel);
    }
}

/// The linear's last slab is partial and has no partner. The expert's results are scaled and gated.
#[test]
fn linears_and_shared_experts_multiply_in_fp8() {
    for (fields, rows) in [
        ("Fp8Block as Bf16, activations: Fp8 { per: 128 }", 256),
        ("Fp8Block { scale: F32 per Row } as F16, activations: Fp8 { per: Row }", 128),
    ] {
        let fields = format!(
            "weights: {fields}, bias: true, tiling: [Tile {{ tile_rows: {rows}, tile_tokens: 48 }}]"
        );
        let linear = declared(&format!("pub linear Tested {{ {fields} }}"));
        let routed = Definition::of(&spec(&format!("{fields}, epilogue: SwiGlu"))).clone();
        let body = Body::Dense { mlp: routed.mlp().unwrap().clone(), scale: 0.3 };
        for (spec, shape, route) in [
            (linear, Shape::linear(336, 136).unwrap(), Route::None),
            (
                Spec::from(Definition { body, ..routed }),
                sizes([208, 192, 1, 1]).build().unwrap(),
                Route::Gate,
            ),
        ] {
            let mut layer = Layer::new(&spec, &shape, &[]);
            for (arch, output) in
                MAIN_LOOPS.into_iter().zip([Output::Accumulate, Output::Overwrite])
            {
                (layer.arch, layer.output) = (arch, output);
                let batch = layer.batch(20).resized(70);
                check(&mut layer, &batch, [route; 3], "_w8_fp8");
            }
        }
    }
}
