//! The geometry of the GEMM that takes one slot at a time, and whether it fits an SM.

use super::{misfit::one_of, to_have_an_sm_alone};
use crate::{
    Target,
    problem::{PackedMatrix, Problem},
    spec::{Gemm, Knobs, Scheduler},
    units::UNIT_COLUMNS,
};

/// Each token count up to this has a geometry of its own, which gives every SM one block.
pub(super) const MOST_TOKENS_SIDE_BY_SIDE: u32 = 4;

const USUAL_WARPS: u32 = 16;
const MOST_WARPS: u32 = 32;
const MOST_STAGES: u32 = 16;
/// Weights in flight per SM, by GEMM. More only delays the first results.
const RING_BYTES: [u32; 2] = [40 << 10, 72 << 10];

/// A first GEMM's warps with more steps than this get a third stage, within the bytes.
const MOST_STEPS_OF_TWO_STAGES: u32 = 4;
const MOST_BYTES_OF_THREE_STAGES: u32 = 96 << 10;

/// What an SM could read in the gap between two GEMMs.
const GAP_BYTES: u32 = 24 << 10;
/// What a block of a dense GEMM that leaves half of the SMs idle reads ahead of its rings.
const LOOK_AHEAD_BYTES: u32 = 128 << 10;

/// A per-slot GEMM with every choice made.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Slot {
    pub tile_rows: u32,
    /// Steps in each warp's ring.
    pub stages: u32,
    /// Tiles that a block works on at once.
    pub teams: u32,
    /// Slots in a tile: in the second GEMM, all of a token's.
    pub slots: u32,
    /// Warps that share one slot's columns.
    pub splits: u32,
    pub blocks_per_token: u32,
    /// Above 1, that many blocks take a whole batch of up to so many tokens. Only without routing.
    pub tokens: u32,
    pub memory: SlotMemory,
    pub shared_bytes: u32,
    /// Whether a whole call is one block per SM, which must then have that SM alone.
    pub is_one_wave: bool,
    /// What a block reads into L2: of the next GEMM's weights as it ends, or without routing of its own.
    pub prefetch_bytes: u32,
}

/// A per-slot GEMM's shared memory, in bytes: each slot's row of activations, and then for each
/// warp its stages and its sums.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct SlotMemory {
    pub row_bytes: u32,
    pub row_stride: u32,
    pub warps_at: u32,
    pub stage_bytes: u32,
    pub sums_at: u32,
    pub warp_bytes: u32,
}

impl SlotMemory {
    fn new(matrix: &PackedMatrix, tile_rows: u32, slots: u32, tokens: u32, stages: u32) -> Self {
        let row_bytes = matrix.units * UNIT_COLUMNS * 2;
        // Rows that are read together start in different banks.
        let row_stride = row_bytes + if tokens > 1 { 16 } else { 0 };
        let stage_bytes = matrix.stage_bytes(tile_rows, matrix.step_units());
        let sums_at = stages * stage_bytes;
        Self {
            row_bytes,
            row_stride,
            warps_at: slots * tokens * row_stride,
            stage_bytes,
            sums_at,
            warp_bytes: sums_at + tokens * tile_rows * 4,
        }
    }

    /// What a block of so many warps touches.
    pub fn used_bytes(&self, warps: u32) -> u32 {
        self.warps_at + warps * self.warp_bytes
    }
}

impl Slot {
    /// Spreads each token's tiles over its share of the SMs, within what `knobs` ask for. `warps`
    /// and `split_k` are upper limits, since every slot of every team takes the same number.
    pub fn complete(
        knobs: &Knobs,
        matrix: &PackedMatrix,
        top_k: u32,
        tokens: u32,
        target: Target,
    ) -> Result<Self, String> {
        for (name, value) in [("tile_tokens", knobs.tile_tokens), ("tile_k", knobs.tile_k)] {
            if value.is_some() {
                return Err(format!(
                    "`PerSlot` has no tiles of tokens or columns; leave `{name}` out"
                ));
            }
        }
        if let Some(2..) = knobs.cluster_k {
            return Err("`PerSlot` gives each row to one block; leave `cluster_k` out".into());
        }
        let most = MOST_TOKENS_SIDE_BY_SIDE;
        let together = |knobs: &Knobs| {
            let slot = Self::spread(knobs, matrix, top_k, [1, most], target).ok()?;
            // A warp stores the results of only one token, and the rings need most of the room.
            (slot.splits >= most && 4 * slot.memory.warps_at <= target.shared_bytes_per_block)
                .then_some(slot)
        };
        // The default decides, so that a schedule that is written down keeps its kind.
        let suits = !matrix.is_routed
            && (2..=most).contains(&tokens)
            && together(&Knobs::default()).is_some();
        let batched = suits.then(|| together(knobs)).flatten();
        batched.map_or_else(|| Self::spread(knobs, matrix, top_k, [tokens, 1], target), Ok)
    }

