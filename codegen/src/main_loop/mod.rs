//! One record for each tensor-core instruction that a tiled GEMM can be built on.

mod tiles;

pub(crate) use tiles::{
    BY_CAST, BY_CAST_IN_FEW_WAVES, DenseTile, MIDDLING, MIDDLING_BY_CAST, NARROW, Regime, SHALLOW,
    SHORT_ROWS, TALL, TileSize, WIDE,
};

use crate::{
    arch::Facts,
    spec::{Adder, Definition, Fp8Weights},
};

/// What the tensor cores multiply.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Operands {
    /// Values of the layer's precision.
    Values,
    /// E4M3, with one scale for each token's row.
    Fp8,
    /// The E4M3 codes of weights and activations, whose scales apply to each sum of 128 products.
    Fp8Codes,
    /// The codes of weights and activations, with the scale of each block.
    BlockScaled,
}

impl Operands {
    /// What a definition asks for. It gets 16-bit values where no main loop has these.
    pub fn of(definition: &Definition) -> Self {
        match definition.fp8_weights() {
            Some(Fp8Weights::Codes) => Self::Fp8Codes,
            Some(Fp8Weights::Lifted | Fp8Weights::Rounded) => Self::Fp8,
            None if definition.is_block_scaled() => Self::BlockScaled,
            None => Self::Values,
        }
    }

    /// Whether activations lie in the ring as E4M3.
    pub fn is_fp8(self) -> bool {
        matches!(self, Self::Fp8 | Self::Fp8Codes)
    }
}

/// How a tiled GEMM multiplies, and what that asks of its kernels.
#[derive(Debug)]
pub struct MainLoop {
    /// The instruction, for people. No two have the same.
    pub name: &'static str,
    /// What it multiplies.
    pub operands: Operands,
    /// Whether its machine code runs only on the very architecture that it was assembled for.
    pub needs_exact_arch: bool,
    /// Its error model, on a card of this compute capability.
    pub adder: fn((u32, u32)) -> Adder,
    pub(crate) runs_on: fn(&Facts) -> bool,
    /// The type that implements it in `header`.
    pub(crate) device_type: &'static str,
    pub(crate) header: &'static str,
    /// Whether it needs a generated wrapper for each width of tile.
    pub(crate) has_wgmma_wrappers: bool,
    /// Whether bulk copies fill its ring and empty its results, and not `cp.async` and stores.
    pub(crate) uses_bulk_copies: bool,
    /// Each default tile, with the mean tokens per expert that it serves up to.
    pub(crate) tiles: &'static [(u32, Regime)],
    /// What a GEMM with no routing chooses from.
    pub(crate) dense_tiles: &'static [DenseTile],
    /// The share of an H100's 16-bit peak that it multiplies at, on that card.
    pub(crate) efficiency: f32,
    /// The loop that knobs describe, and that runs where this one's form of a tile does not fit.
    pub fallback: Option<&'static Self>,
    pub(crate) resources: Resources,
}

/// What decides the tiles that a main loop can have.
#[derive(Debug)]
pub(crate) struct Resources {
    pub sums_are_in_registers: bool,
    /// Of an activation in shared memory.
    pub operand_bytes: u32,
    /// A stage holds a multiple of so many units.
    pub unit_granule: u32,
    pub can_split_k: bool,
    /// Whether each group of instructions starts from zero, and its result is then added in FP32.
    pub promotes_sums: bool,
    /// Groups of instructions whose cast weights are in registers at once.
    pub groups_in_flight: u32,
    pub most_slices_per_group: u32,
    /// For fragments of activations, in use and on their way, and their addresses.
    pub activation_registers: u32,
    /// Whether the loaders can give registers to the math warps.
    pub hands_over_registers: bool,
    /// About how many widths the lower half of a tile's tokens is cut into, times two.
    pub sparse_widths: u32,
    /// Up to this width of tile, the sort's kernel also quantizes the input. The large batches that
    /// take wider tiles gain nothing by it, and in FP8 they lose: the GEMM must then look up scales.
    pub most_tokens_quantized_in_sort: u32,
}

