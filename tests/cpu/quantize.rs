//! `quantize` against FlashInfer's and ModelOpt's quantizers, and against its own inputs.

use half::bf16;
use nibble_moe::{DType, Error, Shape, Tensor, quantize};
use nibble_moe_codegen::spec::Definition;

use crate::support::{Tensors, shape, spec, vector};
use crate::{Model, NF4, bytes_of, declared, weights_of};

/// A linear's tensors for these rows, padded with zero rows to 16.
fn quantized(format: &str, mut weights: Vec<bf16>) -> Result<Tensors, Error> {
    let spec = declared(&format!("pub linear L {{ weights: {format} as Bf16 }}"));
    weights.resize(16 * 128, bf16::ZERO);
    quantize(
        &spec,
        &Shape::linear(128, 16)?,
        [("weight", Tensor::from_slice(&[16, 128], &weights)?)],
    )
}

#[test]
fn block_formats_match_flashinfer_bit_for_bit() {
    for (format, codes, scales) in [
        ("MxInt4", "mxint4.packed", "mxint4.scale"),
        ("MxFp4", "mxfp4.packed", "mxfp4.scale"),
        ("MxFp8", "mxfp8.data", "mxfp8.scale"),
    ] {
        let tensors = quantized(format, vector("quantizers", "input").1).unwrap();
        assert_eq!(bytes_of(&tensors["scale"]), vector::<u8>("quantizers", scales).1, "{format}");
        assert_eq!(bytes_of(&tensors["weight"]), vector::<u8>("quantizers", codes).1, "{format}");
    }
}

#[test]
fn nvfp4_matches_modelopt_bit_for_bit() {
    let name = |part| format!("nvfp4_modelopt_weight.{part}");
    let tensors = quantized("NvFp4", vector("quantizers", &name("input")).1).unwrap();
    for (ours, theirs) in [("global_scale", "scale_2"), ("scale", "scale"), ("weight", "packed")] {
        let expected = vector::<u8>("quantizers", &name(theirs)).1;
        assert_eq!(bytes_of(&tensors[ours])[..expected.len()], expected, "{ours}");
    }
}

/// Roughly normal weights whose size differs from row to row, and the other tensors of the layer.
fn unquantized(fields: &str, sizes: [usize; 4]) -> Model {
    let mut model = Model::new(&format!("weights: Bf16 as Bf16, {fields}"), sizes);
    let mut rng = fastrand::Rng::with_seed(1);
    for name in ["gate.weight", "up.weight", "down.weight"] {
        let shape = model.tensors[name].shape().to_vec();
        let weight = |index: usize| {
            let bell: f32 = (0..3).map(|_| 2.0 * rng.f32() - 1.0).sum();
            bf16::from_f32(bell * 0.02 * (1 + index / shape[2] % 3) as f32)
        };
        model.set(name, &(0..shape.iter().product()).map(weight).collect::<Vec<_>>());
    }
    model
}

fn distance(a: &[f32], b: &[f32]) -> f32 {
    let error: f32 = a.iter().zip(b).map(|(a, b)| (a - b).powi(2)).sum();
    (error / b.iter().map(|b| b * b).sum::<f32>()).sqrt()
}

/// Each limit is what rounding to nearest costs on such weights, with a little room: a uniform
/// step `s` costs `s / √12`, and `m` mantissa bits about `0.21 / 2^m`.
#[test]
fn every_format_comes_as_near_as_its_bits_allow_in_any_arrangement() {
    let fields = "bias: true, epilogue: SwiGlu, routing: DeepSeekV3";
    let original = unquantized(fields, [256, 160, 2, 2]);
    let (batch, exact) = (original.batch(4), weights_of(&original));
    let table = format!("MxInt4 {{ element: {NF4}, scale: F32 per 32 }}");
    for (format, arrangement, limit) in [
        ("MxInt4", "gate_up: GateFirst, scales: Swizzled8x4", 0.09),
        ("MxInt4 { element: Int4Offset8, scale: F16 per 32, act_order: true }", "", 0.09),
        ("MxInt4 { element: Uint4, scale: F16 per 32 }", "gate_up: InterleavedUpFirst", 0.08),
        ("MxInt4 { element: Uint4, scale: E4m3 per 16, global: Divisor }", "scales: Twisted", 0.08),
        ("NvFp4", "storage: TrtLlmGen { block_bytes: None }", 0.11),
        ("NvFp4 { global: Divisor }", "gate_up: UpFirst", 0.11),
        ("MxFp4", "storage: RowMajor { shuffle_rows: 16 }", 0.13),
        (&table, "", 0.09),
        (
            "MxInt4 { element: Int8, scale: F32 per Row }",
            "storage: RowMajor { block_bytes: 32 }",
            0.007,
        ),
        ("MxInt4 { element: Uint3, scale: F16 per 32 }", "gate_up: UpFirst", 0.17),
        ("MxInt4 { element: Uint2, offset: F16, global: Divisor }", "scales: Swizzled8x4", 0.4),
        ("MxInt4 { element: Int6 }", "", 0.023),
        ("MxInt4 { element: Uint8, offset: F32 }", "", 0.006),
        ("MxFp4 { element: E2m3 }", "gate_up: InterleavedGateFirst", 0.032),
        ("MxInt4 { element: Table[-1.0, -0.48, -0.22, 0.0, 0.16, 0.34, 0.56, 1.0] }", "", 0.19),
        ("Fp8", "gate_up: GateFirst", 0.028),
        ("Fp8Block", "gate_up: InterleavedGateFirst", 0.028),
        ("Fp8Block", "gate_up: UpFirst", 0.028),
        ("MxFp8 { element: E5m2 }", "", 0.056),
        ("F16", "gate_up: UpFirst", 1e-6),
    ] {
        let spec = spec(&format!("weights: {format} as Bf16, {fields}, {arrangement}"));
        let tensors = quantize(&spec, &original.shape, original.tensors.clone()).unwrap();
        let model = Model { spec, tensors, ..original.clone() };
        for (got, exact) in weights_of(&model).iter().zip(&exact) {
            let error = distance(got, exact);
            assert!(error <= limit, "{format} is off by {error}");
        }
        // Three matrices add their errors, and the activations are rounded.
        let error = distance(&model.forward(&batch), &original.forward(&batch));
        assert!(error <= 2.0 * limit + 0.004, "the output of {format} is off by {error}");
    }
}

