//! The tiles of a GEMM with no routing: of all that fit, those that `estimate.rs` finds fastest.

use itertools::{Itertools, iproduct};

use super::{Tiled, resources::share_of_an_sm, tiled::CLUSTER_SIZES};
use crate::{
    Target,
    cast::Footprint,
    main_loop::DenseTile,
    problem::{PackedMatrix, Problem},
    spec::Gemm,
    units::SLAB_ROWS,
};

/// The most tokens of each band, which its tile is chosen for. The last also serves any more.
const BANDS: [u32; 10] = [16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192];

/// A band takes the tile of the one above unless its own gains this much, which saves a kernel.
const LEAST_GAIN: f32 = 1.025;

/// A deeper ring slows wide tiles, and would take the room of their results.
const WIDE_RING_BYTES: u32 = 176 << 10;
const LEAST_WIDE_TOKENS: u32 = 64;
const LEAST_WIDE_STAGES: u32 = 4;

/// The token counts after which the choice may change.
pub(super) fn limits() -> impl Iterator<Item = u32> {
    BANDS.into_iter().dropping_back(1)
}

/// The tile of the band that has this token count.
pub(super) fn choose(problem: &Problem, gemm: Gemm, tokens: u32, target: Target) -> Tiled {
    let (matrix, options) = (problem.matrix(gemm), options(problem, gemm, target));
    let from_own_band = BANDS.iter().skip(limits().filter(|&limit| limit < tokens).count());
    let chosen = from_own_band.rev().fold(None, |above: Option<Tiled>, &tokens| {
        let time = |tiled: &Tiled| microseconds(tiled, problem, gemm, tokens, target);
        let timed = options.iter().filter(|it| it.suits(matrix, tokens, target));
        let (best, least) = timed.map(|it| (*it, time(it))).min_by(|a, b| a.1.total_cmp(&b.1))?;
        // In a much wider tile the activations' room is wasted, which the estimate does not see.
        let serves = |it: &Tiled| it.tile_tokens <= 2 * tokens && time(it) < LEAST_GAIN * least;
        above.filter(serves).or(Some(best))
    });
    chosen.expect("the smallest tile fits every format and card")
}

/// The fastest first. There are none for routed experts, or for a GEMM that the layer lacks.
pub(super) fn ranked(problem: &Problem, gemm: Gemm, tokens: u32, target: Target) -> Vec<Tiled> {
    let matrix = problem.matrix(gemm);
    if problem.is_routed || matrix.slabs == 0 {
        return Vec::new();
    }
    let options = options(problem, gemm, target).into_iter();
    let suitable = options.filter(|it| it.suits(matrix, tokens, target));
    let timed = suitable.map(|it| (it, microseconds(&it, problem, gemm, tokens, target)));
    timed.sorted_by(|a, b| a.1.total_cmp(&b.1)).map(|(tiled, _)| tiled).collect()
}

/// In FP8, if the layer and the tile allow that.
fn microseconds(tiled: &Tiled, problem: &Problem, gemm: Gemm, tokens: u32, target: Target) -> f32 {
    let (matrix, best) = (problem.matrix(gemm), problem.main_loop(target));
    let in_fp8 = best.fallback.and_then(|_| tiled.on(best, matrix, target));
    in_fp8.unwrap_or(*tiled).microseconds(matrix, tokens, target)
}

pub(super) fn reason(tiled: &Tiled) -> &'static str {
    match tiled {
        Tiled { cluster_k: 2.., .. } => "too few tiles to fill the GPU: SMs share their columns",
        Tiled { blocks_per_sm: 2.., .. } => {
            "short tiles: two fit an SM, so one hides the other's start"
        }
        _ => "the fastest by an estimate of waves and bytes",
    }
}

/// Each of the main loop's tiles, in clusters of each size, with a whole SM and with half of one.
fn options(problem: &Problem, gemm: Gemm, target: Target) -> Vec<Tiled> {
    let (matrix, best) = (problem.matrix(gemm), problem.main_loop(target));
    let main_loop = best.fallback.unwrap_or(best);
    let may_split = !problem.is_batch_invariant;
    let has_wide_codes = matrix.footprint.strip_code_bytes > Footprint::FOUR_BITS.strip_code_bytes;
    let tiles = best.dense_tiles.iter().filter(|tile| {
        (may_split || tile.split_k == 1)
            && tile.rows <= (matrix.slabs * SLAB_ROWS).max(2 * SLAB_ROWS)
    });
    let sizes = tiles.flat_map(|tile| tile.tokens.iter().map(move |&tokens| (tile, tokens)));
    let clusters = &CLUSTER_SIZES[..if may_split { CLUSTER_SIZES.len() } else { 1 }];
    let fitting = |((tile, tile_tokens), &cluster_k, blocks_per_sm)| {
        let &DenseTile { rows: tile_rows, warps: math_warps, split_k, k, .. } = tile;
        let wanted = Tiled {
            tile_rows,
            tile_tokens,
            tile_k: k[usize::from(has_wide_codes)],
            stages: 0,
            math_warps,
            split_k,
            cluster_k,
            persistent: cluster_k * blocks_per_sm == 1,
            blocks_per_sm,
            output_buffer_tokens: 0,
            main_loop,
        };
        let stages = wanted.deepest_ring(matrix, target);
        let tiled = wanted.with_stages(Some(stages), matrix, target).ok()?;
        ((tiled.cluster_k, tiled.blocks_per_sm) == (cluster_k, blocks_per_sm)).then_some(tiled)
    };
    iproduct!(sizes, clusters, [1, 2]).filter_map(fitting).collect()
}

impl Tiled {
    /// What its share of an SM holds, and a block that has one tile can use.
    fn deepest_ring(&self, matrix: &PackedMatrix, target: Target) -> u32 {
        let mut stages = self.stages_within(share_of_an_sm(self.blocks_per_sm, target), matrix);
        if self.tile_tokens >= LEAST_WIDE_TOKENS {
            stages = stages.min(self.stages_within(WIDE_RING_BYTES, matrix).max(LEAST_WIDE_STAGES));
        }
        let used = self.stages_per_tile(matrix).div_ceil(self.cluster_k).max(2);
        if self.persistent { stages } else { stages.min(used) }
    }

    /// A split repays its cost only where all its blocks run at once.
    fn suits(&self, matrix: &PackedMatrix, tokens: u32, target: Target) -> bool {
        let cut = self.cut(matrix, tokens, target.sm_count);
        let at_once = self.blocks_per_sm * self.reached_sms(target.sm_count);
        self.cluster_k == 1 || cut.blocks <= at_once.into()
    }
}
