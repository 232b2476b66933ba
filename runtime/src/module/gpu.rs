//! Building a module on a GPU: its kernels, and each stage's packed weights.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use nibble_moe_codegen::{Packing, Planner};

use super::{
    enqueue::Kernels,
    hosted::Allocator,
    pack::{Packed, pack},
    tensors::Draft,
};
use crate::{
    Result,
    bundle::Loader,
    cuda::{Function, Loan},
    tensor::Tensor,
};

pub(super) const TOO_WIDE_FOR_FP8: &str =
    "the scales of a row of weights are over 2^11 apart, which FP8 cannot hold";

/// Packed weights, which serve every plan of their spec and shape.
pub(crate) struct Weights {
    pub memory: Tensor,
    /// Whether calls multiply them in FP8. Captured graphs rely on it, so it never changes.
    pub(super) in_fp8: bool,
    pub(super) packer: Arc<Packer>,
    /// Of a copy. Packed weights may hold addresses, which still lead there.
    _original: Option<Tensor>,
    /// If the memory, or the original's, is a host's.
    loan: Option<Arc<Loan>>,
}

/// Kept loaded for the model's other layers.
pub(super) struct Packer {
    pub packing: Packing,
    pub local_experts: usize,
    pub functions: Vec<Arc<Function>>,
}

/// Where the time to build from tensors went.
#[derive(Debug, Clone, Copy, Default)]
pub struct BuildTimes {
    /// Planning, compiling and loading.
    pub modules: Duration,
    /// Allocating and packing the weights.
    pub packing: Duration,
}

/// The planner has a part for each draft, unless that part borrows its weights. All their kernels compile side by side.
pub(super) fn build(
    mut loader: Loader,
    planner: Planner,
    drafts: &[Draft],
    allocator: Option<&Allocator>,
    pdl: bool,
) -> Result<(Kernels, Vec<Arc<Weights>>, BuildTimes)> {
    let (context, started) = (loader.context, Instant::now());
    let plan = planner.clone().plan()?;
    let packings = Vec::from_iter(drafts.iter().map(|it| Packing::new(&it.definition, &it.shape)));
    let (mut plan, mut functions) = loader.load(plan, &packings)?;
    let mut rest = functions.split_off(plan.kernels().len()).into_iter();
    let packers = Vec::from_iter(drafts.iter().zip(packings).map(|(draft, packing)| {
        let functions = rest.by_ref().take(packing.kernels().len()).collect();
        Packer { packing, local_experts: draft.shape.local_experts().len(), functions }
    }));

    let loaded = Instant::now();
    let packed = pack(context, &packers, drafts, allocator)?;
    let packing = loaded.elapsed();

    // Most weights fit FP8, so the kernels for those that do not are loaded only once that shows.
    let prefers_fp8 = planner.prefers_fp8();
    if prefers_fp8 && !packed.iter().any(|it| it.fits_fp8) {
        let experts = drafts.iter().find(|it| it.definition.is_routed()).unwrap_or(&drafts[0]);
        let name = experts.definition.name();
        (plan, functions) = loader.load(Planner { fits_fp8: false, ..planner }.plan()?, &[])?;
        loader.warn(format!("`{name}` multiplies in 16 bits, since {TOO_WIDE_FOR_FP8}"));
    }
    if let Some(tokens) = plan.first_to_miss_fp8() {
        loader.warn(format!(
            "{tokens} tokens are multiplied in 16 bits, since their tile is too large for FP8 or \
             splits K; change it, or leave it out"
        ));
    }
    let weights =
        packers.into_iter().zip(packed).map(|(packer, Packed { memory, fits_fp8, loan })| {
            let (in_fp8, packer) = (prefers_fp8 && fits_fp8, Arc::new(packer));
            Arc::new(Weights { memory, in_fp8, packer, _original: None, loan: loan.map(Arc::new) })
        });
    let times = BuildTimes { modules: started.elapsed() - packing, packing };
    Ok((Kernels::new(context, plan, functions, pdl)?, weights.collect(), times))
}

impl Weights {
    /// The same weights at another address.
    pub fn copy(&self) -> Result<Arc<Self>> {
        let (memory, packer) = (self.memory.to(&self.memory.device())?, self.packer.clone());
        let (_original, loan) = (Some(self.memory.clone()), self.loan.clone());
        Ok(Arc::new(Self { memory, packer, _original, loan, ..*self }))
    }
}
