//! The geometry of the GEMM that takes one slot at a time, and whether it fits an SM.

use super::{check_shared_memory, one_of};
use crate::{
    Arch,
    problem::{PackedMatrix, SLAB_ROWS, UNIT_COLUMNS},
    spec::{Gemm, Knobs, Scheduler},
};

const MOST_WARPS: u32 = 32;
const MOST_STAGES: u32 = 16;

/// A per-slot GEMM with every choice made.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Slot {
    pub tile_rows: u32,
    pub warps: u32,
    /// Units in each warp's ring.
    pub stages: u32,
}

/// The slots that a block multiplies: in the second GEMM, all of a token's.
pub(super) fn slots_per_block(matrix: &PackedMatrix, top_k: u32) -> u32 {
    if matrix.gemm == Gemm::GateUp { 1 } else { top_k }
}

impl Slot {
    /// The geometry that obeys `knobs` and is otherwise `preferred`, with fewer stages if need be.
    pub fn complete(
        knobs: &Knobs,
        preferred: &Self,
        matrix: &PackedMatrix,
        top_k: u32,
        arch: Arch,
    ) -> Result<Self, String> {
        for (name, value) in [("tile_tokens", knobs.tile_tokens), ("tile_k", knobs.tile_k)] {
            if value.is_some() {
                return Err(format!("`PerSlot` takes one token at a time; leave `{name}` out"));
            }
        }
        let mut slot = Self {
            tile_rows: knobs.tile_rows.unwrap_or(preferred.tile_rows),
            warps: knobs.warps.unwrap_or(preferred.warps),
            stages: knobs.stages.unwrap_or(preferred.stages),
        };
        one_of("tile_rows", slot.tile_rows, &[16, 32, 64])?;
        let slots = slots_per_block(matrix, top_k);
        if !(1..=MOST_WARPS).contains(&slot.warps) || !slot.warps.is_multiple_of(slots) {
            return Err(format!(
                "`warps` is {}, but must be 1 to {MOST_WARPS}, and for `Down` a multiple of top-k",
                slot.warps
            ));
        }
        if !(1..=MOST_STAGES).contains(&slot.stages) {
            return Err(format!("`stages` is {}, but must be 1 to {MOST_STAGES}", slot.stages));
        }
        loop {
            let fits = check_shared_memory(slot.shared_bytes(matrix, top_k), arch, "`stages`");
            if fits.is_ok() || knobs.stages.is_some() || slot.stages == 1 {
                return fits.map(|()| slot);
            }
            slot.stages -= 1;
        }
    }

    pub fn knobs(&self) -> Knobs {
        Knobs {
            tile_rows: Some(self.tile_rows),
            stages: Some(self.stages),
            warps: Some(self.warps),
            scheduler: Some(Scheduler::PerSlot),
            ..Knobs::default()
        }
    }

    pub fn threads(&self) -> u32 {
        self.warps * 32
    }

    /// `slot_gemm.cuh` asserts that its map of shared memory comes to the same.
    pub fn shared_bytes(&self, matrix: &PackedMatrix, top_k: u32) -> u32 {
        let splits = self.warps / slots_per_block(matrix, top_k);
        let ring = self.stages * matrix.unit_bytes() * self.tile_rows / SLAB_ROWS;
        let activations = matrix.units.div_ceil(splits) * UNIT_COLUMNS * 2;
        self.warps * (ring + activations + self.tile_rows * 4)
    }

    pub fn blocks_per_token(&self, matrix: &PackedMatrix, top_k: u32) -> u32 {
        matrix.row_tiles(self.tile_rows) * top_k / slots_per_block(matrix, top_k)
    }
}
