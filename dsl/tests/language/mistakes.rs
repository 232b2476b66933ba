//! The exact text of errors. Refresh with `INSTA_UPDATE=always`.

use crate::{error, headlines};

/// Each line is parsed alone, and must hold exactly one mistake.
#[track_caller]
fn one_each(lines: &str) -> String {
    let errors = lines.trim().lines().map(str::trim).map(|line| {
        assert_eq!(headlines(line).len(), 1, "{}", error(line));
        error(line)
    });
    errors.collect::<Vec<_>>().join("\n\n")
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
format Odd { element: Int4 }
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
        tiling T [Tile { arch: sm_90 }]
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
fn what_cannot_be_generated_is_refused_by_name() {
    let layer = |fields: &str| format!("layer L {{ epilogue: SwiGlu, {fields} }}");
    let nvfp4 = |field: &str| layer(&format!("weights: NvFp4 as Bf16, {field}"));
    for (text, name) in [
        ("pub linear LmHead { weights: NvFp4 as Bf16 }".into(), "linear"),
        ("pub block B { router: { bias: false } }".into(), "block"),
        ("format F { element: Table[-1.0, 1.0], scale: Bf16 per 64 }".into(), "Table"),
        ("format F { element: Int4Offset8, scale: F16 per 128 }".into(), "F16"),
        (layer("weights: NvFp4 as F16"), "F16"),
        (layer("weights: Bf16 as Bf16"), "Bf16"),
        (nvfp4("storage: TrtLlmGen"), "TrtLlmGen"),
        (nvfp4("activations: NvFp4 { input_scale: PerLayer }"), "activations"),
        (nvfp4("dispatch: NvFp4"), "dispatch"),
        (nvfp4("output: F32"), "output"),
        (nvfp4("pdl: { load_early: [weights], trigger: AfterWait }"), "pdl"),
        (nvfp4("routing: TopK { apply_weights: Input }"), "Input"),
        (nvfp4("routing: Llama4"), "Llama4"),
    ] {
        let [message] = &headlines(&text)[..] else { panic!("{}", error(&text)) };
        assert!(
            message.contains(&format!("`{name}`")) && message.contains("not supported"),
            "{message}"
        );
    }
}
