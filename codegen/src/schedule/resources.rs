//! The shared memory and the registers that a tiled GEMM needs.

use super::{
    Tiled,
    misfit::{Misfit, Shortfall},
    to_have_an_sm_alone,
};
use crate::{Arch, Facts, Target, problem::PackedMatrix, spec::Fp8Span, units::UNIT_COLUMNS};

pub(super) const MOST_STAGES: u32 = 32;
/// Weights in flight for tiles that are bound by memory. A deeper ring only lengthens the queues.
const NARROW_RING_BYTES: u32 = 64 << 10;
pub(super) const MOST_NARROW_TOKENS: u32 = 32;
/// `gemm/direct_results.cuh` transposes four padded matrices at a time.
const WARP_SCRATCH_BYTES: u32 = 640;
/// An inbox of its own can be sent to sooner, but a larger one would cost the ring too many stages.
const MOST_SEPARATE_INBOX_BYTES: u32 = 32 << 10;
/// Each bulk copy of the output takes so many tokens.
pub(crate) const BOX_TOKENS: u32 = 16;
/// A buffer for fewer of the output's tokens is slower than none.
const LEAST_BUFFER_TOKENS: u32 = 2 * BOX_TOKENS;
/// A block of 8 x 8 weights.
const ZERO_BYTES: u32 = 128;
/// What the system takes for each block.
const RESERVED_BYTES: u32 = 1 << 10;

const MOST_REGISTERS: u32 = 248;
/// Addresses, loop counters, the tile queue and the epilogue's constants.
const BOOKKEEPING_REGISTERS: u32 = 26;
/// ptxas serialises the wgmmas when it runs short, so optional uses of registers leave these free.
const SPARE_REGISTERS: u32 = 12;
/// The codes of a group of 128 columns.
const GROUP_CODE_REGISTERS: u32 = 16;
/// The scales on their way to its sums.
const PROMOTION_REGISTERS: u32 = 12;
/// What a lane holds of a unit of 16-bit weights.
const UNCAST_FRAGMENT_REGISTERS: u32 = 16;

/// Registers per thread. Where the two differ, the loaders hand theirs over at the start.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Registers {
    pub math: u32,
    pub loader: u32,
}

/// A tiled GEMM's shared memory, in bytes: every stage's activations, the results, the sums of the
/// splits, every stage's weights, and two barriers for each stage. In a cluster the weights follow
/// the activations, so that an inbox can take the place of both.
#[derive(Debug, Clone, Copy)]
pub(crate) struct RingMemory {
    pub stage_activation_bytes: u32,
    pub stage_weight_bytes: u32,
    pub results_at: u32,
    pub split_sums_at: u32,
    pub weights_at: u32,
    pub barriers_at: u32,
    /// For the weights of a split that is short of a unit, where those are read in place.
    pub zeros_at: Option<u32>,
    /// For each stage, each token's scale of each group of 128 columns, where sums are promoted.
    pub scales_at: u32,
    pub stage_scale_bytes: u32,
    pub inbox: Option<Inbox>,
    pub bytes: u32,
}

/// Where a cluster's blocks leave sums for one of them, with a barrier for each of its warps.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Inbox {
    pub at: u32,
    pub bytes: u32,
    pub is_in_ring: bool,
    pub barriers_at: u32,
}

/// The shared memory for each of so many blocks.
pub(super) fn share_of_an_sm(blocks: u32, target: Target) -> u32 {
    (target.shared_bytes_per_sm / blocks - RESERVED_BYTES).min(target.shared_bytes_per_block)
}

/// Shared memory.
impl Tiled {
    pub fn memory(&self, matrix: &PackedMatrix) -> RingMemory {
        let Self { tile_rows, tile_tokens, tile_k, stages, split_k, main_loop, .. } = *self;
        let stage_activation_bytes = tile_tokens * tile_k * main_loop.resources.operand_bytes;
        let stage_weight_bytes = matrix.stage_bytes(tile_rows, tile_k / UNIT_COLUMNS);
        let [activations, weights] =
            [stage_activation_bytes, stage_weight_bytes].map(|bytes| stages * bytes);
        let results = self.result_bytes(matrix);
        let sums = results + (split_k - 1) * tile_rows * tile_tokens * 4;
        let (results_at, weights_at, barriers_at, inbox) = if self.cluster_k == 1 {
            (activations, activations + sums, activations + sums + weights, None)
        } else {
            let bytes = tile_rows * tile_tokens.next_multiple_of(8 * self.cluster_k) * 4;
            let is_in_ring = bytes > MOST_SEPARATE_INBOX_BYTES;
            let at = if is_in_ring { 0 } else { activations + weights };
            let end = (at + bytes).max(activations + weights);
            let inbox = Inbox { at, bytes, is_in_ring, barriers_at: end + sums };
            (end, activations, inbox.barriers_at + self.math_warps * 8, Some(inbox))
        };
        let groups =
            if main_loop.resources.promotes_sums { tile_k / Fp8Span::GROUP as u32 } else { 0 };
        let (scales_at, stage_scale_bytes) = (barriers_at + stages * 16, groups * tile_tokens * 4);
        let end = scales_at + stages * stage_scale_bytes;
        let has_zeros = self.reads_weights_in_place(matrix) && split_k * self.cluster_k > 1;
        RingMemory {
            stage_activation_bytes,
            stage_weight_bytes,
            results_at,
            split_sums_at: results_at + results,
            weights_at,
            barriers_at,
            zeros_at: has_zeros.then_some(end),
            scales_at,
            stage_scale_bytes,
            inbox,
            bytes: end + u32::from(has_zeros) * ZERO_BYTES,
        }
    }

