//! The geometry of the GEMM that takes one slot at a time, and whether it fits an SM.

use super::{check_shared_memory, one_of};
use crate::{
    Target,
    problem::{PackedMatrix, SLAB_ROWS, UNIT_COLUMNS},
    spec::{Gemm, Knobs, Scheduler},
};

const MOST_WARPS: u32 = 32;
const MOST_STAGES: u32 = 16;

/// A per-slot GEMM with every choice made.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Slot {
    pub tile_rows: u32,
    /// Units in each warp's ring.
    pub stages: u32,
    /// Tiles that a block works on at once.
    pub teams: u32,
    /// Slots in a tile: in the second GEMM, all of a token's.
    pub slots: u32,
    /// Warps that share one slot's columns.
    pub splits: u32,
    pub blocks_per_token: u32,
    pub shared_bytes: u32,
}

impl Slot {
    /// Spreads a token's tiles over one block per SM, within what `knobs` ask for. `warps` is an
    /// upper limit, since every slot of every team takes the same number.
    pub fn complete(
        knobs: &Knobs,
        matrix: &PackedMatrix,
        top_k: u32,
        target: Target,
    ) -> Result<Self, String> {
        for (name, value) in [("tile_tokens", knobs.tile_tokens), ("tile_k", knobs.tile_k)] {
            if value.is_some() {
                return Err(format!("`PerSlot` takes one token at a time; leave `{name}` out"));
            }
        }
        let slots = if matrix.gemm == Gemm::GateUp { 1 } else { top_k };
        let tiles = |tile_rows| matrix.row_tiles(tile_rows) * top_k / slots;
        let rows_on_busiest_sm =
            |&tile_rows: &u32| tiles(tile_rows).div_ceil(target.sm_count) * tile_rows;
        let evenest = [32, 16].into_iter().min_by_key(rows_on_busiest_sm);
        let tile_rows = knobs.tile_rows.or(evenest).unwrap_or(16);
        one_of("tile_rows", tile_rows, &[16, 32, 64])?;

        let warps = knobs.warps.unwrap_or(slots.max(if crate::x("WARPS") > 0 {
            crate::x("WARPS")
        } else {
            18
        }));
        if !(slots..=MOST_WARPS).contains(&warps) {
            return Err(format!(
                "`warps` is {warps}, but must be 1 to {MOST_WARPS}, and for `Down` at least top-k"
            ));
        }
        let tiles = tiles(tile_rows);
        let waves = tiles.div_ceil(target.sm_count * (warps / slots));
        let blocks_per_token = tiles.min(waves * target.sm_count);
        let teams = tiles.div_ceil(blocks_per_token);
        let splits = (warps / (teams * slots)).min(matrix.units);

        // `slot_gemm.cuh` asserts that its map of shared memory is no larger.
        let warps = teams * slots * splits;
        let fixed_bytes = slots * matrix.units * UNIT_COLUMNS * 2 + warps * tile_rows * 4;
        let stage_bytes = warps * matrix.unit_bytes() * tile_rows / SLAB_ROWS;
        let budget = 1024
            * if matrix.gemm == Gemm::GateUp {
                if crate::x("RING1") > 0 { crate::x("RING1") } else { 64 }
            } else if crate::x("RING2") > 0 {
                crate::x("RING2")
            } else {
                80
            };
        let stages = knobs.stages.unwrap_or(
            (budget / stage_bytes).clamp(2, MOST_STAGES).min(matrix.units.div_ceil(splits)),
        );
        if !(1..=MOST_STAGES).contains(&stages) {
            return Err(format!("`stages` is {stages}, but must be 1 to {MOST_STAGES}"));
        }
        let mut shared_bytes = fixed_bytes + stages * stage_bytes;
        if matrix.gemm == Gemm::GateUp && crate::x("PAD") > 0 {
            shared_bytes = shared_bytes.max(crate::x("PAD") * 1024)
        }
        check_shared_memory(shared_bytes, target.arch, "`stages` or `warps`")?;
        Ok(Self { tile_rows, stages, teams, slots, splits, blocks_per_token, shared_bytes })
    }

    pub fn knobs(&self) -> Knobs {
        Knobs {
            tile_rows: Some(self.tile_rows),
            stages: Some(self.stages),
            warps: Some(self.warps()),
            scheduler: Some(Scheduler::PerSlot),
            ..Knobs::default()
        }
    }

    pub fn warps(&self) -> u32 {
        self.teams * self.slots * self.splits
    }
}
