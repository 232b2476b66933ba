//! The consecutive batches of a timed graph, in which no expert is read twice while others are cold.

use std::{collections::BTreeSet, time::Instant};

use fastrand::Rng;
use half::bf16;
use nibble_moe_codegen::{CallAddresses, DType, Shape, Spec};

use super::{Samples, stopwatch::rest_after};
use crate::{Call, Element, Graph, Layer, Result, Route, Stream, Tensor, Workspace, internal};

/// Once a graph reads this much, its start is too small a part of it to need more batches.
const ENOUGH_BYTES: f64 = 2e9;
/// Inputs repeat after this many values. It is prime, so that rows differ.
const DISTINCT_INPUTS: usize = 65_537;
const HOST_LAUNCHES: usize = 15;

/// Seeded inputs on a layer's device, with an output to write.
pub(crate) struct Workload {
    tokens: usize,
    batches: Vec<Batch>,
    output: Tensor,
}

struct Batch {
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    /// If present, these are routed from.
    logits: Option<Tensor>,
}

/// A graph of a workload's batches.
pub(crate) struct Replay {
    pub(super) graph: Graph,
    pub(super) batches: usize,
}

/// What a batch asks of the local experts, on average.
#[derive(Debug, Clone, Copy)]
pub(super) struct Demand {
    pub experts: f64,
    pub slots: f64,
}

impl Workload {
    /// Batches that are routed uniformly at random.
    pub fn new(layer: &Layer, tokens: usize) -> Result<Self> {
        let (shape, rng) = (layer.shape(), &mut Rng::with_seed(tokens as u64));
        let count = batch_count(shape, tokens, expert_bytes(layer.spec(), shape)?.iter().sum());
        let values: Vec<_> = (0..DISTINCT_INPUTS).map(|_| bf16::from_f32(bell(rng))).collect();
        let x: Vec<_> = values.into_iter().cycle().take(tokens * shape.hidden()).collect();
        let batches = rotating_ids(shape, tokens, count, rng).into_iter().map(|ids| {
            let weights: Vec<_> = ids.iter().map(|_| rng.f32() / shape.top_k() as f32).collect();
            Ok(Batch {
                x: upload(layer, tokens, &x)?,
                ids: upload(layer, tokens, &ids)?,
                weights: upload(layer, tokens, &weights)?,
                logits: None,
            })
        });
        let output = Tensor::allocate(layer.device(), DType::Bf16, &[tokens, shape.hidden()])?;
        Ok(Self { tokens, batches: batches.collect::<Result<_>>()?, output })
    }

    /// The same batches from logits that favour their experts. A router with groups or a bias may
    /// choose others, so these batches' ids and weights become its choice.
    pub(super) fn routed_by(&mut self, layer: &Layer) -> Result<Self> {
        let (shape, rng) = (layer.shape(), &mut Rng::with_seed(0));
        let (experts, top_k) = (shape.experts(), shape.top_k());
        let mut batches = Vec::new();
        for Batch { x, ids, weights, .. } in &mut self.batches {
            let mut logits: Vec<_> = (0..self.tokens * experts).map(|_| rng.f32() - 3.0).collect();
            for (slot, id) in ids.to_vec::<i32>()?.into_iter().enumerate() {
                logits[slot / top_k * experts + id as usize] += 5.0;
            }
            let logits = upload(layer, self.tokens, &logits)?;
            layer.call(x, Route::logits(&logits)).record_routing(ids, weights).run()?;
            let [x, ids, weights] = [x, ids, weights].map(|tensor| tensor.clone());
            batches.push(Batch { x, ids, weights, logits: Some(logits) });
        }
        Ok(Self { tokens: self.tokens, batches, output: self.output.clone() })
    }

    /// The names of the kernels that a batch launches, in order.
    pub fn kernels<'a>(&self, layer: &'a Layer) -> Vec<&'a str> {
        let call = CallAddresses::nowhere(self.tokens as u32, self.batches[0].logits.is_some());
        let plan = internal::plan(layer).expect("a timed layer is on a GPU");
        plan.launches(&call).map(|launch| plan.kernels()[launch.kernel].name.as_str()).collect()
    }

    /// A graph of the first `kernels` launches of every batch.
    pub fn replay(
        &self,
        layer: &Layer,
        kernels: usize,
        workspace: &mut Workspace,
        stream: &Stream,
    ) -> Result<Replay> {
        let positions: Vec<_> = (0..kernels).collect();
        let graph = stream.capture(|stream| {
            self.batches.iter().try_for_each(|batch| {
                // SAFETY: only later launches are left out, and no kernel reads what they write.
                let call = unsafe { internal::only(batch.call(layer), &positions) };
                call.launch(&mut self.output.clone(), workspace, stream)
            })
        })?;
        Ok(Replay { graph, batches: self.batches.len() })
    }

    /// The microseconds that the host spends in one launch, with no graph.
    pub(super) fn host_time(
        &self,
        layer: &Layer,
        workspace: &mut Workspace,
        stream: &Stream,
    ) -> Result<f64> {
        let (mut output, started) = (self.output.clone(), Instant::now());
        let launches = self.batches.iter().cycle().take(HOST_LAUNCHES).map(|batch| {
            let started = Instant::now();
            batch.call(layer).launch(&mut output, workspace, stream)?;
            Ok(started.elapsed().as_secs_f64() * 1e6)
        });
        let samples = Samples::new(launches.collect::<Result<_>>()?);
        stream.synchronize()?;
        rest_after(started.elapsed());
        Ok(samples.median())
    }

    pub(super) fn demand(&self, shape: &Shape) -> Result<Demand> {
        let (mut experts, mut slots) = (0, 0);
        for batch in &self.batches {
            let mut ids = batch.ids.to_vec::<i32>()?;
            ids.retain(|&id| shape.local_experts().contains(&(id as usize)));
            slots += ids.len();
            experts += BTreeSet::from_iter(ids).len();
        }
        let mean = |total| total as f64 / self.batches.len() as f64;
        Ok(Demand { experts: mean(experts), slots: mean(slots) })
    }
}

