//! What a layer, a linear and a block all are: stages that run in turn on shared buffers.

use std::sync::{Arc, Mutex};

use nibble_moe_codegen::{
    DType, Shape, Spec, TensorSpec,
    spec::{Gemm, Part},
};
use nibble_moe_reference::evaluate::CpuLayer;

use super::{
    Identity,
    enqueue::Kernels,
    gpu::{BuildTimes, Weights},
};
use crate::{Error, Result, device::Device, lock};

#[derive(Clone, derive_more::Debug)]
#[debug("`{}` at {shape:?} on {device}, for {max_tokens} tokens", spec.name())]
pub(crate) struct Prepared {
    pub spec: Spec,
    pub shape: Shape,
    pub device: Device,
    pub max_tokens: usize,
    pub identity: Arc<Identity>,
    /// The CPU has none.
    pub(super) kernels: Option<Arc<Kernels>>,
    /// One, unless it is a block.
    pub stages: Vec<Stage>,
    /// What each call must bring, if it has no weights of its own.
    pub borrowed: Arc<[TensorSpec]>,
    /// What did not apply of the tuning file, the bundle or the FP8 path.
    pub warnings: Vec<String>,
    pub build_times: BuildTimes,
}

/// Replacing the weights may change its value.
#[derive(Debug, Clone, Copy)]
pub(crate) enum EncodeScale {
    Host(f32),
    /// The device address of an FP32 value within the packed weights.
    At(u64),
}

/// A part with its weights.
#[derive(Clone, derive_more::Deref)]
pub(crate) struct Stage {
    #[deref]
    pub part: Part,
    pub(super) engine: Engine,
}

#[derive(Clone)]
pub(super) enum Engine {
    /// Replacing its weights swaps it.
    Cpu(Arc<Mutex<Arc<CpuLayer>>>),
    Gpu(Arc<Weights>),
    /// On either device.
    Borrowing,
}

impl Stage {
    pub fn is_routed(&self) -> bool {
        self.definition.is_routed()
    }

    /// The type and width of its output.
    pub fn output(&self) -> (DType, usize) {
        (self.definition.output_dtype(), self.definition.output_width(&self.shape))
    }

    /// On a GPU.
    pub fn weights(&self) -> Option<&Arc<Weights>> {
        match &self.engine {
            Engine::Gpu(weights) => Some(weights),
            Engine::Cpu(_) | Engine::Borrowing => None,
        }
    }
}

impl Prepared {
    /// The type and width of the output.
    pub fn output(&self) -> (DType, usize) {
        self.stages[self.stages.len() - 1].output()
    }

    /// NVFP4's G for a layer's input, if all its experts have the same.
    pub fn encode_scale(&self) -> Option<EncodeScale> {
        let stage = &self.stages[0];
        let definition = &stage.definition;
        if !definition.has_input_scales() || definition.has_input_scales_per_expert() {
            return None;
        }
        Some(match &stage.engine {
            Engine::Cpu(cpu) => {
                EncodeScale::Host(lock(cpu).rounding(Gemm::GateUp, 0)?.encode_scale)
            }
            Engine::Borrowing => return None,
            Engine::Gpu(weights) => {
                let offset = weights.packer.packing.encode_scale_offset() as u64;
                EncodeScale::At(weights.memory.address() + offset)
            }
        })
    }

    /// Whether a call brings its routing.
    pub fn takes_route(&self) -> bool {
        self.stages[0].is_routed()
    }

    /// Its plan, loaded. The CPU refuses.
    pub fn kernels(&self) -> Result<&Kernels> {
        self.kernels.as_deref().ok_or_else(|| Error::usage("the CPU has no schedules".into()))
    }

    pub fn workspace_bytes(&self, tokens: usize) -> usize {
        self.kernels.as_ref().map_or(0, |it| it.plan.workspace_bytes(tokens.min(self.max_tokens)))
    }
}
