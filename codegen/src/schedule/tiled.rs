//! The geometry of the tiled GEMM. `resources.rs` says whether it fits an SM.

use std::iter;

use itertools::{Itertools, iproduct};

use super::{
    misfit::{Misfit, one_of},
    resources::MOST_NARROW_TOKENS,
};
use crate::{
    Target, borrowed,
    main_loop::{MainLoop, Operands, TileSize},
    problem::{PANEL_COLUMNS, PackedMatrix, Problem},
    spec::{Fp8Span, Gemm, Knobs, Scheduler},
    units::{SLAB_ROWS, STRIP_ROWS, UNIT_COLUMNS},
};

const WARPGROUP_THREADS: u32 = 128;
const UNCAST_STRIP_BYTES: u32 = STRIP_ROWS * UNIT_COLUMNS * 2;
/// What a promoting loop can spend on its sums and its products.
const MOST_SUM_REGISTERS: u32 = 160;
/// A narrower `wgmma` leaves the tensor cores waiting for its weights.
const LEAST_TOKENS_AT_ONCE: u32 = 32;
/// Larger ones are not portable. With `split_k` they make the 32 parts that the error bound allows.
pub(super) const CLUSTER_SIZES: &[u32] = &[1, 2, 3, 4, 5, 6, 7, 8];

/// A tiled GEMM with every choice made.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Tiled {
    pub tile_rows: u32,
    pub tile_tokens: u32,
    pub tile_k: u32,
    pub stages: u32,
    pub math_warps: u32,
    pub split_k: u32,
    /// Above 1, each tile has a cluster of its own.
    pub cluster_k: u32,
    pub persistent: bool,
    /// Whose registers must fit an SM together. This and the next follow from the rest.
    pub blocks_per_sm: u32,
    /// What a buffer for the output holds. With none, each warp stores its own results.
    pub output_buffer_tokens: u32,
    pub main_loop: &'static MainLoop,
}

/// The chosen value alone, or else the preferred one and then the others.
fn options(
    chosen: Option<u32>,
    preferred: u32,
    others: &[u32],
) -> impl Iterator<Item = u32> + Clone {
    let others = if chosen.is_some() { &[] } else { others };
    iter::once(chosen.unwrap_or(preferred)).chain(others.iter().copied())
}

impl Tiled {
    /// The valid geometry that obeys `knobs` and is otherwise nearest to `preferred`.
    pub fn complete(
        knobs: &Knobs,
        preferred: TileSize,
        main_loop: &'static MainLoop,
        matrix: &PackedMatrix,
        target: Target,
    ) -> Result<Self, String> {
        let search = |knobs: &Knobs| Self::search(knobs, preferred, main_loop, matrix, target);
        let fitting = |knobs: &Knobs| search(knobs).ok().map(|tiled| tiled.knobs());
        search(knobs).map_err(|misfit| misfit.advise(knobs, fitting))
    }

    /// If none is valid, the complaint is about the first of those that came nearest.
    fn search(
        knobs: &Knobs,
        preferred: TileSize,
        main_loop: &'static MainLoop,
        matrix: &PackedMatrix,
        target: Target,
    ) -> Result<Self, Misfit> {
        // A split or more warps that nobody asked for must not stand in the way of what was.
        let is_open = [knobs.tile_rows, knobs.tile_k, knobs.warps] == [None; 3];
        let splits = options(knobs.split_k, if is_open { preferred.split_k } else { 1 }, &[1]);
        let cluster_k = knobs.cluster_k.unwrap_or(1);
        let persistent = knobs.scheduler.map_or(cluster_k == 1, |it| it != Scheduler::PerTile);
        let narrower = [128, 96, 64, 32, 16, 8].map(|tokens| preferred.tokens.min(tokens));
        let other_rows = [preferred.rows.min(256), 128, 192, 256, 64];
        let shape = |(split_k, tile_tokens)| {
            let rows = options(knobs.tile_rows, preferred.rows, &other_rows);
            let warps =
                options(knobs.warps, if is_open { preferred.warps } else { 8 }, &[8, 12, 16, 4]);
            let depths = options(knobs.tile_k, preferred.k, &[128, 64, 192, 256]);
            iproduct!(rows, warps, depths).map(move |(tile_rows, math_warps, tile_k)| Self {
                tile_rows,
                tile_tokens,
                tile_k,
                stages: 0,
                math_warps,
                split_k,
                cluster_k,
                persistent,
                blocks_per_sm: 1,
                output_buffer_tokens: 0,
                main_loop,
            })
        };
        let mut complaint: Option<Misfit> = None;
        let tokens = options(knobs.tile_tokens, preferred.tokens, &narrower);
        for option in iproduct!(splits, tokens).flat_map(shape) {
            match option.with_stages(knobs.stages, matrix, target) {
                Ok(tiled) => return Ok(tiled),
                Err(new) if complaint.is_some_and(|it| it.nearness() >= new.nearness()) => {}
                Err(new) => complaint = Some(new),
            }
        }
        Err(match complaint.expect("every knob has an option") {
            // Then it holds for every value of the knobs that were left open.
            Misfit::RowsPerWarp { split_k, .. } => {
                Misfit::RowsPerWarp { rows: knobs.tile_rows, warps: knobs.warps, split_k }
            }
            other => other,
        })
    }