    fn result_bytes(&self, matrix: &PackedMatrix) -> u32 {
        let is_staged = self.stages_results(matrix);
        match if is_staged { self.tile_tokens } else { self.output_buffer_tokens } {
            0 => self.math_warps * WARP_SCRATCH_BYTES,
            tokens => tokens * self.tile_rows * if matrix.gated { 1 } else { 2 },
        }
    }

    /// Whether a tensor map could store its results.
    fn can_map_output(&self, matrix: &PackedMatrix) -> bool {
        let has_boxes = matrix.writes_output && !matrix.writes_f32 && !matrix.is_ragged;
        let is_wide =
            self.tile_tokens > LEAST_BUFFER_TOKENS && self.tile_tokens.is_multiple_of(BOX_TOKENS);
        self.main_loop.uses_bulk_copies && has_boxes && is_wide && self.cluster_k == 1
    }

    /// The tokens of each of the fewest rounds in which its output passes through the memory that is left.
    pub(super) fn room_for_output(&self, matrix: &PackedMatrix, target: Target) -> u32 {
        let fits = |&output_buffer_tokens: &u32| {
            let bytes = Self { output_buffer_tokens, ..*self }.memory(matrix).bytes;
            self.can_map_output(matrix) && bytes <= share_of_an_sm(self.blocks_per_sm, target)
        };
        let rounds = 1..=self.tile_tokens / LEAST_BUFFER_TOKENS;
        let mut sizes = rounds.map(|it| self.tile_tokens.div_ceil(it).next_multiple_of(BOX_TOKENS));
        sizes.find(fits).unwrap_or(0)
    }

    pub fn shared_bytes(&self, matrix: &PackedMatrix, target: Target) -> u32 {
        let used = self.memory(matrix).bytes;
        if self.persistent { to_have_an_sm_alone(used, target) } else { used }
    }

    pub(super) fn best_stages(&self, matrix: &PackedMatrix, target: Target) -> u32 {
        let stage_weight_bytes = self.memory(matrix).stage_weight_bytes;
        let useful = match self.tile_tokens {
            ..=MOST_NARROW_TOKENS => NARROW_RING_BYTES.div_ceil(stage_weight_bytes).max(3),
            _ => MOST_STAGES,
        };
        self.stages_within(target.shared_bytes_per_block, matrix).min(useful).max(2)
    }

    /// The most that so many bytes hold, unless an inbox in the ring needs more.
    pub(super) fn stages_within(&self, bytes: u32, matrix: &PackedMatrix) -> u32 {
        let bare = Self { stages: 0, ..*self }.memory(matrix);
        let reused = bare.inbox.filter(|it| it.is_in_ring).map_or(0, |it| it.bytes);
        let stage_bytes =
            bare.stage_activation_bytes + bare.stage_weight_bytes + bare.stage_scale_bytes + 16;
        (bytes.saturating_sub(bare.bytes - reused) / stage_bytes).min(MOST_STAGES)
    }

    /// Whether `blocks_per_sm` blocks fit an SM, so that the next kernel can start beside this one.
    pub(super) fn leaves_room(&self, matrix: &PackedMatrix, target: Target) -> bool {
        !matrix.is_routed
            && !self.persistent
            && self.memory(matrix).bytes <= share_of_an_sm(self.blocks_per_sm, target)
            && self.check_registers(matrix, target.arch).is_ok()
    }

    pub(super) fn check_stages(&self, matrix: &PackedMatrix, target: Target) -> Result<(), Misfit> {
        if !(2..=MOST_STAGES).contains(&self.stages) {
            return Err(Misfit::Stages(self.stages));
        }
        let (needed, Target { arch, shared_bytes_per_block: allowed, .. }) =
            (self.memory(matrix).bytes, target);
        if needed > allowed {
            return Err(Misfit::SharedMemory(Shortfall { tile: *self, needed, allowed, arch }));
        }
        Ok(())
    }
}

