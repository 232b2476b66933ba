//! Quantized activations on the CPU device, and whether their bound can fail.

#[path = "../support/activations.rs"]
mod on_any_device;

use nibble_moe::{
    Activations, BlockFormat, DType, Device, Quantizer, Route, ScaleLayout, Tensor, bf16,
};
use nibble_moe_codegen::{Arch, Plan, Target};

use crate::{
    Model, declared, floats,
    support::{shape, spec},
};
use on_any_device::inputs;

#[test]
fn quantizers_match_the_vectors() {
    on_any_device::quantizers_match_the_vectors(&Device::cpu()).unwrap();
}

#[test]
fn every_order_in_every_mode() {
    on_any_device::every_order_in_every_mode(&Device::cpu()).unwrap();
}

#[test]
fn quantized_input_gives_the_same_bits() {
    for format in [BlockFormat::NvFp4, BlockFormat::MxFp8] {
        on_any_device::quantized_input_gives_the_same_bits(&Device::cpu(), format).unwrap();
    }
}

#[test]
fn replaced_experts_keep_or_bring_their_input_scales() {
    on_any_device::replaced_experts_keep_or_bring_their_input_scales(&Device::cpu()).unwrap();
}

/// The share of tokens in which the bound rejects an output.
fn rejected(model: &Model, output: impl Fn(&Model, &super::Batch) -> Vec<f32>) -> f64 {
    let (batch, mut oracle) = (model.batch(12), model.oracle());
    let (output, hidden) = (output(model, &batch), model.shape.hidden());
    oracle.expect(&batch);
    let fails = |&token: &usize| {
        let expected = oracle.expect(&batch.select(&[token]));
        expected.check_values(&output[token * hidden..][..hidden]).is_err()
    };
    (0..batch.tokens).filter(fails).count() as f64 / batch.tokens as f64
}

#[test]
fn the_bound_rejects_other_activations_a_wrong_input_scale_and_a_gain_of_two_percent() {
    for (fields, sizes) in [
        (
            "weights: NvFp4 as Bf16, activations: NvFp4 { input_scale: PerExpert }",
            [4096, 1024, 3, 2],
        ),
        ("weights: NvFp4 as F16, activations: NvFp4", [256, 256, 3, 2]),
        ("weights: MxFp4 as Bf16, activations: MxFp8", [2880, 1024, 3, 2]),
        ("weights: Fp8Block as Bf16, activations: Fp8 { per: 128 }", [2048, 384, 3, 2]),
        ("weights: MxInt4 as F16, activations: Fp8 { per: Row }", [256, 256, 3, 2]),
        ("weights: MxInt4 as Bf16, activations: Fp8 { per: Row }", [256, 256, 3, 2]),
        ("weights: NvFp4 as Bf16, activations: Fp8 { per: Row }", [256, 256, 3, 2]),
        (
            "weights: MxInt4 { element: Int5 } as F16, activations: Fp8 { per: Row }",
            [256, 256, 3, 2],
        ),
        ("weights: Fp8 as Bf16, activations: Fp8 { per: Layer }", [256, 256, 3, 2]),
    ] {
        let model = Model::new(&format!("{fields}, epilogue: SwiGlu"), sizes);
        assert_eq!(rejected(&model, Model::forward), 0.0, "{fields}");

        let mut plain = model.clone();
        plain.spec = model.spec.with_activations(Activations::Bf16).unwrap();
        plain.tensors.retain(|name, _| !name.ends_with("input_scale"));
        assert_eq!(rejected(&model, |_, batch| plain.forward(batch)), 1.0, "{fields}");
        let louder =
            |model: &Model, batch: &_| model.forward(batch).iter().map(|it| it * 1.02).collect();
        assert_eq!(rejected(&model, louder), 1.0, "{fields}");

        // Such a scale cancels in the result, and only moves the roundings.
        for name in model.tensors.keys().filter(|name| name.ends_with("input_scale")) {
            let mut other = model.clone();
            other
                .set(name, &Vec::from_iter(floats(&model.tensors[name]).iter().map(|it| it * 1.3)));
            assert_eq!(rejected(&model, |_, batch| other.forward(batch)), 1.0, "{fields}: {name}");
        }
    }
}

