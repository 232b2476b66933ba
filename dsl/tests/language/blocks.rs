//! Linears and blocks.

use nibble_moe_codegen::{DType, Shape, spec::*};

use crate::layer;

const EXPERTS: &str =
    "weights: MxFp4 as F16, epilogue: SwiGlu, routing: TopK, pdl: { trigger: AtEnd }";

/// Its experts are declared after it.
fn block(fields: &str) -> Definition {
    layer(&format!("pub block B {{ {fields} }} layer E {{ {EXPERTS} }}"))
}

fn part(block: &Definition, role: Role) -> Definition {
    let mut parts = block.parts(&second_half()).unwrap().into_iter();
    parts.find(|part| part.role == Some(role)).unwrap().definition
}

fn projections(block: &Definition) -> [Definition; 2] {
    [Role::LatentDown, Role::LatentUp].map(|role| part(block, role))
}

#[test]
fn a_linear_is_one_matrix_with_options() {
    let matrix = crate::mlp_with("storage: TrtLlmGen").gate_up;
    let bare = layer("pub linear L { weights: NvFp4 as F16, storage: TrtLlmGen }");
    let (body, precision) =
        (Body::Linear(Linear { matrix, bias: false, activations: None }), Precision::F16);
    let options = Options { name: "L".into(), ..Options::default() };
    assert_eq!(bare, Definition { body, precision, f32_output: false, options });
    let full = layer(
        "pub linear L {
            weights: Bf16 as Bf16, bias: true, output: F32, pdl: { load_early: [] }, tiling: [Tile {}],
        }",
    );
    assert!(
        full.has_bias()
            && full.f32_output
            && !full.pdl().load_weights_early
            && full.tiling().len() == 1
    );
}

#[test]
fn a_block_is_its_experts_under_its_own_name() {
    let experts = layer(&format!("pub layer B {{ {EXPERTS} }}"));
    assert_eq!(block("experts: E"), experts.into_block());
    assert!(block("experts: E, router: { bias: true }").block().unwrap().router_bias);
}

#[test]
fn an_override_of_the_experts_reads_as_if_written_in_them() {
    let more = "storage: TrtLlmGen, output: F32, down: { weights: Fp8 }";
    let overridden = block(&format!("experts: E {{ {more} }}")).without_block();
    assert_eq!(overridden, layer(&format!("pub layer B {{ {EXPERTS}, {more} }}")));
    assert_eq!(block("experts: E { weights: Fp8 }").precision, Precision::F16);
}

#[test]
fn parts_have_the_precision_and_pdl_options_of_the_experts() {
    let shared = "gate_up: UpFirst, bias: true, epilogue: GeGlu, down: { weights: Bf16 }";
    let whole = block(&format!(
        "experts: E, shared: {{ weights: Fp8, {shared}, gate: Sigmoid }},
         latent: {{ weights: NvFp4 as F16, scales: Swizzled8x4 }}"
    ));
    let pdl = "pdl: { trigger: AtEnd }";
    let mut dense = layer(&format!("pub layer BShared {{ weights: Fp8 as F16, {shared}, {pdl} }}"));
    dense.body = Body::Dense { mlp: dense.mlp().unwrap().clone(), scale: 1.0 };
    assert_eq!(part(&whole, Role::Shared), dense);
    assert!(whole.block().unwrap().is_gated());
    let latent =
        format!("pub linear BLatent {{ weights: NvFp4 as F16, scales: Swizzled8x4, {pdl} }}");
    assert_eq!(projections(&whole), [layer(&latent), layer(&latent)]);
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
        assert_eq!(projections(&found), [linear(down), linear(meant)]);
    }
}

#[test]
fn norms_and_experts_without_weights_add_their_tensors() {
    let spec = block(
        "experts: E {
            routing: DeepSeekV3, result_norm: Rms { epsilon: 1, per_expert: true },
        },
        latent: { weights: F16 }, identity_experts: 3, zero_experts: 1,
        router_norm: Rms { epsilon: 1 }, pre_experts_norm: Rms { epsilon: 1, weight: OnePlus },
        shared: { weights: F16, epilogue: Relu }, shared_norm: Rms { epsilon: 1, weight: None }",
    );
    let tensors = spec.tensors(&second_half()).unwrap();
    let floats = tensors
        .iter()
        .filter(|it| [DType::Bf16, DType::F32].iter().all(|&dtype| it.accepts(dtype, it.shape())));
    let expected: [(_, &[_]); 5] = [
        ("router.weight", &[12, 128]),
        ("router_norm.weight", &[128]),
        ("pre_experts_norm.weight", &[64]),
        ("experts.result_norm.weight", &[4, 64]),
        ("experts.routing.bias", &[12]),
    ];
    assert_eq!(Vec::from_iter(floats.map(|it| (it.name(), it.shape()))), expected);
}

#[test]
fn a_norm_of_the_sum_is_refused_on_a_rank_that_holds_only_some_experts() {
    for field in ["post_experts_norm", "output_norm"] {
        let block = block(&format!("experts: E, {field}: Rms {{ epsilon: 1 }}"));
        assert_eq!(block.needs_whole_experts(), Some(field));
        let error = block.tensors(&second_half()).unwrap_err().to_string();
        assert!(error.contains(&format!("its `{field}` needs the sum of all")), "{error}");
    }
}

fn second_half() -> Shape {
    let sizes = Shape::builder().hidden(128).latent(64).intermediate(32).experts(8).top_k(2);
    sizes.local_experts(4..8).build().unwrap()
}
