//! How a GEMM with no routing cuts its tokens into tiles, and about how long those take.
//!
//! The estimate only ranks tiles. Its constants were fitted on an H100, to timings of BF16 and
//! INT4 linears. Other cards differ from that mostly in their number of SMs.

use super::Tiled;
use crate::{
    Target,
    problem::PackedMatrix,
    units::{SLAB_ROWS, UNIT_COLUMNS},
};

// Times are in µs.
const START: f32 = 1.85;
/// Of that, what a kernel saves if it fits beside the one before it, and its ring holds a whole tile.
const HEAD_START: f32 = 0.35;
/// From a stage's release until it is full again.
const ROUND_TRIP: f32 = 1.0;
/// For the blocks of a cluster to meet, and for the splits of a block to add up one token.
const MEETING: f32 = 0.3;
const ADDING: f32 = 0.004;

const CLOCKS_PER_MICROSECOND: f32 = 1790.0;
/// To cast a unit, and the same for a warpgroup that has its SM to itself and so hides no latency.
const CAST_CLOCKS: f32 = 107.0;
const LONE_CAST_CLOCKS: f32 = 174.0;

// Rates are those of one SM, in bytes per µs.
const MEMORY_RATE: f32 = 25e3;
/// While other SMs leave the memory idle.
const LONE_MEMORY_RATE: f32 = 55e3;
const L2_RATE: f32 = 95e3;
const BULK_STORE_RATE: f32 = 46e3;
const DIRECT_STORE_RATE: f32 = 26e3;
const EXCHANGE_RATE: f32 = 35e3;

/// A call's tokens, cut into tiles.
pub(crate) struct Cut {
    /// In every tile but the last. It is one of the widths.
    pub tokens: u32,
    /// If each tile has its own.
    pub blocks: u64,
}

impl Tiled {
    /// The SMs that its clusters can fill. A cluster lies within one group of about 16, and groups
    /// differ in size from card to card: of an H100's 132 SMs, clusters of 4 or 8 may reach only 120.
    pub(super) fn reached_sms(&self, sm_count: u32) -> u32 {
        let size = self.cluster_k;
        let sms = if size <= 2 { sm_count } else { sm_count * 10 / 11 * (16 / size * size) / 16 };
        sms / size * size
    }

    /// Into the narrowest tiles that need no further wave.
    pub fn cut(&self, matrix: &PackedMatrix, tokens: u32, sm_count: u32) -> Cut {
        let row_tiles = u64::from(matrix.row_tiles(self.tile_rows));
        let at_once = u64::from(self.reached_sms(sm_count) / self.cluster_k).max(1);
        let waves = (u64::from(tokens.div_ceil(self.tile_tokens)) * row_tiles).div_ceil(at_once);
        let least = u64::from(tokens).div_ceil(waves * at_once / row_tiles) as u32;
        let each =
            self.dense_widths().into_iter().find(|&it| it >= least).unwrap_or(self.tile_tokens);
        let blocks = u64::from(tokens.div_ceil(each)) * row_tiles * u64::from(self.cluster_k);
        Cut { tokens: each, blocks }
    }

    pub(super) fn microseconds(&self, matrix: &PackedMatrix, tokens: u32, target: Target) -> f32 {
        let cut = self.cut(matrix, tokens, target.sm_count);
        let (width, filled) = (cut.tokens as f32, cut.tokens.min(tokens) as f32);
        let (blocks, sms) = (cut.blocks as f32, self.reached_sms(target.sm_count).max(1) as f32);
        let (per_sm, stages) = (self.blocks_per_sm as f32, self.stages as f32);
        // The tiles of the busiest SM, and the stages and the columns of each.
        let load = (blocks / sms).ceil();
        let steps = self.stages_per_tile(matrix).div_ceil(self.cluster_k) as f32;
        let units = steps * (self.tile_k / UNIT_COLUMNS) as f32;
        let slabs = (self.tile_rows / SLAB_ROWS) as f32;

        let resources = &self.main_loop.resources;
        let cast_clocks = match self.math_warps as f32 * per_sm.min(load) {
            _ if self.reads_weights_in_place(matrix) || resources.promotes_sums => 0.0,
            ..=4.0 => LONE_CAST_CLOCKS,
            _ => CAST_CLOCKS,
        };
        let clocks = (2.0 * width / self.main_loop.efficiency).hypot(cast_clocks);
        let result_bytes = if matrix.writes_f32 { 4 } else { 2 >> u32::from(matrix.gated) };
        let token_bytes = 2 * matrix.units * UNIT_COLUMNS + result_bytes * matrix.slabs * SLAB_ROWS;
        let from_memory = matrix.expert_bytes() as f32 + tokens as f32 * token_bytes as f32;
        let weight_bytes = slabs * matrix.unit_bytes() as f32;
        let unit_bytes = weight_bytes + filled * (resources.operand_bytes * UNIT_COLUMNS) as f32;
        let limits = [
            load * units * slabs * clocks / CLOCKS_PER_MICROSECOND,
            from_memory / MEMORY_RATE / target.sm_count as f32,
            load * units * weight_bytes / tokens.div_ceil(cut.tokens) as f32 / LONE_MEMORY_RATE,
            blocks * units * unit_bytes / L2_RATE / target.sm_count as f32,
            (load / per_sm).ceil() * (steps - stages).max(0.0) / (stages - 1.0) * ROUND_TRIP,
        ];
        // Their 4-norm, since limits that are close do not quite hide each other.
        let main_loop = limits.iter().map(|it| (it * it) * (it * it)).sum::<f32>().sqrt().sqrt();

        let is_bulk = self.maps_output() || self.stages_results(matrix);
        let store_rate = if is_bulk { BULK_STORE_RATE } else { DIRECT_STORE_RATE };
        let own = 1.0 / self.cluster_k as f32;
        let per_sum = own * result_bytes as f32 / store_rate + (1.0 - own) * 4.0 / EXCHANGE_RATE;
        let adding = (self.split_k - 1) as f32 * width * ADDING;
        let results = load * (self.tile_rows as f32 * filled * per_sum + adding);
        let meeting = if self.cluster_k > 1 { MEETING } else { 0.0 };
        let room = (per_sm * sms / blocks - 1.0).clamp(0.0, 1.0);
        let preloaded = (stages / steps).min(1.0);
        START - HEAD_START * room * preloaded * preloaded + main_loop + meeting + results
    }
}
