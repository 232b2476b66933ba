//! The exact text of errors. Refresh with `INSTA_UPDATE=always`.

use crate::{error, headlines};

#[track_caller]
fn the_only(text: &str) -> String {
    assert_eq!(headlines(text).len(), 1, "{}", error(text));
    error(text)
}

/// Each line is parsed alone, and must hold exactly one mistake.
#[track_caller]
fn one_each(lines: &str) -> String {
    lines.trim().lines().map(|line| the_only(line.trim())).collect::<Vec<_>>().join("\n\n")
}

#[test]
fn several_are_reported_together_in_order_and_each_once() {
    let errors = error(
        "pub layer Mine {
    weights: Odd as Bf16,
    epilog: SwiGlu,
    bias: true,
    routing: DeepSeekV3 { scal: 2.5, normalize: True }
    bias: false,
}
format Odd { scale: Bf16 per 32 }
epilogue Twice(up) { upp * upp }
tiling T [
    Tile { batch: 1..=64 },
    Tile { batch: 32.., gemm: Down },
]",
    );
    insta::assert_snapshot!(errors);
}

#[test]
fn lexing() {
    let errors = one_each(
        r#"
        layer L { weights: NvFp4 as Bf16
        layer L { tiling: [Tile {} }
        /* layer L {}
        use "common.moe;
        routing R { score: Softmax, scale: −1.0 }
        routing R { score: Softmax, scale: 1.0f32 }
        # a comment
        "#,
    );
    insta::assert_snapshot!(errors);
}

#[test]
fn items() {
    let errors = one_each(
        r#"
        fromat F { element: Int4, scale: Bf16 per 32 } layer L { weights: F as Bf16, epilogue: Relu2 }
        struct F {} layer L { weights: F as Bf16, epilogue: Relu2 }
        layer { weights: NvFp4 as Bf16, epilogue: Relu2 }
        layer L
        layer type { weights: NvFp4 as Bf16, epilogue: Relu2 }
        layer Größe { weights: NvFp4 as Bf16, epilogue: Relu2 }
        #[cfg(test)] tiling T []
        tiling T [] tiling T []
        linear L { weights: Bf16 as Bf16 } layer L { weights: NvFp4 as Bf16, epilogue: Relu2 }
        tiling T [];
        use "common.moe"; layer L { weights: F as Bf16, epilogue: Relu2 }
        use crate::formats::F; layer L { weights: F as Bf16, epilogue: Relu2 }
        "#,
    );
    insta::assert_snapshot!(errors);
}

#[test]
fn fields() {
    let errors = one_each(
        "
        layer L { weights: NvFp4, epilogue: Relu2 }
        layer L { weights = NvFp4 as Bf16, epilogue: Relu2 }
        layer L { weights: NvFp4 as Bf16; epilogue: Relu2 }
        layer L { weights: NvFp4 as Bf16, epilogue: Relu2 bias }
        layer L { weights: NvFp4 as Bf16, epilogue: }
        layer L { weights: NvFp4 as Bf16, epilogue: \"Relu2\" }
        layer L { weights: NvFp4 as Bf16, epilogue: Relu2 { limit: 7 } }
        layer L { weights: NvFp4 as Bf16, epilogue: SwiGluStep { limit: perExpert } }
        layer L { weights: NvFp4 as Bf16, epilogue: Relu2, tiling: Tile { stages: 4 } }
        layer L { weights: NvFp4 as Bf16, epilogue: Relu2, tiling: Absent }
        format F { element: Int4, scale: Bf16 }
        format F { element: Int4, scale: Bf16 per 0 }
        routing R { score: Sigmoid }
        routing R { score: Softmax, scale: 1e39 }
        routing R { score: Softmax, scale: Infinity }
        routing R { score: Softmax, groups: { count: 64, keep: 4, best: 2 } }
        routing R { score: Softmax, groups: { count: 8, keep: 4 } }
        tiling T [Tile { arch: sm_75 }]
        tiling T [Tile { batch: 64..=8 }]
        tiling T [Tile { batch: 1..=8 }, Tile { bacth: 9.. }]
        tiling T [Tile { stages: -1 }]
        ",
    );
    insta::assert_snapshot!(errors);
}

#[test]
fn tiles() {
    let errors = one_each(
        "
        tiling T [Tile { arch: sm_90a, tile_tokens: 64, tile_k: 512, stages: 8 }]
        tiling T [Tile { tile_rows: 512, tile_tokens: 256 }]
        tiling T [Tile { tile_rows: 100 }]
        tiling T [Tile { gemm: GateUp, batch: ..=4, scheduler: PerSlot }, Tile { gemm: Down }]
        tiling T [Tile {}] layer L { weights: MxFp4 as Bf16, epilogue: Relu, tiling: T { tile_k: 1 } }
        ",
    );
    insta::assert_snapshot!(errors);
}

#[test]
fn a_tile_that_is_too_large_for_its_layers_format() {
    let layer = |formats: &str, gemm: &str| {
        format!(
            "tiling Deep [Tile {{ gemm: {gemm}, tile_rows: 128, tile_k: 256, stages: 6 }}]\n\
             layer L {{ {formats}, epilogue: Relu, tiling: Deep }}"
        )
    };
    let wide_down = "weights: MxFp4 as Bf16, down: { weights: Bf16 }";
    crate::parse(&layer(wide_down, "GateUp")).unwrap();
    let texts = [layer("weights: Bf16 as Bf16", "GateUp"), layer(wide_down, "Down")];
    insta::assert_snapshot!(texts.map(|text| the_only(&text)).join("\n\n"));
}

#[test]
fn functions() {
    let errors = one_each(
        "
        epilogue E(up, gate) { gate * up }
        epilogue E(up; up) { up }
        epilogue E(up, cap = 1.0) { up }
        epilogue E(up; Infinity = 7) { up }
        epilogue E(up) { }
        epilogue E(up) { up; }
        epilogue E(up) { let mut x = up; x }
        epilogue E(up) { up.max(0.0) }
        epilogue E(up) { up ^ 2 }
        epilogue E(up) { if up > 0 { up } }
        epilogue E(up) { if 0 < up < 1 { up } else { 0 } }
        epilogue E(up) { { let x = up; x } * x }
        layout L(row) { row }
        layout L(row, col, rows, cols) { row * cols + col }
        layout L(row, col, cols) pad [8] { row * cols + col }
        layout L(row, col, cols) { row * cols + col / 0 }
        layout L(row, col, cols) { row * 1.5 }
        layout L(row, col, cols) { row << 2 }
        ",
    );
    insta::assert_snapshot!(errors);
}

#[test]
fn formats() {
    let errors = one_each(
        "
        format F { element: Table[-1.0, 1.0], scale: Bf16 per 64 }
        format F { element: Table }
        format F { element: Table[0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, Infinity] }
        format F { element: UInt4, scale: F16 per 128 }
        format F { element: Uint4 }
        format F { element: Uint4, scal: F16 per 128 }
        format F { element: Bf16, scale: F32 per Row }
        format F { element: E4m3, scale: F32 per row }
        format F { element: E4m3, scale: F32 per [128] }
        format F { element: E4m3, scale: F32 per [128, 100] }
        format F { element: Int4, scale: F16 per Row, act_order: true }
        format F { element: Uint4, scale: F32 per 64, act_order: true }
        linear L { weights: MxFp8 { element: F16 } as F16 }
        linear L { weights: NvFp4 as F32 }
        linear L { weights: NvFp4 { element: Table[0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,7e4] } as F16 }
        ",
    );
    insta::assert_snapshot!(errors);
}

#[test]
fn fields_that_disagree() {
    let errors = one_each(
        "
        layer L { weights: MxInt4 as Bf16, storage: TrtLlmGen, gate_up: UpFirst, epilogue: SwiGlu }
        layer L { weights: MxInt4 as Bf16, storage: TrtLlmGen, scales: Linear, epilogue: SwiGlu }
        layer L { weights: MxInt4 as F16, storage: TrtLlmGen, epilogue: Relu, down: { scales: Linear } }
        layer L { weights: Fp8Block as Bf16, storage: TrtLlmGen, epilogue: SwiGlu }
        layer L { weights: MxInt4 as F16, storage: TrtLlmGen, epilogue: Relu, down: { weights: Fp8Block } }
        layer L { weights: MxInt4 as Bf16, epilogue: Relu2, down: { weights: MxFp4 as F16 } }
        linear L { weights: Fp8Block as Bf16, storage: RowMajor { shuffle_rows: 16 } }
        linear L { weights: MxInt4 as Bf16, storage: TrtLlmGen { shuffle_rows: 64 } }
        linear L { weights: MxInt4 as Bf16, storage: TrtLlmGen { block_bytes: 100 } }
        linear L { weights: Fp8 as Bf16, scales: Swizzled128x4 }
        linear L { weights: Fp8 as Bf16, output: F16 }
        linear L { weights: Fp8 as Bf16, epilogue: Relu }
        linear L { weights: Fp8 as Bf16, tiling: [Tile { gemm: Down }] }
        ",
    );
    insta::assert_snapshot!(errors);
}

#[test]
fn pdl() {
    let errors = one_each(
        "
        linear L { weights: Fp8 as Bf16, pdl: { load_early: [weights, input] } }
        linear L { weights: Fp8 as Bf16, pdl: { load_early: [weight] } }
        linear L { weights: Fp8 as Bf16, pdl: { load_early: weights } }
        linear L { weights: Fp8 as Bf16, pdl: { trigger: BeforeWait } }
        ",
    );
    insta::assert_snapshot!(errors);
}

#[test]
fn blocks() {
    let lines = "
        block B { router: { bias: true } }
        block B { experts: Expert }
        block B { experts: Head } linear Head { weights: Bf16 as Bf16 }
        block B { experts: Unrouted } layer Unrouted { weights: Bf16 as Bf16, epilogue: Relu }
        block B { experts: Wrong, latent: { weights: Bf16 } } layer Wrong { weights: Bf16 as Bf16 }
        block B { experts: Experts, router: true }
        block B { experts: Experts, shared: { weights: Bf16 } }
        block B { experts: Experts, shared: { weights: Bf16, epilogue: Relu, gate: Softmax } }
        block B { experts: Experts, latent: { bias: true } }
        block B { experts: Experts, latent: { weights: Bf16 as F16 } }
        block B { experts: Experts { epilogue: Relu2 } }";
    let experts = "layer Experts { weights: NvFp4 as Bf16, gate_up: UpFirst, epilogue: SwiGlu, \
                   routing: TopK }";
    let errors = lines.trim().lines().map(|line| the_only(&format!("{}\n{experts}", line.trim())));
    insta::assert_snapshot!(errors.collect::<Vec<_>>().join("\n\n"));
}

#[test]
fn routings() {
    let errors = one_each(
        "routing R(scale) { score: Softmax }
        routing R(bias) { score: Softmax }
        routing R(cap, cap) { score: Softmax }
        routing R(cap) { score: |cap| cap }
        routing R { score: Softmax, logits: Softmax }
        routing R { score: SparseMixer }
        routing R { score: Softmax, normalize: { power: 3 } }
        routing R { score: Softmax, normalize: { epsilon: -1 } }
        routing R(cap) { score: Softmax } layer L { weights: Bf16 as Bf16, epilogue: Relu, routing: R }",
    );
    insta::assert_snapshot!(errors);
}

#[test]
fn norms() {
    let blocks = [
        "output_norm: Rms",
        "output_norm: LayerNorm { epsilon: 1 }",
        "output_norm: Rms { epsilon: 0 }",
        "output_norm: Rms { epsilon: 1, per_expert: true }",
        "output_norm: Rms { epsilon: 1, weight: None, apply_weight: Input }",
        "shared_norm: Rms { epsilon: 1 }",
        "router_norm: Rms { epsilon: 1 }, shared: { weights: Bf16, epilogue: Relu, gate: Sigmoid }",
        "identity_experts: 1024",
    ];
    let layer = "layer E { weights: Bf16 as Bf16, epilogue: Relu, routing: TopK }";
    let error = |fields| the_only(&format!("{layer}\nblock B {{ experts: E, {fields} }}"));
    insta::assert_snapshot!(blocks.map(error).join("\n\n"));
}

#[test]
fn a_name_that_we_lack_is_unsupported_and_only_a_slip_gets_a_suggestion() {
    let layer = "layer L { weights: NvFp4 as Bf16, epilogue: SwiGlu";
    for (place, lacking, listed, [slip, meant]) in [
        (
            "format F { element: @ }",
            "Int1 Int9 Uint1 E1m2 E3m4 Int16 E4m3fnuz F32",
            "Int4",
            ["INT4", "Int4"],
        ),
        (
            "format F { element: Int4, scale: @ per 32 }",
            "F8 E5m2 Ue4m3 Ue5m3 Int8",
            "F32",
            ["UE8M0", "Ue8m0"],
        ),
        (
            &format!("{layer}, activations: @ }}"),
            "MxFp4 MxFp6 NvFp8 MxInt8 Int8",
            "MxFp8",
            ["mx_fp8", "MxFp8"],
        ),
        (&format!("{layer}, dispatch: @ }}"), "MxFp4 F32", "NvFp4", ["NvPf4", "NvFp4"]),
        (
            &format!("{layer}, routing: @ }}"),
            "DeepSeekV2 Llama3 TopP",
            "Llama4",
            ["Renormalise", "Renormalize"],
        ),
        (
            &format!("{layer}, scales: @ }}"),
            "Swizzled32x4",
            "Linear",
            ["Swizzeld8x4", "Swizzled8x4"],
        ),
        (
            "layer L { weights: @ as Bf16, epilogue: Relu }",
            "MxFp6 MxInt8 Fp4 Nf4 NvInt4 MxUint4",
            "MxFp4",
            ["MXFP4", "MxFp4"],
        ),
        (
            "layer L { weights: Bf16 as Bf16, epilogue: @ }",
            "ReGlu Elu Selu Relu6 SiGlu",
            "Relu",
            ["Swiglu", "SwiGlu"],
        ),
        ("epilogue E(up) { @(up) }", "sin tan exp2 log2 rsqrt erfc", "tanh", ["sigmod", "sigmoid"]),
    ] {
        for name in lacking.split(' ') {
            let error = the_only(&place.replace('@', name));
            assert!(error.starts_with("error: unsupported "), "{error}");
            assert!(
                error.contains(&format!("`{listed}`")) && !error.contains("did you mean"),
                "{error}"
            );
        }
        let error = the_only(&place.replace('@', slip));
        assert!(error.contains(&format!("did you mean `{meant}`?")), "{error}");
    }
}
