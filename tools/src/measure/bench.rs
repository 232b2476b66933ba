//! The speed, start-up and memory of a layer, a linear or a block.
//! `bench --help` explains each figure.

use std::{collections::BTreeMap, path::Path, time::Instant};

use nibble_moe_codegen::{
    Shape, Spec, Task,
    spec::{Block, Part, Role},
};
use nibble_moe_runtime::{
    DEFAULT_MAX_TOKENS, Device, Module, Result, Tensor, kernels_compiled, tensor::widen,
    tuning::Gpu,
};
use serde::Serialize;

use super::{
    Stopwatch, Workload, checked_counts,
    cost::{Cost, Needs},
};
use crate::calls;

pub use super::{cost::Speed, stopwatch::Ceilings};

const ROUNDS: usize = 7;

#[derive(Debug, Clone, Copy)]
pub struct Options<'a> {
    pub tokens: &'a [usize],
    /// Whether a layer's calls route from logits.
    pub logits: bool,
    pub tuning: Option<&'a Path>,
}

/// One layer's figures.
#[derive(Debug, Serialize)]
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
    pub kernels_compiled: usize,
    /// Planning and loading in a second build, after the modules were unloaded.
    pub warm_modules_ms: f64,
    /// The tensors' bytes over the time to allocate and pack, in the second build.
    pub packing_gb_s: f64,
}

/// Sizes on the device.
#[derive(Debug, Serialize)]
pub struct Memory {
    pub tensor_bytes: usize,
    pub packed_bytes: usize,
    pub workspace_bytes: usize,
}

/// The figures for one token count.
#[derive(Debug, Serialize)]
pub struct Cell {
    pub tokens: usize,
    /// The schedule's text; in a block, that of its routed experts.
    pub schedule: String,
    /// The whole layer's.
    #[serde(flatten)]
    pub speed: Speed,
    /// In a block: the time of its routed experts alone, from the same logits.
    pub experts_us: Option<f64>,
    /// From logits: the time beyond that of the same routing given as ids and weights.
    pub routing_us: Option<f64>,
    /// The host's time in one launch.
    pub host_us: f64,
    /// In the order of launch. Their times add up to the layer's.
    pub kernels: Vec<KernelTime>,
}

/// What one kernel adds to those before it.
#[derive(Debug, Serialize)]
pub struct KernelTime {
    /// In a block, the part that it belongs to.
    pub part: Option<&'static str>,
    pub name: String,
    #[serde(flatten)]
    pub speed: Speed,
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
    Gpu::of(device)?;
    let tensors = tensors.into_iter().map(|(name, tensor)| Ok((name, tensor.to(device)?)));
    let tensors: BTreeMap<_, _> = tensors.collect::<Result<_>>()?;
    let tensor_bytes = tensors.values().map(|tensor| tensor.byte_count()).sum();
    let router = tensors.get(Block::ROUTER_WEIGHT).map(widen).transpose()?;
    let mut builder = Module::builder(spec.clone(), shape).tensors(tensors).max_tokens(max_tokens);
    if let Some(file) = options.tuning {
        builder = builder.tuning(file);
    }

    let (started, compiled_before) = (Instant::now(), kernels_compiled());
    let layer = builder.clone().build(device)?;
    let (ready, first) = (started.elapsed(), layer.build_times());
    let compiled = kernels_compiled() - compiled_before;
    drop(layer);
    let layer = builder.build(device)?;
    let second = layer.build_times();

    let stopwatch = Stopwatch::new(device)?;
    let ceilings = stopwatch.ceilings()?;
    let from_logits = options.logits && calls::takes_route(&layer);
    let measure =
        |tokens| cell(&layer, &stopwatch, ceilings, tokens, router.as_deref(), from_logits);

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
            kernels_compiled: compiled,
            warm_modules_ms: second.modules.as_secs_f64() * 1e3,
            packing_gb_s: tensor_bytes as f64 / second.packing.as_secs_f64() / 1e9,
        },
        memory: Memory {
            tensor_bytes,
            packed_bytes: layer.packed_bytes(),
            workspace_bytes: layer.workspace_bytes_for(max_tokens),
        },
        cells: counts.into_iter().map(measure).collect::<Result<_>>()?,
    })
}

/// `router` is a block's weights.
fn cell(
    layer: &Module,
    stopwatch: &Stopwatch,
    ceilings: Ceilings,
    tokens: usize,
    router: Option<&[f32]>,
    from_logits: bool,
) -> Result<Cell> {
    let (stream, workspace) = (&stopwatch.stream, &mut layer.workspace_for(tokens)?);
    let mut workload = Workload::new(layer, tokens)?;
    // The routed experts alone from logits, in a block; then from ids and weights.
    let mut baselines = Vec::new();
    if let Some(router) = router {
        workload.steer(layer, router)?;
        let experts = layer.experts_alone()?;
        for alone in workload.for_experts(&experts)? {
            baselines.push(alone.replay(&experts, workspace, stream)?);
        }
    } else if from_logits {
        let routed = workload.routed_by(layer)?;
        baselines.push(workload.replay(layer, workspace, stream)?);
        workload = routed;
    }

    // Kernels overlap, so each is charged what it adds to a graph of those before it.
    let steps = workload.steps(layer)?;
    let prefixes =
        (1..=steps.len()).map(|it| workload.replay(&layer.shortened(it)?, workspace, stream));
    let mut replays: Vec<_> = prefixes.collect::<Result<_>>()?;
    replays.extend(baselines);
    let mut times = vec![0.0];
    times.extend(stopwatch.race(&replays, ROUNDS)?.iter().map(|samples| samples.median()));
    let whole = times[steps.len()];
    let (experts_us, routing_us) = match times[steps.len() + 1..] {
        [from_logits, given] => (Some(from_logits), Some(from_logits - given)),
        [given] => (None, Some(whole - given)),
        _ => (None, None),
    };

    let has_fp8 =
        steps.iter().any(|(_, tasks)| matches!(tasks[0].1, Task::Gemm { is_fp8: true, .. }));
    let needs = |stage: &Part| {
        let needs = Needs::new(&stage.definition, &stage.shape, tokens, workload.demand(stage)?);
        needs.map(|it| if has_fp8 && stage.definition.is_routed() { it.in_fp8() } else { it })
    };
    let kernels = steps.iter().zip(times.windows(2)).map(|((kernel, tasks), times)| {
        let costs = tasks.iter().map(|&(part, task)| Ok(needs(part)?.of_kernel(task)));
        Ok(KernelTime {
            part: tasks[0].0.role.map(Role::prefix),
            name: kernel.name.clone(),
            speed: costs.sum::<Result<Cost>>()?.speed(times[1] - times[0], ceilings),
        })
    });
    let work = layer.parts().map(|stage| Ok(needs(stage)?.of_layer()));
    Ok(Cell {
        tokens,
        schedule: layer.schedule(tokens)?.to_string(),
        speed: work.sum::<Result<Cost>>()?.speed(whole, ceilings),
        experts_us,
        routing_us,
        host_us: workload.host_time(layer, workspace, stream)?,
        kernels: kernels.collect::<Result<_>>()?,
    })
}
