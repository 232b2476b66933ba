//! The schedules that are worth timing for a token count.

use std::ops::RangeInclusive;

use super::{Chooser, GEMMS, Tiled, dense, slot::MOST_TOKENS_SIDE_BY_SIDE};
use crate::{
    Error, Shape, Spec, Target,
    problem::Problem,
    spec::{Definition, Gemm, Knobs, Scheduler, Tile},
};

/// Per-slot kernels read an expert once for each of its tokens, so they lose beyond this.
const MOST_PER_SLOT_TOKENS: u32 = 16;
/// Rows, and the most warps.
const PER_SLOT: &[(u32, Option<u32>)] =
    &[(16, None), (32, None), (16, Some(32)), (32, Some(32)), (32, Some(12))];

/// Without routing, so many of the tiles that are estimated to be fastest.
const DENSE_TILES: usize = 10;

const OPEN: f32 = f32::INFINITY;
/// Rows, tokens, columns, warps and the most stages; then the mean tokens per expert to try it at.
const TILED: &[([u32; 5], RangeInclusive<f32>)] = &[
    ([128, 8, 256, 8, 4], 0.0..=3.0),
    ([128, 16, 256, 8, 4], 0.0..=12.0),
    ([128, 16, 256, 8, 6], 0.0..=12.0),
    ([256, 16, 256, 16, 4], 0.0..=12.0),
    ([192, 32, 256, 12, 4], 0.0..=18.0),
    ([128, 32, 128, 8, 8], 0.0..=32.0),
    ([128, 32, 256, 8, 6], 0.5..=32.0),
    ([256, 32, 128, 8, 4], 0.0..=32.0),
    ([256, 32, 256, 8, 3], 0.0..=40.0),
    ([256, 48, 128, 8, 8], 4.0..=64.0),
    ([256, 64, 64, 8, 8], 8.0..=OPEN),
    ([256, 64, 128, 8, 8], 8.0..=OPEN),
    ([256, 64, 128, 16, 8], 8.0..=128.0),
    ([384, 64, 128, 12, 8], 12.0..=64.0),
    ([256, 80, 128, 8, 4], 40.0..=OPEN),
    ([256, 96, 64, 8, 12], 12.0..=OPEN),
    ([256, 128, 64, 8, 12], 40.0..=OPEN),
    ([256, 144, 64, 8, 12], 40.0..=OPEN),
    ([128, 224, 64, 8, 12], 64.0..=OPEN),
    ([192, 192, 64, 12, 12], 64.0..=OPEN),
];

/// Valid, distinct schedules with every choice made, the heuristic's first. Declared tiles play no
/// part. The sizes have passed [`Definition::check_sizes`].
pub fn candidates(
    spec: &Spec,
    shape: &Shape,
    target: Target,
    tokens: u32,
) -> Result<Vec<[Knobs; 2]>, Error> {
    let problem = &Problem::new(Definition::of(spec), shape);
    let chooser = Chooser { problem, target, declared: &[], tuned: &[] };
    let per_slot = PER_SLOT.iter().filter(|_| tokens <= MOST_PER_SLOT_TOKENS);
    let per_slot = per_slot.map(|&(rows, warps)| {
        let scheduler = Some(Scheduler::PerSlot);
        [Some(Knobs { tile_rows: Some(rows), warps, scheduler, ..Knobs::default() }); 2]
    });
    let per_expert = tokens as f32 * problem.top_k as f32 / problem.experts as f32;
    let tiled = TILED.iter().filter(|(_, range)| problem.is_routed && range.contains(&per_expert));
    let tiled = tiled.map(|&(tile, _)| GEMMS.map(|gemm| deepest(&chooser, gemm, tile, tokens)));
    let ranked = GEMMS.map(|gemm| dense::ranked(problem, gemm, tokens, target));
    let dense = (0..ranked[0].len().min(DENSE_TILES))
        .map(|rank| ranked.each_ref().map(|it| it.get(rank).map(Tiled::knobs)));

    let mut listed = vec![chooser.choose(tokens)?.knobs()];
    for knobs in per_slot.chain(tiled).chain(dense) {
        let completed = chooser.complete(knobs, tokens).ok().map(|schedule| schedule.knobs());
        listed.extend(completed.filter(|knobs| !listed.contains(knobs)));
    }
    Ok(listed)
}

/// The token counts at which a schedule that leaves no choice open has the geometry that it has at
/// this one.
pub fn same_kernels(knobs: [Knobs; 2], tokens: u32) -> RangeInclusive<u32> {
    match knobs[0].scheduler {
        Some(Scheduler::PerSlot) if tokens <= MOST_TOKENS_SIDE_BY_SIDE => tokens..=tokens,
        Some(Scheduler::PerSlot) => MOST_TOKENS_SIDE_BY_SIDE + 1..=u32::MAX,
        _ => 1..=u32::MAX,
    }
}

/// A row of [`TILED`] with as many stages as fit. If none do, the heuristic chooses for this GEMM.
fn deepest(chooser: &Chooser, gemm: Gemm, tile: [u32; 5], tokens: u32) -> Option<Knobs> {
    let [rows, tile_tokens, columns, warps, most_stages] = tile;
    let with_stages = |stages| Knobs {
        tile_rows: Some(rows),
        tile_tokens: Some(tile_tokens),
        tile_k: Some(columns),
        stages: Some(stages),
        warps: Some(warps),
        scheduler: Some(Scheduler::Persistent),
        ..Knobs::default()
    };
    (2..=most_stages).rev().map(with_stages).find(|&knobs| {
        chooser.complete(GEMMS.map(|own| (own == gemm).then_some(knobs)), tokens).is_ok()
    })
}

/// Fails if tiles from elsewhere, such as another release, cannot run this layer at one of their
/// token counts.
pub fn check_tiles(
    spec: &Spec,
    shape: &Shape,
    target: Target,
    tiles: &[Tile],
) -> Result<(), Error> {
    let problem = &Problem::new(Definition::of(spec), shape);
    let most_tokens = tiles.iter().map(|tile| *tile.batch.end()).fold(1, u32::max);
    Chooser { problem, target, declared: &[], tuned: tiles }.bands(most_tokens).map(drop)
}
