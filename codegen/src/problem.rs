//! A layer's sizes as the kernels see them: padded, and counted in slabs and units.

use crate::{
    Shape, Target, borrowed,
    cast::{Cast, Footprint},
    main_loop::{MainLoop, Operands},
    spec::{ActivationFormat, Definition, Fp8Span, Fp8Weights, Gemm},
    units::{SLAB_ROWS, STRIP_ROWS, UNIT_COLUMNS},
};

/// Of the intermediate.
pub(crate) const PANEL_COLUMNS: u32 = 32;

/// One GEMM's packed matrix.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct PackedMatrix {
    pub gemm: Gemm,
    /// Whether a sort lists its tiles.
    pub is_routed: bool,
    /// Whether half of its rows are gate rows.
    pub gated: bool,
    /// Whether its results are the layer's, and not the intermediate.
    pub is_last: bool,
    /// Whether they go straight to the output, with no sum to follow.
    pub writes_output: bool,
    pub writes_f32: bool,
    /// Whether the rows of that output need not be aligned to 16 bytes.
    pub is_ragged: bool,
    pub slabs: u32,
    pub units: u32,
    pub footprint: Footprint,
    /// Whether it is read in the host's tensors instead, in the same slabs and units.
    pub is_borrowed: bool,
}

impl PackedMatrix {
    /// The codes and scales of 64 rows and 64 columns.
    pub fn unit_bytes(&self) -> u32 {
        SLAB_ROWS / STRIP_ROWS
            * (self.footprint.strip_code_bytes + self.footprint.strip_scale_bytes)
    }

    /// What so many rows and units take of shared memory.
    pub fn stage_bytes(&self, rows: u32, units: u32) -> u32 {
        match self.is_borrowed {
            true => borrowed::stage_bytes(rows, units),
            false => rows * units * self.unit_bytes() / SLAB_ROWS,
        }
    }

    /// The units that a warp of the per-slot GEMM loads at a time.
    pub fn step_units(&self) -> u32 {
        if self.is_borrowed { borrowed::BLOCK_UNITS } else { 1 }
    }

    pub fn expert_bytes(&self) -> u64 {
        u64::from(self.slabs) * u64::from(self.units) * u64::from(self.unit_bytes())
    }

    pub fn row_tiles(&self, tile_rows: u32) -> u32 {
        (self.slabs * SLAB_ROWS).div_ceil(tile_rows)
    }
}

/// Everything about a layer that its schedules and buffers depend on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Problem {
    pub gate_up: PackedMatrix,
    /// In a linear it has no rows, and in a norm neither has.
    pub down: PackedMatrix,
    pub is_routed: bool,
    pub hidden: u32,
    pub experts: u32,
    pub local_experts: u32,
    pub top_k: u32,
    /// Whether both GEMMs' inputs are quantized.
    pub quantizes: bool,
    /// By GEMM: the size of its input's rotation, or 0.
    pub rotations: [u32; 2],
    /// Whether a tiled first GEMM can convert its own results: no scale spans more than a panel.
    pub converts_in_tiles: bool,
    /// Whether activations that are multiplied in FP8 have a scale for each token's whole row.
    pub scales_fp8_rows: bool,
    /// What the tensor cores multiply, where they can.
    pub operands: Operands,
    pub is_batch_invariant: bool,
    /// Whether its rows are normed: each expert's result, or with no GEMM its input.
    pub norms: bool,
    /// Whether the routing weights multiply the input, and not the results.
    pub weights_input: bool,
    /// Whether there are identity experts.
    pub adds_input: bool,
    /// The rows of input that the workspace holds for a token: none, one, or one for each slot.
    pub input_rows: u32,
}

