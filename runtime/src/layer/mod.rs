//! A prepared layer: building it, and calling it.

mod builder;
mod call;
mod gpu;
mod job;
mod pack;

use std::{fmt, sync::Arc};

pub use builder::LayerBuilder;
pub use call::{Call, Route};
use gpu::GpuLayer;
pub(crate) use job::{Job, Selection};
use nibble_moe_codegen::{DType, Shape, Spec, spec::Tile};

use crate::{Device, Error, Result, Tensor, Workspace, cpu::CpuLayer};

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

    /// The size of the workspace that its calls need.
    pub fn workspace_bytes(&self) -> usize {
        self.gpu().map_or(0, |gpu| gpu.workspace_bytes)
    }

    /// Allocates a workspace of that size.
    pub fn workspace(&self) -> Result<Workspace> {
        Tensor::allocate(self.device(), DType::U8, &[self.workspace_bytes()]).map(Workspace)
    }

    /// Describes a call on `x`, which is BF16 `[tokens, hidden]`. Nothing runs until it is launched.
    pub fn call<'a>(&'a self, x: &'a Tensor, route: Route<'a>) -> Call<'a> {
        Call::new(self, x, route)
    }

    pub(crate) fn gpu(&self) -> Option<&GpuLayer> {
        match &self.0.engine {
            Engine::Gpu(gpu) => Some(gpu),
            Engine::Cpu(_) => None,
        }
    }

    pub(crate) fn retuned(&self, tuning: &[Tile], max_tokens: usize) -> Result<Self> {
        let Prepared { spec, shape, device, .. } = &*self.0;
        let gpu = self.gpu().ok_or_else(|| Error::Usage("the CPU has no tiles to tune".into()))?;
        let engine = Engine::Gpu(Box::new(gpu.retuned(spec, shape, max_tokens, tuning)?));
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
