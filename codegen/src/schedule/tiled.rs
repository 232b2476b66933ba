//! The geometry of the wgmma GEMM, and whether it fits an SM.

use super::{check_shared_memory, one_of};
use crate::{
    Arch,
    problem::{PackedMatrix, Problem, SLAB_ROWS, UNIT_COLUMNS},
    spec::{Gemm, Knobs, Scheduler},
};

const WARPGROUP_THREADS: u32 = 128;
const MOST_STAGES: u32 = 32;
/// Addresses, loop counters, the tile queue and the epilogue's constants.
const BOOKKEEPING_REGISTERS: u32 = 26;
/// ptxas serialises the wgmmas when it runs short, so optional uses of registers leave these free.
const SPARE_REGISTERS: u32 = 12;

/// A wgmma GEMM with every choice made.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Tiled {
    pub tile_rows: u32,
    pub tile_tokens: u32,
    pub tile_k: u32,
    pub stages: u32,
    pub math_warps: u32,
    pub persistent: bool,
}

/// Registers per thread. Where the two differ, the loaders hand theirs over at the start.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Registers {
    pub math: u32,
    pub loader: u32,
    pub blocks_per_sm: u32,
}

impl Tiled {
    /// The valid geometry that obeys `knobs` and is otherwise nearest to `preferred`.
    pub fn complete(
        knobs: &Knobs,
        preferred: &Self,
        matrix: &PackedMatrix,
        arch: Arch,
    ) -> Result<Self, String> {
        let options = |chosen: Option<u32>, preferred: u32, others: &[u32]| match chosen {
            Some(value) => vec![value],
            None => [preferred].into_iter().chain(others.iter().copied()).collect(),
        };
        let narrower = [128, 64, 32, 16, 8].map(|tokens| preferred.tile_tokens.min(tokens));
        let mut complaint = None;
        for tile_tokens in options(knobs.tile_tokens, preferred.tile_tokens, &narrower) {
            for tile_rows in options(knobs.tile_rows, preferred.tile_rows, &[128, 192, 256, 64]) {
                for math_warps in options(knobs.warps, preferred.math_warps, &[8, 12, 16, 4]) {
                    for tile_k in options(knobs.tile_k, preferred.tile_k, &[64]) {
                        let persistent = knobs.scheduler != Some(Scheduler::PerTile);
                        let mut tiled = Self {
                            tile_rows,
                            tile_tokens,
                            tile_k,
                            math_warps,
                            persistent,
                            stages: 2,
                        };
                        if let Err(problem) = tiled.check_shape() {
                            complaint.get_or_insert(problem);
                            continue;
                        }
                        let fitting = tiled.most_stages(matrix, arch).min(preferred.stages);
                        tiled.stages = knobs.stages.unwrap_or(fitting.max(2));
                        match tiled.check_resources(matrix, arch) {
                            Ok(()) => return Ok(tiled),
                            // Later options are smaller, so their complaint is the one that binds.
                            Err(problem) => complaint = Some(problem),
                        }
                    }
                }
            }
        }
        Err(complaint.unwrap_or_default())
    }

    pub fn knobs(&self) -> Knobs {
        Knobs {
            tile_rows: Some(self.tile_rows),
            tile_tokens: Some(self.tile_tokens),
            tile_k: Some(self.tile_k),
            stages: Some(self.stages),
            warps: Some(self.math_warps),
            scheduler: Some(if self.persistent {
                Scheduler::Persistent
            } else {
                Scheduler::PerTile
            }),
        }
    }

    fn check_shape(&self) -> Result<(), String> {
        one_of("tile_rows", self.tile_rows, &[64, 128, 192, 256, 384, 512])?;
        one_of("warps", self.math_warps, &[4, 8, 12, 16])?;
        one_of("tile_k", self.tile_k, &[64, 128, 192, 256, 384, 512])?;
        if !self.tile_tokens.is_multiple_of(8) || !(8..=256).contains(&self.tile_tokens) {
            return Err(format!(
                "`tile_tokens` is {}, but must be a multiple of 8 from 8 to 256",
                self.tile_tokens
            ));
        }
        if ![16, 32].map(|rows| rows * self.math_warps).contains(&self.tile_rows) {
            return Err(format!(
                "a warp multiplies 16 or 32 rows, so {} `warps` do not suit {} `tile_rows`",
                self.math_warps, self.tile_rows
            ));
        }
        Ok(())
    }

    fn check_resources(&self, matrix: &PackedMatrix, arch: Arch) -> Result<(), String> {
        if !(2..=MOST_STAGES).contains(&self.stages) {
            return Err(format!("`stages` is {}, but must be 2 to {MOST_STAGES}", self.stages));
        }
        let limits = [
            (self.needed_registers(2), self.handed_over(arch).math),
            // ptxas holds each single wgmma to the registers that a thread starts with.
            (self.tile_tokens / 2 + 30, self.shared_evenly(1, arch).math),
        ];
        if let Some((needed, allowed)) =
            limits.into_iter().find(|(needed, allowed)| needed > allowed)
        {
            return Err(format!(
                "{} rows by {} tokens on {} warps need {needed} registers per thread, and {arch} \
                 allows {allowed}; lower `tile_tokens` or `tile_rows`",
                self.tile_rows, self.tile_tokens, self.math_warps
            ));
        }
        check_shared_memory(self.shared_bytes(matrix), arch, "`stages`, `tile_k` or `tile_tokens`")
    }

    pub fn threads(&self) -> u32 {
        self.math_warps * 32 + WARPGROUP_THREADS
    }

    /// The slabs that each warpgroup multiplies: 1 or 2.
    pub fn warpgroup_slabs(&self) -> u32 {
        self.tile_rows / SLAB_ROWS / (self.math_warps / 4)
    }

