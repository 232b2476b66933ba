//! What the bits of elements and scales mean.

use std::array;

use half::bf16;
use nibble_moe_codegen::spec::{Element, ScaleType};

const E2M1_MAGNITUDES: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];

/// The value of each nibble.
pub(crate) fn elements(element: Element) -> [f32; 16] {
    array::from_fn(|code| match element {
        Element::Int4 if code < 8 => code as f32,
        Element::Int4 => code as f32 - 16.0,
        Element::Int4Offset8 => code as f32 - 8.0,
        Element::E2m1 if code < 8 => E2M1_MAGNITUDES[code],
        Element::E2m1 => -E2M1_MAGNITUDES[code - 8],
        _ => unreachable!("the parser does not accept it"),
    })
}

/// The scale at an element offset.
pub(crate) fn scale(kind: ScaleType, scales: &[u8], offset: usize) -> f32 {
    match kind {
        ScaleType::Bf16 => bf16_at(scales, offset),
        ScaleType::E4m3 => e4m3(scales[offset]),
        ScaleType::Ue8m0 => ue8m0(scales[offset]),
        _ => unreachable!("the parser does not accept it"),
    }
}

pub(super) fn bf16_at(bytes: &[u8], offset: usize) -> f32 {
    bf16::from_le_bytes(bytes.as_chunks().0[offset]).to_f32()
}

fn e4m3(byte: u8) -> f32 {
    // Counted in the smallest subnormal, 2^-9.
    let steps = match (byte >> 3 & 15, u32::from(byte & 7)) {
        (15, 7) => return f32::NAN,
        (0, mantissa) => mantissa,
        (exponent, mantissa) => (8 + mantissa) << (exponent - 1),
    };
    steps as f32 / if byte < 0x80 { 512.0 } else { -512.0 }
}

fn ue8m0(byte: u8) -> f32 {
    match byte {
        0 => f32::MIN_POSITIVE / 2.0,
        255 => f32::NAN,
        _ => f32::from_bits(u32::from(byte) << 23),
    }
}

/// The largest power of two that divides a value; infinite for zero, which every one divides.
pub(crate) fn quantum(value: f64) -> f64 {
    const FRACTION: u64 = (1 << 52) - 1;
    let bits = value.abs().to_bits();
    match bits {
        0 => f64::INFINITY,
        _ if bits & FRACTION == 0 => value.abs(),
        _ => value.abs() - f64::from_bits(bits & (bits - 1)),
    }
}
