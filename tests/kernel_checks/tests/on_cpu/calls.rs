//! What a call can be besides routed BF16 experts, on both main loops.

use nibble_moe_codegen::{
    Arch, DType, Shape, Spec,
    spec::{Body, Definition},
};

use crate::{
    MAIN_LOOPS, declared,
    layer::{Layer, Output, Route},
    layers::check,
    sizes, spec,
};

/// One token takes the per-slot kernels, and more take `tile`.
pub fn tiling(tile: &str) -> String {
    format!("tiling: [Tile {{ batch: 1..=1, scheduler: PerSlot }}, Tile {{ batch: 2.., {tile} }}]")
}

/// Checks one token and then `tokens` on each main loop, with each kind of output.
pub fn check_all(
    layer: &mut Layer,
    tokens: usize,
    routes: [Route; 3],
    outputs: [Output; 2],
    tile: &str,
) {
    let tiled = MAIN_LOOPS.map(|arch| (arch, tokens, tile));
    for (arch, tokens, kernel) in [(Arch::Sm90a, 1, "per_slot")].into_iter().chain(tiled) {
        for output in outputs {
            (layer.arch, layer.output) = (arch, output);
            let batch = layer.batch(tokens);
            check(layer, &batch, routes, kernel);
        }
    }
}

#[test]
fn fp32_output_with_weights_on_the_input_and_an_uneven_split_of_k() {
    let spec = spec(&format!(
        "weights: MxFp4 as Bf16, bias: true, epilogue: SwiGlu, output: F32,
         routing: DeepSeekV3 {{ apply_weights: Input }}, {}",
        tiling("tile_rows: 128, tile_tokens: 24, tile_k: 128, split_k: 2")
    ));
    let mut layer = Layer::new(&spec, &sizes([288, 160, 6, 2]).build().unwrap(), &[]);
    let routes = [Route::TopK, Route::Logits(DType::F32), Route::IdsAndLogits];
    check_all(&mut layer, 70, routes, [Output::Overwrite, Output::Unsummed], "_split2");
}

#[test]
fn unsummed_results_of_a_local_range_with_k_split_three_ways() {
    let spec = spec(&format!(
        "weights: NvFp4 as Bf16, epilogue: Relu2, {}",
        tiling("tile_rows: 64, tile_tokens: 16, split_k: 3")
    ));
    let shape = sizes([400, 80, 12, 9]).local_experts(2..9).build().unwrap();
    let outputs = [Output::Overwrite, Output::Unsummed];
    check_all(&mut Layer::new(&spec, &shape, &[]), 30, [Route::TopK; 3], outputs, "_split3");
}

/// 150 tokens are more than one band of tiles, and the last slab has 8 rows, or a part of 8.
#[test]
fn a_linear_overwrites_or_accumulates_in_either_output_type() {
    let f32 = "output: F32,";
    for (output, rows, width) in [("", 256, 264), (f32, 128, 264), ("", 128, 267), (f32, 256, 5)] {
        let spec = declared(&format!(
            "pub linear Tested {{ weights: NvFp4 as Bf16, bias: true, {output} {} }}",
            tiling(&format!("tile_rows: {rows}, tile_tokens: 8"))
        ));
        let mut layer = Layer::new(&spec, &Shape::linear(144, width).unwrap(), &[]);
        let outputs = [Output::Overwrite, Output::Accumulate];
        check_all(&mut layer, 150, [Route::None; 3], outputs, "linear");
    }
}

/// Seven units of columns make a short first stage and uneven shares. The last row tile leaves a
/// warpgroup idle, and the widest tile's inbox lies in its ring.
#[test]
fn a_linear_whose_columns_a_cluster_shares() {
    for (fields, tile, tokens, blocks) in [
        ("NvFp4 as Bf16", "tile_rows: 128, tile_tokens: 96, tile_k: 64, cluster_k: 3", 150, 3),
        (
            "Bf16 as Bf16, output: F32",
            "tile_rows: 64, tile_tokens: 16, split_k: 2, cluster_k: 8",
            5,
            4,
        ),
    ] {
        let text =
            format!("pub linear Tested {{ weights: {fields}, bias: true, {} }}", tiling(tile));
        let mut layer = Layer::new(&declared(&text), &Shape::linear(400, 136).unwrap(), &[]);
        let outputs = [Output::Overwrite, Output::Accumulate];
        check_all(&mut layer, tokens, [Route::None; 3], outputs, &format!("_cluster{blocks}"));
    }
}

/// The rings leave room for all of a tile's results, and for a third. 150 tokens end within a box.
#[test]
fn a_linear_whose_output_a_tensor_map_stores() {
    for (weights, stages) in [("F16 as F16", 2), ("Bf16 as Bf16", 4)] {
        let tile = format!("tile_rows: 256, tile_tokens: 144, tile_k: 64, stages: {stages}");
        let text =
            format!("pub linear Tested {{ weights: {weights}, bias: true, {} }}", tiling(&tile));
        let mut layer = Layer::new(&declared(&text), &Shape::linear(80, 296).unwrap(), &[]);
        for output in [Output::Overwrite, Output::Accumulate] {
            layer.output = output;
            let batch = layer.batch(150);
            check(&mut layer, &batch, [Route::None; 3], "256x144");
        }
    }
}

#[test]
fn a_dense_expert_with_and_without_its_gate() {
    for (more, kernel) in [("48", "128x48"), ("40, tile_k: 64, cluster_k: 2", "_cluster2")] {
        let routed = spec("weights: MxInt4 as Bf16, bias: true, epilogue: SwiGlu");
        let routed = Definition::of(&routed);
        let body = Body::Dense { mlp: routed.mlp().unwrap().clone(), scale: 0.3 };
        let tiles = tiling(&format!("tile_rows: 128, tile_tokens: {more}"));
        let tiled = declared(&format!("pub linear Tiled {{ weights: Bf16 as Bf16, {tiles} }}"));
        let tiles = Definition::of(&tiled).tiling().to_vec();
        let spec = Spec::from(Definition { body, ..routed.clone() }.with_tiling(tiles));
        let mut layer = Layer::new(&spec, &sizes([160, 96, 1, 1]).build().unwrap(), &[]);
        let routes = [Route::None, Route::Gate, Route::Gate];
        check_all(&mut layer, 99, routes, [Output::Overwrite, Output::Accumulate], kernel);
    }
}

/// Three tokens leave one column of four spare, and the long rows outlast their rings.
#[test]
fn one_set_of_blocks_takes_a_small_dense_batch() {
    let tiles = "tiling: [Tile { scheduler: PerSlot, tile_rows: 64 }]";
    let linear =
        declared(&format!("pub linear Tested {{ weights: Bf16 as Bf16, bias: true, {tiles} }}"));
    let routed = spec("weights: MxInt4 as Bf16, bias: true, epilogue: SwiGlu");
    let body = Body::Dense { mlp: Definition::of(&routed).mlp().unwrap().clone(), scale: 0.3 };
    let dense = Definition { body, ..Definition::of(&routed).clone() };
    let dense = Spec::from(dense.with_tiling(Definition::of(&linear).tiling().to_vec()));
    for (spec, shape, route) in [
        (linear, Shape::linear(4112, 27).unwrap(), Route::None),
        (dense, sizes([224, 224, 1, 1]).build().unwrap(), Route::Gate),
    ] {
        let mut layer = Layer::new(&spec, &shape, &[]);
        for (tokens, output) in [(3, Output::Accumulate), (4, Output::Overwrite)] {
            layer.output = output;
            let batch = layer.batch(tokens);
            check(&mut layer, &batch, [route; 3], "_t4");
        }
    }
}
