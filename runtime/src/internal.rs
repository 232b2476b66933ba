//! Hooks for tuning, benchmarks and tests. The `nibble-moe` crate does not re-export them.

use std::time::Duration;

use nibble_moe_codegen::{Plan, spec::Tile};

pub use crate::jit::kernels_compiled;
use crate::{Call, Error, Layer, Result, Stream, cuda::Event, layer::Selection};

/// A second layer over the same packed weights, with other tiles and another token limit.
pub fn retuned(layer: &Layer, tuning: &[Tile], max_tokens: usize) -> Result<Layer> {
    layer.retuned(tuning, max_tokens)
}

/// The plan of a layer on a GPU.
pub fn plan(layer: &Layer) -> Option<&Plan> {
    layer.gpu().map(|gpu| &gpu.plan)
}

/// The size of a layer's packed weights on a GPU.
pub fn packed_bytes(layer: &Layer) -> Option<usize> {
    layer.gpu().map(|gpu| gpu.weights.memory.extent().bytes())
}

/// Each spill or serialised `wgmma` in a layer's kernels, after the kernel's name.
pub fn performance_faults(layer: &Layer) -> Vec<String> {
    let kernels =
        layer.gpu().into_iter().flat_map(|gpu| gpu.plan.kernels().iter().zip(&gpu.modules));
    kernels
        .flat_map(|(kernel, loaded)| {
            loaded.performance_faults.iter().map(|fault| format!("{}: {fault}", kernel.name))
        })
        .collect()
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
