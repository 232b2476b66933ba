//! The packed weights: one layout for every schedule.
//!
//! A matrix is `[expert][slab of 64 rows][unit of 64 columns]`. A unit holds the codes of its four
//! strips of 16 rows, in the order of the MMA's A operand, and then their scales.
//! 16-bit weights need no cast, and lie as the blocks of 8 x 8 that `wgmma` reads from shared memory.
//! A slab is contiguous along its columns, so a pipeline stage of any depth is one bulk copy.
//! In a gated matrix rows g and g + 8 of a strip are the gate and the up of one channel, which
//! puts both in the same thread.
//!
//! With a group index, scales lie apart from the units, which hold their addresses instead. Packed
//! weights therefore work only at the address where they were packed.

use std::ops::Range;

use crate::{
    problem::{PackedMatrix, Problem},
    spec::{Definition, Fp8Weights, Gemm, Projection, Routing},
    units::{Arena, SLAB_ROWS, UNIT_COLUMNS},
};

/// An expert's record starts with a multiplier per projection, in this order; its epilogue's
/// parameters follow.
pub(crate) const PROJECTIONS: [Projection; 3] =
    [Projection::Gate, Projection::Up, Projection::Down];

pub(crate) const STATUS_BYTES: u64 = 8;
const LARGEST_EXPONENT_BYTES: u64 = PROJECTIONS.len() as u64 * 4;

/// The projections in rows g and rows g + 8 of a GEMM's strips.
pub(crate) fn halves(definition: &Definition, gemm: Gemm) -> [Projection; 2] {
    match gemm {
        Gemm::GateUp if definition.epilogue().gated => [Projection::Gate, Projection::Up],
        Gemm::GateUp => [Projection::Up; 2],
        Gemm::Down => [Projection::Down; 2],
    }
}

/// Byte offsets within the one allocation that holds a layer's constants.
#[derive(Debug, Clone, Copy)]
pub(crate) struct PackedLayout {
    /// A word for a fault, and one that is set if the weights do not fit FP8.
    pub status: u64,
    pub largest_exponents: u64,
    /// The routing's tensors in FP32, in the order of their names.
    routing: u64,
    /// In FP32: one row, or one for each expert.
    pub norm_weights: u64,
    pub records: u64,
    pub record_fields: u32,
    /// By GEMM.
    pub biases: [u64; 2],
    /// See `pack/lift_rows.cuh`.
    pub row_factors: [u64; 2],
    pub units: [u64; 2],
    /// For each expert, its units' group indices and then its strips' entries; see `cast/groups.cuh`.
    pub groups: [u64; 2],
    /// By GEMM, as the host gives them, where they are per layer.
    pub input_scales: u64,
    /// NVFP4's G, as `[expert][GEMM]`.
    pub encode_scales: u64,
    pub bytes: u64,
}

impl PackedLayout {
    pub fn new(definition: &Definition, problem: &Problem) -> Self {
        let experts = u64::from(problem.local_experts);
        let matrices = [problem.gate_up, problem.down];
        let record_fields = (PROJECTIONS.len() + definition.epilogue().per_expert.len()) as u32;
        let routing_tensors =
            definition.routing().into_iter().flat_map(Routing::tensor_names).count() as u64;
        let norm_weight = definition.norm().and_then(|norm| norm.weight);
        let norm_rows = norm_weight.map_or(0, |weight| if weight.per_expert { experts } else { 1 });
        let mut arena = Arena::default();
        Self {
            status: arena.take(STATUS_BYTES),
            largest_exponents: arena.take(experts * LARGEST_EXPONENT_BYTES),
            routing: arena.take(routing_tensors * u64::from(problem.experts) * 4),
            norm_weights: arena.take(norm_rows * u64::from(problem.hidden) * 4),
            records: arena.take(experts * u64::from(record_fields) * 4),
            record_fields,
            biases: matrices.map(|m| arena.take(experts * bias_bytes(definition, &m))),
            row_factors: matrices.map(|m| arena.take(experts * row_factor_bytes(definition, &m))),
            units: matrices.map(|m| arena.take(experts * m.expert_bytes())),
            groups: matrices.map(|m| arena.take(experts * group_bytes(definition, &m))),
            input_scales: arena.take(input_scale_bytes(definition)),
            encode_scales: arena.take(experts * input_scale_bytes(definition)),
            bytes: arena.end,
        }
    }

    /// Where the second word of the status is.
    pub fn too_wide_for_fp8(&self) -> u64 {
        self.status + 4
    }

    /// The bytes of each kind that belong to these local experts alone.
    pub fn expert_ranges(
        &self,
        definition: &Definition,
        problem: &Problem,
        experts: Range<usize>,
    ) -> Vec<Range<usize>> {
        let mut parts = vec![
            (self.largest_exponents, LARGEST_EXPONENT_BYTES),
            (self.records, u64::from(self.record_fields) * 4),
            (self.encode_scales, input_scale_bytes(definition)),
        ];
        for &gemm in definition.gemms() {
            let (matrix, index) = (problem.matrix(gemm), gemm as usize);
            parts.extend([
                (self.biases[index], bias_bytes(definition, matrix)),
                (self.row_factors[index], row_factor_bytes(definition, matrix)),
                (self.units[index], matrix.expert_bytes()),
                (self.groups[index], group_bytes(definition, matrix)),
            ]);
        }
        let range = |(start, per_expert): (u64, u64)| {
            let at = |expert| start as usize + expert * per_expert as usize;
            at(experts.start)..at(experts.end)
        };
        parts.into_iter().map(range).filter(|range| !range.is_empty()).collect()
    }

    /// Where one of the routing's tensors starts.
    pub fn routing_tensor(&self, routing: &Routing, problem: &Problem, name: &str) -> Option<u64> {
        let index = routing.tensor_names().position(|own| own == name)?;
        Some(self.routing + index as u64 * u64::from(problem.experts) * 4)
    }
}

fn input_scale_bytes(definition: &Definition) -> u64 {
    if definition.has_input_scales() { 2 * 4 } else { 0 }
}

fn bias_bytes(definition: &Definition, matrix: &PackedMatrix) -> u64 {
    if definition.has_bias() { u64::from(matrix.slabs * SLAB_ROWS) * 2 } else { 0 }
}

fn row_factor_bytes(definition: &Definition, matrix: &PackedMatrix) -> u64 {
    if definition.has(Fp8Weights::Lifted) { u64::from(matrix.slabs * SLAB_ROWS) * 2 } else { 0 }
}

/// What one expert's matrix keeps apart from its units; `Groups` in `pack/scales.cuh`.
fn group_bytes(definition: &Definition, matrix: &PackedMatrix) -> u64 {
    let own = definition.gemms().iter().find(|&&gemm| gemm == matrix.gemm);
    let scale = own.and_then(|&gemm| definition.matrix(gemm).format.scale);
    scale.filter(|scale| scale.act_order).map_or(0, |scale| {
        let columns = (matrix.units * UNIT_COLUMNS) as usize;
        let [_, groups] = scale.per.grid(1, columns);
        (2 * columns * 2) as u64 + u64::from(matrix.slabs * SLAB_ROWS) * groups as u64 * 4
    })
}
