//! A layer on a GPU: its plan, its modules and its packed weights.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use nibble_moe_codegen::{CallAddresses, Packing, Plan, Shape, Spec, spec::Tile};

use super::{Selection, pack::pack};
use crate::{
    Result, Tensor,
    cuda::{Context, Current, Queue},
    jit::{self, Loaded, Shared},
    tuning::Tuned,
};

pub(crate) struct GpuLayer {
    pub context: &'static Context,
    pub plan: Plan,
    /// One for each of the plan's kernels.
    pub modules: Vec<Shared<Loaded>>,
    pub weights: Arc<Weights>,
    pub workspace_bytes: usize,
    pdl: bool,
    /// What the tuning file offered that did not apply.
    pub tuning_warnings: Vec<String>,
    pub build_times: BuildTimes,
}

/// Where the time to build a layer from its tensors went.
#[derive(Debug, Clone, Copy)]
pub(crate) struct BuildTimes {
    /// Planning, compiling and loading.
    pub modules: Duration,
    pub packing: Duration,
}

/// Packed weights, which serve every plan of their spec and shape.
pub(crate) struct Weights {
    pub memory: Tensor,
    /// Kept loaded for the model's other layers.
    _packers: Vec<Shared<Loaded>>,
}

impl GpuLayer {
    /// The tensors are those of `Spec::tensors`, on the host or this GPU.
    pub(super) fn new(
        context: &'static Context,
        spec: &Spec,
        shape: &Shape,
        tensors: &BTreeMap<String, Tensor>,
        max_tokens: usize,
        pdl: bool,
        tuned: Tuned,
    ) -> Result<Self> {
        let started = Instant::now();
        let plan = Plan::new(spec, shape, context.target()?, max_tokens, &tuned.tiles)?;
        let packing = Packing::new(spec, shape);
        // The plan's kernels take longest to compile, so they start first.
        let kernels: Vec<_> = plan.kernels().iter().chain(packing.kernels()).collect();
        let mut modules = jit::load(context, &kernels)?;
        let packers = modules.split_off(plan.kernels().len());
        let loaded = Instant::now();
        let memory = pack(context, &packing, &packers, tensors, shape.local_experts().len())?;
        let weights = Arc::new(Weights { memory, _packers: packers });
        let build_times = BuildTimes { modules: loaded - started, packing: loaded.elapsed() };
        let (workspace_bytes, tuning_warnings) = (plan.workspace_bytes(), tuned.warnings);
        Ok(Self {
            context,
            plan,
            modules,
            weights,
            workspace_bytes,
            pdl,
            tuning_warnings,
            build_times,
        })
    }

    pub(super) fn retuned(
        &self,
        spec: &Spec,
        shape: &Shape,
        max_tokens: usize,
        tuning: &[Tile],
    ) -> Result<Self> {
        let plan = Plan::new(spec, shape, self.context.target()?, max_tokens, tuning)?;
        let modules = jit::load(self.context, &plan.kernels().iter().collect::<Vec<_>>())?;
        let (weights, workspace_bytes) = (self.weights.clone(), plan.workspace_bytes());
        Ok(Self { plan, modules, weights, workspace_bytes, tuning_warnings: Vec::new(), ..*self })
    }

    /// # Safety
    /// The addresses are of checked tensors on this GPU, which outlive the kernels.
    pub(super) unsafe fn enqueue(
        &self,
        current: &Current,
        queue: &Queue,
        addresses: &CallAddresses,
        selection: Selection,
    ) -> Result<()> {
        for (position, launch) in self.plan.launches(addresses).enumerate() {
            if selection.contains(position) {
                let module = &self.modules[launch.kernel].module;
                let start_early = self.pdl && self.plan.kernels()[launch.kernel].waits;
                let arguments = launch.arguments.as_bytes();
                // SAFETY: the plan made the arguments for this kernel, from the caller's addresses.
                unsafe { module.launch(current, queue, launch.blocks, arguments, start_early) }?;
            }
        }
        Ok(())
    }
}