impl Problem {
    pub fn new(definition: &Definition, shape: &Shape) -> Self {
        // Codes that are multiplied as they are come in whole groups of 128 columns.
        let units = |columns: usize, gemm| {
            let in_groups = definition.has(Fp8Weights::Codes) && definition.gemms().contains(&gemm);
            (columns as u32).div_ceil(UNIT_COLUMNS).next_multiple_of(1 + u32::from(in_groups))
        };
        let hidden_units = units(shape.hidden(), Gemm::GateUp);
        let intermediate_units = units(shape.intermediate(), Gemm::Down);
        let is_routed = definition.is_routed();
        let matrix = |gemm, gated, output_units: u32, units| {
            let is_last = definition.gemms().last() == Some(&gemm);
            PackedMatrix {
                gemm,
                is_routed,
                gated,
                is_last,
                writes_output: is_last && !is_routed,
                writes_f32: is_last && definition.f32_output,
                is_ragged: !definition.output_width(shape).is_multiple_of(8),
                slabs: if definition.gemms().contains(&gemm) {
                    output_units << u32::from(gated)
                } else {
                    0
                },
                units,
                footprint: match definition.gemms().contains(&gemm) {
                    true if definition.borrows_weights() => borrowed::FOOTPRINT,
                    true => Cast::in_layer(definition, gemm).footprint(),
                    false => Footprint::LEAST,
                },
                is_borrowed: definition.borrows_weights(),
            }
        };
        let output_slabs = (shape.hidden() as u32).div_ceil(SLAB_ROWS);
        let gated = definition.epilogue().gated;
        let rotations =
            [Gemm::GateUp, Gemm::Down].map(|it| definition.rotation(it).unwrap_or(0) as u32);
        let is_converted = definition.activations().is_some() || rotations[0] > 0;
        let if_routed = |count: usize| if is_routed { count as u32 } else { 1 };
        Self {
            gate_up: matrix(Gemm::GateUp, gated, intermediate_units, hidden_units),
            down: matrix(Gemm::Down, false, output_slabs, intermediate_units),
            is_routed,
            hidden: shape.hidden() as u32,
            experts: if_routed(shape.experts()),
            local_experts: if_routed(shape.local_experts().len()),
            top_k: if_routed(shape.top_k()),
            quantizes: definition.activations().is_some(),
            rotations,
            converts_in_tiles: is_routed
                && definition
                    .activations()
                    .is_none_or(|it| it.format.extent(usize::MAX) <= PANEL_COLUMNS as usize),
            scales_fp8_rows: definition.activations().is_some_and(|it| {
                !matches!(it.format, ActivationFormat::Fp8(Fp8Span::Group | Fp8Span::Layer))
            }),
            operands: Operands::of(definition),
            is_batch_invariant: definition.is_batch_invariant(),
            norms: definition.norm().is_some(),
            weights_input: definition.weights_its_input(),
            adds_input: !definition.identity_ids().is_empty(),
            input_rows: match definition.has_input_scales_per_expert() {
                true => shape.top_k() as u32,
                false => (is_converted || definition.dispatch().is_some()).into(),
            },
        }
    }

    pub fn main_loop(&self, target: Target) -> &'static MainLoop {
        MainLoop::best(self.operands, target.facts())
    }

    /// Whether a GEMM's input is rotated or quantized.
    pub fn converts(&self, gemm: Gemm) -> bool {
        self.quantizes || self.rotations[gemm as usize] > 0
    }

    /// Whether quantized input takes a kernel that 16-bit input does not.
    pub fn only_decodes(&self) -> bool {
        self.input_rows > 0 && !self.converts(Gemm::GateUp)
    }

    pub fn has_gemms(&self) -> bool {
        self.gate_up.slabs > 0
    }

    pub fn matrix(&self, gemm: Gemm) -> &PackedMatrix {
        match gemm {
            Gemm::GateUp => &self.gate_up,
            Gemm::Down => &self.down,
        }
    }

    /// Whether a GEMM casts packed experts of up to 4 bits to 16, which is the most work for each byte.
    pub fn streams_narrow_experts(&self, gemm: Gemm) -> bool {
        let PackedMatrix { footprint, is_borrowed, .. } = self.matrix(gemm);
        let is_narrow = footprint.strip_code_bytes <= Footprint::FOUR_BITS.strip_code_bytes;
        self.is_routed && self.operands == Operands::Values && is_narrow && !is_borrowed
    }

    /// The most token tiles that any routing of these slots can need.
    pub fn most_token_tiles(&self, slots: u32, tile_tokens: u32) -> u32 {
        if !self.is_routed {
            return slots.div_ceil(tile_tokens);
        }
        (self.local_experts + slots / tile_tokens).min(slots)
    }
}
