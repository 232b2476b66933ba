//! How a kernel's grid follows from the token count.

use crate::{problem::Problem, schedule::Tiled, spec::Gemm};

#[derive(Debug, Clone, Copy)]
pub(crate) enum Grid {
    Fixed(u32),
    PerToken(u32),
    /// A block for every so many rows of the first GEMM's input.
    InputRows {
        rows_per_block: u32,
    },
    /// A block for every so many slots, up to a limit.
    Sort {
        threads: u32,
        most: u32,
    },
    /// The blocks of both.
    SortAndInputRows {
        threads: u32,
        most: u32,
        rows_per_block: u32,
    },
    /// A block for every tile that there could be, up to a limit.
    Tiles {
        tile_tokens: u32,
        row_tiles: u32,
        most: u32,
    },
    /// The same with no routing, where a tile may have a cluster of blocks.
    DenseTiles {
        gemm: Gemm,
        tiled: Tiled,
        sm_count: u32,
    },
}

impl Grid {
    /// The pieces of work, and how many blocks may share them.
    pub fn work(self, problem: &Problem, tokens: u32) -> (u64, u32) {
        let slots = tokens * problem.top_k;
        let input_blocks = |each| (tokens * problem.input_rows).div_ceil(each);
        match self {
            Self::Fixed(blocks) => (blocks.into(), u32::MAX),
            Self::PerToken(blocks) => (u64::from(tokens) * u64::from(blocks), u32::MAX),
            Self::InputRows { rows_per_block } => (input_blocks(rows_per_block).into(), u32::MAX),
            Self::Sort { threads, most } => (slots.div_ceil(threads).into(), most),
            Self::SortAndInputRows { threads, most, rows_per_block } => {
                let sorting = slots.div_ceil(threads).min(most);
                ((sorting + input_blocks(rows_per_block)).into(), u32::MAX)
            }
            Self::Tiles { tile_tokens, row_tiles, most } => {
                let token_tiles = problem.most_token_tiles(slots, tile_tokens);
                (u64::from(token_tiles) * u64::from(row_tiles), most)
            }
            Self::DenseTiles { gemm, tiled, sm_count } => {
                let blocks = tiled.cut(problem.matrix(gemm), tokens, sm_count).blocks;
                (blocks, if tiled.persistent { sm_count } else { u32::MAX })
            }
        }
    }
}