#[test]
fn the_bound_of_fp8_scales_for_groups_rejects_those_for_rows() {
    let with = |per| {
        let fields = format!(
            "weights: Fp8Block as Bf16, epilogue: SwiGlu, activations: Fp8 {{ per: {per} }}"
        );
        Model::new(&fields, [512, 384, 3, 2])
    };
    let by_row = with("Row");
    assert_eq!(rejected(&with("128"), |_, batch| by_row.forward(batch)), 1.0);
}

#[test]
fn a_nan_or_an_infinity_spoils_its_own_token_and_no_other() {
    for mode in ["MxFp8", "NvFp4", "Fp8", "Fp8 { per: Row }", "Fp8 { per: Layer }"] {
        let fields = format!("weights: NvFp4 as Bf16, activations: {mode}, epilogue: Relu2");
        let model = Model::new(&fields, [48, 48, 3, 2]);
        let mut batch = model.batch(3);
        let clean = model.forward(&batch);
        (batch.x[5], batch.x[48 + 40]) = (bf16::NAN, bf16::NEG_INFINITY);
        let output = model.forward(&batch);
        assert!(output[..96].iter().all(|value| value.is_nan()), "{mode}");
        assert_eq!(output[96..], clean[96..], "{mode}");
    }
}

#[test]
fn another_mode_takes_the_dispatch_along() {
    let layer = |fields: &str| spec(&format!("weights: NvFp4 as Bf16, epilogue: Relu2, {fields}"));
    let w4a4 = layer("activations: NvFp4, dispatch: NvFp4");
    let changed = |spec: &nibble_moe::Spec, mode: &str| spec.with_activations(mode.parse()?);
    assert_eq!(changed(&w4a4, "bf16"), Ok(layer("dispatch: Bf16")));
    assert_eq!(changed(&w4a4, "mxfp8"), Ok(layer("activations: MxFp8, dispatch: MxFp8")));
    let both = layer("activations: NvFp4, dispatch: MxFp8");
    assert_eq!(changed(&layer("dispatch: MxFp8"), "nvfp4"), Ok(both));
    let per_expert = layer("activations: NvFp4 { input_scale: PerExpert }");
    assert_eq!(changed(&per_expert, "nvfp4"), Ok(per_expert.clone()));
    assert_eq!(changed(&w4a4, "fp8"), Ok(layer("activations: Fp8 { per: Row }, dispatch: Bf16")));
    assert!(
        changed(&w4a4, "int8").unwrap_err().to_string().contains("use bf16, fp8, mxfp8 or nvfp4")
    );
}

#[test]
fn fp8_takes_the_scales_that_suit_the_weights_and_reaches_only_a_shared_expert_in_fp8() {
    let with_fp8 = |text: &dyn Fn(&str) -> String, activations: &str| {
        let changed = declared(&text("Bf16")).with_activations(Activations::Fp8);
        assert_eq!(changed, Ok(declared(&text(activations))));
    };
    let row = "Fp8 { per: Row }";
    for (weights, activations) in
        [("Fp8Block", "Fp8 { per: 128 }"), ("Fp8", row), ("MxFp8", "MxFp8"), ("NvFp4", "Bf16")]
    {
        with_fp8(
            &|own| format!("pub linear L {{ weights: {weights} as Bf16, activations: {own} }}"),
            activations,
        );
    }
    let block = |own: &str, shared: &str| {
        format!(
            "layer E {{ weights: Fp8Block as Bf16, epilogue: Relu2, routing: TopK, activations: {own} }}
             pub block B {{ experts: E, shared: {{ epilogue: Relu2, {shared} }} }}"
        )
    };
    with_fp8(&|own| block(own, "weights: Bf16"), "Fp8");
    with_fp8(&|own| block(own, &format!("weights: Fp8Block, activations: {own}")), "Fp8");
}