    /// The nearest tile on another main loop, with as many stages as suit that.
    pub fn on(
        &self,
        main_loop: &'static MainLoop,
        matrix: &PackedMatrix,
        target: Target,
    ) -> Option<Self> {
        let resources = &main_loop.resources;
        let tile_k = self.tile_k.next_multiple_of(resources.unit_granule * UNIT_COLUMNS);
        let tiled = Self { tile_k, main_loop, ..*self }.with_stages(None, matrix, target);
        tiled.ok().filter(|_| resources.can_split_k || self.split_k * self.cluster_k == 1)
    }

    pub(super) fn with_stages(
        mut self,
        stages: Option<u32>,
        matrix: &PackedMatrix,
        target: Target,
    ) -> Result<Self, Misfit> {
        if matrix.is_borrowed {
            one_of("tile_rows", self.tile_rows, &borrowed::TILE_SIZES)?;
            one_of("tile_k", self.tile_k, &borrowed::TILE_SIZES)?;
        }
        self.check_shape(matrix)?;
        let most_blocks =
            if target.facts().has_clusters { self.stages_per_tile(matrix) } else { 1 };
        self.cluster_k = self.cluster_k.min(most_blocks);
        (self.blocks_per_sm, self.output_buffer_tokens) = (1, 0);
        self.check_registers(matrix, target.arch)?;
        self.stages = stages.unwrap_or_else(|| self.best_stages(matrix, target));
        self.check_stages(matrix, target)?;
        let paired = Self { blocks_per_sm: 2, ..self };
        let tiled = if paired.leaves_room(matrix, target) { paired } else { self };
        Ok(Self { output_buffer_tokens: tiled.room_for_output(matrix, target), ..tiled })
    }

    pub fn knobs(&self) -> Knobs {
        let scheduler = if self.persistent { Scheduler::Persistent } else { Scheduler::PerTile };
        Knobs {
            tile_rows: Some(self.tile_rows),
            tile_tokens: Some(self.tile_tokens),
            tile_k: Some(self.tile_k),
            stages: Some(self.stages),
            warps: Some(self.math_warps),
            split_k: (self.split_k > 1).then_some(self.split_k),
            cluster_k: (self.cluster_k > 1).then_some(self.cluster_k),
            scheduler: Some(scheduler),
        }
    }

    fn check_shape(&self, matrix: &PackedMatrix) -> Result<(), Misfit> {
        let Self { tile_rows, tile_tokens, tile_k, math_warps, split_k, .. } = *self;
        one_of("tile_rows", tile_rows, &[64, 128, 192, 256, 384, 512])?;
        one_of("warps", math_warps, &[4, 8, 12, 16])?;
        one_of("tile_k", tile_k, &[64, 128, 192, 256, 384, 512])?;
        one_of("split_k", split_k, &[1, 2, 3, 4])?;
        one_of("cluster_k", self.cluster_k, CLUSTER_SIZES)?;
        if self.cluster_k > 1 && (matrix.is_routed || self.persistent) {
            return Err(Misfit::Cluster { is_routed: matrix.is_routed });
        }
        if !tile_tokens.is_multiple_of(8) || !(8..=256).contains(&tile_tokens) {
            return Err(Misfit::Tokens(tile_tokens));
        }
        if ![16, 32].map(|rows| rows * math_warps).contains(&(tile_rows * split_k)) {
            return Err(Misfit::RowsPerWarp {
                rows: Some(tile_rows),
                warps: Some(math_warps),
                split_k,
            });
        }
        if !math_warps.is_multiple_of(4 * split_k) || !tile_k.is_multiple_of(UNIT_COLUMNS * split_k)
        {
            return Err(Misfit::Split(split_k));
        }
        Ok(())
    }

    pub fn threads(&self) -> u32 {
        self.math_warps * 32 + WARPGROUP_THREADS
    }

    /// Over all the blocks of a cluster.
    pub fn stages_per_tile(&self, matrix: &PackedMatrix) -> u32 {
        matrix.units.div_ceil(self.tile_k / UNIT_COLUMNS)
    }

    /// The slabs that each warpgroup multiplies: 1 or 2.
    pub fn warpgroup_slabs(&self) -> u32 {
        self.tile_rows * self.split_k / SLAB_ROWS / (self.math_warps / 4)
    }

    /// Whether results pass through a buffer that bulk copies empty, as the next kernel's panels.
    pub fn stages_results(&self, matrix: &PackedMatrix) -> bool {
        let makes_panels = !matrix.writes_output && !matrix.writes_f32;
        self.main_loop.uses_bulk_copies && makes_panels && self.cluster_k == 1
    }

