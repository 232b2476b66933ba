//! Packing a layer's tensors into one allocation on the GPU.

use std::{collections::BTreeMap, ops::Range};

use nibble_moe_codegen::{
    DType,
    spec::{Part, Role},
};
use nibble_moe_reference::evaluate::encode_scales;

use super::{
    gpu::Packer,
    hosted::{Allocator, Request, borrow},
    tensors::Draft,
};
use crate::{
    Error, Result,
    cuda::{Allocation, Context, Loan, Transfer, Way},
    device::Device,
    tensor::{Tensor, to_host, widen},
};

/// The staging buffer's largest size, unless one expert is larger.
const STAGING_BYTES: usize = 64 << 20;
/// Pinning host memory takes a millisecond, which is not worth it for a global scale or two.
const NEGLIGIBLE_BYTES: usize = 256;
/// What the packing kernels ask of their sources.
const ALIGNMENT: usize = 16;

/// One draft's weights.
pub(super) struct Packed {
    pub memory: Tensor,
    pub fits_fp8: bool,
    pub loan: Option<Loan>,
}

/// Packs each draft's checked tensors, as [`pack_into`] does. Unless the host has the memory, they
/// share one new allocation, since making one takes as long as packing 200 MB.
pub(super) fn pack(
    context: &'static Context,
    packers: &[Packer],
    drafts: &[Draft],
    allocator: Option<&Allocator>,
) -> Result<Vec<Packed>> {
    let sizes = packers.iter().map(|packer| packer.packing.bytes());
    let bytes = if allocator.is_some() { 0 } else { sizes.sum() };
    let (own, mut end) = (Tensor::zeros(&Device(Some(context)), DType::U8, &[bytes])?, 0);
    let pack_part = |(packer, draft): (&Packer, &Draft)| {
        let bytes = packer.packing.bytes();
        end += bytes;
        let request = Request { is_main: draft.role.is_none_or(|it| it == Role::Experts), bytes };
        let (memory, loan) = match allocator {
            Some(it) => borrow(context, it, request).map(|(memory, loan)| (memory, Some(loan)))?,
            None => (own.rows(end - bytes..end)?, None),
        };
        let fits_fp8 = pack_into(context, packer, &memory, draft, 0..packer.local_experts);
        Ok(Packed { memory, fits_fp8: fits_fp8.map_err(|error| draft.blame(error))?, loan })
    };
    packers.iter().zip(drafts).map(pack_part).collect()
}

/// Packs some local experts, which are all that the draft's tensors hold, and waits until that is
/// done. Their part of `packed` is zeroed, and so is its status. Returns whether they fit FP8.
pub(super) fn pack_into(
    context: &'static Context,
    Packer { packing, local_experts, functions }: &Packer,
    packed: &Tensor,
    Draft { part: Part { role, definition, .. }, tensors }: &Draft,
    experts: Range<usize>,
) -> Result<bool> {
    for &gemm in definition.gemms() {
        if let Some(scales) = tensors.get(definition.input_scale_name(gemm)) {
            encode_scales(definition, gemm, &to_host(scales)?).map_err(Error::tensor)?;
        }
    }
    let has_expert_axis = definition.is_routed();
    let (mut copied, mut per_expert) = (Vec::new(), Vec::new());
    for (name, tensor) in tensors {
        if let Some(place) = packing.place_of(name, experts.clone()) {
            let values = widen(tensor)?;
            copied.push((place.start as u64, Tensor::from_slice(&[values.len()], &values)?));
        } else {
            per_expert.push((name.as_str(), tensor));
        }
    }
    // The packer is told the shapes that the tensors would have with every local expert.
    let whole_shapes = BTreeMap::from_iter(per_expert.iter().map(|&(name, tensor)| {
        let each = &tensor.shape()[usize::from(has_expert_axis)..];
        (name, [&[*local_experts], each].concat())
    }));
    let staging = Staging::new(per_expert.into_iter(), experts.len());
    let (current, packed_at) = (context.enter()?, packed.address());
    // A lone expert cannot be staged in parts, and would be a second full copy on the GPU.
    // A router is a sliver of its block.
    let is_lone = *local_experts == 1 && *role != Some(Role::Router);
    let is_on_host = is_lone && staging.bytes > NEGLIGIBLE_BYTES;
    let buffer =
        if is_on_host { Allocation::on_host } else { Allocation::new }(&current, staging.bytes)?;

    let status_at = packed.rows(packing.status_range())?.extent();
    let mut status = vec![0u8; status_at.bytes()];
    // One stream orders it all, so a step's copies wait for the kernels of the step before.
    Transfer::run(&current, |transfer| {
        for (offset, tensor) in &copied {
            // SAFETY: the packed layout has room for the tensor there.
            unsafe { tensor.send(transfer, tensor.extent().dense_at(packed_at + offset)) }?;
        }
        for first in experts.clone().step_by(staging.experts_per_step) {
            let step = first..experts.end.min(first + staging.experts_per_step);
            let rows = step.start - experts.start..step.end - experts.start;
            let mut sources = BTreeMap::new();
            for &(name, tensor, offset) in &staging.tensors {
                let part =
                    if has_expert_axis { tensor.rows(rows.clone())? } else { tensor.clone() };
                let mut address = part.address();
                if let Some(offset) = offset {
                    address = buffer.address + offset as u64;
                    // SAFETY: the buffer has room for a step of this tensor at its offset.
                    unsafe { part.send(transfer, part.extent().dense_at(address)) }?;
                }
                sources.insert(name, (address, &whole_shapes[name][..]));
            }
            for launch in packing.launches(packed_at, step, &|name| sources[name]) {
                let (function, arguments) =
                    (&functions[launch.kernel], launch.arguments.as_bytes());
                // SAFETY: the sources have the checked shapes, and outlive the transfer.
                unsafe { function.launch(&current, transfer, launch.blocks, arguments, false) }?;
            }
        }
        // SAFETY: the sizes agree, and `status` is next used once the transfer has ended.
        unsafe {
            transfer.copy(Way::FromGpu, status_at.dense_at(status.as_mut_ptr() as u64), status_at)
        }
    })?;
    packing.check_status(&status).map(|()| packing.fits_fp8(&status))
}

