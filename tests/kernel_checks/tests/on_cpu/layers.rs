//! Whole calls against the oracle.

use nibble_moe_codegen::{
    Arch, DType,
    spec::{Definition, Fp8Weights, Kind, Knobs, Scheduler, Tile},
};
use nibble_moe_kernels_generated::VARIANTS;
use nibble_moe_tools::verify::Batch;

use crate::{
    MAIN_LOOPS, SEEDS,
    layer::{Layer, Route},
    sizes, spec,
};

const FROM_IDS: [Route; 3] = [Route::TopK; 3];
const FROM_LOGITS: [Route; 3] =
    [Route::Logits(DType::F32), Route::Logits(DType::Bf16), Route::Logits(DType::F16)];

/// Checks a call in every order, and that a kernel with `kernel` in its name took part.
pub fn check(layer: &mut Layer, batch: &Batch, routes: [Route; 3], kernel: &str) {
    for (seed, route) in SEEDS.into_iter().zip(routes) {
        let names = layer.check(batch, route, seed).unwrap_or_else(|problem| {
            panic!("{}, {} tokens, {route:?}, seed {seed}: {problem}", layer.arch, batch.tokens)
        });
        assert!(names.iter().any(|name| name.contains(kernel)), "no `{kernel}` in {names:?}");
    }
}

/// Both matrices have five units of columns or three, the last half empty, so first stages are
/// short. They have five slabs of rows or three, so last row tiles are short too.
fn check_shipped_variants(arch: Arch, tiled: &[(usize, &str)]) {
    let knobs = Knobs { scheduler: Some(Scheduler::PerSlot), ..Knobs::default() };
    let per_slot = [Tile { arch: None, batch: 1..=2, gemm: None, knobs }];
    for (variant, &(tokens, tile)) in VARIANTS.iter().zip(tiled.iter().cycle()) {
        println!("{}", variant.folder);
        let spec = variant.spec();
        let definition = Definition::of(&spec);
        let groups = definition.routing().map(|routing| routing.groups);
        // Its loops have tiles of their own.
        let tile = if definition.has(Fp8Weights::Codes) { "_w8_fp8" } else { tile };
        let (routes, shape, tile) = match (definition.kind(), groups) {
            (Kind::Linear, _) => ([Route::None; 3], [288, 1160, 1, 1], "linear"),
            (_, Some(Some(_))) => (FROM_LOGITS, [288, 160, 16, 4], tile),
            (_, Some(None)) => (FROM_LOGITS, [288, 160, 12, 3], tile),
            (_, None) => (FROM_IDS, [288, 160, 12, 3], tile),
        };
        let mut layer = Layer::new(&spec, &sizes(shape).build().unwrap(), &per_slot);
        layer.arch = arch;
        let is_declared = definition.tiling().iter().any(|tile| tile.arch == Some(arch));
        let smallest = if is_declared { "128x8x256" } else { "per_slot" };
        for (tokens, kernel) in [(tokens, tile), (2, smallest)] {
            let batch = layer.batch(tokens);
            check(&mut layer, &batch, routes, kernel);
        }
    }
}

/// With four experts per choice, these token counts reach each tile size of the heuristic.
#[test]
fn shipped_variants_on_wgmma() {
    let tiled = [(37, "128x32x"), (150, "256x64x"), (401, "256x144x"), (700, "128x224x")];
    check_shipped_variants(Arch::Sm90a, &tiled);
}

#[test]
fn shipped_variants_on_mma_sync() {
    check_shipped_variants(Arch::Sm120, &[(37, "128x32x"), (401, "256x64x")]);
}

