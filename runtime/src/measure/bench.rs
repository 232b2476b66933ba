//! A layer's speed, start-up and memory. `docs/tuning.md` explains each figure.

use std::{collections::BTreeMap, path::Path, time::Instant};

use nibble_moe_codegen::{Shape, Spec, spec::Definition};
use serde::Serialize;

pub use super::stopwatch::Ceilings;
use super::{
    Stopwatch, Workload, checked_counts, gpu,
    workload::{Demand, expert_bytes},
};
use crate::{Device, Layer, Result, Tensor, internal, layer::DEFAULT_MAX_TOKENS};

const ROUNDS: usize = 7;

/// What to measure.
#[derive(Debug, Clone, Copy)]
pub struct Options<'a> {
    /// The token counts.
    pub tokens: &'a [usize],
    /// Whether calls route from logits.
    pub logits: bool,
    /// The tuning file to build with.
    pub tuning: Option<&'a Path>,
}

/// One layer's figures.
#[derive(Debug, Serialize)]
#[allow(missing_docs)]
pub struct Benchmark {
    pub name: String,
    pub hidden: usize,
    pub intermediate: usize,
    pub experts: usize,
    pub local_experts: usize,
    pub top_k: usize,
    pub max_tokens: usize,
    pub ceilings: Ceilings,
    pub startup: Startup,
    pub memory: Memory,
    pub cells: Vec<Cell>,
}

/// The cost of building the layer from tensors in device memory.
#[derive(Debug, Serialize)]
pub struct Startup {
    /// The first build, with whatever the disk cache held.
    pub ready_s: f64,
    /// The part of it that went on planning, opening NVRTC, compiling and loading.
    pub first_modules_ms: f64,
    /// The kernels that it compiled.
    pub kernels_compiled: usize,
    /// Planning and loading in a second build, after the modules were unloaded.
    pub warm_modules_ms: f64,
    /// The tensors' bytes over the time to allocate and pack, in the second build.
    pub packing_gb_s: f64,
}

/// Sizes on the device.
#[derive(Debug, Serialize)]
#[allow(missing_docs)]
pub struct Memory {
    pub tensor_bytes: usize,
    pub packed_bytes: usize,
    pub workspace_bytes: usize,
}

/// The figures for one token count.
#[derive(Debug, Serialize)]
pub struct Cell {
    /// T.
    pub tokens: usize,
    /// The schedule's text.
    pub schedule: String,
    /// The whole layer's.
    #[serde(flatten)]
    pub speed: Speed,
    /// From logits: the time beyond that of the same routing given as ids and weights.
    pub routing_us: Option<f64>,
    /// The host's time in one launch.
    pub host_us: f64,
    /// In the order of launch. Their times add up to the layer's.
    pub kernels: Vec<KernelTime>,
}

/// What one kernel adds to those before it.
#[derive(Debug, Serialize)]
#[allow(missing_docs)]
pub struct KernelTime {
    pub name: String,
    #[serde(flatten)]
    pub speed: Speed,
}

/// A time, and the rates that follow for the work that cannot be avoided, if there is any.
#[derive(Debug, Serialize)]
#[allow(missing_docs)]
pub struct Speed {
    pub us: f64,
    pub tb_s: Option<f64>,
    pub tflop_s: Option<f64>,
    pub floor_us: Option<f64>,
    pub share_of_floor: Option<f64>,
}

/// Builds a layer twice, and times it at each token count.
pub fn run(
    spec: &Spec,
    shape: &Shape,
    tensors: impl IntoIterator<Item = (String, Tensor)>,
    device: &Device,
    options: Options<'_>,
) -> Result<Benchmark> {
    let counts = checked_counts(options.tokens)?;
    let max_tokens = counts[counts.len() - 1].max(DEFAULT_MAX_TOKENS);
    gpu(device)?;
    let tensors = tensors.into_iter().map(|(name, tensor)| Ok((name, tensor.to(device)?)));
    let tensors: BTreeMap<_, _> = tensors.collect::<Result<_>>()?;
    let tensor_bytes = tensors.values().map(|tensor| tensor.extent().bytes()).sum();
    let mut builder = Layer::builder(spec.clone(), shape).tensors(tensors).max_tokens(max_tokens);
    if let Some(file) = options.tuning {
        builder = builder.tuning(file);
    }

    let build_times = |layer: &Layer| layer.gpu().expect("the device is a GPU").build_times;
    let (started, compiled_before) = (Instant::now(), internal::kernels_compiled());
    let layer = builder.clone().build(device)?;
    let (ready, first) = (started.elapsed(), build_times(&layer));
    let kernels_compiled = internal::kernels_compiled() - compiled_before;
    drop(layer);
    let layer = builder.build(device)?;
    let second = build_times(&layer);

    let stopwatch = Stopwatch::new(device)?;
    let ceilings = stopwatch.ceilings()?;
    let measure = |tokens| cell(&layer, &stopwatch, ceilings, tokens, options.logits);
    Ok(Benchmark {
        name: spec.name().into(),
        hidden: shape.hidden(),
        intermediate: shape.intermediate(),
        experts: shape.experts(),
        local_experts: shape.local_experts().len(),
        top_k: shape.top_k(),
        max_tokens,
        ceilings,
        startup: Startup {
            ready_s: ready.as_secs_f64(),
            first_modules_ms: first.modules.as_secs_f64() * 1e3,
            kernels_compiled,
            warm_modules_ms: second.modules.as_secs_f64() * 1e3,
            packing_gb_s: tensor_bytes as f64 / second.packing.as_secs_f64() / 1e9,
        },
        memory: Memory {
            tensor_bytes,
            packed_bytes: internal::packed_bytes(&layer).expect("the device is a GPU"),
            workspace_bytes: layer.workspace_bytes(),
        },
        cells: counts.into_iter().map(measure).collect::<Result<_>>()?,
    })
}