#[test]
fn quantized_input_that_does_not_suit_is_refused() {
    let cpu = Device::cpu();
    let zeros = |shape: &[usize]| Tensor::zeros(&cpu, DType::U8, shape).unwrap();
    let refusal = |fields: &str, codes: &Tensor, scales: &Tensor, layout| {
        let model = Model::new(
            &format!("weights: MxFp4 as Bf16, epilogue: Relu2, {fields}"),
            [64, 32, 2, 1],
        );
        let [_, ids, weights] = inputs(&model.batch(2), &cpu).unwrap();
        let layer = model.layer();
        let call = layer.call(codes, Route::top_k(&ids, &weights)).input_scales(scales, layout);
        call.run().unwrap_err().to_string()
    };
    let (codes, scales, nvfp4) = (zeros(&[2, 32]), zeros(&[2, 4]), "activations: NvFp4");
    let skewed = zeros(&[2, 40]).columns(4..36).unwrap();
    let values = Tensor::zeros(&cpu, DType::Bf16, &[2, 64]).unwrap();
    use ScaleLayout::{Linear, Swizzled8x4};
    for (fields, codes, scales, layout, reason) in [
        ("", &codes, &scales, Linear, "declares no `activations`"),
        ("activations: NvFp4 { input_scale: PerExpert }", &codes, &scales, Linear, "of its own"),
        ("activations: MxFp8", &codes, &scales, Linear, "must be F8_E4M3 [2, 64]"),
        (nvfp4, &values, &scales, Linear, "must be U8 [2, 32]"),
        (nvfp4, &skewed, &scales, Linear, "multiples of 8 bytes"),
        (nvfp4, &zeros(&[2, 64]), &scales, Linear, "must be F8_E4M3 [2, 8]"),
        (nvfp4, &codes, &scales, Swizzled8x4, "must be F8_E4M3 [8, 4]"),
    ] {
        let message = refusal(fields, codes, scales, layout);
        assert!(message.contains(reason), "{message}");
    }
}

#[test]
fn a_quantizer_refuses_what_it_cannot_do() {
    let cpu = Device::cpu();
    let zeros = |dtype, shape: &[usize]| Tensor::zeros(&cpu, dtype, shape).unwrap();
    let [nvfp4, mxfp8] =
        [BlockFormat::NvFp4, BlockFormat::MxFp8].map(|it| Quantizer::new(it, &cpu).unwrap());
    let x = zeros(DType::Bf16, &[2, 32]);
    for (quantizer, x, reason) in [
        (nvfp4.clone(), x.clone(), "needs an `encode_scale`"),
        (nvfp4.encode_scale(f32::NAN), x.clone(), "is NaN"),
        (mxfp8.clone().encode_scale(2.0), x.clone(), "has no global scale"),
        (mxfp8.clone(), zeros(DType::F32, &[2, 32]), "must be BF16 or F16"),
        (mxfp8.clone(), zeros(DType::Bf16, &[2, 24]), "multiple of 16"),
        (mxfp8.clone(), zeros(DType::Bf16, &[2, 40]).columns(4..36).unwrap(), "16 bytes"),
    ] {
        let message = quantizer.run(&x).unwrap_err().to_string();
        assert!(message.contains(reason), "{message}");
    }
    let mut codes = zeros(DType::U8, &[2, 32]);
    let mut scales = codes.columns(0..1).unwrap();
    let overlap = mxfp8.launch(&x, &mut codes, &mut scales, &cpu.stream().unwrap()).unwrap_err();
    assert!(overlap.to_string().contains("`scales` overlaps `codes`"), "{overlap}");
    assert_eq!(mxfp8.run(&x.rows(0..0).unwrap()).unwrap().0.shape(), [0, 32]);
}

#[test]
fn quantized_input_adds_a_row_to_the_workspace_for_each_token_or_slot() {
    let (tokens, hidden, top_k) = (1000, 1024, 4);
    let shape = shape([hidden, 512, 16, top_k]);
    let bytes = |fields: &str| {
        let spec = spec(&format!("weights: NvFp4 as Bf16, epilogue: SwiGlu, {fields}"));
        let plan = Plan::new(&spec, &shape, Target::reference(Arch::Sm90a), tokens, &[]);
        plan.unwrap().workspace_bytes(tokens)
    };
    for (fields, rows) in [
        ("dispatch: MxFp8", 1),
        ("activations: MxFp8", 1),
        ("activations: NvFp4, dispatch: NvFp4", 1),
        ("activations: NvFp4 { input_scale: PerExpert }", top_k),
    ] {
        assert_eq!(bytes(fields) - bytes(""), tokens * rows * hidden * 2, "{fields}");
    }
}