/// The sort of 800 tokens takes each block two rounds, and lists tiles for each GEMM apart.
#[test]
fn a_local_range_with_ids_that_are_invalid_or_repeated() {
    let spec = spec(
        "weights: MxInt4 as Bf16, gate_up: UpFirst, bias: true, epilogue: SwiGlu,
         tiling: [
             Tile { batch: 1..=5, scheduler: PerSlot, tile_rows: 16 },
             Tile { batch: 6.., gemm: GateUp, tile_rows: 64, tile_tokens: 24, scheduler: PerTile },
             Tile { batch: 6.., gemm: Down, tile_rows: 192, tile_tokens: 80, warps: 12, stages: 2 },
         ]",
    );
    let shape = sizes([224, 96, 16, 4]).local_experts(5..11).build().unwrap();
    let mut layer = Layer::new(&spec, &shape, &[]);
    let [hopper, portable] = MAIN_LOOPS;
    for (arch, tokens, kernel) in [
        (hopper, 800, "nibble_sort"),
        (portable, 800, "nibble_sort"),
        (hopper, 64, "per_tile_sorting"),
        (hopper, 5, "per_slot_16"),
    ] {
        layer.arch = arch;
        let mut batch = layer.batch(tokens);
        batch.ids[..12].copy_from_slice(&[-1, 7, 16, i32::MIN, 6, 6, 6, 10, 0, 4, 11, 15]);
        for slot in [0, 2, 3, 8, 9, 10, 11] {
            batch.weights[slot] = f32::NAN;
        }
        check(&mut layer, &batch, FROM_IDS, kernel);
    }
}

/// A thread of the GEMMs' own sort has two experts and two slots, and one expert has every token.
#[test]
fn the_gemms_sort_up_to_64_tokens_themselves() {
    let spec = spec(
        "weights: MxFp4 as Bf16, epilogue: SwiGlu,
         tiling: [Tile { gemm: GateUp, tile_rows: 64, tile_tokens: 8, warps: 4, stages: 2 }]",
    );
    let mut layer = Layer::new(&spec, &sizes([64, 32, 301, 5]).build().unwrap(), &[]);
    let [hopper, portable] = MAIN_LOOPS;
    for (arch, tokens) in [(hopper, 64), (portable, 57), (hopper, 65)] {
        layer.arch = arch;
        let mut batch = layer.batch(tokens);
        batch.ids.iter_mut().for_each(|id| *id = *id / 13 * 13);
        batch.ids.iter_mut().skip(2).step_by(5).for_each(|id| *id = 300);
        let names = layer.check(&batch, Route::TopK, 1).unwrap();
        assert_eq!(names.len(), if tokens > 64 { 4 } else { 3 }, "{names:?}");
    }
}

/// Rings wrap within a tile, weights are prefetched, and many experts get no token.
#[test]
fn long_rows_and_grouped_routing() {
    let spec = spec(
        "weights: MxInt4 { scale: Bf16 per 128 } as Bf16, scales: Swizzled8x4, epilogue: SwiGlu,
         routing: DeepSeekV3 { scale: 2.5, groups: { count: 5, keep: 2, best: 2 } },
         tiling: [Tile { batch: 1..=1, scheduler: PerSlot, stages: 3 }]",
    );
    let mut layer = Layer::new(&spec, &sizes([1152, 128, 40, 3]).build().unwrap(), &[]);
    for (arch, tokens, kernel) in [
        (Arch::Sm90a, 7, "128x32x256"),
        (Arch::Sm80, 7, "128x32x128"),
        (Arch::Sm90a, 1, "per_slot"),
    ] {
        layer.arch = arch;
        let batch = layer.batch(tokens);
        check(&mut layer, &batch, FROM_LOGITS, kernel);
    }
}

#[test]
fn the_smallest_layer_with_more_slots_than_the_sum_loads_at_once() {
    let spec = spec(
        "weights: NvFp4 { global: Divisor } as Bf16, epilogue: SwiGlu, routing: SoftmaxTopK,
         tiling: [Tile { batch: 1..=1, scheduler: PerSlot }]",
    );
    let mut layer = Layer::new(&spec, &sizes([32, 32, 70, 11]).build().unwrap(), &[]);
    for (tokens, kernel) in [(19, "sum"), (1, "per_slot")] {
        let batch = layer.batch(tokens);
        check(&mut layer, &batch, FROM_LOGITS, kernel);
    }
}
