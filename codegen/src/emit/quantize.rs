//! The kernels that quantize activations, within a layer or alone.

use super::{
    call::{CallEmitter, SORT_THREADS, fp8_suffix},
    entry::Entry,
    layer::format_constant,
    writer::Writer,
};
use crate::{
    Kernel,
    main_loop::Operands,
    spec::{BlockFormat, Gemm},
    units::UNIT_COLUMNS,
};

pub(crate) const QUANTIZE_THREADS: u32 = 128;
const WARP_THREADS: u32 = 32;
/// What a thread of `convert_row` loads before it waits.
const VALUES_IN_FLIGHT: u32 = 32;

/// A kernel in which a team of threads takes each row.
pub(crate) struct ByTeams {
    pub kernel: Kernel,
    pub rows_per_block: u32,
}

impl CallEmitter<'_> {
    pub fn quantize_input(&self, is_fp8: bool) -> ByTeams {
        let purpose = "quantizes, rotates or decodes the input";
        let entry = Entry::new("quantize/input.cuh", "quantize_input", purpose, QUANTIZE_THREADS);
        let (entry, team_threads) = match is_fp8 && self.layer.problem.scales_fp8_rows {
            true => (self.holding_fp8_rows(entry, Gemm::GateUp), WARP_THREADS),
            false => (entry, QUANTIZE_THREADS),
        };
        self.input_kernel(entry, false, team_threads, is_fp8)
    }

    pub fn quantizing_sort(&self, is_fp8: bool) -> ByTeams {
        let purpose = "sorts the slots by expert, and converts the input";
        let for_one_round =
            self.layer.problem.hidden.div_ceil(VALUES_IN_FLIGHT).next_power_of_two();
        let team_threads = for_one_round.clamp(QUANTIZE_THREADS, SORT_THREADS);
        let entry = Entry::new("quantize/sort.cuh", "quantizing_sort", purpose, SORT_THREADS);
        self.input_kernel(entry, true, team_threads, is_fp8)
    }

    pub fn fp8_intermediate(&self) -> ByTeams {
        let (header, purpose) = ("quantize/fp8_intermediate.cuh", "quantizes rows to FP8");
        let entry = Entry::new(header, "fp8_intermediate", purpose, QUANTIZE_THREADS);
        let entry = self.holding_fp8_rows(entry, Gemm::Down);
        self.by_teams(entry, WARP_THREADS, |_| ())
    }

    pub fn quantize_panels(&self) -> ByTeams {
        let purpose = "quantizes or rotates the intermediate";
        let entry = Entry::new("quantize/panels.cuh", "quantize_panels", purpose, QUANTIZE_THREADS);
        self.by_teams(entry, QUANTIZE_THREADS, |_| ())
    }

    /// Only other warps hide a row's latency. A lane holds up to 48 or 64 registers of it.
    fn holding_fp8_rows<'a>(&self, entry: Entry<'a>, gemm: Gemm) -> Entry<'a> {
        let columns = self.layer.problem.matrix(gemm).units * UNIT_COLUMNS;
        Entry { blocks_per_sm: Some(if columns <= 3072 { 7 } else { 5 }), ..entry }
    }

    fn input_kernel(&self, entry: Entry, sorts: bool, team_threads: u32, is_fp8: bool) -> ByTeams {
        let entry = Entry {
            name: entry.name + fp8_suffix(is_fp8),
            parameter_type: "QuantizeCall<Config>",
            ..entry
        };
        self.by_teams(entry, team_threads, |out| {
            out.constant("u32", "INPUT_ROWS", self.layer.problem.input_rows);
            if sorts {
                out.constant("bool", "PASSES_ON_FP8_SCALES", false);
            }
            match is_fp8 {
                true => out.part("Input", "Fp8Input<C>", "quantize/fp8_input.cuh"),
                false => out.part("Input", "ValueInput<C>", "quantize/value_input.cuh"),
            }
        })
    }

    fn by_teams(
        &self,
        entry: Entry,
        team_threads: u32,
        members: impl FnOnce(&mut Writer),
    ) -> ByTeams {
        let rows_per_block = entry.threads / team_threads;
        let operands = self.layer.problem.main_loop(self.target).operands;
        let kernel = self.kernel(entry, |out| {
            out.constant("u32", "TEAM_THREADS", team_threads);
            out.constant("bool", "KEEPS_CODES", operands == Operands::BlockScaled);
            members(out);
        });
        ByTeams { kernel, rows_per_block }
    }
}

/// The kernel that serves every size and layout of one format.
pub(crate) fn quantizer(format: BlockFormat) -> Kernel {
    let purpose = format!("quantizes a matrix to {format:?}");
    let entry = Entry {
        name: format!("nibble_quantizer_{format:?}").to_lowercase(),
        parameter_type: "QuantizerCall",
        blocks_per_sm: None,
        ..Entry::new("quantize/quantizer.cuh", "quantizer<Config>", &purpose, QUANTIZE_THREADS)
    };
    entry.kernel(None, |out| format_constant(out, "FORMAT", format))
}
