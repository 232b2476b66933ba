//! The geometry of the wgmma GEMM, and whether it fits an SM.

use super::{check_shared_memory, one_of, to_have_an_sm_alone};
use crate::{
    Arch,
    problem::{PackedMatrix, Problem, SLAB_ROWS, UNIT_COLUMNS},
    spec::{Gemm, Knobs, Scheduler},
};

const WARPGROUP_THREADS: u32 = 128;
const MOST_STAGES: u32 = 32;
const MOST_REGISTERS: u32 = 248;
/// Addresses, loop counters, the tile queue and the epilogue's constants.
const BOOKKEEPING_REGISTERS: u32 = 26;
/// ptxas serialises the wgmmas when it runs short, so optional uses of registers leave these free.
const SPARE_REGISTERS: u32 = 12;

/// Weights in flight for tiles that are bound by memory. A deeper ring only lengthens the queues.
const NARROW_RING_BYTES: u32 = 64 << 10;
const MOST_NARROW_TOKENS: u32 = 32;

/// Rows, tokens and columns per stage.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct TileSize {
    pub rows: u32,
    pub tokens: u32,
    pub k: u32,
}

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
}

impl Tiled {
    /// The valid geometry that obeys `knobs` and is otherwise nearest to `preferred`.
    pub fn complete(
        knobs: &Knobs,
        preferred: TileSize,
        matrix: &PackedMatrix,
        arch: Arch,
    ) -> Result<Self, String> {
        let options = |chosen: Option<u32>, preferred: u32, others: &[u32]| match chosen {
            Some(value) => vec![value],
            None => [preferred].into_iter().chain(others.iter().copied()).collect(),
        };
        let narrower = [128, 64, 32, 16, 8].map(|tokens| preferred.tokens.min(tokens));
        let persistent = knobs.scheduler != Some(Scheduler::PerTile);
        // The complaint about the option that passed the most checks, and the first such.
        let mut complaint = (0, String::new());
        for tile_tokens in options(knobs.tile_tokens, preferred.tokens, &narrower) {
            for tile_rows in options(knobs.tile_rows, preferred.rows, &[128, 192, 256, 64]) {
                for math_warps in options(knobs.warps, 8, &[12, 16, 4]) {
                    for tile_k in options(knobs.tile_k, preferred.k, &[128, 64]) {
                        let option = Self {
                            tile_rows,
                            tile_tokens,
                            tile_k,
                            math_warps,
                            persistent,
                            stages: 0,
                        };
                        match option.with_stages(knobs.stages, matrix, arch) {
                            Ok(tiled) => return Ok(tiled),
                            Err(failure) if failure.0 > complaint.0 => complaint = failure,
                            Err(_) => {}
                        }
                    }
                }
            }
        }
        Err(complaint.1)
    }

    /// A failure comes with the number of the check that failed.
    fn with_stages(
        mut self,
        stages: Option<u32>,
        matrix: &PackedMatrix,
        arch: Arch,
    ) -> Result<Self, (u32, String)> {
        self.check_shape().map_err(|problem| (1, problem))?;
        self.check_registers(arch).map_err(|problem| (2, problem))?;
        self.stages = stages.unwrap_or_else(|| self.best_stages(matrix, arch));
        self.check_stages(matrix, arch).map_err(|problem| (3, problem))?;
        Ok(self)
    }

