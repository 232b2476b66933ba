//! Codes and floats in the bytes of a tensor, and how a weight is rounded.

use half::{bf16, f16};
use nibble_moe_spec::{DType, ScaleType};

use crate::loops::{leading_bit, quantum};

/// The nearest value of BF16, F16 or F32.
pub fn round_to(dtype: DType, value: f32) -> f32 {
    match dtype {
        DType::Bf16 => bf16::from_f32(value).to_f32(),
        DType::F16 => f16::from_f32(value).to_f32(),
        _ => value,
    }
}

/// The bytes that hold these codes. Those of other widths than 4, 8 and 16 come in eights.
pub fn bytes_of_codes<Code: Copy + Into<u16>>(bits: usize, codes: &[Code]) -> Vec<u8> {
    let word = |eight: &[Code; 8]| {
        eight.iter().rev().fold(0, |word, &code| word << bits | u64::from(code.into()))
    };
    match bits {
        4 => codes.as_chunks().0.iter().map(|&[a, b]| (a.into() | b.into() << 4) as u8).collect(),
        8 => codes.iter().map(|&code| code.into() as u8).collect(),
        16 => codes.iter().flat_map(|&code| code.into().to_le_bytes()).collect(),
        _ => {
            let words = codes.as_chunks().0.iter().map(word);
            words.flat_map(|word| word.to_le_bytes().into_iter().take(bits)).collect()
        }
    }
}

/// The value at an element offset, in the bytes of a float tensor.
pub fn float(dtype: DType, bytes: &[u8], offset: usize) -> f32 {
    match dtype {
        DType::Bf16 => bf16::from_le_bytes(bytes.as_chunks().0[offset]).to_f32(),
        DType::F16 => f16::from_le_bytes(bytes.as_chunks().0[offset]).to_f32(),
        DType::F32 => f32::from_le_bytes(bytes.as_chunks().0[offset]),
        _ => {
            let of_type = ScaleType::stored_as(dtype).expect("only scales are floats of one byte");
            of_type.float().value(bytes[offset].into())
        }
    }
}

/// What a set of elements has in common, which is all that the bound needs to know of them.
#[derive(Debug, Clone, Copy)]
pub struct Grid {
    /// Of their magnitudes.
    pub largest: f64,
    smallest: f64,
    quantum: f64,
}

impl Grid {
    /// Zeros, NaNs and infinities do not count.
    pub fn of(elements: &[f32]) -> Self {
        let sizes = elements.iter().map(|element| f64::from(element.abs()));
        let sizes = sizes.filter(|size| size.is_normal());
        Self {
            largest: sizes.clone().fold(0.0, f64::max),
            smallest: sizes.clone().fold(f64::MAX, f64::min),
            quantum: sizes.map(quantum).fold(f64::MAX, f64::min),
        }
    }

    /// A power of two that divides every weight with this scale: that of the exact products, or
    /// the last place of the smallest once it is rounded.
    pub fn quantum(&self, scale: f64, bits: u32) -> f64 {
        let binade = leading_bit(self.smallest * scale.abs());
        (self.quantum * quantum(scale)).max(binade / f64::from(1u32 << (bits - 1)))
    }
}
