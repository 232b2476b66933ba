//! The schedules used where nothing is declared or tuned. The thresholds are from an H100.

use super::{
    GEMMS,
    slot::{MOST_TOKENS_SIDE_BY_SIDE, Slot},
    tiled::TileSize,
};
use crate::{Target, problem::Problem, spec::Gemm};

/// Bound by memory. Small tiles even out the last wave, and deep stages make long copies.
const NARROW: TileSize = TileSize { rows: 128, tokens: 32, k: 256 };
/// Bound by memory and power. More rows halve the activations read per weight.
const MEDIUM: TileSize = TileSize { rows: 256, tokens: 64, k: 128 };
/// Bound by the tensor cores, with as many sums as the registers hold.
const TALL: TileSize = TileSize { rows: 256, tokens: 144, k: 64 };
/// For experts that `TALL` would cut into two narrow halves, casting every weight twice.
const WIDE: TileSize = TileSize { rows: 128, tokens: 224, k: 64 };

/// Each size with the mean tokens per expert that it serves up to; `TALL` serves the rest. A limit
/// is below its size's width, since experts get more than the mean half the time.
const SIZES: [(u32, TileSize); 4] = [(18, NARROW), (56, MEDIUM), (132, TALL), (208, WIDE)];

/// With fewer columns the second GEMM is bound by its stores, and `TALL`'s are twice as long.
const LEAST_UNITS_FOR_WIDE_DOWN: u32 = 16;

/// Past this, the tiled kernels' faster streaming repays their two extra launches.
const MOST_PER_SLOT_BYTES: u64 = 128 << 20;

/// The token counts after which a choice here may change.
pub(super) fn limits(problem: &Problem) -> impl Iterator<Item = u32> {
    let tiled = SIZES.map(|(per_expert, _)| tokens_for(per_expert, problem));
    (1..=MOST_TOKENS_SIDE_BY_SIDE).chain(tiled)
}

fn tokens_for(per_expert: u32, problem: &Problem) -> u32 {
    per_expert * problem.experts / problem.top_k
}

pub(super) fn tile_size(problem: &Problem, gemm: Gemm, tokens: u32) -> TileSize {
    let fitting = SIZES.into_iter().find(|&(limit, _)| tokens <= tokens_for(limit, problem));
    match fitting.map_or(TALL, |(_, size)| size) {
        WIDE if gemm == Gemm::Down && problem.down.units < LEAST_UNITS_FOR_WIDE_DOWN => TALL,
        size => size,
    }
}

/// Whether these per-slot kernels beat the tiled ones.
pub(super) fn prefers(kernels: &[Slot; 2], problem: &Problem, tokens: u32, target: Target) -> bool {
    // A slot of another rank leaves its SMs idle, where the sort would have dropped it.
    let mostly_local = 4 * problem.local_experts >= 3 * problem.experts;
    if tokens > MOST_TOKENS_SIDE_BY_SIDE || !mostly_local {
        return false;
    }
    let one_wave = kernels.iter().all(|slot| slot.blocks_per_token * tokens <= target.sm_count);
    let slots = tokens * problem.top_k;
    let bytes = u64::from(slots) * (problem.gate_up.expert_bytes() + problem.down.expert_bytes());
    let tiles_are_few = GEMMS.into_iter().any(|gemm| {
        slots.min(problem.experts) * problem.matrix(gemm).row_tiles(NARROW.rows)
            < 2 * target.sm_count
    });
    one_wave && (bytes <= MOST_PER_SLOT_BYTES || tiles_are_few)
}
