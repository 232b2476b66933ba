//! Linears and blocks.

use nibble_moe_codegen::spec::*;

use crate::layer;

const EXPERTS: &str =
    "weights: MxFp4 as F16, epilogue: SwiGlu, routing: TopK, pdl: { trigger: AtEnd }";

/// Its experts are declared after it.
fn block(fields: &str) -> Definition {
    layer(&format!("pub block B {{ {fields} }} layer E {{ {EXPERTS} }}"))
}

#[test]
fn a_linear_is_one_matrix_with_options() {
    let matrix = crate::with("storage: TrtLlmGen").gate_up;
    let bare = layer("pub linear L { weights: NvFp4 as F16, storage: TrtLlmGen }");
    assert_eq!(bare, Definition::linear("L", matrix, Precision::F16));
    let full = layer(
        "pub linear L {
            weights: Bf16 as Bf16, bias: true, output: F32, pdl: { load_early: [] }, tiling: [Tile {}],
        }",
    );
    assert!(full.bias && full.f32_output && !full.pdl.load_weights_early && full.tiling.len() == 1);
}

#[test]
fn a_block_is_its_experts_under_its_own_name() {
    let around = Some(Box::new(Block { router_bias: false, shared: None, latent: None }));
    let experts = layer(&format!("pub layer B {{ {EXPERTS} }}"));
    assert_eq!(block("experts: E"), Definition { block: around, ..experts });
    assert!(block("experts: E, router: { bias: true }").block.unwrap().router_bias);
}

#[test]
fn an_override_of_the_experts_reads_as_if_written_in_them() {
    let more = "storage: TrtLlmGen, output: F32, down: { weights: Fp8 }";
    let overridden = Definition { block: None, ..block(&format!("experts: E {{ {more} }}")) };
    assert_eq!(overridden, layer(&format!("pub layer B {{ {EXPERTS}, {more} }}")));
    assert_eq!(block("experts: E { weights: Fp8 }").precision, Precision::F16);
}

#[test]
fn parts_have_the_precision_and_pdl_options_of_the_experts() {
    let shared = "gate_up: UpFirst, bias: true, epilogue: GeGlu, down: { weights: Bf16 }";
    let parts = block(&format!(
        "experts: E, shared: {{ weights: Fp8, {shared}, gate: Sigmoid }},
         latent: {{ weights: NvFp4 as F16, scales: Swizzled8x4 }}"
    ));
    let (parts, pdl) = (parts.block.unwrap(), "pdl: { trigger: AtEnd }");
    let dense = layer(&format!("pub layer BShared {{ weights: Fp8 as F16, {shared}, {pdl} }}"));
    let expert = Definition { kind: Kind::Dense, ..dense };
    assert_eq!(parts.shared, Some(Shared { expert, gated: true }));
    let latent =
        format!("pub linear BLatent {{ weights: NvFp4 as F16, scales: Swizzled8x4, {pdl} }}");
    assert_eq!(parts.latent, Some([layer(&latent), layer(&latent)]));
}

#[test]
fn the_projection_up_is_as_the_one_down_but_for_what_it_overrides() {
    let linear = |fields: &str| {
        layer(&format!("pub linear BLatent {{ {fields}, bias: true, pdl: {{ trigger: AtEnd }} }}"))
    };
    let down = "weights: NvFp4 as F16, scales: Swizzled8x4";
    for (written, meant) in [
        ("weights: Bf16", "weights: Bf16 as F16"),
        ("weights: MxFp4", "weights: MxFp4 as F16, scales: Swizzled8x4"),
        ("scales: Linear", "weights: NvFp4 as F16"),
    ] {
        let found =
            block(&format!("experts: E, latent: {{ {down}, bias: true, up: {{ {written} }} }}"));
        assert_eq!(found.block.unwrap().latent, Some([linear(down), linear(meant)]));
    }
}
