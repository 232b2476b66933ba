//! Floating-point types as data, for elements, scales and precisions alike.

use half::{bf16, f16};

use crate::{DType, words};

words! {
    /// The type of the input, of both operands of each product, and of the output.
    pub enum Precision {
        Bf16,
        F16,
    }
}

impl Precision {
    pub fn dtype(self) -> DType {
        FloatType::of(self).dtype
    }

    /// The bits of the nearest such value.
    pub fn encode(self, value: f32) -> u16 {
        match self {
            Self::Bf16 => bf16::from_f32(value).to_bits(),
            Self::F16 => f16::from_f32(value).to_bits(),
        }
    }

    /// The nearest such value.
    pub fn round(self, value: f32) -> f32 {
        FloatType::of(self).value(self.encode(value).into())
    }
}

words! {
    /// The type of a block scale. A NaN or an infinity among the scales is refused.
    pub enum ScaleType {
        Bf16,
        F16,
        F32,
        E4m3,
        Ue8m0,
    }
}

impl ScaleType {
    #[inline]
    pub const fn float(self) -> FloatType {
        match self {
            Self::Bf16 => FloatType::BF16,
            Self::F16 => FloatType::F16,
            Self::F32 => FloatType::F32,
            Self::E4m3 => FloatType::E4M3,
            Self::Ue8m0 => FloatType::UE8M0,
        }
    }

    /// The one whose tensors have this type.
    #[inline]
    pub fn stored_as(dtype: DType) -> Option<Self> {
        Self::VARIANTS.into_iter().find(|it| it.dtype() == dtype)
    }

    #[inline]
    pub fn dtype(self) -> DType {
        self.float().dtype
    }
}

/// A sign, an exponent and a mantissa, with subnormals. A type without a mantissa is only a power of
/// two: it has no sign and no zero.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct FloatType {
    pub exponent_bits: u32,
    pub mantissa_bits: u32,
    /// The bits of its largest finite value.
    pub largest: u32,
    /// The type of a tensor of such values.
    pub dtype: DType,
}

impl FloatType {
    pub const E2M1: Self = Self::new(2, 1, 0x7, DType::U8);
    pub const E2M3: Self = Self::new(2, 3, 0x1F, DType::U8);
    pub const E3M2: Self = Self::new(3, 2, 0x1F, DType::U8);
    pub const E4M3: Self = Self::new(4, 3, 0x7E, DType::F8E4M3);
    pub const E5M2: Self = Self::new(5, 2, 0x7B, DType::F8E5M2);
    pub const UE8M0: Self = Self::new(8, 0, 0xFE, DType::F8E8M0);
    pub const F16: Self = Self::new(5, 10, 0x7BFF, DType::F16);
    pub const BF16: Self = Self::new(8, 7, 0x7F7F, DType::Bf16);
    pub const F32: Self = Self::new(8, 23, 0x7F7F_FFFF, DType::F32);

    const fn new(exponent_bits: u32, mantissa_bits: u32, largest: u32, dtype: DType) -> Self {
        Self { exponent_bits, mantissa_bits, largest, dtype }
    }

    pub const fn of(precision: Precision) -> Self {
        match precision {
            Precision::Bf16 => Self::BF16,
            Precision::F16 => Self::F16,
        }
    }

    const fn is_signed(self) -> bool {
        self.mantissa_bits > 0
    }

    pub const fn bits(self) -> u32 {
        self.is_signed() as u32 + self.exponent_bits + self.mantissa_bits
    }

    /// The mantissa's, and the leading one.
    pub const fn significant_bits(self) -> u32 {
        self.mantissa_bits + 1
    }

    /// All bits but the sign.
    pub const fn magnitude_mask(self) -> u32 {
        (1 << (self.exponent_bits + self.mantissa_bits)) - 1
    }

    /// The exponent field of 1.
    pub const fn bias(self) -> i32 {
        (1 << (self.exponent_bits - 1)) - 1
    }

    pub const fn largest_exponent(self) -> i32 {
        (self.largest >> self.mantissa_bits) as i32 - self.bias()
    }

    pub const fn least_normal_exponent(self) -> i32 {
        self.is_signed() as i32 - self.bias()
    }

    /// The exponent of its least positive value.
    pub const fn least_exponent(self) -> i32 {
        self.least_normal_exponent() - self.mantissa_bits as i32
    }

    /// The bits of a normal power of two.
    pub const fn power_of_two(self, exponent: i32) -> u32 {
        ((exponent + self.bias()) as u32) << self.mantissa_bits
    }

    /// What these bits mean.
    #[inline]
    pub const fn value(self, code: u32) -> f32 {
        let magnitude = code & self.magnitude_mask();
        let (field, mantissa) =
            (magnitude >> self.mantissa_bits, magnitude % (1 << self.mantissa_bits));
        let size = if magnitude > self.largest {
            if self.is_signed() && mantissa == 0 { f32::INFINITY } else { f32::NAN }
        } else {
            let (exponent, steps) = match field {
                0 if self.is_signed() => (self.least_normal_exponent(), mantissa),
                _ => (field as i32 - self.bias(), 1 << self.mantissa_bits | mantissa),
            };
            let step = f64::from_bits(((exponent - self.mantissa_bits as i32 + 1023) as u64) << 52);
            (steps as f64 * step) as f32
        };
        if self.is_signed() && code >> (self.bits() - 1) & 1 == 1 { -size } else { size }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn agrees(float: FloatType, codes: impl Iterator<Item = u32>, meant: impl Fn(u32) -> f32) {
        for code in codes {
            let (found, meant) = (float.value(code), meant(code));
            let is_same = found.to_bits() == meant.to_bits() || (found.is_nan() && meant.is_nan());
            assert!(is_same, "{code:#x} of {float:?} is {found}, and not {meant}");
        }
    }

    #[test]
    fn the_wide_types_agree_with_other_decoders() {
        agrees(FloatType::F16, 0..1 << 16, |code| f16::from_bits(code as u16).to_f32());
        agrees(FloatType::BF16, 0..1 << 16, |code| bf16::from_bits(code as u16).to_f32());
        agrees(FloatType::E5M2, 0..1 << 8, |code| f16::from_bits((code << 8) as u16).to_f32());
        agrees(FloatType::F32, (0..=u32::MAX).step_by(65_521), f32::from_bits);
    }

    #[test]
    fn the_types_without_an_infinity() {
        let e2m1 = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
        agrees(FloatType::E2M1, 0..16, |code| {
            e2m1[code as usize % 8] * [1.0, -1.0][code as usize / 8]
        });
        // In an F16's low exponent bits, E4M3's fields mean 2^-8 of the value.
        agrees(FloatType::E4M3, 0..1 << 8, |code| match (code & 0x80, code & 0x7F) {
            (_, 0x7F) => f32::NAN,
            (sign, magnitude) => {
                f16::from_bits((sign << 8 | magnitude << 7) as u16).to_f32() * 256.0
            }
        });
        agrees(FloatType::UE8M0, 0..1 << 8, |code| match code {
            0xFF => f32::NAN,
            _ => 2f64.powi(code as i32 - 127) as f32,
        });
    }
}