    /// For so many sets of blocks, each of which takes so many tokens.
    fn spread(
        knobs: &Knobs,
        matrix: &PackedMatrix,
        top_k: u32,
        [sets, tokens]: [u32; 2],
        target: Target,
    ) -> Result<Self, String> {
        let side_by_side = sets <= MOST_TOKENS_SIDE_BY_SIDE;
        let sms = (target.sm_count / if side_by_side { sets } else { 1 }).max(1);
        let slots = if matrix.gemm == Gemm::GateUp { 1 } else { top_k };
        let tiles = |tile_rows| matrix.row_tiles(tile_rows) * top_k / slots;

        // More rows use each activation more often and read longer runs, so fewer must spread much
        // better. A host's own scales lie in chunks that span 64 rows.
        let most_rows = if matrix.is_borrowed && matrix.is_last { 64 } else { 32 };
        let busiest_sm = |tile_rows| tiles(tile_rows).div_ceil(sms) * tile_rows;
        let better =
            |best, rows| if 4 * busiest_sm(rows) < 3 * busiest_sm(best) { rows } else { best };
        let tile_rows = knobs.tile_rows.unwrap_or([32, 16].into_iter().fold(most_rows, better));
        one_of("tile_rows", tile_rows, &[16, 32, 64])?;
        let tiles = tiles(tile_rows);

        let for_one_wave = tiles.div_ceil(sms) * slots;
        let warps = knobs.warps.unwrap_or(for_one_wave.clamp(USUAL_WARPS, MOST_WARPS));
        if !(slots..=MOST_WARPS).contains(&warps) {
            let why = if slots > 1 { ", since each of a token's experts takes one" } else { "" };
            return Err(format!("`warps` is {warps}, but must be {slots} to {MOST_WARPS}{why}"));
        }
        let waves = tiles.div_ceil(sms * (warps / slots));
        let blocks_per_token = tiles.min(waves * sms);
        let teams = tiles.div_ceil(blocks_per_token);

        let memory = |stages| SlotMemory::new(matrix, tile_rows, slots, tokens, stages);
        let SlotMemory { warps_at: activation_bytes, stage_bytes: warps_stage_bytes, .. } =
            memory(0);
        let used_bytes = |splits: u32, stages| memory(stages).used_bytes(teams * slots * splits);
        let fits = |splits, stages| used_bytes(splits, stages) <= target.shared_bytes_per_block;

        let steps = matrix.units / matrix.step_units();
        // A step of several units is enough to have in flight.
        let least_stages = if matrix.step_units() > 1 { 1 } else { 2 };
        let most_splits =
            (warps / (teams * slots)).min(steps).min(knobs.split_k.unwrap_or(u32::MAX));
        let wanted_stages = knobs.stages.unwrap_or(least_stages).min(MOST_STAGES);
        let mut splits = (1..=most_splits).rev().find(|&it| fits(it, wanted_stages)).unwrap_or(1);
        if matrix.step_units() > 1 {
            // Warps with one such step less than the others would leave some schedulers idle.
            splits = steps.div_ceil(steps.div_ceil(splits));
        }

        let stage_bytes = teams * slots * splits * warps_stage_bytes;
        let streams = matrix.gemm == Gemm::GateUp
            && least_stages > 1
            && steps.div_ceil(splits) > MOST_STEPS_OF_TWO_STAGES
            && 3 * stage_bytes <= MOST_BYTES_OF_THREE_STAGES;
        let filling_the_ring = (RING_BYTES[matrix.gemm as usize] / stage_bytes)
            .clamp(least_stages + u32::from(streams), MOST_STAGES);
        let useful = filling_the_ring.min(steps.div_ceil(splits));
        let deepest = (1..=useful).rev().find(|&stages| fits(splits, stages));
        let stages = knobs.stages.or(deepest).unwrap_or(1);
        if !(1..=MOST_STAGES).contains(&stages) {
            return Err(format!("`stages` is {stages}, but must be 1 to {MOST_STAGES}"));
        }

        let mut shared_bytes = used_bytes(splits, stages);
        if !fits(splits, stages) {
            let way_out = match knobs.stages {
                Some(_) if fits(1, 1) => "lower `stages`",
                _ if activation_bytes < target.shared_bytes_per_block => "lower `warps`",
                _ => "the activations alone are too wide, so choose another `scheduler`",
            };
            return Err(format!(
                "the tile needs {shared_bytes} bytes of shared memory, and {} allows {}; {way_out}",
                target.arch, target.shared_bytes_per_block
            ));
        }
        let is_one_wave = side_by_side && waves == 1;
        if is_one_wave {
            shared_bytes = to_have_an_sm_alone(shared_bytes, target);
        }
        let prefetch_bytes = match matrix.gemm {
            Gemm::GateUp if matrix.is_routed => GAP_BYTES,
            Gemm::GateUp if 2 * blocks_per_token * sets <= target.sm_count => LOOK_AHEAD_BYTES,
            _ => 0,
        };
        let prefetches = is_one_wave && target.facts().has_bulk_copies;
        Ok(Self {
            tile_rows,
            stages,
            teams,
            slots,
            splits,
            blocks_per_token,
            tokens,
            memory: memory(stages),
            shared_bytes,
            is_one_wave,
            prefetch_bytes: if prefetches { prefetch_bytes } else { 0 },
        })
    }

    /// A block holds one row of input, so where each slot has its own, each has its own blocks.
    pub fn on_input_rows(self, gemm: Gemm, problem: &Problem) -> Self {
        if gemm == Gemm::Down || problem.input_rows <= 1 {
            return self;
        }
        Self {
            blocks_per_token: problem.gate_up.row_tiles(self.tile_rows).div_ceil(self.teams),
            ..self
        }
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

    pub fn blocks(&self, tokens: u32) -> u32 {
        self.blocks_per_token * tokens.div_ceil(self.tokens)
    }

    pub fn warps(&self) -> u32 {
        self.teams * self.slots * self.splits
    }
}
