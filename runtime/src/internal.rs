//! Hooks for tuning, benchmarks and tests. The `nibble-moe` crate does not re-export them.

use std::{path::Path, time::Duration};

use nibble_moe_codegen::{Plan, Shape, Spec, spec::Tile};

use crate::{
    Call, Device, Error, Layer, Result, Schedule, Stream,
    cuda::Event,
    layer::Selection,
    measure,
    schedule::with_tiling,
    tuning::{Gpu, TuningFile},
};
pub use crate::{
    files::replace_file,
    jit::kernels_compiled,
    measure::{MOST_TOKENS as MOST_TIMED_TOKENS, bench},
};

/// A second layer over the same packed weights, with other tiles and another token limit.
pub fn retuned(layer: &Layer, tuning: &[Tile], max_tokens: usize) -> Result<Layer> {
    layer.retuned(layer.spec(), tuning, max_tokens)
}

/// A spec that declares the schedules that `spec` gets with a tuning file, up to the most
/// tokens that can be tuned for.
pub fn declaring_tuned(spec: &Spec, shape: &Shape, device: &Device, file: &Path) -> Result<Spec> {
    let gpu = Gpu::of(measure::gpu(device)?)?;
    let tiles = TuningFile::open(file)?.tuned(gpu, spec, shape).tiles;
    let plan = Plan::new(spec, shape, gpu.target, measure::MOST_TOKENS, &tiles)?;
    let bands = plan.schedules().flat_map(|(range, knobs)| Schedule(knobs).tiles(range));
    Ok(with_tiling(spec, bands.collect()))
}

/// Why a layer's tuning file, or a part of it, was passed over.
pub fn tuning_warnings(layer: &Layer) -> &[String] {
    layer.gpu().map_or(&[], |gpu| &gpu.tuning_warnings)
}

/// The plan of a layer on a GPU.
pub fn plan(layer: &Layer) -> Option<&Plan> {
    layer.gpu().map(|gpu| &gpu.plan)
}

/// The size of a layer's packed weights on a GPU.
pub fn packed_bytes(layer: &Layer) -> Option<usize> {
    layer.gpu().map(|gpu| gpu.weights.memory.extent().bytes())
}

/// Has a call on a GPU queue only the launches at these positions of `Plan::launches`.
///
/// # Safety
/// When it runs, the workspace holds what the launches left out would have put there, as it does
/// after a whole call with the same plan and inputs. Kernels trust the indices that they find.
pub unsafe fn only<'a>(call: Call<'a>, positions: &[usize]) -> Call<'a> {
    call.select(Selection::of(positions))
}

/// The GPU's time, by events, for what `launch` queues on the stream. Waits for it.
pub fn time(stream: &Stream, launch: impl FnOnce() -> Result<()>) -> Result<Duration> {
    let Some(queue) = &stream.queue else {
        return Err(Error::Usage("events time a GPU's stream, and this one is on the CPU".into()));
    };
    let current = queue.context.enter()?;
    let (start, end) = (Event::timed(&current)?, Event::timed(&current)?);
    start.record(&current, queue)?;
    launch()?;
    end.record(&current, queue)?;
    end.since(&current, &start)
}
