//! Checking and timing schedules on a GPU.

use half::bf16;
use nibble_moe_codegen::{DType, Shape, Spec, spec::Definition};

use super::search::Trials;
use crate::{
    Device, Error, Layer, Result, Route, Schedule, Tensor, Workspace,
    measure::{Samples, Stopwatch, Workload},
    verify::{Batch, Expected, Kind, Oracle, synthetic_tensors},
};

const SEED: u64 = 1;
/// The multiply-adds that the distinct tokens may cost the oracle. Larger batches repeat them.
const ORACLE_WORK: usize = 10_000_000_000;
/// Every float type reads this byte, repeated, as NaN.
const POISON: u8 = 0xFF;
const ROUGH_ROUNDS: usize = 3;
const CLOSE_ROUNDS: usize = 9;

/// What every bucket shares. The weights are seeded, because the oracle's bound is tight only on
/// such data, and speed does not depend on them.
pub(super) struct Rig {
    layer: Layer,
    oracle: Oracle,
    distinct: Batch,
    stopwatch: Stopwatch,
}

impl Rig {
    pub fn new(spec: &Spec, shape: &Shape, device: &Device) -> Result<Self> {
        let stopwatch = Stopwatch::new(device)?;
        let tensors = synthetic_tensors(spec, shape, Kind::Varied, SEED)?;
        let mut oracle = Oracle::new(spec, shape, &tensors)?;
        let layer =
            Layer::builder(spec.clone(), shape).tensors(tensors).max_tokens(1).build(device)?;

        let matrices = shape.top_k() * Definition::of(spec).projections().len();
        let count = ORACLE_WORK / (matrices * shape.hidden() * shape.intermediate());
        let mut distinct = Batch::synthetic(shape, Kind::Varied, count.clamp(16, 128), SEED);
        // A token with no local expert would check nothing.
        let local = shape.local_experts();
        for (ids, spare) in distinct.ids.chunks_mut(shape.top_k()).zip(local.clone().cycle()) {
            if !ids.iter().any(|&id| local.contains(&(id as usize))) {
                ids[0] = spare as i32;
            }
        }
        // All at once, so that each expert is dequantized once. The oracle remembers them.
        oracle.expect(&distinct);
        Ok(Self { layer, oracle, distinct, stopwatch })
    }

    /// `starting` hears of each schedule before it first runs.
    pub fn bucket<'a>(
        &'a mut self,
        tokens: usize,
        starting: &'a mut dyn FnMut(&Schedule),
    ) -> Result<BucketTrials<'a>> {
        let (batch, device) = (self.distinct.resized(tokens), self.layer.device());
        let [hidden, top_k] = [self.layer.shape().hidden(), self.layer.shape().top_k()];
        Ok(BucketTrials {
            tokens,
            starting,
            base: &self.layer,
            stopwatch: &self.stopwatch,
            workload: Workload::new(&self.layer, tokens)?,
            x: Tensor::from_slice(&[tokens, hidden], &batch.x)?.to(device)?,
            ids: Tensor::from_slice(&[tokens, top_k], &batch.ids)?.to(device)?,
            weights: Tensor::from_slice(&[tokens, top_k], &batch.weights)?.to(device)?,
            expected: self.oracle.expect(&batch),
            passed: Vec::new(),
        })
    }
}

pub(super) struct BucketTrials<'a> {
    tokens: usize,
    starting: &'a mut dyn FnMut(&Schedule),
    base: &'a Layer,
    stopwatch: &'a Stopwatch,
    workload: Workload,
    /// The batch that is checked.
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    expected: Expected,
    /// The last output that passed. Most schedules give the same bits, which are quick to compare.
    passed: Vec<u16>,
}

impl BucketTrials<'_> {
    fn layer(&self, schedule: &Schedule) -> Result<Layer> {
        self.base.replanned(&schedule.trial_tiles(self.tokens), self.tokens)
    }
}

impl Trials for BucketTrials<'_> {
    fn fault(&mut self, schedule: &Schedule) -> Result<Option<String>> {
        (self.starting)(schedule);
        let layer = match self.layer(schedule) {
            Err(Error::Compiler(rejection)) => return Ok(Some(rejection)),
            built => built?,
        };
        // Otherwise what the last schedule wrote could stand in for what this one leaves out.
        let poisoned =
            |dtype, shape: &[usize]| Tensor::filled(layer.device(), dtype, shape, POISON);
        let mut workspace = Workspace(poisoned(DType::U8, &[layer.workspace_bytes()])?);
        let mut output = poisoned(DType::Bf16, self.x.shape())?;
        let stream = &self.stopwatch.stream;
        let call = layer.call(&self.x, Route::top_k(&self.ids, &self.weights));
        let ran =
            call.launch(&mut output, &mut workspace, stream).and_then(|()| stream.synchronize());
        ran.map_err(|error| {
            Error::Device(format!("{schedule}, at {} tokens: {error}", self.tokens))
        })?;

        let bits: Vec<u16> = bytemuck::cast_vec(output.to_vec::<bf16>()?);
        if bits != self.passed {
            if let Err(mismatch) = self.expected.check(bytemuck::cast_slice(&bits)) {
                return Ok(Some(mismatch.to_string()));
            }
            self.passed = bits;
        }
        Ok(None)
    }

    fn halves(&mut self, schedule: &Schedule) -> Result<[f64; 2]> {
        let (layer, stream) = (self.layer(schedule)?, &self.stopwatch.stream);
        let (kernels, workspace) = (self.workload.kernels(&layer), &mut layer.workspace()?);
        let first_half = kernels.iter().take_while(|name| !name.contains("_down")).count();
        let mut replay = |count| self.workload.replay(&layer, count, workspace, stream);
        let replays = [replay(first_half)?, replay(kernels.len())?];
        let samples = self.stopwatch.race(&replays, ROUGH_ROUNDS)?;
        Ok([samples[0].median(), samples[1].median() - samples[0].median()])
    }

    fn race(&mut self, schedules: &[Schedule]) -> Result<Vec<Samples>> {
        let replay = |schedule| {
            let layer = self.layer(schedule)?;
            let kernels = self.workload.kernels(&layer).len();
            self.workload.replay(&layer, kernels, &mut layer.workspace()?, &self.stopwatch.stream)
        };
        let replays: Vec<_> = schedules.iter().map(replay).collect::<Result<_>>()?;
        self.stopwatch.race(&replays, CLOSE_ROUNDS)
    }
}
