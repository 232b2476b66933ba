//! Formats and storage.

use nibble_moe_codegen::spec::*;

use crate::{layer, mlp_with};

fn format(text: &str) -> Format {
    layer(&format!("pub linear L {{ weights: {text} as Bf16 }}")).matrix(Gemm::GateUp).format
}

#[test]
fn built_in_formats_and_their_overrides() {
    use {GlobalScale::*, ScaleType::*, Span::*};
    let (int4, e2m1, e4m3) = (Element::Int4, Element::E2m1, Element::E4m3);
    for (name, element, scale, global) in [
        ("MxInt4", int4, Some((Bf16, Columns(32))), None),
        ("MxFp4", e2m1, Some((Ue8m0, Columns(32))), None),
        ("NvFp4", e2m1, Some((E4m3, Columns(16))), Some(Multiplier)),
        ("Fp8", e4m3, None, Some(Multiplier)),
        ("Fp8Block", e4m3, Some((F32, Tile(128, 128))), None),
        ("MxFp8", e4m3, Some((Ue8m0, Columns(32))), None),
        ("Bf16", Element::Bf16, None, None),
        ("F16", Element::F16, None, None),
        ("NvFp4 { global: Divisor }", e2m1, Some((E4m3, Columns(16))), Some(Divisor)),
        ("NvFp4 { global: None, scale: None }", e2m1, None, None),
        ("NvFp4 { scale: F16 per 48 }", e2m1, Some((F16, Columns(48))), Some(Multiplier)),
        ("MxFp8 { scale: F32 per Row }", e4m3, Some((F32, Row)), None),
        ("MxFp8 { scale: Bf16 per [16, 64] }", e4m3, Some((Bf16, Tile(16, 64))), None),
    ] {
        let scale = scale.map(|(of_type, per)| BlockScale { of_type, per, act_order: false });
        assert_eq!(format(name), Format { element, scale, global }, "{name}");
    }
}

#[test]
fn every_element() {
    for (text, element) in [
        ("Int4", Element::Int { bits: 4 }),
        ("Int4Offset8", Element::OffsetInt { bits: 4 }),
        ("Uint4", Element::Uint { bits: 4 }),
        ("Int8", Element::Int { bits: 8 }),
        ("Int3", Element::Int { bits: 3 }),
        ("Uint8", Element::Uint { bits: 8 }),
        ("Uint2, offset: F16", Element::Affine { bits: 2, offset: ScaleType::F16 }),
        ("E2m3", Element::Float(FloatType::E2M3)),
        ("Table[-1, 0, 1, 2]", Element::Table(Table::new(&[-1.0, 0.0, 1.0, 2.0]).unwrap())),
        ("E2m1", Element::Float(FloatType::E2M1)),
        ("E4m3", Element::Float(FloatType::E4M3)),
        ("E5m2", Element::Float(FloatType::E5M2)),
        (
            "Table[-3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12]",
            Element::Table(Table::of_16(std::array::from_fn(|code| code as f32 - 3.0))),
        ),
    ] {
        assert_eq!(format(&format!("MxInt4 {{ element: {text} }}")).element, element);
    }
}

#[test]
fn widths_offsets_and_rotations_that_cannot_work_are_refused() {
    for (fields, words) in [
        ("MxInt4 { element: Table[0, 1, 2] } as F16", "4, 8 or 16 values, but this one has 3"),
        ("MxInt4 { offset: F16 } as F16", "a zero point, which `Int4` lacks"),
        ("MxInt4 { element: Uint2, offset: F16, act_order: true } as F16", "with offsets"),
        ("MxInt4 { element: Int3 } as F16, storage: TrtLlmGen", "3-bit weights do not divide"),
        ("MxInt4 as F16, rotation: Hadamard { size: 48 }", "`128` or `256`"),
        (
            "MxInt4 as F16, rotation: Hadamard { size: 32 }, dispatch: MxFp8",
            "before their `rotation`",
        ),
    ] {
        let text = format!("pub layer L {{ epilogue: SwiGlu, weights: {fields} }}");
        let message = nibble_moe_dsl::parse(&text).unwrap_err().to_string();
        assert!(message.contains(words), "{message}");
    }
}

#[test]
fn act_order_outlasts_an_override_of_the_scale() {
    let has_index = |fields: &str| {
        let text = format!(
            "format Gptq {{ element: Uint4, scale: F16 per 128, act_order: true }}
             pub linear L {{ weights: Gptq {{ {fields} }} as F16 }}"
        );
        layer(&text).matrix(Gemm::GateUp).format.has_group_index()
    };
    assert_eq!(["", "scale: F16 per 32", "act_order: false"].map(has_index), [true, true, false]);
}

#[test]
fn trt_llm_gen_is_an_order_a_layout_a_shuffle_and_blocks() {
    let named = mlp_with("storage: TrtLlmGen");
    let parts = "gate_up: InterleavedUpFirst, scales: Swizzled128x4";
    assert_eq!(named.down.storage, Storage { shuffle_rows: Some(32), block_bytes: Some(128) });
    assert_eq!(named, mlp_with(&format!("{parts}, storage: TrtLlmGen")));
    let storage = "storage: RowMajor { shuffle_rows: 32, block_bytes: 128 }";
    assert_eq!(named, mlp_with(&format!("{parts}, {storage}")));

    let unblocked = mlp_with("storage: TrtLlmGen { shuffle_rows: 16, block_bytes: None }");
    assert_eq!(unblocked.down.storage, Storage { shuffle_rows: Some(16), block_bytes: None });
    let ungated =
        layer("pub layer L { weights: Bf16 as Bf16, storage: TrtLlmGen, epilogue: Relu2 }");
    let ungated = ungated.mlp().unwrap();
    assert_eq!((ungated.order, ungated.gate_up.scales.pad), (GateUpOrder::Separate, [1, 1]));
}

#[test]
fn each_matrix_has_the_layout_of_its_own_storage() {
    let (plain, trt) = (mlp_with(""), mlp_with("storage: TrtLlmGen"));
    let first = mlp_with("storage: TrtLlmGen, down: { storage: RowMajor }");
    assert_eq!((first.order, first.gate_up, first.down), (trt.order, trt.gate_up, plain.down));
    let second = mlp_with("scales: Linear, down: { storage: TrtLlmGen }");
    assert_eq!((second.order, second.gate_up, second.down), (plain.order, plain.gate_up, trt.down));
}

#[test]
fn a_matrix_with_no_scales_inherits_no_layout() {
    assert_eq!(mlp_with("scales: Swizzled8x4, down: { weights: Fp8 }").down.scales.pad, [1, 1]);
}
