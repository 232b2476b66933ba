//! Packed weights in memory that a host owns, and so can count, page out and move between ranks.

use std::{ops::Range, sync::Arc};

use nibble_moe_codegen::{DType, Packing, Shape, Spec, spec::Definition};

use super::{Module, Stage};
use crate::{
    Error, Result,
    cuda::{Context, Loan, Transfer},
    device::Device,
    sizes::own_shape,
    tensor::Tensor,
};

/// What the packed layout counts on.
const ALIGNMENT: u64 = 256;

/// Gives the memory of one part of a module.
pub type Allocator = Arc<dyn Fn(Request) -> Result<Lent> + Send + Sync>;

/// What a part needs.
#[derive(Debug, Clone, Copy)]
pub struct Request {
    /// Whether it is a block's routed experts, or the only part.
    pub is_main: bool,
    /// Its size.
    pub bytes: usize,
}

/// A host's answer.
pub struct Lent {
    /// Where the GPU finds it.
    pub address: u64,
    /// It keeps the memory valid, and is dropped once no work or graph uses that.
    pub owner: Box<dyn Send + Sync>,
}

/// What [`Request::bytes`] will be for the main part, so that a host can set it aside early.
pub fn packed_bytes(spec: &Spec, shape: &Shape) -> Result<usize> {
    let parts = Definition::of(spec).parts(&own_shape(spec, shape)?)?;
    let main = parts.iter().find(|it| it.definition.is_routed()).unwrap_or(&parts[0]);
    main.definition.check(&main.shape)?;
    Ok(Packing::new(&main.definition, &main.shape).bytes())
}

/// Zeroed memory from the host.
pub(super) fn borrow(
    context: &'static Context,
    allocator: &Allocator,
    request: Request,
) -> Result<(Tensor, Loan)> {
    let (Lent { address, owner }, bytes) = (allocator(request)?, request.bytes);
    let loan = Loan::new(context, owner);
    if !address.is_multiple_of(ALIGNMENT) {
        let problem = format!("packed weights must start at a multiple of {ALIGNMENT} bytes");
        return Err(Error::tensor(problem));
    }
    // SAFETY: by the terms of `Builder::allocator`.
    let memory =
        unsafe { Tensor::from_raw(&Device(Some(context)), address, DType::U8, &[bytes], bytes) }?;
    // SAFETY: as above.
    Transfer::run(&context.enter()?, |to| unsafe { to.fill(memory.extent(), 0) })?;
    Ok((memory, loan))
}

impl Module {
    /// Runs of the routed experts' packed bytes, each of which has an equal slice for every local
    /// expert. An expert moves, also to another module of the same spec and sizes, by copying its
    /// slice of each. The CPU has none. Not public API.
    #[doc(hidden)]
    pub fn expert_runs(&self) -> Result<Vec<Range<usize>>> {
        let stage = self.0.stages.iter().find(|it| it.is_routed());
        let Some((stage, weights)) = stage.zip(stage.and_then(Stage::weights)) else {
            return Ok(Vec::new());
        };
        let (definition, packing) = (&stage.definition, &weights.packer.packing);
        let has_addresses = |&gemm| definition.matrix(gemm).format.has_group_index();
        if definition.gemms().iter().any(has_addresses) || weights.in_fp8 {
            return Err(Error::unsupported(format!(
                "the experts of `{}` cannot be moved: with `act_order` they hold addresses, and in \
                 FP8 another module's might not fit",
                definition.name()
            )));
        }
        let all = 0..weights.packer.local_experts;
        let norm = definition.norm_weight_name().filter(|it| !definition.is_shared_by_experts(it));
        let mut runs = packing.expert_ranges(all.clone());
        runs.extend(norm.and_then(|name| packing.place_of(name, all)));
        Ok(runs)
    }
}
