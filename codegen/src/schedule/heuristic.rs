//! The schedules used where nothing is declared or tuned.

use super::Tiled;
use crate::{problem::Problem, spec::Gemm};

/// The most tokens for which the per-slot kernels are chosen; 0 if never.
pub(super) fn most_per_slot_tokens(_problem: &Problem) -> u32 {
    2
}

/// The token counts after which [`tiled`] changes its mind.
pub(super) fn tiled_limits(problem: &Problem) -> [u32; 2] {
    [8, 48].map(|per_expert| per_expert * problem.experts / problem.top_k)
}

pub(super) fn tiled(problem: &Problem, _gemm: Gemm, tokens: u32) -> Tiled {
    let band = tiled_limits(problem).iter().filter(|&&limit| tokens > limit).count();
    let (tile_rows, tile_tokens, tile_k) = [(128, 16, 256), (256, 64, 128), (256, 144, 64)][band];
    Tiled {
        tile_rows,
        tile_tokens,
        tile_k,
        stages: [4, 32, 32][band],
        math_warps: 8,
        persistent: true,
    }
}
