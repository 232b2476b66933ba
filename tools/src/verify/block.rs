//! The oracle of a whole block. Ranges that passed through four products would bound nothing, so
//! each part is checked on the values that the part before it really gave.

use std::collections::BTreeMap;
use std::sync::Arc;

use half::slice::HalfFloatSliceExt;
use itertools::izip;
use nibble_moe_codegen::spec::{Block, Definition, Part, Role};
use nibble_moe_codegen::{DType, Shape, Spec};
use nibble_moe_reference::{
    bound::Interval,
    evaluate::{Inputs, Number, join},
    host::narrow,
};
use nibble_moe_runtime::{Device, Result, Tensor, module::under, tensor::widen};

use super::{Batch, Expected, Oracle, trial::Outcome};

type Tensors = BTreeMap<String, Tensor>;

pub(super) struct BlockOracle {
    /// The router's last useful row is the shared gate's. The part that gives the shared expert's
    /// share gives it in FP32, and without its scale.
    parts: BTreeMap<Role, Oracle>,
    choices: usize,
    definition: Definition,
}

impl BlockOracle {
    /// The router's tensors have the block's precision, as seeded ones do.
    pub(super) fn new(
        spec: &Spec,
        shape: &Shape,
        tensors: &Tensors,
        device: &Device,
    ) -> Result<Self> {
        let definition = Definition::of(spec);
        let oracle = |part: &Part| {
            let role = part.role.expect("it is a block's");
            let own = match role {
                Role::Router => router_tensors(definition.precision.dtype(), &part.shape, tensors)?,
                role => under(role, tensors),
            };
            Ok((role, Oracle::new(&part.unjoined().into(), &part.shape, &own)?.on(device)))
        };
        Ok(Self {
            parts: definition.parts(shape)?.iter().map(oracle).collect::<Result<_>>()?,
            choices: spec.logit_count(shape),
            definition: definition.clone(),
        })
    }

    pub(super) fn experts(&mut self) -> &mut Oracle {
        self.parts.get_mut(&Role::Experts).expect("a block has experts")
    }

    /// The widest of the parts' bounds, or the first part that is wrong. It follows the values by
    /// itself, so that a mistake in the block's wiring shows.
    ///
    /// The batch has the call's own logits, ids and weights. `results` are what each part but the
    /// router left where it writes.
    pub(super) fn check(
        &mut self,
        batch: &Batch,
        results: &BTreeMap<Role, Vec<f32>>,
        output: &[f32],
    ) -> Outcome {
        let x = &batch.x.to_f32_vec()[..];
        let roles = Vec::from_iter(self.parts.keys().copied());
        let (mut router_input, mut shared, mut total) = (x, x, x);
        let (mut logits, mut widest) = (Expected { rows: Vec::new() }, 0.0);
        for &role in &roles {
            let input = match role {
                Role::RouterNorm | Role::Router => router_input,
                Role::Shared | Role::SharedNorm => shared,
                _ => total,
            };
            let mut inputs = Inputs { x: input, ..Inputs::default() };
            if role == Role::Experts {
                self.experts().check_routing(batch)?;
                (inputs.ids, inputs.weights) = (&batch.ids, &batch.weights);
            }
            let mut expected =
                self.parts.get_mut(&role).expect("it is listed").expect_inputs(&inputs);
            let got = match role {
                Role::Router => &batch.logits,
                _ if Some(&role) == roles.last() => output,
                _ => &results[&role],
            };
            match role {
                Role::Router => {
                    let rows = expected.rows.iter().map(|row| row[..self.choices].into()).collect();
                    logits = std::mem::replace(&mut expected, Expected { rows });
                }
                Role::RouterNorm => router_input = got,
                Role::Shared if roles.contains(&Role::SharedNorm) => shared = got,
                Role::Shared | Role::SharedNorm => {
                    let previous = Expected::exactly(total, total.len() / batch.tokens);
                    (expected, total) = (self.with_shared(&previous, &expected, &logits), got);
                }
                _ => total = got,
            }
            widest = expected.tolerance().max(widest);
            expected
                .check_values(got)
                .map_err(|mismatch| format!("in {}, {mismatch}", place(role)))?;
        }
        Ok(widest)
    }

