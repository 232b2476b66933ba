//! A layer on a GPU: its plan, its modules and its packed weights.

use std::{
    collections::BTreeMap,
    ops::RangeInclusive,
    sync::Arc,
    time::{Duration, Instant},
};

use nibble_moe_codegen::{CallAddresses, Packing, Plan, Shape, Spec, spec::Tile};

use super::{Selection, pack::pack};
use crate::{
    Result, Tensor,
    cuda::{Chain, Context, Current, Module, Queue},
    jit::{self, Shared},
    tuning::Tuned,
};

/// Fewer launches than this are cheap enough one by one, and then overlap with the host's kernels.
const LEAST_CHAINED_LAUNCHES: usize = 3;

pub(crate) struct GpuLayer {
    pub context: &'static Context,
    pub plan: Plan,
    /// By token counts, and by whether the call brings logits. Dropped before their modules.
    chains: Vec<(RangeInclusive<u32>, bool, Chain)>,
    /// One for each of the plan's kernels.
    pub modules: Vec<Shared<Module>>,
    pub weights: Arc<Weights>,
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
    _packers: Vec<Shared<Module>>,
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
        let (chains, tuning_warnings) = (Vec::new(), tuned.warnings);
        Self { context, plan, chains, modules, weights, pdl, tuning_warnings, build_times }
            .with_chains()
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
        let (chains, weights) = (Vec::new(), self.weights.clone());
        Self { plan, chains, modules, weights, tuning_warnings: Vec::new(), ..*self }.with_chains()
    }

    fn with_chains(mut self) -> Result<Self> {
        let current = self.context.enter()?;
        let routes: &[bool] = if self.plan.takes_logits() { &[false, true] } else { &[false] };
        let mut chains = Vec::new();
        for (tokens, _) in self.plan.schedules() {
            for &has_logits in routes {
                let nowhere = CallAddresses::nowhere(*tokens.end(), has_logits);
                if self.plan.launches(&nowhere).count() < LEAST_CHAINED_LAUNCHES {
                    continue;
                }
                // SAFETY: the launches are only captured, and get real addresses before each run.
                let enqueue = |queue: &Queue| unsafe {
                    self.launch_each(&current, queue, &nowhere, Selection::ALL)
                };
                match Chain::new(&current, enqueue) {
                    Ok(chain) => chains.push((tokens.clone(), has_logits, chain)),
                    // Drivers before 12.3 cannot capture overlapping kernels.
                    Err(error) => tracing::warn!(%error, "kernels will be launched one by one"),
                }
            }
        }
        self.chains = chains;
        Ok(self)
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
        let chain = self.chains.iter().find(|(tokens, logits, _)| {
            tokens.contains(&addresses.tokens) && *logits == addresses.route.has_logits()
        });
        if let Some((.., chain)) = chain.filter(|_| selection == Selection::ALL) {
            let launches = self.plan.launches(addresses);
            let launches = launches.map(|it| (&*self.modules[it.kernel], it.blocks, it.arguments));
            // SAFETY: the chain was captured from the launches of this band and route.
            if unsafe { chain.try_launch(current, queue, launches) }? {
                return Ok(());
            }
        }
        // SAFETY: by the caller's terms.
        unsafe { self.launch_each(current, queue, addresses, selection) }
    }

    /// # Safety
    /// As for [`Self::enqueue`].
    unsafe fn launch_each(
        &self,
        current: &Current,
        queue: &Queue,
        addresses: &CallAddresses,
        selection: Selection,
    ) -> Result<()> {
        for (position, launch) in self.plan.launches(addresses).enumerate() {
            if selection.contains(position) {
                let module = &*self.modules[launch.kernel];
                let start_early = self.pdl && self.plan.kernels()[launch.kernel].waits;
                let arguments = launch.arguments.as_bytes();
                // SAFETY: the plan made the arguments for this kernel, from the caller's addresses.
                unsafe { module.launch(current, queue, launch.blocks, arguments, start_early) }?;
            }
        }
        Ok(())
    }
}
