//! Hooks for tuning, benchmarks and tests. The `nibble-moe` crate does not re-export them.

use std::{path::Path, time::Duration};

use nibble_moe_codegen::{
    Plan, Shape, Spec,
    spec::{Definition, Part, Role, Tile},
};

use crate::{
    Device, Error, Layer, Result, Schedule, Stream,
    cuda::Event,
    layer::own_shape,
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
    layer.0.retuned(layer.spec(), tuning, max_tokens).map(Layer)
}

/// A spec that declares the schedules that `spec` gets with a tuning file, up to the most
/// tokens that can be tuned for. In a block, only the routed and the shared experts get them.
pub fn declaring_tuned(spec: &Spec, shape: &Shape, device: &Device, file: &Path) -> Result<Spec> {
    let (gpu, file) = (Gpu::of(measure::gpu(device)?)?, TuningFile::open(file)?);
    let tiling = |spec: &Spec, shape: &Shape| -> Result<Vec<Tile>> {
        let tiles = file.tuned(gpu, spec, shape).tiles;
        let plan = Plan::new(spec, shape, gpu.target, measure::MOST_TOKENS, &tiles)?;
        Ok(plan.schedules().flat_map(|(range, knobs)| Schedule(knobs).tiles(range)).collect())
    };
    if !spec.is_block() {
        return Ok(with_tiling(spec, tiling(spec, &own_shape(spec, shape)?)?));
    }
    let mut definition = Definition::of(spec).clone();
    for Part { role, spec, shape } in definition.parts(shape)? {
        let shared = definition.block.as_mut().and_then(|block| block.shared.as_mut());
        match (role, shared) {
            (Role::Experts, _) => definition.tiling = tiling(&spec, &shape)?,
            (Role::Shared, Some(shared)) => shared.expert.tiling = tiling(&spec, &shape)?,
            _ => (),
        }
    }
    Ok(definition.into_spec())
}

/// What did not apply of a layer's tuning file, its bundle or the FP8 path.
pub fn warnings(layer: &Layer) -> &[String] {
    &layer.0.warnings
}

/// [`warnings`] for a linear.
pub fn linear_warnings(linear: &crate::Linear) -> &[String] {
    &linear.0.warnings
}

/// [`warnings`] for a block.
pub fn block_warnings(block: &crate::Block) -> &[String] {
    &block.0.warnings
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