    fn with_shared(&self, previous: &Expected, results: &Expected, logits: &Expected) -> Expected {
        let (definition, block) =
            (&self.definition, self.definition.block().expect("it is a block"));
        let scale = block.shared.as_ref().map_or(1.0, |shared| shared.scale);
        let is_normed = block.has(Role::OutputNorm);
        let dtype =
            if is_normed { definition.precision.dtype() } else { definition.output_dtype() };
        let row = |(previous, results, logits): (&Row, &Row, &Row)| {
            let gate = block.is_gated().then(|| logits[self.choices]);
            let sum = |(&previous, &result): (&Interval, &Interval)| {
                let result = result.either(result.round_to(dtype));
                join(result, gate, scale, Some(previous), dtype)
            };
            previous.iter().zip(results.iter()).map(sum).collect()
        };
        Expected { rows: izip!(&previous.rows, &results.rows, &logits.rows).map(row).collect() }
    }
}

type Row = Arc<[Interval]>;

fn place(role: Role) -> String {
    match role {
        Role::Router => "the router's logits".into(),
        Role::Experts => "the routed experts".into(),
        role => format!("`{}`", role.prefix()),
    }
}

fn router_tensors(dtype: DType, shape: &Shape, tensors: &Tensors) -> Result<Tensors> {
    // Behind a norm each weight meets two columns: a value, and what its rounding missed.
    let padded = |names: &[&str], shape: &[usize]| {
        let mut values = Vec::new();
        for given in names.iter().filter_map(|&name| tensors.get(name)) {
            let width = given.shape()[1..].iter().product();
            let repeats = shape[1..].iter().product::<usize>() / width;
            values.extend(widen(given)?.chunks(width).flat_map(|row| row.repeat(repeats)));
        }
        values.resize(shape.iter().product(), 0.0);
        Tensor::from_bytes(dtype, shape, narrow(dtype, &values))
    };
    let (rows, weights) = (shape.intermediate(), [Block::ROUTER_WEIGHT, Block::SHARED_GATE_WEIGHT]);
    Ok(Tensors::from([
        ("weight".into(), padded(&weights, &[rows, shape.hidden()])?),
        ("bias".into(), padded(&[Block::ROUTER_BIAS], &[rows])?),
        ("global_scale".into(), Tensor::from_slice(&[], &[1.0f32])?),
    ]))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::verify::{Kind, synthetic_tensors, trial};
    use nibble_moe_runtime::Module;

    const BLOCK: &str = "
        layer E { weights: MxInt4 as Bf16, epilogue: SwiGlu, routing: DeepSeekV3 }
        pub block B {
            experts: E,
            router: { bias: true },
            shared: { weights: Fp8, epilogue: SwiGlu, gate: Sigmoid },
            latent: { weights: Bf16 },
        }
        routing R(gain = PerExpert) { logits: |l| gain * l, score: Softmax, per_expert_scale: true }
        pub block Normed {
            experts: E { routing: R, result_norm: Rms { epsilon: 1e-6, per_expert: true } },
            shared: { weights: Fp8, epilogue: SwiGlu, scale: 0.5 },
            identity_experts: 3,
            router_norm: Rms { epsilon: 1e-6 },
            post_experts_norm: Rms { epsilon: 1e-6, weight: OnePlus },
            shared_norm: Rms { epsilon: 1e-6, apply_weight: Input },
            output_norm: Rms { epsilon: 1e-6 },
        }";

    #[test]
    fn a_wrong_tensor_in_any_part_fails_and_the_part_is_named() {
        nibble_moe_dsl::parse(BLOCK).unwrap().layers().iter().cloned().for_each(swap_each_tensor);
    }

    fn swap_each_tensor(spec: Spec) {
        let sizes = Shape::builder().hidden(256).intermediate(64).experts(16).top_k(2);
        let shape = sizes.shared(96).latent(128).build().unwrap();
        let [right, other] =
            [1, 2].map(|seed| synthetic_tensors(&spec, &shape, Kind::Varied, seed).unwrap());
        let mut oracle = BlockOracle::new(&spec, &shape, &right, &Device::cpu()).unwrap();
        let mut outcome = |tensors: Tensors| {
            let builder = Module::builder(spec.clone(), &shape).tensors(tensors);
            let batch = Batch::for_layer(&spec, &shape, Kind::Varied, 9, 1).resized(20);
            trial::block(&builder.build(&Device::cpu()).unwrap(), &mut oracle, batch).unwrap()
        };
        assert!(outcome(right.clone()).unwrap() < 0.01);

        for (name, wrong) in other {
            let place = match name.split_once('.').unwrap() {
                ("router", _) => "in the router's logits".into(),
                (_, own) if own.starts_with("routing.") => "routed wrongly".into(),
                ("experts", _) => "in the routed experts".into(),
                ("shared_gate", _) => "in `shared`".into(),
                (part, _) => format!("in `{part}`"),
            };
            let mut tensors = right.clone();
            tensors.insert(name.clone(), wrong);
            let problem = outcome(tensors).expect_err(&name);
            assert!(problem.contains(&place), "{name}: {problem}");
        }
    }
}
