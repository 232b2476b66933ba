//! Each type and form of a layer's output, from each form of routing.

use nibble_moe::{DType, Device, Layer, Route, Tensor};
use nibble_moe_codegen::spec::Definition;
use nibble_moe_runtime::verify::{Batch, Kind, Oracle, synthetic_tensors};

use crate::rig::{Checks, Guards, poisoned, strided};
use crate::{Outcome, Test, support};

const COUNTS: [usize; 6] = [300, 33, 7, 4, 2, 1];
const SIZES: [usize; 4] = [288, 96, 20, 3];

const LAYERS: [(&str, &str); 4] = [
    (
        "bf16",
        "weights: MxFp4 as Bf16, bias: true, epilogue: SwiGlu, routing: DeepSeekV4 { scale: 1.5 }",
    ),
    ("f16", "weights: NvFp4 as F16, bias: true, epilogue: SwiGlu, routing: SoftmaxTopK"),
    ("f32", "weights: MxInt4 as Bf16, epilogue: Relu2, output: F32, routing: Renormalize"),
    ("weighted_input", "weights: NvFp4 as Bf16, bias: true, epilogue: SwiGlu, routing: Llama4"),
];

pub fn tests() -> Vec<Test> {
    let test = |(name, fields)| Test::new(format!("outputs::{name}"), move |it| check(it, fields));
    LAYERS.map(test).into()
}

fn check(device: &Device, fields: &str) -> Outcome {
    let (spec, [hidden, _, experts, top_k]) = (support::spec(fields), SIZES);
    // Some slots are another rank's.
    let shape = support::shape(SIZES).to_builder().local_experts(2..17).build()?;
    let (definition, tensors) =
        (Definition::of(&spec), synthetic_tensors(&spec, &shape, Kind::Varied, 1)?);
    let mut oracle = Oracle::new(&spec, &shape, &tensors)?;
    let builder = Layer::builder(spec.clone(), &shape).tensors(tensors);
    let layer = builder.max_tokens(COUNTS[0]).build(device)?;
    let guards = Guards::new(device, layer.workspace_bytes())?;
    let pool = Batch::for_layer(&spec, &shape, Kind::Varied, 67, 2);

    let mut checks = Checks::default();
    for form in ["top-k", "logits", "ids and logits"] {
        for unsummed in [false, true] {
            let title = format!("{form}, {}summed, T", if unsummed { "un" } else { "" });
            checks.line(&title, COUNTS, |tokens| {
                let (mut batch, slots) = (pool.resized(tokens), [tokens, top_k]);
                let x = strided(device, &batch.input(definition.precision.dtype()))?;
                let ids = Tensor::from_slice(&slots, &batch.ids)?.to(device)?;
                let weights = Tensor::from_slice(&slots, &batch.weights)?.to(device)?;
                let logits =
                    strided(device, &Tensor::from_slice(&[tokens, experts], &batch.logits)?)?;
                let mut used_ids = poisoned(device, DType::I32, &slots)?;
                let mut used_weights = poisoned(device, DType::F32, &slots)?;
                let call = match form {
                    "top-k" => layer.call(&x, Route::top_k(&ids, &weights)),
                    "logits" => layer.call(&x, Route::logits(&logits)),
                    _ => layer.call(&x, Route::ids_and_logits(&ids, &logits)),
                };
                let call = if form == "top-k" {
                    call
                } else {
                    call.record_routing(&mut used_ids, &mut used_weights)
                };
                let (call, sizes) = match unsummed {
                    true => (call.unsummed(), vec![tokens, top_k, hidden]),
                    false => (call, vec![tokens, hidden]),
                };
                let used = layer.workspace_bytes_for(tokens);
                let output = guards.launch(call, definition.output_dtype(), &sizes, used)?;

                if form == "logits" {
                    (batch.ids, batch.weights) = (used_ids.to_vec()?, used_weights.to_vec()?);
                    oracle.check_routing(&batch)?;
                } else if form == "ids and logits" {
                    let recorded = used_ids.to_vec::<i32>()?;
                    if recorded != batch.ids {
                        return Err(format!("recorded {recorded:?}, not {:?}", batch.ids).into());
                    }
                    batch.weights = used_weights.to_vec()?;
                    oracle.check_weights(&batch)?;
                }
                let expected =
                    if unsummed { oracle.expect_unsummed(&batch) } else { oracle.expect(&batch) };
                Ok(expected.check_tensor(&output)?)
            })?;
        }
    }
    checks.outcome()
}