fn cell(
    layer: &Layer,
    stopwatch: &Stopwatch,
    ceilings: Ceilings,
    tokens: usize,
    logits: bool,
) -> Result<Cell> {
    let (stream, workspace) = (&stopwatch.stream, &mut layer.workspace()?);
    let mut given = Workload::new(layer, tokens)?;
    let routed = logits.then(|| given.routed_by(layer)).transpose()?;
    let workload = routed.as_ref().unwrap_or(&given);

    // Kernels overlap, so each is charged what it adds to a graph of those before it.
    let names = workload.kernels(layer);
    let prefixes = (1..=names.len()).map(|count| workload.replay(layer, count, workspace, stream));
    let mut replays: Vec<_> = prefixes.collect::<Result<_>>()?;
    if logits {
        replays.push(given.replay(layer, given.kernels(layer).len(), workspace, stream)?);
    }
    let mut times = vec![0.0];
    times.extend(stopwatch.race(&replays, ROUNDS)?.iter().map(|samples| samples.median()));
    let whole = times[names.len()];

    let (spec, shape) = (layer.spec(), layer.shape());
    let needs = Needs::new(spec, shape, tokens, workload.demand(shape)?)?;
    let kernels = names.iter().zip(times.windows(2)).map(|(&name, times)| KernelTime {
        name: name.into(),
        speed: needs.of_kernel(name).speed(times[1] - times[0], ceilings),
    });
    Ok(Cell {
        tokens,
        schedule: layer.schedules(tokens)?[0].to_string(),
        speed: needs.of_layer().speed(whole, ceilings),
        routing_us: times.get(names.len() + 1).map(|without| whole - without),
        host_us: workload.host_time(layer, workspace, stream)?,
        kernels: kernels.collect(),
    })
}

/// The work in one batch.
struct Needs {
    gate_up: Work,
    down: Work,
    sum: Work,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
struct Work {
    bytes: f64,
    flops: f64,
}

impl Needs {
    fn new(spec: &Spec, shape: &Shape, tokens: usize, demand: Demand) -> Result<Self> {
        let row_bytes = 2.0 * shape.hidden() as f64;
        let matrix_flops = 2.0 * demand.slots * (shape.hidden() * shape.intermediate()) as f64;
        // One reads the input, and the other is charged with the output.
        let gemm = |expert_bytes: f64, matrices: usize| Work {
            bytes: demand.experts * expert_bytes + tokens as f64 * row_bytes,
            flops: matrices as f64 * matrix_flops,
        };
        let [gate_up, down] = expert_bytes(spec, shape)?;
        Ok(Self {
            gate_up: gemm(gate_up, Definition::of(spec).projections().len() - 1),
            down: gemm(down, 1),
            sum: Work { bytes: (demand.slots + tokens as f64) * row_bytes, flops: 0.0 },
        })
    }

    /// Without the intermediate and the experts' results, which need not reach memory.
    fn of_layer(&self) -> Work {
        let Self { gate_up, down, .. } = self;
        Work { bytes: gate_up.bytes + down.bytes, flops: gate_up.flops + down.flops }
    }

    fn of_kernel(&self, name: &str) -> Work {
        let known = [("_gate_up", self.gate_up), ("_down", self.down), ("_sum", self.sum)];
        known.into_iter().find(|(part, _)| name.contains(part)).unwrap_or_default().1
    }
}

impl Work {
    fn speed(self, us: f64, ceilings: Ceilings) -> Speed {
        let floor = (self.bytes / ceilings.tb_s).max(self.flops / ceilings.tflop_s) / 1e6;
        // A kernel that hides behind another can add nothing, or less by noise.
        let per_us = |amount: f64| (amount > 0.0 && us > 0.0).then(|| amount / us);
        Speed {
            us,
            tb_s: per_us(self.bytes / 1e6),
            tflop_s: per_us(self.flops / 1e6),
            floor_us: (floor > 0.0).then_some(floor),
            share_of_floor: per_us(floor),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tuning::tests::{shape, spec};

    #[test]
    fn the_floor_is_the_slower_of_reading_and_multiplying() {
        let spec = spec("weights: MxFp4 as Bf16, epilogue: SwiGlu, routing: DeepSeekV3");
        let demand = Demand { experts: 10.0, slots: 24.0 };
        let needs = Needs::new(&spec, &shape([2048, 512, 64, 8]), 3, demand).unwrap();
        let weights = 3.0 * 2048.0 * 512.0;
        let bytes = 10.0 * weights * (0.5 + 1.0 / 32.0) + 2.0 * 3.0 * 2048.0 * 2.0;
        assert_eq!(needs.of_layer(), Work { bytes, flops: 2.0 * 24.0 * weights });
        assert_eq!(needs.of_kernel("nibble_down_128x16x256_s4_w8").flops, 16.0 * weights);
        assert_eq!(needs.of_kernel("nibble_sort"), Work::default());

        let ceilings = Ceilings { tb_s: 2.0, tflop_s: 500.0 };
        let reading = Work { bytes: 8e6, flops: 1e9 }.speed(8.0, ceilings);
        assert_eq!([reading.tb_s, reading.tflop_s], [Some(1.0), Some(125.0)]);
        assert_eq!([reading.floor_us, reading.share_of_floor], [Some(4.0), Some(0.5)]);
        assert_eq!(Work { bytes: 8e6, flops: 3e9 }.speed(8.0, ceilings).floor_us, Some(6.0));
        assert_eq!(Work { bytes: 8e6, flops: 0.0 }.speed(-0.1, ceilings).share_of_floor, None);
    }
}