/// How tensors that the kernels cannot read in place pass through a buffer, some experts at a time.
struct Staging<'a> {
    /// Every per-expert tensor, with its place in the buffer if it needs one.
    tensors: Vec<(&'a str, &'a Tensor, Option<usize>)>,
    experts_per_step: usize,
    bytes: usize,
}

impl<'a> Staging<'a> {
    fn new(tensors: impl Iterator<Item = (&'a str, &'a Tensor)> + Clone, experts: usize) -> Self {
        let staged_per_expert = |tensor: &Tensor| {
            let bytes = tensor.byte_count() / experts;
            let in_place = tensor.gpu().is_some()
                && tensor.extent().is_dense()
                && tensor.is_aligned(ALIGNMENT as u64)
                && bytes.is_multiple_of(ALIGNMENT);
            (!in_place).then_some(bytes)
        };
        let per_expert: usize = tensors.clone().filter_map(|(_, t)| staged_per_expert(t)).sum();
        let experts_per_step = (STAGING_BYTES / per_expert.max(1)).min(experts / 2).max(1);
        let mut bytes = 0;
        let mut reserve = |per_expert: usize| {
            let offset = bytes;
            bytes += (per_expert * experts_per_step).next_multiple_of(ALIGNMENT);
            offset
        };
        let tensors = tensors
            .map(|(name, tensor)| (name, tensor, staged_per_expert(tensor).map(&mut reserve)))
            .collect();
        Self { tensors, experts_per_step, bytes }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Stages host tensors with these bytes per expert. Zeroed pages cost nothing until touched.
    fn stage(experts: usize, sizes: [usize; 2]) -> (usize, Vec<Option<usize>>, usize) {
        let zeros = |size| Tensor::zeros(&Device::cpu(), DType::U8, &[experts, size]).unwrap();
        let tensors = sizes.map(zeros);
        let staging = Staging::new(tensors.iter().map(|tensor| ("name", tensor)), experts);
        let offsets = staging.tensors.iter().map(|tensor| tensor.2).collect();
        (staging.experts_per_step, offsets, staging.bytes)
    }

    #[test]
    fn host_tensors_pass_through_a_bounded_buffer_at_aligned_places() {
        const MIB: usize = 1 << 20;
        assert_eq!(stage(7, [4, 32]), (3, vec![Some(0), Some(16)], 112));
        assert_eq!(stage(20, [4, 10 * MIB]), (6, vec![Some(0), Some(32)], 32 + 60 * MIB));
        assert_eq!(stage(2, [70 * MIB, 4]), (1, vec![Some(0), Some(70 * MIB)], 70 * MIB + 16));
    }
}