/// Were the weights not rotated as the input is, the output would be unrelated.
#[test]
fn a_rotated_layer_computes_what_its_weights_did() {
    let fields = "bias: true, epilogue: SwiGlu, routing: DeepSeekV3";
    let original = unquantized(fields, [256, 128, 2, 2]);
    let batch = original.batch(4);
    for rotations in [
        "rotation: Hadamard { size: 32 }",
        "rotation: Hadamard { size: 256 }, down: { rotation: None }",
        "down: { rotation: Hadamard { size: 128 } }",
    ] {
        let spec =
            spec(&format!("weights: MxInt4 {{ element: Int8 }} as Bf16, {fields}, {rotations}"));
        let tensors = quantize(&spec, &original.shape, original.tensors.clone()).unwrap();
        let model = Model { spec, tensors, ..original.clone() };
        let error = distance(&model.forward(&batch), &original.forward(&batch));
        assert!(error <= 0.02, "with {rotations} the output is off by {error}");
    }
}

#[test]
fn a_block_is_quantized_part_by_part() {
    let block = |experts: &str, others: &str| {
        declared(&format!(
            "layer E {{ weights: {experts} as Bf16, epilogue: Relu2, routing: DeepSeekV3 }}
             pub block B {{ experts: E, latent: {{ weights: {others} }},
                            shared: {{ weights: {others}, epilogue: SwiGlu, gate: Sigmoid }} }}"
        ))
    };
    let (plain, spec, shape) =
        (block("Bf16", "Bf16"), block("MxInt4", "Fp8"), shape([64, 32, 4, 2]));
    let floats = Model::of(plain, shape.clone()).tensors;
    let tensors = quantize(&spec, &shape, floats.clone()).unwrap();
    let needed = spec.tensors(&shape).unwrap();
    assert_eq!(tensors.len(), needed.len());
    assert!(
        needed.iter().all(|it| it.accepts(tensors[it.name()].dtype(), tensors[it.name()].shape()))
    );
    assert_eq!(bytes_of(&tensors["router.weight"]), bytes_of(&floats["router.weight"]));

    let shared = Definition::of(&spec).parts(&shape).unwrap().pop().unwrap();
    let own = |all: &Tensors| -> Tensors {
        let own =
            all.iter().map(|(name, it)| Some((name.strip_prefix("shared.")?.into(), it.clone())));
        own.flatten().collect()
    };
    let alone = quantize(&shared.definition.clone().into(), &shared.shape, own(&floats)).unwrap();
    assert!(alone.values().map(bytes_of).eq(own(&tensors).values().map(bytes_of)));
}

#[test]
fn weights_that_a_format_cannot_hold_are_refused() {
    let with = |format, value: f32| {
        let mut weights = vec![bf16::ONE; 16 * 128];
        weights[3 * 128 + 5] = bf16::from_f32(value);
        quantized(format, weights).map(drop).map_err(|error| error.to_string())
    };
    assert!(with("MxInt4", f32::NAN).unwrap_err().contains("`weight` is NaN at row 3, column 5"));
    for (format, fits, overflows) in [
        ("NvFp4 { global: None }", 2688.0, 3072.0),
        ("Fp8 { global: None }", 448.0, 512.0),
        ("MxInt4 { scale: F16 per 32 }", 450_000.0, 500_000.0),
        ("F16", 65280.0, 70_000.0),
    ] {
        with(format, fits).unwrap();
        let error = with(format, overflows).unwrap_err();
        assert!(error.contains("at row 3, which is more than its format holds"), "{error}");
    }
    let spec = declared("pub linear L { weights: MxInt4 as Bf16 }");
    let codes = Tensor::from_bytes(DType::U8, &[8, 32], [0; 256]).unwrap();
    let error = quantize(&spec, &Shape::linear(32, 8).unwrap(), [("weight", codes)]).unwrap_err();
    assert!(error.to_string().contains("must be BF16, F16 or F32 [8, 32]"), "{error}");
}