    /// A stage's activations and weights, and its two barriers.
    fn stage_bytes(&self, matrix: &PackedMatrix) -> u32 {
        let weights =
            self.tile_rows / SLAB_ROWS * (self.tile_k / UNIT_COLUMNS) * matrix.unit_bytes();
        self.tile_tokens * self.tile_k * 2 + weights + 16
    }

    fn result_bytes(&self, matrix: &PackedMatrix) -> u32 {
        self.tile_tokens * self.tile_rows * if matrix.gated { 1 } else { 2 }
    }

    /// `sm90_ring.cuh` asserts that its map of shared memory comes to the same.
    pub fn shared_bytes(&self, matrix: &PackedMatrix) -> u32 {
        self.stages * self.stage_bytes(matrix) + self.result_bytes(matrix)
    }

    fn most_stages(&self, matrix: &PackedMatrix, arch: Arch) -> u32 {
        let free = arch.facts().shared_bytes_per_block.saturating_sub(self.result_bytes(matrix));
        (free / self.stage_bytes(matrix)).min(MOST_STAGES)
    }

    /// Sums, two groups of cast weights, and the codes and scales that are waiting to be cast.
    fn needed_registers(&self, slices_per_group: u32) -> u32 {
        let units_loaded = (self.tile_k / UNIT_COLUMNS).min(2);
        let per_slab = self.tile_tokens / 2 + 2 * slices_per_group * 4 + units_loaded * 6;
        self.warpgroup_slabs() * per_slab + BOOKKEEPING_REGISTERS
    }

    /// Slices of 16 columns per commit. Narrow wgmmas are too short to pay for a commit per two.
    pub fn slices_per_group(&self, arch: Arch) -> u32 {
        let fits = self.needed_registers(4) + SPARE_REGISTERS <= self.handed_over(arch).math;
        if crate::x("GROUP2") > 0 {
            return 2;
        }
        if self.tile_k > UNIT_COLUMNS && fits { 4 } else { 2 }
    }

    fn shared_evenly(&self, blocks_per_sm: u32, arch: Arch) -> Registers {
        let each =
            (arch.facts().registers_per_sm / (blocks_per_sm * self.threads()) / 8 * 8).min(248);
        Registers { math: each, loader: each, blocks_per_sm }
    }

    /// The most that the math warps can have, with a block alone on its SM.
    fn handed_over(&self, arch: Arch) -> Registers {
        let even = self.shared_evenly(1, arch);
        let warpgroups = self.math_warps / 4;
        // The gather keeps a token in a register for every 12 of the tile.
        let least_for_loaders = (self.tile_tokens.div_ceil(12) + 24).next_multiple_of(8);
        let pool = even.math * (warpgroups + 1);
        let math = ((pool - least_for_loaders) / warpgroups / 8 * 8).min(248);
        Registers { math, loader: (pool - math * warpgroups).min(even.loader), blocks_per_sm: 1 }
    }

    pub fn registers(&self, matrix: &PackedMatrix, arch: Arch) -> Registers {
        if crate::x("PAIR") > 0 {
            return Registers { math: 104, loader: 32, blocks_per_sm: 2 };
        }
        let needed = self.needed_registers(self.slices_per_group(arch)) + 2 * SPARE_REGISTERS;
        let two_blocks_fit =
            2 * (self.shared_bytes(matrix) + 1024) <= arch.facts().shared_bytes_per_sm;
        let even = [2, 1].map(|blocks_per_sm| self.shared_evenly(blocks_per_sm, arch));
        even.into_iter()
            .find(|even| needed <= even.math && (even.blocks_per_sm == 1 || two_blocks_fit))
            .unwrap_or_else(|| self.handed_over(arch))
    }

    /// An expert's tokens are split into tiles at multiples of this.
    pub fn token_granule(&self) -> u32 {
        if crate::x("GRANULE") > 0 {
            return crate::x("GRANULE");
        }
        if self.tile_tokens > 64 && self.tile_tokens.is_multiple_of(16) { 16 } else { 8 }
    }

    /// The widths that have a main loop. Each costs compile time, so they are dense only in the
    /// upper half, where the tiles of every expert that needs more than one fall.
    pub fn widths(&self) -> Vec<u32> {
        let granule = self.token_granule();
        let wanted =
            |width: &u32| 2 * width > self.tile_tokens || width.is_multiple_of(32) || *width <= 32;
        (granule..=self.tile_tokens).step_by(granule as usize).filter(wanted).collect()
    }

    /// The blocks of a persistent grid.
    pub fn resident_blocks(&self, matrix: &PackedMatrix, sm_count: u32) -> u32 {
        let sm_count = sm_count * crate::x("TWO").max(1);
        let row_tiles = matrix.row_tiles(self.tile_rows);
        if (matrix.slabs * SLAB_ROWS).is_multiple_of(self.tile_rows) {
            return sm_count;
        }
        // With a common factor, the same blocks would get the short last tile every time.
        let is_coprime = |blocks: &u32| {
            (2..=row_tiles).all(|f| !row_tiles.is_multiple_of(f) || !blocks.is_multiple_of(f))
        };
        (1..=sm_count).rev().find(is_coprime).unwrap_or(1)
    }

    /// The most tiles that any routing of this many tokens can need.
    pub fn most_tiles(&self, problem: &Problem, gemm: Gemm, tokens: u32) -> u64 {
        let token_tiles = problem.most_token_tiles(tokens * problem.top_k, self.tile_tokens);
        u64::from(token_tiles) * u64::from(problem.matrix(gemm).row_tiles(self.tile_rows))
    }
}
