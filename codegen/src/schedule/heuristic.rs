//! The schedules used where nothing is declared or tuned. The thresholds are from an H100.

use super::{
    GEMMS, PerGemm, dense,
    slot::{MOST_TOKENS_SIDE_BY_SIDE, Slot},
};
use crate::{
    Target,
    cast::Footprint,
    main_loop::{
        BY_CAST, BY_CAST_IN_FEW_WAVES, MIDDLING, MIDDLING_BY_CAST, NARROW, Regime, SHALLOW,
        SHORT_ROWS, TALL, TileSize, WIDE,
    },
    problem::Problem,
    spec::Gemm,
    units::{SLAB_ROWS, UNIT_COLUMNS},
};

/// With fewer columns the second GEMM is bound by its stores, which 256 rows make twice as long.
const LEAST_UNITS_OF_LONG_ROWS: u32 = 16;

/// With fewer, the short last tile of 384 rows costs more than the others gain.
const LEAST_SLABS_OF_TALLEST_TILES: u32 = 16;

/// Up to so many tokens, a GEMM that is bound by its cast has few waves of tiles.
const MOST_TOKENS_OF_FEW_WAVES: u32 = 16;

/// Past this, the tiled kernels' faster streaming repays their two extra launches.
const MOST_PER_SLOT_BYTES: u64 = 128 << 20;
/// Without routing they have no extra launches, and read the weights once for all tokens: this is
/// how much the per-slot ones may read again.
const MOST_REPEATED_DENSE_BYTES: u64 = 4 << 20;

pub(super) const PER_SLOT_REASON: &str = "bound by latency: no sort, and one block for each SM";

/// Each regime with the token count that it serves up to.
fn regimes(problem: &Problem, target: Target) -> impl Iterator<Item = (u32, Regime)> {
    problem.main_loop(target).tiles.iter().map(|&(per_expert, regime)| match per_expert {
        u32::MAX => (u32::MAX, regime),
        _ if problem.is_routed => (per_expert * problem.experts / problem.top_k, regime),
        _ => (regime.size.tokens, regime),
    })
}

/// The token counts after which a choice here may change.
pub(super) fn limits(problem: &Problem, target: Target) -> impl Iterator<Item = u32> {
    let dense = dense::limits().filter(|_| !problem.is_routed);
    let routed = regimes(problem, target).map(|(limit, _)| limit).filter(|_| problem.is_routed);
    let by_cast = GEMMS.map(|gemm| bound_by_cast_above(problem, gemm, target));
    let by_cast = by_cast.into_iter().flatten().flat_map(|it| [it, MOST_TOKENS_OF_FEW_WAVES]);
    (1..=MOST_TOKENS_SIDE_BY_SIDE).chain(routed).chain(dense).chain(by_cast)
}

/// The token count above which [`BY_CAST`] replaces [`NARROW`]. Up to it, those tiles would reach at
/// most half of the SMs.
fn bound_by_cast_above(problem: &Problem, gemm: Gemm, target: Target) -> Option<u32> {
    let row_tiles = problem.matrix(gemm).row_tiles(BY_CAST.size.rows);
    let experts = (target.sm_count / 2).checked_div(row_tiles)?;
    let has_few_bytes =
        problem.matrix(gemm).footprint.strip_code_bytes < Footprint::FOUR_BITS.strip_code_bytes;
    let applies = (target.has_fast_memory || has_few_bytes) && problem.streams_narrow_experts(gemm);
    (applies && experts < problem.local_experts)
        .then(|| experts * problem.experts / (problem.top_k * problem.local_experts))
}