const MMA_SYNC: MainLoop = MainLoop {
    name: "mma.sync",
    operands: Operands::Values,
    needs_exact_arch: false,
    adder: Adder::of_card,
    runs_on: |_| true,
    device_type: "MmaLoop",
    header: "gemm/sm80_mainloop.cuh",
    has_wgmma_wrappers: false,
    uses_bulk_copies: false,
    tiles: tiles::ON_MMA_SYNC,
    dense_tiles: tiles::DENSE_ON_MMA_SYNC,
    efficiency: 0.6,
    fallback: None,
    resources: Resources {
        sums_are_in_registers: true,
        operand_bytes: 2,
        unit_granule: 1,
        can_split_k: true,
        promotes_sums: false,
        groups_in_flight: 1,
        most_slices_per_group: 2,
        activation_registers: 28,
        hands_over_registers: false,
        sparse_widths: 8,
        most_tokens_quantized_in_sort: 32,
    },
};

const BLOCK_SCALED_MMA_SYNC: MainLoop = MainLoop {
    name: "block-scaled mma.sync",
    operands: Operands::BlockScaled,
    needs_exact_arch: true,
    runs_on: |facts| facts.has_block_scaled_mma,
    device_type: "BlockScaledLoop",
    header: "gemm/sm120_mainloop.cuh",
    ..MMA_SYNC
};

const WGMMA: MainLoop = MainLoop {
    name: "wgmma",
    needs_exact_arch: true,
    runs_on: |facts| facts.has_wgmma,
    device_type: "WgmmaLoop",
    header: "gemm/sm90_mainloop.cuh",
    has_wgmma_wrappers: true,
    uses_bulk_copies: true,
    tiles: tiles::ON_WGMMA,
    dense_tiles: tiles::DENSE_ON_WGMMA,
    efficiency: 1.0,
    resources: Resources {
        // A wgmma's operands stay in use while the next group's are cast.
        groups_in_flight: 2,
        most_slices_per_group: 4,
        activation_registers: 0,
        hands_over_registers: true,
        sparse_widths: 5,
        most_tokens_quantized_in_sort: 64,
        ..MMA_SYNC.resources
    },
    ..MMA_SYNC
};

const FP8_WGMMA: MainLoop = MainLoop {
    name: "FP8 wgmma",
    operands: Operands::Fp8,
    adder: |_| Adder::HOPPER_FP8,
    tiles: tiles::ON_FP8_WGMMA,
    fallback: Some(&WGMMA),
    resources: Resources {
        operand_bytes: 1,
        unit_granule: 2,
        can_split_k: false,
        most_slices_per_group: 2,
        ..WGMMA.resources
    },
    ..WGMMA
};

const PROMOTING_FP8_WGMMA: MainLoop = MainLoop {
    name: "FP8 wgmma with FP32 sums",
    operands: Operands::Fp8Codes,
    device_type: "PromotingWgmmaLoop",
    header: "gemm/sm90_promoting_mainloop.cuh",
    tiles: tiles::ON_PROMOTING_WGMMA,
    dense_tiles: tiles::DENSE_ON_PROMOTING_WGMMA,
    efficiency: 1.35,
    resources: Resources { promotes_sums: true, most_slices_per_group: 4, ..FP8_WGMMA.resources },
    ..FP8_WGMMA
};

const PROMOTING_FP8_MMA_SYNC: MainLoop = MainLoop {
    name: "FP8 mma.sync with FP32 sums",
    operands: Operands::Fp8Codes,
    adder: Adder::of_fp8_mma_sync,
    runs_on: |facts| facts.has_fp8,
    device_type: "PromotingMmaLoop",
    header: "gemm/sm89_promoting_mainloop.cuh",
    tiles: tiles::ON_PROMOTING_MMA_SYNC,
    dense_tiles: tiles::DENSE_ON_PROMOTING_MMA_SYNC,
    fallback: Some(&MMA_SYNC),
    resources: Resources {
        operand_bytes: 1,
        unit_granule: 2,
        can_split_k: false,
        promotes_sums: true,
        ..MMA_SYNC.resources
    },
    ..MMA_SYNC
};

impl MainLoop {
    /// The fastest first.
    const ALL: &[Self] = &[
        PROMOTING_FP8_WGMMA,
        FP8_WGMMA,
        WGMMA,
        PROMOTING_FP8_MMA_SYNC,
        BLOCK_SCALED_MMA_SYNC,
        MMA_SYNC,
    ];

    /// The fastest that an architecture has for these operands, or else for 16-bit values.
    pub fn best(operands: Operands, facts: &Facts) -> &'static Self {
        let suits = |it: &&Self| [operands, Operands::Values].contains(&it.operands);
        let mut suitable = Self::ALL.iter().filter(suits);
        suitable.find(|it| (it.runs_on)(facts)).expect("every architecture has mma.sync")
    }
}

impl PartialEq for MainLoop {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for MainLoop {}
