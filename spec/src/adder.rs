//! How tensor cores add their products, as microsoft/MMA-Sim models them.

/// The error model of one kind of tensor core.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Adder {
    /// The consecutive products that one step adds to its accumulator.
    pub products_per_step: usize,
    /// A step truncates each term this many bits below the largest one's leading bit.
    pub fraction_bits: u32,
}

impl Adder {
    /// For 16-bit products on Ampere and Ada.
    pub const AMPERE: Self = Self { products_per_step: 8, fraction_bits: 24 };
    /// For 16-bit products on Hopper and Blackwell.
    pub const HOPPER: Self = Self { products_per_step: 16, fraction_bits: 25 };
    /// For Hopper's FP8 `wgmma`, which also truncates each step's result to so many bits.
    pub const HOPPER_FP8: Self = Self { products_per_step: 32, fraction_bits: 13 };

    /// How a card of this compute capability adds 16-bit products.
    pub fn of_card((major, _): (u32, u32)) -> Self {
        if major < 9 { Self::AMPERE } else { Self::HOPPER }
    }

    /// How a card of this compute capability adds the products of an FP8 `mma.sync`. Only Ada drops
    /// more than FP32 does, in the one or two steps that the others take.
    pub fn of_fp8_mma_sync(card: (u32, u32)) -> Self {
        match card {
            (8, _) => Self { products_per_step: 16, ..Self::HOPPER_FP8 },
            _ => Self { products_per_step: 32, fraction_bits: 21 },
        }
    }

    /// What a step may drop of a term, relative to the largest one's leading bit.
    pub fn last_bit(self) -> f64 {
        1.0 / f64::from(1u32 << self.fraction_bits)
    }
}