/// A size, and why. Without routing it only fills in what a given tile leaves open.
pub(super) fn tile_size(
    problem: &Problem,
    gemm: Gemm,
    tokens: u32,
    target: Target,
) -> (TileSize, &'static str) {
    let matrix = problem.matrix(gemm);
    let fitting = regimes(problem, target).find(|&(limit, _)| tokens <= limit);
    let mut regime = fitting.expect("the last regime has no limit").1;
    if bound_by_cast_above(problem, gemm, target).is_some_and(|it| tokens > it) {
        regime = match regime {
            NARROW if tokens <= MOST_TOKENS_OF_FEW_WAVES => BY_CAST_IN_FEW_WAVES,
            NARROW => BY_CAST,
            MIDDLING if matrix.slabs >= LEAST_SLABS_OF_TALLEST_TILES => MIDDLING_BY_CAST,
            other => other,
        };
    }
    if gemm == Gemm::Down && matrix.units < LEAST_UNITS_OF_LONG_ROWS {
        regime = match regime {
            NARROW | SHALLOW => SHORT_ROWS,
            WIDE => TALL,
            other => other,
        };
    }
    // A tile that holds whole runs rotates its own results, which saves a pass over them.
    let rows_of_a_run = problem.rotations[Gemm::Down as usize] << u32::from(matrix.gated);
    if gemm == Gemm::GateUp && problem.converts_in_tiles && rows_of_a_run == TALL.size.rows {
        regime = match regime {
            NARROW => BY_CAST,
            MIDDLING_BY_CAST => MIDDLING,
            WIDE => TALL,
            other => other,
        };
    }
    if matrix.is_borrowed {
        regime = regime.for_borrowed_weights();
    }
    let split_k = if problem.is_batch_invariant { 1 } else { regime.size.split_k };
    // ptxas serialises the wgmmas of a warpgroup whose second slab can never exist.
    let rows = regime.size.rows.min(if matrix.slabs == 1 { 2 * SLAB_ROWS } else { u32::MAX });
    let size = TileSize { rows, split_k, ..regime.size };
    // A stage of wider weights holds about as many bytes.
    let k = size.k * Footprint::FOUR_BITS.strip_code_bytes / matrix.footprint.strip_code_bytes;
    let k = (1 << k.ilog2()).min(size.k);
    (TileSize { k: k.max(UNIT_COLUMNS * split_k), ..size }, regime.reason)
}

/// Whether these per-slot kernels beat the tiled ones.
pub(super) fn prefers(
    kernels: &PerGemm<Slot>,
    problem: &Problem,
    tokens: u32,
    target: Target,
) -> bool {
    // A slot of another rank leaves its SMs idle, where the sort would have dropped it.
    let mostly_local = 4 * problem.local_experts >= 3 * problem.experts;
    if tokens > MOST_TOKENS_SIDE_BY_SIDE || !mostly_local {
        return false;
    }
    let one_wave = kernels.iter().all(|(_, slot)| slot.blocks(tokens) <= target.sm_count);
    if !problem.is_routed {
        // Clusters spread a batch better, but cannot share a launch as a router or a shared expert does.
        let runs_alone = problem.gate_up.is_last && !problem.gate_up.writes_f32;
        let is_one_launch = runs_alone && !problem.converts(Gemm::GateUp);
        if is_one_launch && kernels.first.tokens > 1 && target.facts().has_clusters {
            return false;
        }
        let repeated = kernels.iter().map(|(gemm, slot)| {
            problem.matrix(gemm).expert_bytes() * u64::from(tokens.div_ceil(slot.tokens) - 1)
        });
        return one_wave && repeated.sum::<u64>() <= MOST_REPEATED_DENSE_BYTES;
    }
    let slots = tokens * problem.top_k;
    let bytes = u64::from(slots) * (problem.gate_up.expert_bytes() + problem.down.expert_bytes());
    let tiles_are_few = kernels.iter().any(|(gemm, _)| {
        let row_tiles = problem.matrix(gemm).row_tiles(NARROW.size.rows);
        slots.min(problem.experts) * row_tiles < 2 * target.sm_count
    });
    one_wave && (bytes <= MOST_PER_SLOT_BYTES || tiles_are_few)
}
