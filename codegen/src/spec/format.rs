//! Block-scaled weight formats.

use crate::DType;

/// A weight is `BF16(element × block scale)`, and the global scale applies to the FP32 sum.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Format {
    /// What a nibble means. Element 2j is the low nibble of byte j.
    pub element: Element,
    /// The type of the block scales.
    pub scale: ScaleType,
    /// Consecutive weights of a row that share a scale: a positive multiple of 16.
    pub block: usize,
    /// One more FP32 scale per expert and matrix, if any.
    pub global: Option<GlobalScale>,
}

/// The meaning of four bits.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Element {
    /// Two's complement.
    Int4,
    /// The value plus 8.
    Int4Offset8,
    /// A sign, then 0, 0.5, 1, 1.5, 2, 3, 4 or 6.
    E2m1,
}

/// The type of a block scale.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ScaleType {
    /// Any finite BF16.
    Bf16,
    /// An 8-bit float up to 448.
    E4m3,
    /// 2^(byte − 127).
    Ue8m0,
}

impl ScaleType {
    /// The type of a tensor of such scales.
    pub fn dtype(self) -> DType {
        match self {
            Self::Bf16 => DType::Bf16,
            Self::E4m3 => DType::F8E4M3,
            Self::Ue8m0 => DType::F8E8M0,
        }
    }
}

/// How a global scale is applied.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum GlobalScale {
    /// As ModelOpt stores it.
    Multiplier,
    /// As compressed-tensors stores it.
    Divisor,
}
