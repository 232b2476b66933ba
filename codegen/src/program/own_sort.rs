//! When the tiled GEMMs sort a batch for themselves, in `route/own_sort.cuh`, and in what memory.

use crate::{
    Target,
    problem::Problem,
    schedule::{PerGemm, Schedule},
    spec::Gemm,
};

/// Its place in a block's shared memory, after the ring.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct OwnSort {
    pub at: u32,
    pub bytes: u32,
}

impl OwnSort {
    /// A bit for each fills an expert's word.
    pub const MOST_TOKENS: u32 = 64;

    /// For each GEMM of a part, if so many tokens need no sort kernel.
    pub fn of(
        problem: &Problem,
        schedule: &Schedule,
        tokens: u32,
        target: Target,
    ) -> Option<PerGemm<Self>> {
        let Schedule::Tiled(tiles) = schedule else { return None };
        // For these the sort kernel does more: it quantizes the input, or lists rows for other kernels.
        let quantizes = problem.quantizes && !tiles.first.main_loop.operands.is_fp8();
        let lists_rows = problem.converts(Gemm::Down) && !tiles.first.converts_results(problem);
        let does_more = quantizes || lists_rows || problem.weights_input;
        if !problem.is_routed || does_more || tokens > Self::MOST_TOKENS {
            return None;
        }
        let bytes = (10 * problem.local_experts + 2 * Self::MOST_TOKENS * problem.top_k + 4 * 33)
            .next_multiple_of(8);
        let fitting = PerGemm::try_new(problem, |gemm| {
            let at = tiles.get(gemm).memory(problem.matrix(gemm)).bytes;
            (at + bytes <= target.shared_bytes_per_block).then_some(Self { at, bytes }).ok_or(())
        });
        fitting.ok()
    }
}
