//! Checking and timing schedules on a GPU.

use bytes::Bytes;
use nibble_moe_codegen::{DType, Shape, Spec, Task, spec::Gemm};
use nibble_moe_runtime::{Device, Error, ErrorKind, Module, Result, Schedule, Workspace};

use super::search::Trials;
use crate::{
    calls::{self, Arguments, poisoned},
    measure::{Samples, Stopwatch, Workload},
    verify::{Batch, Expected, Kind, Oracle, affordable, synthetic_tensors},
};

const SEED: u64 = 1;
/// The multiply-adds that the distinct tokens may cost the oracle. Larger batches repeat them.
const ORACLE_WORK: usize = 10_000_000_000;

const ROUGH_ROUNDS: usize = 3;
const CLOSE_ROUNDS: usize = 9;

/// What every bucket shares. The weights are seeded, because the oracle's bound is tight only on
/// such data, and speed does not depend on them.
pub(super) struct Rig {
    layer: Module,
    oracle: Oracle,
    distinct: Batch,
    stopwatch: Stopwatch,
}

impl Rig {
    pub fn new(spec: &Spec, shape: &Shape, device: &Device) -> Result<Self> {
        let stopwatch = Stopwatch::new(device)?;
        let tensors = synthetic_tensors(spec, shape, Kind::Varied, SEED)?;
        let mut oracle = Oracle::new(spec, shape, &tensors)?.on(device);
        let layer =
            Module::builder(spec.clone(), shape).tensors(tensors).max_tokens(1).build(device)?;

        let count = affordable(ORACLE_WORK, spec, shape);
        let mut distinct = Batch::for_layer(spec, shape, Kind::Varied, count.clamp(16, 128), SEED);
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
        let x = batch.input(self.layer.spec().input_dtype());
        let checked = Arguments::new(device, &x, &batch.ids, &batch.weights)?;
        let (workload, expected) =
            (Workload::new(&self.layer, tokens)?, self.oracle.expect(&batch));
        Ok(BucketTrials {
            rig: self,
            tokens,
            starting,
            workload,
            checked,
            expected,
            passed: Bytes::new(),
        })
    }
}

pub(super) struct BucketTrials<'a> {
    tokens: usize,
    starting: &'a mut dyn FnMut(&Schedule),
    rig: &'a Rig,
    workload: Workload,
    checked: Arguments,
    expected: Expected,
    /// The last output that passed. Most schedules give the same bits, which are quick to compare.
    passed: Bytes,
}

impl BucketTrials<'_> {
    fn layer(&self, schedule: &Schedule) -> Result<Module> {
        self.rig.layer.replanned(schedule.trial_tiles(self.tokens), self.tokens)
    }

    fn time(&self, layers: &[Module], rounds: usize) -> Result<Vec<Samples>> {
        let replay = |layer: &Module| {
            let workspace = &mut layer.workspace_for(self.tokens)?;
            self.workload.replay(layer, workspace, &self.rig.stopwatch.stream)
        };
        self.rig.stopwatch.race(&layers.iter().map(replay).collect::<Result<Vec<_>>>()?, rounds)
    }
}

impl Trials for BucketTrials<'_> {
    fn fault(&mut self, schedule: &Schedule) -> Result<Option<String>> {
        (self.starting)(schedule);
        let layer = match self.layer(schedule) {
            Err(error) if error.kind() == ErrorKind::Compiler => {
                return Ok(Some(error.to_string()));
            }
            built => built?,
        };
        // Otherwise what the last schedule wrote could stand in for what this one leaves out.
        let (device, bytes) = (layer.device(), layer.workspace_bytes_for(self.tokens));
        let workspace = Workspace::from_tensor(poisoned(device, DType::U8, &[bytes])?)?;
        let output =
            calls::finish(device, self.checked.call(&layer), workspace).map_err(|error| {
                Error::device(format!("{schedule}, at {} tokens: {error}", self.tokens))
            })?;

        let output = output.to(&Device::cpu())?;
        let bits = output.bytes()?;
        if bits != self.passed {
            if let Err(mismatch) = self.expected.check_tensor(&output) {
                return Ok(Some(mismatch.to_string()));
            }
            self.passed = bits;
        }
        Ok(None)
    }

    fn halves(&mut self, schedule: &Schedule) -> Result<[f64; 2]> {
        let layer = self.layer(schedule)?;
        let kernels = self.workload.steps(&layer)?;
        let is_down = |task| matches!(task, Task::Gemm { gemm: Gemm::Down, .. });
        let first_half = kernels.iter().take_while(|(_, tasks)| !is_down(tasks[0].1)).count();
        let samples = self.time(&[layer.shortened(first_half)?, layer], ROUGH_ROUNDS)?;
        Ok([samples[0].median(), samples[1].median() - samples[0].median()])
    }

    fn race(&mut self, schedules: &[Schedule]) -> Result<Vec<Samples>> {
        let layers = schedules.iter().map(|schedule| self.layer(schedule));
        self.time(&layers.collect::<Result<Vec<_>>>()?, CLOSE_ROUNDS)
    }
}
