//! A prepared layer: building it, and calling it.

mod builder;
mod call;
mod gpu;
mod job;
mod pack;

use std::{fmt, ops::RangeInclusive, sync::Arc};

pub(crate) use builder::DEFAULT_MAX_TOKENS;
pub use builder::LayerBuilder;
pub use call::{Call, Route};
use gpu::GpuLayer;
pub(crate) use job::{Job, Selection};
use nibble_moe_codegen::{DType, Shape, Spec, spec::Tile};

use crate::{
    Device, Error, Result, Schedule, Tensor, Workspace, cpu::CpuLayer, schedule::with_tiling,
};

/// A layer with its weights, ready to launch on one device. Threads may share it.
pub struct Layer(Arc<Prepared>);

struct Prepared {
    spec: Spec,
    shape: Shape,
    device: Device,
    max_tokens: usize,
    engine: Engine,
}

enum Engine {
    Cpu(Box<CpuLayer>),
    Gpu(Box<GpuLayer>),
}

impl Prepared {
    fn workspace_bytes(&self, tokens: usize) -> usize {
        match &self.engine {
            Engine::Gpu(gpu) => gpu.plan.workspace_bytes(tokens.min(self.max_tokens)),
            Engine::Cpu(_) => 0,
        }
    }
}

impl Layer {
    /// Starts a layer from its declaration and sizes.
    pub fn builder(spec: Spec, shape: &Shape) -> LayerBuilder {
        LayerBuilder::new(spec, shape.clone())
    }

    /// What it computes.
    pub fn spec(&self) -> &Spec {
        &self.0.spec
    }

    /// Its sizes.
    pub fn shape(&self) -> &Shape {
        &self.0.shape
    }

    /// Where it runs.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// The most tokens that one call may have.
    pub fn max_tokens(&self) -> usize {
        self.0.max_tokens
    }

    /// The size of a workspace that serves all its calls.
    pub fn workspace_bytes(&self) -> usize {
        self.workspace_bytes_for(self.max_tokens())
    }

    /// The size of a workspace that serves its calls of up to this many tokens.
    pub fn workspace_bytes_for(&self, tokens: usize) -> usize {
        self.0.workspace_bytes(tokens)
    }

    /// Allocates a workspace that serves all its calls.
    pub fn workspace(&self) -> Result<Workspace> {
        Tensor::allocate(self.device(), DType::U8, &[self.workspace_bytes()]).map(Workspace)
    }

    /// Describes a call on `x`, which is BF16 `[tokens, hidden]`. Nothing runs until it is launched.
    pub fn call<'a>(&'a self, x: &'a Tensor, route: Route<'a>) -> Call<'a> {
        Call::new(self, x, route)
    }

    /// Valid schedules for a call of this many tokens: the one in use, then the others that are
    /// worth timing. The CPU has none.
    pub fn schedules(&self, tokens: usize) -> Result<Vec<Schedule>> {
        self.served(tokens..=tokens)?;
        let Some(gpu) = self.gpu() else { return Ok(Vec::new()) };
        let in_use = gpu.plan.schedules().filter(|(range, _)| range.contains(&(tokens as u32)));
        let mut listed: Vec<_> = in_use.map(|(_, knobs)| Schedule(knobs)).collect();
        let mut others =
            Schedule::candidates(self.spec(), self.shape(), gpu.context.target()?, tokens)?;
        others.retain(|other| !listed.contains(other));
        listed.extend(others);
        Ok(listed)
    }

    /// A layer that runs these token counts with `schedule`, whatever is declared or tuned, and all
    /// others as this one does. The two share their weights. It may compile.
    pub fn with_schedule(
        &self,
        tokens: RangeInclusive<usize>,
        schedule: &Schedule,
    ) -> Result<Self> {
        let forced = schedule.tiles(self.served(tokens)?);
        let bands = self.gpu().into_iter().flat_map(|gpu| gpu.plan.schedules());
        let others = bands.flat_map(|(range, knobs)| Schedule(knobs).tiles(range));
        self.replanned(&forced.into_iter().chain(others).collect::<Vec<_>>(), self.max_tokens())
    }

    /// Token counts that a call may have.
    fn served(&self, tokens: RangeInclusive<usize>) -> Result<RangeInclusive<u32>> {
        let ((first, last), most) = (tokens.into_inner(), self.max_tokens());
        if !(1 <= first && first <= last && last <= most) {
            let asked = if first == last { first.to_string() } else { format!("{first}..={last}") };
            return Err(Error::Usage(format!(
                "`tokens` is {asked}, but the layer has schedules for 1 to {most}, its `max_tokens`"
            )));
        }
        Ok(first as u32..=last as u32)
    }

    pub(crate) fn gpu(&self) -> Option<&GpuLayer> {
        match &self.0.engine {
            Engine::Gpu(gpu) => Some(gpu),
            Engine::Cpu(_) => None,
        }
    }

    /// The same weights with these tiles in place of the declared ones. The first that applies wins.
    pub(crate) fn replanned(&self, tiles: &[Tile], max_tokens: usize) -> Result<Self> {
        self.retuned(&with_tiling(self.spec(), Vec::new()), tiles, max_tokens)
    }

    /// `planned` differs from the layer's spec at most in its tiling.
    pub(crate) fn retuned(
        &self,
        planned: &Spec,
        tuning: &[Tile],
        max_tokens: usize,
    ) -> Result<Self> {
        let Prepared { spec, shape, device, .. } = &*self.0;
        let gpu = self.gpu().ok_or_else(|| Error::Usage("the CPU has no schedules".into()))?;
        let engine = Engine::Gpu(Box::new(gpu.retuned(planned, shape, max_tokens, tuning)?));
        let (spec, shape, device) = (spec.clone(), shape.clone(), device.clone());
        Ok(Self(Arc::new(Prepared { spec, shape, device, max_tokens, engine })))
    }
}

impl fmt::Debug for Layer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Layer")
            .field("name", &self.spec().name())
            .field("shape", self.shape())
            .field("device", self.device())
            .field("max_tokens", &self.max_tokens())
            .finish_non_exhaustive()
    }
}
