//! Hadamard rotations, in each kernel that can hold them.

use nibble_moe_codegen::{Arch, Shape};

use crate::{
    MAIN_LOOPS, SEEDS,
    activations::{TILING, check_chains, mistaken},
    declared,
    layer::{Layer, Route},
    layers::check,
    sizes, spec,
};

fn rotations([first, second]: [usize; 2]) -> String {
    let of = |size| if size == 0 { "None".into() } else { format!("Hadamard {{ size: {size} }}") };
    format!("rotation: {}, down: {{ rotation: {} }}", of(first), of(second))
}

/// One, two and four warpgroups share a run. Then a run is longer than a tile.
#[test]
fn the_first_gemm_rotates_the_runs_that_its_tile_holds() {
    for (both, epilogue, rows, [small, large]) in [
        ([32, 16], "SwiGlu", 128, [4, 4]),
        ([0, 64], "SwiGlu", 128, [3, 4]),
        ([128, 256], "Relu2", 256, [4, 4]),
        ([256, 128], "SwiGlu", 128, [5, 5]),
    ] {
        let warps = if both[1] == 256 { 16 } else { 8 };
        let spec = spec(&format!(
            "weights: MxInt4 as Bf16, bias: true, epilogue: {epilogue}, {}, tiling: [
                Tile {{ batch: 1..=2, scheduler: PerSlot }},
                Tile {{ batch: 3.., gemm: GateUp, tile_rows: {rows}, tile_tokens: 16, warps: {warps} }},
             ]",
            rotations(both)
        ));
        let shape = sizes([256, 256, 3, 2]).local_experts(1..3).build().unwrap();
        let mut layer = Layer::new(&spec, &shape, &[]);
        for (arch, tokens, launches) in
            [(Arch::Sm90a, 2, 2), (Arch::Sm90a, 66, large), (Arch::Sm120, 9, small)]
        {
            layer.arch = arch;
            let batch = layer.batch(tokens.min(12)).resized(tokens);
            let names = layer.check(&batch, Route::TopK, SEEDS[tokens % 2]).unwrap();
            assert_eq!(names.len(), launches, "{both:?}: {names:?}");
        }
    }
}

#[test]
fn rotations_come_before_quantizing() {
    for (fields, both, archs) in [
        ("NvFp4 as F16, activations: NvFp4", [16, 32], &MAIN_LOOPS[1..]),
        ("MxInt4 { element: Int3 } as Bf16, activations: Fp8 { per: Row }", [32, 64], &MAIN_LOOPS),
        ("Fp8Block as Bf16, activations: Fp8 { per: 128 }", [0, 64], &MAIN_LOOPS[..1]),
    ] {
        let spec =
            spec(&format!("weights: {fields}, epilogue: SwiGlu, {}, {TILING}", rotations(both)));
        check_chains(&mut Layer::new(&spec, &sizes([288, 192, 3, 2]).build().unwrap(), &[]), archs);
    }
}

#[test]
fn a_linear_rotates_its_input() {
    let text = "pub linear Tested { weights: MxInt4 as F16, rotation: Hadamard { size: 32 } }";
    let mut layer = Layer::new(&declared(text), &Shape::linear(288, 72).unwrap(), &[]);
    for (tokens, kernel) in [(3, "per_slot"), (30, "quantize_input")] {
        let batch = layer.batch(tokens);
        check(&mut layer, &batch, [Route::None; 3], kernel);
    }
}

#[test]
fn mistakes_in_a_rotation_are_caught() {
    let fields = format!("weights: MxInt4 as Bf16, epilogue: SwiGlu, {}", rotations([32, 64]));
    let spec = spec(&format!("{fields}, {TILING}"));
    let mut layer = Layer::new(&spec, &sizes([256, 128, 2, 1]).build().unwrap(), &[]);
    let batch = layer.batch(9);
    layer.check(&batch, Route::TopK, SEEDS[0]).unwrap();
    for (kernel, right, wrong) in [
        ("quantize_input", "0x1.6a09e6p-1f", "0x1.6cp-1f"),
        ("quantize_input", "distance ? -1.0f : 1.0f", "distance ? 1.0f : -1.0f"),
        ("gate_up", "(in_row % ROW_CHUNKS, token(i))", "(in_row % ROW_CHUNKS, 0)"),
        ("gate_up", "fence_async_proxy();\n      sync_team();", "fence_async_proxy();"),
    ] {
        let source = mistaken(kernel, right, wrong);
        let outcomes = SEEDS.map(|seed| layer.check_sources(&batch, Route::TopK, seed, &source));
        assert!(outcomes.iter().any(Result::is_err), "{wrong}");
    }
}