/// Registers.
impl Tiled {
    pub(super) fn check_registers(&self, matrix: &PackedMatrix, arch: Arch) -> Result<(), Misfit> {
        let exchanges_cast_sums = self.cluster_k > 1 && !self.reads_weights_in_place(matrix);
        let limits = [
            (self.needed_registers(matrix, 2), self.handed_over(matrix, arch).math),
            // ptxas holds each single wgmma to the registers that a thread starts with.
            (
                self.sum_registers() + if exchanges_cast_sums { 38 } else { 30 },
                self.registers_at_start(arch),
            ),
        ];
        let shortfall = limits.into_iter().find(|(needed, allowed)| needed > allowed);
        shortfall.map_or(Ok(()), |(needed, allowed)| {
            Err(Misfit::Registers(Shortfall { tile: *self, needed, allowed, arch }))
        })
    }

    /// For one slab.
    fn sum_registers(&self) -> u32 {
        if self.main_loop.resources.sums_are_in_registers { self.tile_tokens / 2 } else { 0 }
    }

    fn own_units(&self) -> u32 {
        self.tile_k / UNIT_COLUMNS / self.split_k
    }

    /// Sums, cast weights, and the codes and scales that are waiting to be cast.
    fn needed_registers(&self, matrix: &PackedMatrix, slices_per_group: u32) -> u32 {
        let resources = &self.main_loop.resources;
        if resources.promotes_sums {
            let per_slab = self.sum_registers() + self.tokens_at_once() / 2 + GROUP_CODE_REGISTERS;
            return self.warpgroup_slabs() * per_slab + PROMOTION_REGISTERS + BOOKKEEPING_REGISTERS;
        }
        let groups = resources.groups_in_flight;
        let mut waiting = self.own_units().min(groups) * matrix.footprint.fragment_registers;
        if groups == 1 && waiting >= UNCAST_FRAGMENT_REGISTERS {
            // With no cast in between, ptxas loads part of the next unit too.
            waiting += waiting / 2;
        }
        let weights = match self.reads_weights_in_place(matrix) {
            // Routed tiles, which have many more widths, keep a margin.
            true => SPARE_REGISTERS * u32::from(matrix.is_routed),
            false => groups * slices_per_group * 4 + waiting,
        };
        let per_slab = self.sum_registers() + weights;
        let others = BOOKKEEPING_REGISTERS
            + matrix.footprint.working_registers
            + resources.activation_registers;
        self.warpgroup_slabs() * per_slab + others
    }

    /// Wgmmas per slab and commit, which are at most a unit's. Narrow ones are too short to pay for a
    /// commit per two, unless the longer cast of borrowed weights hides it.
    pub fn slices_per_group(&self, matrix: &PackedMatrix, arch: Arch) -> u32 {
        let most = self.main_loop.resources.most_slices_per_group;
        let fits = self.needed_registers(matrix, most) + SPARE_REGISTERS
            <= self.handed_over(matrix, arch).math;
        let gains = self.own_units() > 1 && fits && !matrix.is_borrowed;
        if gains || self.main_loop.resources.promotes_sums || self.reads_weights_in_place(matrix) {
            most
        } else {
            2
        }
    }

    fn registers_at_start(&self, arch: Arch) -> u32 {
        let threads = self.blocks_per_sm * self.threads();
        (Facts::of(arch).registers_per_sm / threads / 8 * 8).min(MOST_REGISTERS)
    }

    /// The most that the math warps can have.
    fn handed_over(&self, matrix: &PackedMatrix, arch: Arch) -> Registers {
        let at_start = self.registers_at_start(arch);
        if !self.main_loop.resources.hands_over_registers {
            return Registers { math: at_start, loader: at_start };
        }
        let warpgroups = self.math_warps / 4;
        // The gather keeps a token in a register for every 12 of the tile.
        let may_gather = matrix.is_routed || self.main_loop.operands.is_fp8();
        let gathers = may_gather.then(|| self.tile_tokens.div_ceil(12));
        let least_for_loaders = (gathers.unwrap_or(8) + 24).next_multiple_of(8);
        let pool = at_start * (warpgroups + 1);
        let math = ((pool - least_for_loaders) / warpgroups / 8 * 8).min(MOST_REGISTERS);
        Registers { math, loader: (pool - math * warpgroups).min(at_start) }
    }

    pub fn registers(&self, matrix: &PackedMatrix, arch: Arch) -> Registers {
        let at_start = self.registers_at_start(arch);
        let needed = self.needed_registers(matrix, self.slices_per_group(matrix, arch));
        if needed + 3 * SPARE_REGISTERS <= at_start {
            Registers { math: at_start, loader: at_start }
        } else {
            self.handed_over(matrix, arch)
        }
    }
}
