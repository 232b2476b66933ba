//! Every kind of format through the packer and its cast.

mod packer;
#[path = "../../../gpu/casts/probe.rs"]
mod probe;

use nibble_moe_codegen::Spec;

use crate::{
    layer::{Layer, Route},
    sizes, spec,
};
use packer::{Packer, Tensors};
use probe::{Family, Probe, WIDTH};

const QUANTIZED: [&str; 8] =
    ["Int4", "Int4Offset8", "Uint4", "E2m1", "Table", "Int8", "E4m3", "E5m2"];
const SCALES: [&str; 6] = ["Bf16", "F16", "F32", "E4m3", "Ue8m0", "None"];
const SPANS: [[usize; 2]; 7] = [[1, 32], [1, 16], [1, 64], [16, 48], [1, WIDTH], [1, 16], [48, 32]];

/// A layer whose two matrices are of these families.
fn pair_of([up, down]: [Family; 2]) -> Spec {
    spec(&format!(
        "weights: MxInt4 {{ {} }} as {}, epilogue: Identity, down: {{ weights: MxInt4 {{ {} }} }}",
        up.declaration(),
        up.precision,
        down.declaration()
    ))
}

fn tensors_of(families: [Family; 2], probes: [&[&Probe]; 2]) -> Tensors {
    let matrices = ["up", "down"].into_iter().zip(families).zip(probes);
    let named = |((prefix, family), probes): ((&'static str, Family), &[&Probe])| {
        let parts = family.parts(probes).into_iter();
        parts.map(move |part| (format!("{prefix}.{}", part.name), part.bytes))
    };
    matrices.flat_map(named).collect()
}

fn packer_of(families: [Family; 2], experts: usize) -> Packer {
    Packer::new(&pair_of(families), &sizes([WIDTH, WIDTH, experts, 1]).build().unwrap())
}

/// Two at a time, as a layer's two matrices.
fn check_exactly(families: &[Family]) {
    let mut problems = Vec::new();
    for two in families.chunks(2) {
        let two = [two[0], two[two.len() - 1]];
        let all = two.map(|family| [family.probes(), vec![family.identity()]].concat());
        let experts = all[0].len().max(all[1].len());
        let probes = all.each_ref().map(|it| it.iter().cycle().take(experts).collect::<Vec<_>>());
        let mut packer = packer_of(two, experts);
        let packed = packer.pack(&tensors_of(two, [&probes[0], &probes[1]]), 0..experts);
        packed.unwrap_or_else(|error| panic!("{} or {}: {error}", two[0], two[1]));
        let weights = packer.weights(2 * experts * WIDTH * WIDTH);
        let checks = probes.iter().flatten().zip(weights.chunks(WIDTH * WIDTH));
        problems.extend(checks.filter_map(|(probe, weights)| probe.check(weights).err()));
    }
    assert!(problems.is_empty(), "{}", problems.join("\n"));
}

/// Every element with every type of scale, and the spans in turn.
fn every_family(precision: &'static str) -> Vec<Family> {
    let quantized = QUANTIZED.into_iter().flat_map(|element| SCALES.map(|scale| (element, scale)));
    let all = quantized.chain([("Bf16", "None"), ("F16", "None")]);
    let family =
        |((element, scale), span)| Family { element, scale, span, act_order: false, precision };
    all.filter(|&pair| pair != ("Uint4", "None"))
        .zip(SPANS.into_iter().cycle())
        .map(family)
        .collect()
}

#[test]
fn every_element_and_scale_type_is_exact_in_bf16() {
    check_exactly(&every_family("Bf16"));
}

#[test]
fn every_element_and_scale_type_is_exact_in_f16() {
    check_exactly(&every_family("F16"));
}

/// Each way to apply a scale is independent of the width, so these take the types of scale in turn.
#[test]
fn every_code_of_the_other_widths_is_exact() {
    let elements =
        "Int2 Int3 Int5 Int6 Int7 Uint2 Uint3 Uint5 Uint6 Uint7 Uint8 E2m3 E3m2 Table2 Table3";
    for (turn, precision) in ["Bf16", "F16"].into_iter().enumerate() {
        let scales = SCALES[..5].iter().cycle().skip(2 * turn).copied();
        let offsets =
            [("Affine2", precision), ("Affine3", "F32"), ("Affine8", ["F16", "Bf16"][turn])];
        let spans = SPANS.into_iter().cycle().skip(turn);
        let family =
            |((element, scale), span)| Family { element, scale, span, act_order: false, precision };
        check_exactly(&Vec::from_iter(
            elements.split(' ').zip(scales).chain(offsets).zip(spans).map(family),
        ));
    }
}

#[test]
fn act_order_is_exact() {
    let formats = [
        ("Uint4", "F16", 32),
        ("Int8", "F32", 16),
        ("Table", "Bf16", 64),
        ("E2m1", "Ue8m0", 128),
        ("Uint3", "F16", 32),
        ("Uint8", "Bf16", 64),
    ];
    for precision in ["Bf16", "F16"] {
        check_exactly(&formats.map(|(element, scale, columns)| Family {
            element,
            scale,
            span: [1, columns],
            act_order: true,
            precision,
        }));
    }
}

fn family(element: &'static str, scale: &'static str, precision: &'static str) -> Family {
    Family { element, scale, span: [1, 32], act_order: element == "Uint4", precision }
}

#[test]
fn bad_values_are_refused_by_tensor_and_expert() {
    let in_bf16 = [family("Uint4", "Bf16", "Bf16"), family("E4m3", "F32", "Bf16")];
    let in_f16 = [family("Bf16", "None", "F16"), family("E5m2", "F16", "F16")];
    let cases: [(_, &str, &[u8], &str); 12] = [
        (in_bf16, "up.zero_point", &[16], "above 15"),
        (in_bf16, "up.group_index", &4i32.to_le_bytes(), "not 0 to 3"),
        (in_bf16, "up.group_index", &(-1i32).to_le_bytes(), "not 0 to 3"),
        (in_bf16, "up.scale", &0x7F00u16.to_le_bytes(), "too large"),
        (in_bf16, "down.scale", &1e35f32.to_le_bytes(), "within 2^100"),
        (in_bf16, "down.scale", &f32::NAN.to_le_bytes(), "NaN"),
        (in_bf16, "down.global_scale", &f32::INFINITY.to_le_bytes(), "infinite"),
        (in_bf16, "down.weight", &[0xFF], "NaN"),
        (in_f16, "up.weight", &0xC780u16.to_le_bytes(), "65504"),
        (in_f16, "up.weight", &0x7FC0u16.to_le_bytes(), "NaN"),
        (in_f16, "down.weight", &[0x7C], "infinity"),
        (in_f16, "down.scale", &0xFC00u16.to_le_bytes(), "infinity"),
    ];
    for (families, name, bad, words) in cases {
        let [up, down] = families.map(Family::identity);
        let mut tensors = tensors_of(families, [&[&up; 2], &[&down; 2]]);
        let bytes = tensors.get_mut(name).unwrap();
        bytes.splice(bytes.len() - bad.len().., bad.to_vec());
        let message = packer_of(families, 2).pack(&tensors, 0..2).expect_err(name).to_string();
        let named = message.starts_with(&format!("`{name}` of expert 1 "));
        assert!(named && message.contains(words), "{bad:x?} in `{name}`: {message}");
    }
}

#[test]
fn an_expert_is_packed_anew_within_its_own_ranges() {
    let families = [family("Uint4", "Bf16", "Bf16"), family("E4m3", "F32", "Bf16")];
    let probes = families.map(Family::probes);
    // The last window has the largest scales, which must be forgotten.
    let [before, after] = [2, 0].map(|window| {
        let [up, down] = probes.each_ref().map(|it| [&it[1], &it[window], &it[1]]);
        tensors_of(families, [&up, &down])
    });
    let (mut packer, mut fresh) = (packer_of(families, 3), packer_of(families, 3));
    packer.pack(&before, 0..3).unwrap();
    let mut expected = packer.bytes().to_vec();
    fresh.pack(&after, 0..3).unwrap();
    for range in packer.packing.expert_ranges(1..2) {
        expected[range.clone()].copy_from_slice(&fresh.bytes()[range]);
    }
    packer.pack(&after, 1..2).unwrap();
    assert!(packer.bytes() == fresh.bytes(), "packing anew differs from packing once");
    assert!(packer.bytes() == expected, "it wrote outside the expert's ranges");
}

/// Gates, biases, padding and storage, through both chains of kernels.
#[test]
fn layers_of_each_kind_of_cast_match_the_oracle() {
    let table = "Table[-1.0, -0.7, -0.5, -0.4, -0.3, -0.2, -0.1, -0.03, 0.03, 0.1, 0.2, 0.3, 0.4, 0.5, 0.7, 1.0]";
    for (fields, hidden, intermediate) in [
        (
            "weights: MxInt4 { element: Uint4, scale: F16 per 32, act_order: true } as Bf16,
             down: { weights: MxInt4 { element: Uint4, scale: F16 per 48 } }"
                .into(),
            160,
            96,
        ),
        (
            format!(
                "weights: Fp8Block {{ scale: F32 per [32, 128] }} as Bf16, gate_up: GateFirst,
                 down: {{ weights: MxInt4 {{ element: {table}, scale: Bf16 per Row }} }}"
            ),
            144,
            80,
        ),
        (
            "weights: MxInt4 as Bf16, storage: TrtLlmGen,
             down: { weights: Bf16, storage: RowMajor { shuffle_rows: 16, block_bytes: 32 } }"
                .into(),
            256,
            64,
        ),
        (
            "weights: MxInt4 { element: Uint3, scale: F16 per 16 } as F16,
             down: { weights: MxInt4 { element: Uint2, scale: F16 per 32, offset: F16 } }"
                .into(),
            208,
            96,
        ),
        (
            "weights: MxFp4 { element: E2m3 } as Bf16, storage: RowMajor { block_bytes: 96 },
             down: { weights: MxInt4 { element: Int7 }, storage: RowMajor }"
                .into(),
            256,
            96,
        ),
    ] {
        let spec = spec(&format!(
            "{fields}, bias: true, epilogue: SwiGlu,
             tiling: [Tile {{ batch: 1..=2, scheduler: PerSlot }}, Tile {{ batch: 3.., tile_tokens: 8 }}]"
        ));
        let mut layer =
            Layer::new(&spec, &sizes([hidden, intermediate, 3, 2]).build().unwrap(), &[]);
        for tokens in [2, 9] {
            let outcome = layer.check(&layer.batch(tokens), Route::TopK, 1);
            outcome.unwrap_or_else(|problem| panic!("{fields}, {tokens} tokens: {problem}"));
        }
    }
}