impl Batch {
    fn call<'a>(&'a self, layer: &'a Layer) -> Call<'a> {
        let given = Route::top_k(&self.ids, &self.weights);
        layer.call(&self.x, self.logits.as_ref().map_or(given, Route::logits))
    }
}

/// The bytes of one expert's tensors that each GEMM reads, as the host stores them.
pub(super) fn expert_bytes(spec: &Spec, shape: &Shape) -> Result<[f64; 2]> {
    let mut bytes = [0.0; 2];
    for tensor in spec.tensors(shape)?.iter().filter(|it| !it.name().starts_with("routing.")) {
        let size = tensor.shape()[1..].iter().product::<usize>() * tensor.dtype().size();
        bytes[usize::from(tensor.name().starts_with("down."))] += size as f64;
    }
    Ok(bytes)
}

fn batch_count(shape: &Shape, tokens: usize, expert_bytes: f64) -> usize {
    let most = match tokens {
        ..=16 => 32,
        17..=256 => 8,
        257..=2048 => 4,
        _ => 2,
    };
    let idle = (1.0 - shape.top_k() as f64 / shape.experts() as f64).powf(tokens as f64);
    let batch_bytes = (1.0 - idle) * shape.local_experts().len() as f64 * expert_bytes;
    ((ENOUGH_BYTES / batch_bytes).ceil() as usize).clamp(1, most)
}

/// Uniform routing, with each batch's local experts renamed to the least recently used.
fn rotating_ids(shape: &Shape, tokens: usize, batches: usize, rng: &mut Rng) -> Vec<Vec<i32>> {
    let local = shape.local_experts();
    let mut coldest: Vec<i32> = local.clone().map(|id| id as i32).collect();
    rng.shuffle(&mut coldest);
    let mut all: Vec<usize> = (0..shape.experts()).collect();
    let batch = |_| {
        let (mut names, mut named) = (vec![None; all.len()], 0);
        let mut ids = Vec::new();
        for slot in (0..shape.top_k()).cycle().take(tokens * shape.top_k()) {
            let drawn = rng.usize(slot..all.len());
            all.swap(slot, drawn);
            let next_coldest = || {
                named += 1;
                coldest[named - 1]
            };
            ids.push(match all[slot] {
                id if local.contains(&id) => *names[id].get_or_insert_with(next_coldest),
                id => id as i32,
            });
        }
        coldest.rotate_left(named);
        ids
    };
    (0..batches).map(batch).collect()
}

fn upload<T: Element>(layer: &Layer, tokens: usize, values: &[T]) -> Result<Tensor> {
    Tensor::from_slice(&[tokens, values.len() / tokens], values)?.to(layer.device())
}

/// Roughly normal, with variance 1.
fn bell(rng: &mut Rng) -> f32 {
    (0..3).map(|_| 2.0 * rng.f32() - 1.0).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_local_expert_is_read_before_any_is_read_again() {
        for local in [0..60, 20..35] {
            let shape = Shape::builder().hidden(64).intermediate(64).experts(60).top_k(4);
            let shape = shape.local_experts(local.clone()).build().unwrap();
            let mut read = Vec::new();
            for ids in rotating_ids(&shape, 3, 40, &mut Rng::with_seed(1)) {
                assert!(ids.chunks(4).all(|token| BTreeSet::from_iter(token).len() == 4));
                let mut seen = BTreeSet::new();
                let is_new = |id: &i32| local.contains(&(*id as usize)) && seen.insert(*id);
                read.extend(ids.into_iter().filter(is_new));
            }
            assert!(read.len() > 3 * local.len());
            assert!(
                read.windows(local.len()).all(|run| BTreeSet::from_iter(run).len() == run.len())
            );
        }
    }
}
