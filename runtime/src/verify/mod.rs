//! Comparing kernels with the CPU device, element by element, within a bound derived from their
//! roundings.
//!
//! [`verify()`] is built from pieces that tests and tuning share: [`synthetic_tensors`] and
//! [`Batch`] make data, an [`Oracle`] turns it into an [`Expected`], and that checks outputs.

mod accumulate;
mod batch;
mod expected;
mod interval;
mod oracle;
mod random;
mod recipe;
mod report;
mod routing;
mod weights;

use std::collections::BTreeSet;

pub use batch::Batch;
pub use expected::{Expected, Mismatch};
use nibble_moe_codegen::spec::Definition;
use nibble_moe_codegen::{Arch, Plan, Shape, Spec, Target};
pub use oracle::{Oracle, dequantized};
pub use recipe::Kind;
pub use report::Report;
use report::Run;
pub use weights::synthetic_tensors;

use crate::{Device, Layer, Result, Route, Tensor};

const SEED: u64 = 1;
/// Past this many tokens per expert, tiles grow no wider.
const WIDEST_TILE: usize = 256;
const MOST_TOKENS: usize = 8193;
/// The CPU device has one way to run a batch, and would spend minutes on the repeats.
const MOST_CPU_TOKENS: usize = 17;
/// The multiply-adds that the distinct tokens may cost. Larger batches repeat them.
const ORACLE_WORK: usize = 50_000_000_000;

/// Builds a layer from seeded tensors and checks it at a range of token counts, from ids and
/// weights and, if it has routing, from logits.
pub fn verify(spec: &Spec, shape: &Shape, device: &Device) -> Result<Report> {
    let definition = Definition::of(spec);
    let work_per_token =
        shape.top_k() * definition.projections().len() * shape.hidden() * shape.intermediate();
    let distinct = (ORACLE_WORK / work_per_token).clamp(32, 1024);
    let counts = match device.0 {
        Some(context) => token_counts(spec, shape, context.target()?, MOST_TOKENS),
        None => token_counts(spec, shape, Target::reference(Arch::Sm90a), MOST_CPU_TOKENS),
    }?;
    let most_tokens = counts[counts.len() - 1];

    let tensors = synthetic_tensors(spec, shape, Kind::Varied, SEED)?;
    let mut oracle = Oracle::new(spec, shape, &tensors)?;
    let layer = Layer::builder(spec.clone(), shape)
        .tensors(tensors)
        .max_tokens(most_tokens)
        .build(device)?;
    let pool = Batch::for_layer(spec, shape, Kind::Varied, distinct.min(most_tokens), SEED);

    let mut runs = Vec::new();
    for &tokens in counts.iter().rev() {
        for from_logits in definition.routing.iter().map(|_| true).chain([false]) {
            let mut batch = pool.resized(tokens);
            let output = launch(&layer, shape, device, &mut batch, from_logits)?;
            let routed = if from_logits { oracle.check_routing(&batch) } else { Ok(()) };
            let outcome = routed.and_then(|()| {
                let expected = oracle.expect(&batch);
                expected.check_tensor(&output).map_err(|mismatch| mismatch.to_string())?;
                Ok(expected.tolerance())
            });
            runs.push(Run { tokens, from_logits, outcome });
        }
    }
    runs.reverse();
    let sizes = [shape.hidden(), shape.intermediate(), shape.experts(), shape.top_k()];
    let [h, i, e, k] = sizes;
    Ok(Report {
        subject: format!("{} at H={h}, I={i}, E={e}, k={k} on {device}", spec.name()),
        runs,
    })
}

/// Rising counts: each of the smallest, one past each power of two until tiles are at their widest,
/// and the first of each schedule.
fn token_counts(spec: &Spec, shape: &Shape, target: Target, limit: usize) -> Result<Vec<usize>> {
    let widest = 2 * WIDEST_TILE * shape.experts() / shape.top_k();
    let doubling =
        (1..).map(|power| (1 << power) + 1).take_while(|&count| count <= widest.min(limit));
    let plan = Plan::new(spec, shape, target, limit, &[])?;
    let firsts = plan.schedules().map(|(range, _)| *range.start() as usize);
    let counts: BTreeSet<_> = [1, 2, 4].into_iter().chain(doubling).chain(firsts).collect();
    Ok(counts.into_iter().collect())
}

/// Runs a batch. From logits, its ids and weights become those that the layer chose.
fn launch(
    layer: &Layer,
    shape: &Shape,
    device: &Device,
    batch: &mut Batch,
    from_logits: bool,
) -> Result<Tensor> {
    let (tokens, top_k) = (batch.tokens, shape.top_k());
    let definition = Definition::of(layer.spec());
    let x = batch.input(definition.precision.dtype()).to(device)?;
    let mut ids = Tensor::from_slice(&[tokens, top_k], &batch.ids)?.to(device)?;
    let mut weights = Tensor::from_slice(&[tokens, top_k], &batch.weights)?.to(device)?;
    // NaN, so that an element that is never written cannot pass.
    let mut output = Tensor::filled(device, definition.output_dtype(), x.shape(), u8::MAX)?;
    let (mut workspace, stream) = (layer.workspace()?, device.stream()?);
    if from_logits {
        let logits = Tensor::from_slice(&[tokens, shape.experts()], &batch.logits)?.to(device)?;
        let call = layer.call(&x, Route::logits(&logits)).record_routing(&mut ids, &mut weights);
        call.launch(&mut output, &mut workspace, &stream)?;
    } else {
        layer.call(&x, Route::top_k(&ids, &weights)).launch(
            &mut output,
            &mut workspace,
            &stream,
        )?;
    }
    stream.synchronize()?;
    (batch.ids, batch.weights) = (ids.to_vec()?, weights.to_vec()?);
    Ok(output)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tuning::tests::{shape, spec};

    #[test]
    fn a_schedule_that_lies_between_two_powers_of_two_is_reached() {
        let spec = spec("weights: MxFp4 as Bf16, epilogue: SwiGlu");
        let (shape, target) = (shape([2880, 2880, 128, 4]), Target::reference(Arch::Sm90a));
        let counts = token_counts(&spec, &shape, target, MOST_TOKENS).unwrap();
        for (range, _) in Plan::new(&spec, &shape, target, MOST_TOKENS, &[]).unwrap().schedules() {
            assert!(counts.iter().any(|&count| range.contains(&(count as u32))), "{range:?}");
        }
    }
}