    /// Whether a tensor map loads the input, and not the gather.
    pub fn maps_input(&self, matrix: &PackedMatrix) -> bool {
        let has_boxes = self.main_loop.uses_bulk_copies && !self.main_loop.operands.is_fp8();
        has_boxes && !matrix.is_routed && matrix.gemm == Gemm::GateUp
    }

    pub fn maps_output(&self) -> bool {
        self.output_buffer_tokens > 0
    }

    /// Whether its weights have 16 bits, and pass through no registers.
    pub fn reads_weights_in_place(&self, matrix: &PackedMatrix) -> bool {
        self.main_loop.has_wgmma_wrappers && matrix.footprint.strip_code_bytes == UNCAST_STRIP_BYTES
    }

    /// Whether the sort's kernel quantizes this first GEMM's input.
    pub fn is_quantized_in_sort(&self) -> bool {
        self.tile_tokens <= self.main_loop.resources.most_tokens_quantized_in_sort
    }

    /// Whether this first GEMM converts its own results. A scale or a rotation may span more of a row
    /// than it has.
    pub fn converts_results(&self, problem: &Problem) -> bool {
        let channels = self.tile_rows >> u32::from(problem.gate_up.gated);
        let rotation = problem.rotations[Gemm::Down as usize];
        match self.main_loop.operands {
            Operands::Values if problem.converts(Gemm::Down) => {
                // The warpgroups of a run meet at the barriers that splits would use.
                let can_meet = self.split_k == 1 || rotation <= PANEL_COLUMNS;
                problem.converts_in_tiles && can_meet && channels.is_multiple_of(rotation.max(1))
            }
            Operands::Fp8Codes if !problem.scales_fp8_rows && rotation == 0 => {
                self.stages_results(&problem.gate_up)
                    && channels.is_multiple_of(Fp8Span::GROUP as u32)
            }
            _ => false,
        }
    }

    /// Whether its sums are multiplied by a scale of each token's activations.
    pub fn has_row_scales(&self, problem: &Problem) -> bool {
        self.main_loop.operands.is_fp8() && problem.scales_fp8_rows
    }

    /// The most tokens of one instruction. A promoting loop has their products beside its sums.
    pub fn tokens_at_once(&self) -> u32 {
        if !self.main_loop.resources.promotes_sums {
            return self.tile_tokens;
        }
        let room =
            (MOST_SUM_REGISTERS * 2 / self.warpgroup_slabs()).saturating_sub(self.tile_tokens);
        let pieces = self.tile_tokens.div_ceil((room / 16 * 16).max(LEAST_TOKENS_AT_ONCE));
        self.tile_tokens.div_ceil(pieces).next_multiple_of(self.token_granule())
    }

    /// The token counts of the instructions in a tile of this width.
    pub fn pieces(&self, width: u32) -> impl Iterator<Item = u32> {
        let most = self.tokens_at_once();
        (0..width).step_by(most as usize).map(move |start| most.min(width - start))
    }

    /// The widest tile that a main loop on `wgmma` leaves to `mma.sync`, or 0. Nothing promises that
    /// the two round alike, so a batch-invariant layer keeps to one.
    pub fn mma_sync_tokens(&self, problem: &Problem, gemm: Gemm) -> u32 {
        let is_narrow = self.main_loop.has_wgmma_wrappers && self.tile_tokens <= MOST_NARROW_TOKENS;
        let gains = is_narrow && problem.streams_narrow_experts(gemm);
        if gains && !problem.is_batch_invariant { 16 } else { 0 }
    }

    /// An expert's tokens are split into tiles at multiples of this.
    pub fn token_granule(&self) -> u32 {
        if self.tile_tokens > 64 && self.tile_tokens.is_multiple_of(16) { 16 } else { 8 }
    }

    /// The widths that have a main loop. Each costs compile time, so they are dense only in the
    /// upper half, where the tiles of every expert that needs more than one fall.
    pub fn widths(&self, matrix: &PackedMatrix) -> Vec<u32> {
        if !matrix.is_routed {
            return self.dense_widths().into_iter().dedup().collect();
        }
        let granule = self.token_granule();
        let most = self.tile_tokens;
        let sparse_step = most.div_ceil(self.main_loop.resources.sparse_widths).next_power_of_two();
        let wanted = |&width: &u32| 2 * width > most || width.is_multiple_of(sparse_step);
        (granule..=self.tile_tokens).step_by(granule as usize).filter(wanted).collect()
    }

    /// Without routing the tokens are cut evenly, and smaller batches have smaller tiles.
    pub(super) fn dense_widths(&self) -> [u32; 4] {
        let most = self.tile_tokens;
        [5, 6, 7, 8].map(|eighths| (most * eighths / 8).next_multiple_of(16).min(most))
    }

    /// The blocks of a routed layer's persistent grid.
    pub fn resident_blocks(&self, problem: &Problem, gemm: Gemm, sm_count: u32) -> u32 {
        let matrix = problem.matrix(gemm);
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
}
