//! Weights that the kernels read in the host's own tensors: MxInt4 in `TrtLlmGen` storage.
//!
//! Only the way from memory to the MMA's operand differs from that of packed weights;
//! `gemm/borrowed_weights.cuh` has it.

use bytemuck::{Pod, Zeroable};
use itertools::iproduct;

use crate::{
    cast::Footprint,
    handle::Spec,
    spec::{
        BlockScale, DType, Definition, Element, Error, GateUpOrder, Matrix, Precision, Routing,
        ScaleType, Span, Storage,
    },
    units::{SLAB_ROWS, UNIT_COLUMNS},
};

const STORAGE: Storage = Storage { shuffle_rows: Some(32), block_bytes: Some(128) };
const SCALE: BlockScale =
    BlockScale { of_type: ScaleType::Bf16, per: Span::Columns(32), act_order: false };
const MOST_PARAMETERS: usize = 3;

/// The units in a block of a row, which is a line of the cache.
pub(crate) const BLOCK_UNITS: u32 = 4;
/// The rows and the columns that a stage can have.
pub(crate) const TILE_SIZES: [u32; 3] = [64, 128, 256];
/// A lane loads 18 words of a unit, but the first casts have spent some before the last arrive.
pub(crate) const FOOTPRINT: Footprint =
    Footprint { strip_scale_bytes: 64, fragment_registers: 14, ..Footprint::FOUR_BITS };

/// What a stage of so many rows and units takes. Scales come 16 bytes at a time, which are those of
/// two units of two rows that are 32 apart.
pub(crate) fn stage_bytes(rows: u32, units: u32) -> u32 {
    let scale_chunks = rows.min(32) * rows.div_ceil(SLAB_ROWS) * units.div_ceil(2);
    rows * units * UNIT_COLUMNS / 2 + 16 * scale_chunks
}

impl Spec {
    /// The same, but built with no tensors, which each call brings instead. Not public API.
    #[doc(hidden)]
    pub fn borrowing_weights(&self) -> Result<Self, Error> {
        let mut definition = Definition::of(self).clone();
        if !can_borrow(&definition) {
            return Err(Error::usage(format!(
                "`{}` must pack its weights: only a plain gated layer of `MxInt4 as Bf16` in \
                 `TrtLlmGen` storage reads them in place",
                self.name()
            )));
        }
        definition.options.borrows_weights = true;
        Ok(definition.into())
    }
}

fn can_borrow(definition: &Definition) -> bool {
    let mut routing_tensors = definition.routing().into_iter().flat_map(Routing::tensor_names);
    definition.is_routed()
        && definition.block().is_none()
        && definition.precision == Precision::Bf16
        && definition.order() == GateUpOrder::InterleavedUpFirst
        && definition.gemms().iter().all(|&gemm| is_readable(definition.matrix(gemm)))
        && definition.epilogue().per_expert.len() <= MOST_PARAMETERS
        && routing_tensors.all(|name| name == Routing::BIAS)
        && definition.pdl().load_weights_early
        && !definition.has_bias()
        && definition.norm().is_none()
        && definition.activations().is_none()
        && definition.dispatch().is_none()
}

fn is_readable(Matrix { format, scales, storage, rotation }: &Matrix) -> bool {
    let is_swizzled = iproduct!(0..256, 0..8).all(|(row, column)| {
        let tile = row / 128 * 2 + column / 4;
        let offset = tile * 512 + row % 32 * 16 + row % 128 / 32 * 4 + column % 4;
        scales.offset(row, column, [256, 8]) == Some(offset)
    });
    (format.element, format.scale, format.global) == (Element::Int4, Some(SCALE), None)
        && (*storage, scales.pad) == (STORAGE, [128, 4])
        && rotation.is_none()
        && is_swizzled
}

/// `BorrowedTensors` in `call.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct BorrowedTensors {
    /// By GEMM: the codes, then the scales.
    matrices: [u64; 4],
    parameters: [u64; MOST_PARAMETERS],
    selection_bias: u64,
    bias_halves: u64,
}

impl BorrowedTensors {
    /// Takes them in the order of [`Definition::tensors`], or none for a launch that never runs.
    pub fn new(definition: &Definition, tensors: &[(u64, DType)]) -> Self {
        let (mut all, mut tensors) = (Self::zeroed(), tensors.iter());
        let parameters = &mut all.parameters[..definition.epilogue().per_expert.len()];
        for (place, &(address, _)) in all.matrices.iter_mut().chain(parameters).zip(&mut tensors) {
            *place = address;
        }
        if let Some(&(address, dtype)) = tensors.next() {
            (all.selection_bias, all.bias_halves) = (address, dtype.size() as u64 / 2);
        }
        all
    }
}
