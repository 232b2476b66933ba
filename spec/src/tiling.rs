//! What a declaration or a tuning file says about tiles.

use std::ops::RangeInclusive;

use crate::{Arch, words};

words! {
    /// One of the layer's two matrix products.
    pub enum Gemm {
        /// The first, with the gather and the epilogue.
        GateUp,
        Down,
    }
}

words! {
    /// How a GEMM's tiles are dealt out to thread blocks.
    pub enum Scheduler {
        /// One block per SM works through many tiles.
        Persistent,
        PerTile,
        /// No sort: each token's experts are multiplied on their own. For the smallest batches.
        PerSlot,
    }
}

/// The choices that make a GEMM kernel. The scheduler fills in those that are `None`. It displays
/// as the fields of a `Tile`, which is also how tuning files hold it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, derive_more::Display)]
#[display("{}", self.fields())]
pub struct Knobs {
    /// Weight rows per tile.
    pub tile_rows: Option<u32>,
    /// The most tokens in a tile.
    pub tile_tokens: Option<u32>,
    /// Columns per pipeline stage.
    pub tile_k: Option<u32>,
    /// Pipeline stages in shared memory.
    pub stages: Option<u32>,
    /// Warps that multiply.
    pub warps: Option<u32>,
    /// Groups of warps that share a tile's columns, and add their sums in a fixed order.
    pub split_k: Option<u32>,
    /// The most blocks, each on an SM of its own, that do the same. Not for routed experts.
    pub cluster_k: Option<u32>,
    pub scheduler: Option<Scheduler>,
}

impl Knobs {
    /// Those that are numbers, by their names in declarations and tuning files.
    pub fn sizes(&mut self) -> [(&'static str, &mut Option<u32>); 7] {
        let Self { tile_rows, tile_tokens, tile_k, stages, warps, split_k, cluster_k, .. } = self;
        [
            ("tile_rows", tile_rows),
            ("tile_tokens", tile_tokens),
            ("tile_k", tile_k),
            ("stages", stages),
            ("warps", warps),
            ("split_k", split_k),
            ("cluster_k", cluster_k),
        ]
    }
}

/// Knobs, and the launches that they apply to.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Tile {
    /// Every architecture if `None`.
    pub arch: Option<Arch>,
    /// Token counts; an open end is [`Tile::OPEN_END`].
    pub batch: RangeInclusive<u32>,
    /// Both if `None`.
    pub gemm: Option<Gemm>,
    pub knobs: Knobs,
}

impl Tile {
    /// The last token count of a `batch` such as `65..`.
    pub const OPEN_END: u32 = u32::MAX;

    /// Whether some launch falls under both tiles.
    pub fn overlaps(&self, other: &Self) -> bool {
        self.arch.zip(other.arch).is_none_or(|(a, b)| a == b)
            && self.gemm.zip(other.gemm).is_none_or(|(a, b)| a == b)
            && self.batch.start() <= other.batch.end()
            && other.batch.start() <= self.batch.end()
    }
}
