//! The configurations of the GEMMs: their geometry, their map of shared memory and their parts.

use itertools::Itertools;

use super::{
    call::CallEmitter,
    call::fp8_suffix,
    cast,
    entry::{Entry, Source},
    wgmma,
    writer::Writer,
};
use crate::{
    DType, Kernel,
    cast::Cast,
    layout::halves,
    main_loop::Operands,
    problem::PackedMatrix,
    program::OwnSort,
    schedule::{BOX_TOKENS, Slot, Tiled},
    spec::{ActivationFormat, BlockScale, Fp8Span, Gemm, Span},
    units::SLAB_ROWS,
};

const BORROWED_WEIGHTS: &str = "gemm/borrowed_weights.cuh";
const MAPPED: &str = "gemm/sm90_mapped.cuh";

impl CallEmitter<'_> {
    pub fn slot_gemm(&self, gemm: Gemm, slot: &Slot) -> Source {
        let (Slot { tile_rows, stages, blocks_per_token, memory, .. }, warps) =
            (*slot, slot.warps());
        let (converts, input_rows) =
            (self.layer.problem.converts(gemm), self.layer.problem.input_rows);
        let purpose = "a GEMM for the smallest batches";
        let entry = Entry {
            name: format!(
                "nibble_{}_per_slot_{tile_rows}_s{stages}_w{warps}_b{blocks_per_token}{}{}",
                self.name_of(gemm),
                if slot.tokens > 1 { format!("_t{}", slot.tokens) } else { String::new() },
                if slot.is_one_wave { "" } else { "_waves" }
            ),
            base: &format!("{gemm:?}"),
            shared_bytes: slot.shared_bytes,
            parameter_type: &match converts && gemm == Gemm::GateUp {
                true => "QuantizeCall<SlotGemm<Config>>".into(),
                false => self.call_with_weights("SlotGemm"),
            },
            ..Entry::new("gemm/per_slot.cuh", "slot_gemm", purpose, warps * 32)
        };
        self.source(entry, |out| {
            out.constant("u32", "TILE_ROWS", tile_rows);
            out.constant("u32", "STAGES", stages);
            out.constant("u32", "TEAMS", slot.teams);
            out.constant("u32", "SPLITS", slot.splits);
            out.constant("u32", "BLOCKS_PER_TOKEN", blocks_per_token);
            out.constant("u32", "TOKENS", slot.tokens);
            out.constant("u32", "PREFETCH_BYTES", slot.prefetch_bytes);
            if converts {
                out.constant("u32", "INPUT_ROWS", input_rows);
                out.constant("bool", "KEEPS_CODES", false);
            }
            out.lines("\n// Shared memory. A warp's part is its ring, and then its sums.");
            out.constant("u32", "ACTIVATIONS_AT", 0);
            out.constant("u32", "SLOT_BYTES", memory.row_bytes);
            out.constant("u32", "SLOT_STRIDE", memory.row_stride);
            out.constant("u32", "WARPS_AT", memory.warps_at);
            out.constant("u32", "WARP_BYTES", memory.warp_bytes);
            out.constant("u32", "STAGE_BYTES", memory.stage_bytes);
            out.constant("u32", "SUMS_AT", memory.sums_at);
            out.blank();
            match self.layer.definition.borrows_weights() {
                true => out.part("Weights", "BorrowedSlotWeights<C>", BORROWED_WEIGHTS),
                false => out.part("Weights", "SlotWeights<C>", "gemm/slot_weights.cuh"),
            }
            match converts {
                true => out.part("Row", "QuantizedRow<C>", "quantize/slot_row.cuh"),
                false => out.part("Row", "PlainRow<C>", "gemm/per_slot.cuh"),
            }
        })
    }

    pub fn tiled_gemm(&self, gemm: Gemm, tiled: &Tiled, own_sort: Option<OwnSort>) -> Kernel {
        let Tiled { tile_rows, tile_tokens, tile_k, stages, math_warps, split_k, .. } = *tiled;
        let (matrix, arch) = (self.layer.problem.matrix(gemm), self.target.arch);
        let Tiled { main_loop, cluster_k, .. } = *tiled;
        let is_fp8 = main_loop.operands.is_fp8();
        let sort = own_sort.unwrap_or_default();
        let purpose = format!("a tiled GEMM on {}", main_loop.name);
        let entry = Entry {
            name: format!(
                "nibble_{}_{tile_rows}x{tile_tokens}x{tile_k}_s{stages}_w{math_warps}{}{}{}{}{}",
                self.name_of(gemm),
                fp8_suffix(is_fp8),
                if split_k > 1 { format!("_split{split_k}") } else { String::new() },
                if cluster_k > 1 { format!("_cluster{cluster_k}") } else { String::new() },
                if tiled.persistent { "" } else { "_per_tile" },
                if own_sort.is_some() { "_sorting" } else { "" }
            ),
            base: &format!("{gemm:?}"),
            parameter_type: &match tiled.maps_input(matrix) || tiled.maps_output() {
                true => "MappedCall<TiledGemm<Config>>".into(),
                false => self.call_with_weights("TiledGemm"),
            },
            shared_bytes: tiled.shared_bytes(matrix, self.target).max(sort.at + sort.bytes),
            cluster_blocks: cluster_k,
            blocks_per_sm: Some(tiled.blocks_per_sm),
            needs_exact_arch: main_loop.needs_exact_arch,
            ..Entry::new("gemm/tiled.cuh", "tiled_gemm", &purpose, tiled.threads())
        };
        self.kernel(entry, |out| {
            self.tile(out, gemm, tiled);
            self.ring(out, gemm, tiled);
            out.constant("u32", "SORT_AT", sort.at);
            out.constant("u32", "SORT_BYTES", sort.bytes);
            out.blank();
            match (own_sort, self.layer.problem.is_routed) {
                (Some(_), _) => out.part("Tiles", "OwnSort<C>", "route/own_sort.cuh"),
                (None, true) => out.part("Tiles", "SortedTiles<C>", "gemm/tile_queue.cuh"),
                (None, false) => out.part("Tiles", "EvenTiles<C>", "gemm/tile_queue.cuh"),
            }
            loaders(out, matrix, tiled);
            let on_mma_sync = tiled.mma_sync_tokens(&self.layer.problem, gemm);
            if on_mma_sync > 0 {
                out.part("MainLoop", "NarrowLoop<C>", "gemm/sm90_narrow_mainloop.cuh");
                out.constant("int", "MMA_SYNC_TOKENS", on_mma_sync);
            } else {
                out.part("MainLoop", &format!("{}<C>", main_loop.device_type), main_loop.header);
            }
            self.results(out, gemm, tiled);
            if main_loop.operands == Operands::BlockScaled {
                cast::block_scaled(out, Cast::in_layer(self.layer.definition, gemm));
            }
            if main_loop.has_wgmma_wrappers {
                let slices = tiled.slices_per_group(matrix, arch);
                let precision = self.layer.definition.precision.dtype();
                let operands = if is_fp8 { DType::F8E4M3 } else { precision };
                let weights = match tiled.reads_weights_in_place(matrix) {
                    true => wgmma::Weights::Shared,
                    false => wgmma::Weights::InRegisters,
                };
                out.blank();
                out.constant("u32", "SLICES_PER_GROUP", slices);
                let widths = tiled.widths(matrix).into_iter().filter(|&it| it > on_mma_sync);
                for width in widths.flat_map(|it| tiled.pieces(it)).unique() {
                    out.blank();
                    wgmma::wrapper(out, width, slices, operands, weights);
                }
            }
        })
    }

    fn tile(&self, out: &mut Writer, gemm: Gemm, tiled: &Tiled) {
        let matrix = self.layer.problem.matrix(gemm);
        let (registers, widths) = (tiled.registers(matrix, self.target.arch), tiled.widths(matrix));
        out.constant("u32", "TILE_ROWS", tiled.tile_rows);
        out.constant("u32", "TILE_TOKENS", tiled.tile_tokens);
        out.constant("u32", "TILE_K", tiled.tile_k);
        out.constant("u32", "SPLIT_K", tiled.split_k);
        out.constant("u32", "CLUSTER_K", tiled.cluster_k);
        out.constant("u32", "STAGES", tiled.stages);
        out.constant("u32", "MATH_WARPS", tiled.math_warps);
        out.constant("int", "MATH_REGISTERS", registers.math);
        out.constant("int", "LOADER_REGISTERS", registers.loader);
        let is_fp8 = tiled.main_loop.operands.is_fp8();
        out.constant("bool", "IS_FP8", is_fp8);
        let (definition, promotes) =
            (self.layer.definition, tiled.main_loop.resources.promotes_sums);
        let by_groups = definition
            .activations()
            .is_some_and(|it| it.format == ActivationFormat::Fp8(Fp8Span::Group));
        out.constant("bool", "HAS_GROUP_SCALES", promotes && by_groups);
        if promotes {
            out.constant("int", "TOKENS_AT_ONCE", tiled.tokens_at_once());
            out.constant("bool", "SLABS_SHARE_SCALES", self.slabs_share_scales(gemm));
        }
        let by_rows = tiled.has_row_scales(&self.layer.problem);
        out.constant("bool", "HAS_ROW_SCALES", by_rows);
        let is_unlisted = !matrix.is_routed || tiled.is_quantized_in_sort();
        let looks_up = gemm == Gemm::GateUp && by_rows && is_unlisted;
        out.constant("bool", "LOOKS_UP_FP8_SCALES", looks_up);
        out.constant("bool", "BARRIERS_CAN_SUSPEND", self.target.facts().has_bulk_copies);
        out.lines(format_args!("using TileWidths = Widths<{}>;", widths.iter().join(", ")));
    }

    /// Whether the two slabs that a warpgroup can have always lie in the same tile of scales.
    fn slabs_share_scales(&self, gemm: Gemm) -> bool {
        let (definition, both) = (self.layer.definition, 2 * SLAB_ROWS as usize);
        // Interleaved rows of up start at 1.
        let is_aligned = |half| definition.source(half, self.layer.shape).first_row % both <= 1;
        let in_tiles = |it: BlockScale| matches!(it.per, Span::Tile(rows, _) if rows % both == 0);
        definition.matrix(gemm).format.scale.is_none_or(in_tiles)
            && halves(definition, gemm).into_iter().all(is_aligned)
    }

    fn ring(&self, out: &mut Writer, gemm: Gemm, tiled: &Tiled) {
        let memory = tiled.memory(self.layer.problem.matrix(gemm));
        out.lines("\n// Shared memory.");
        out.constant("u32", "ACTIVATIONS_AT", 0);
        out.constant("u32", "STAGE_ACTIVATION_BYTES", memory.stage_activation_bytes);
        out.constant("u32", "RESULTS_AT", memory.results_at);
        out.constant("u32", "RESULT_BYTES", memory.split_sums_at - memory.results_at);
        out.constant("u32", "SPLIT_SUMS_AT", memory.split_sums_at);
        out.constant("u32", "WEIGHTS_AT", memory.weights_at);
        out.constant("u32", "STAGE_WEIGHT_BYTES", memory.stage_weight_bytes);
        out.constant("u32", "BARRIERS_AT", memory.barriers_at);
        out.constant("u32", "ZEROS_AT", memory.zeros_at.unwrap_or(0));
        if memory.stage_scale_bytes > 0 {
            out.constant("u32", "GROUP_SCALES_AT", memory.scales_at);
        }
        if let Some(inbox) = memory.inbox {
            out.constant("u32", "INBOX_AT", inbox.at);
            out.constant("u32", "INBOX_BYTES", inbox.bytes);
            out.constant("bool", "INBOX_IS_IN_RING", inbox.is_in_ring);
            out.constant("u32", "INBOX_BARRIERS_AT", inbox.barriers_at);
        }
    }

    fn results(&self, out: &mut Writer, gemm: Gemm, tiled: &Tiled) {
        let (stored, header) = if tiled.maps_output() {
            out.constant("u32", "BUFFER_TOKENS", tiled.output_buffer_tokens);
            out.constant("u32", "BOX_TOKENS", BOX_TOKENS);
            ("MappedResults<C>", MAPPED)
        } else if tiled.stages_results(self.layer.problem.matrix(gemm)) {
            out.constant("u32", "BUFFER_TOKENS", tiled.tile_tokens);
            ("StagedResults<C>", "gemm/sm90_staged_results.cuh")
        } else if tiled.cluster_k > 1 {
            ("ClusterResults<C>", "gemm/cluster_results.cuh")
        } else {
            ("DirectResults<C>", "gemm/direct_results.cuh")
        };
        let converts = gemm == Gemm::GateUp && tiled.converts_results(&self.layer.problem);
        if converts && tiled.main_loop.operands.is_fp8() {
            out.part("Results", "Fp8Results<C>", "quantize/sm90_fp8_results.cuh");
        } else if converts {
            out.include(header);
            out.part("Results", &format!("QuantizedResults<C, {stored}>"), "quantize/results.cuh");
            out.constant("bool", "KEEPS_CODES", false);
        } else {
            out.part("Results", stored, header);
        }
    }

    fn name_of(&self, gemm: Gemm) -> &'static str {
        match gemm {
            Gemm::GateUp if self.layer.problem.gate_up.is_last => "linear",
            Gemm::GateUp => "gate_up",
            Gemm::Down => "down",
        }
    }
}

fn loaders(out: &mut Writer, matrix: &PackedMatrix, tiled: &Tiled) {
    let (weights, panels, header) = match tiled.main_loop.uses_bulk_copies {
        true => ("BulkWeights<C>", "BulkPanels<C>", "gemm/sm90_loaders.cuh"),
        false => ("CopiedWeights<C>", "CopiedPanels<C>", "gemm/sm80_loaders.cuh"),
    };
    match matrix.is_borrowed {
        true => out.part("Weights", "BorrowedWeights<C>", BORROWED_WEIGHTS),
        false => out.part("Weights", weights, header),
    }
    match matrix.gemm {
        _ if tiled.maps_input(matrix) => out.part("Activations", "MappedInput<C>", MAPPED),
        Gemm::GateUp => out.part("Activations", "GatheredInput<C>", "gemm/gather.cuh"),
        Gemm::Down => out.part("Activations", panels, header),
    }
}