    pub fn knobs(&self) -> Knobs {
        Knobs {
            tile_rows: Some(self.tile_rows),
            tile_tokens: Some(self.tile_tokens),
            tile_k: Some(self.tile_k),
            stages: Some(self.stages),
            warps: Some(self.math_warps),
            split_k: None,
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

    fn check_stages(&self, matrix: &PackedMatrix, arch: Arch) -> Result<(), String> {
        if !(2..=MOST_STAGES).contains(&self.stages) {
            return Err(format!("`stages` is {}, but must be 2 to {MOST_STAGES}", self.stages));
        }
        check_shared_memory(self.used_bytes(matrix), arch, "`stages`, `tile_k` or `tile_tokens`")
    }

    fn check_registers(&self, arch: Arch) -> Result<(), String> {
        let limits = [
            (self.needed_registers(2), self.handed_over(arch).math),
            // ptxas holds each single wgmma to the registers that a thread starts with.
            (self.tile_tokens / 2 + 30, self.registers_at_start(arch)),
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
        Ok(())
    }

    pub fn threads(&self) -> u32 {
        self.math_warps * 32 + WARPGROUP_THREADS
    }

    /// The slabs that each warpgroup multiplies: 1 or 2.
    pub fn warpgroup_slabs(&self) -> u32 {
        self.tile_rows / SLAB_ROWS / (self.math_warps / 4)
    }

    fn stage_weight_bytes(&self, matrix: &PackedMatrix) -> u32 {
        self.tile_rows / SLAB_ROWS * (self.tile_k / UNIT_COLUMNS) * matrix.unit_bytes()
    }

    /// A stage's activations and weights, and its two barriers.
    fn stage_bytes(&self, matrix: &PackedMatrix) -> u32 {
        self.tile_tokens * self.tile_k * 2 + self.stage_weight_bytes(matrix) + 16
    }

    fn result_bytes(&self, matrix: &PackedMatrix) -> u32 {
        self.tile_tokens * self.tile_rows * if matrix.gated { 1 } else { 2 }
    }

    fn used_bytes(&self, matrix: &PackedMatrix) -> u32 {
        self.stages * self.stage_bytes(matrix) + self.result_bytes(matrix)
    }

    /// `sm90_ring.cuh` asserts that its map of shared memory is no larger.
    pub fn shared_bytes(&self, matrix: &PackedMatrix, arch: Arch) -> u32 {
        let used = self.used_bytes(matrix);
        if self.persistent { to_have_an_sm_alone(used, arch) } else { used }
    }

    fn best_stages(&self, matrix: &PackedMatrix, arch: Arch) -> u32 {
        let free = arch.facts().shared_bytes_per_block.saturating_sub(self.result_bytes(matrix));
        let useful = match self.tile_tokens {
            ..=MOST_NARROW_TOKENS => {
                NARROW_RING_BYTES.div_ceil(self.stage_weight_bytes(matrix)).max(3)
            }
            _ => MOST_STAGES,
        };
        (free / self.stage_bytes(matrix)).min(useful).clamp(2, MOST_STAGES)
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
        if self.tile_k > UNIT_COLUMNS && fits { 4 } else { 2 }
    }

    fn registers_at_start(&self, arch: Arch) -> u32 {
        (arch.facts().registers_per_sm / self.threads() / 8 * 8).min(MOST_REGISTERS)
    }

    /// The most that the math warps can have.
    fn handed_over(&self, arch: Arch) -> Registers {
        let at_start = self.registers_at_start(arch);
        let warpgroups = self.math_warps / 4;
        // The gather keeps a token in a register for every 12 of the tile.
        let least_for_loaders = (self.tile_tokens.div_ceil(12) + 24).next_multiple_of(8);
        let pool = at_start * (warpgroups + 1);
        let math = ((pool - least_for_loaders) / warpgroups / 8 * 8).min(MOST_REGISTERS);
        Registers { math, loader: (pool - math * warpgroups).min(at_start) }
    }

    pub fn registers(&self, arch: Arch) -> Registers {
        let at_start = self.registers_at_start(arch);
        let wanted = self.needed_registers(self.slices_per_group(arch)) + 3 * SPARE_REGISTERS;
        if wanted <= at_start {
            Registers { math: at_start, loader: at_start }
        } else {
            self.handed_over(arch)
        }
    }

    /// An expert's tokens are split into tiles at multiples of this.
    pub fn token_granule(&self) -> u32 {
        if self.tile_tokens > 64 && self.tile_tokens.is_multiple_of(16) { 16 } else { 8 }
    }

    /// The widths that have a main loop. Each costs compile time, so they are dense only in the
    /// upper half, where the tiles of every expert that needs more than one fall.
    pub fn widths(&self) -> Vec<u32> {
        let granule = self.token_granule();
        let most = self.tile_tokens;
        let sparse_step = most.div_ceil(5).next_power_of_two();
        let wanted = |&width: &u32| 2 * width > most || width.is_multiple_of(sparse_step);
        (granule..=self.tile_tokens).step_by(granule as usize).filter(wanted).collect()
    }

    /// The blocks of a persistent grid.
    pub fn resident_blocks(&self, matrix: &PackedMatrix, sm_count: u32) -> u32 {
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
