//! The first step of a cast: what a code is, and what it becomes in a 16-bit float.

use half::{bf16, f16};

use crate::spec::{Element, Precision};

/// A sign, an exponent and a mantissa, with subnormals.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct FloatType {
    pub exponent_bits: u32,
    pub mantissa_bits: u32,
    /// The bits of its largest finite value.
    pub largest: u32,
}

impl FloatType {
    pub const E2M1: Self = Self { exponent_bits: 2, mantissa_bits: 1, largest: 0x7 };
    pub const E4M3: Self = Self { exponent_bits: 4, mantissa_bits: 3, largest: 0x7E };
    pub const E5M2: Self = Self { exponent_bits: 5, mantissa_bits: 2, largest: 0x7B };
    pub const F16: Self = Self { exponent_bits: 5, mantissa_bits: 10, largest: 0x7BFF };
    pub const BF16: Self = Self { exponent_bits: 8, mantissa_bits: 7, largest: 0x7F7F };

    pub fn of(precision: Precision) -> Self {
        match precision {
            Precision::Bf16 => Self::BF16,
            Precision::F16 => Self::F16,
        }
    }

    pub fn bits(self) -> u32 {
        1 + self.exponent_bits + self.mantissa_bits
    }

    pub fn magnitude_mask(self) -> u32 {
        (1 << (self.bits() - 1)) - 1
    }

    pub fn bias(self) -> i32 {
        (1 << (self.exponent_bits - 1)) - 1
    }

    /// The exponent of its largest value.
    pub fn largest_exponent(self) -> i32 {
        (self.largest >> self.mantissa_bits) as i32 - self.bias()
    }

    /// The exponent of its least subnormal.
    pub fn least_exponent(self) -> i32 {
        1 - self.bias() - self.mantissa_bits as i32
    }

    /// The bits of a normal power of two.
    pub fn power_of_two(self, exponent: i32) -> u32 {
        ((exponent + self.bias()) as u32) << self.mantissa_bits
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Elements {
    /// Packed as an unsigned number: the host's code XOR `flip`. The element is that minus `zero`,
    /// or else minus its block's zero point.
    Integer { bits: u32, flip: u32, zero: Option<u32> },
    /// Its fields are moved to the low ends of the precision's, so subnormals stay subnormals.
    Float(FloatType),
    /// Values of the precision, divided by 2^`shortfall`.
    Table { entries: [u16; 16], shortfall: i32 },
    /// The packer converts it from this type.
    Plain(FloatType),
}

impl Elements {
    pub fn of(element: Element, precision: Precision) -> Self {
        match element {
            Element::Int4 => Self::Integer { bits: 4, flip: 8, zero: Some(8) },
            Element::Int4Offset8 => Self::Integer { bits: 4, flip: 0, zero: Some(8) },
            Element::Uint4 => Self::Integer { bits: 4, flip: 0, zero: None },
            Element::Int8 => Self::Integer { bits: 8, flip: 128, zero: Some(128) },
            Element::E2m1 => Self::Float(FloatType::E2M1),
            Element::E4m3 => Self::Float(FloatType::E4M3),
            Element::E5m2 => Self::Float(FloatType::E5M2),
            Element::Table(values) => Self::table(values, precision),
            Element::Bf16 => Self::Plain(FloatType::BF16),
            Element::F16 => Self::Plain(FloatType::F16),
        }
    }

    /// Brings the largest entry to between 1 and 2, unless that could cost F16 entries their bits.
    fn table(values: [f32; 16], precision: Precision) -> Self {
        let rounded = values.map(|value| round(value, precision));
        let shortfall = match precision {
            Precision::Bf16 => largest_exponent(rounded, precision),
            Precision::F16 => largest_exponent(rounded, precision).min(0),
        };
        let entries = rounded
            .map(|bits| round((widen(bits, precision) * 2f64.powi(-shortfall)) as f32, precision));
        Self::Table { entries, shortfall }
    }

    pub fn bits(self) -> u32 {
        match self {
            Self::Integer { bits, .. } => bits,
            Self::Float(float) | Self::Plain(float) => float.bits(),
            Self::Table { .. } => 4,
        }
    }

    /// The most significant bits that an element has.
    pub fn significant_bits(self, precision: Precision) -> u32 {
        match self {
            Self::Integer { bits, .. } => bits,
            Self::Float(float) => float.mantissa_bits + 1,
            Self::Table { .. } | Self::Plain(_) => FloatType::of(precision).mantissa_bits + 1,
        }
    }

    /// The bit at which an integer of row g, and one of row g + 8, lies in its half word. Nibbles
    /// use both halves of a byte, which saves every other shift.
    pub fn integer_places(bits: u32) -> [u32; 2] {
        [0, 8 - bits]
    }

    /// The bits that are set around an integer at this place, so that the half word is linear in
    /// it. BF16 has range to spare and uses its subnormals; F16 takes the binade where it counts 1.
    pub fn integer_base(place: u32, precision: Precision) -> u32 {
        let float = FloatType::of(precision);
        match precision {
            Precision::Bf16 => 0,
            Precision::F16 => float.power_of_two((float.mantissa_bits - place) as i32),
        }
    }

    pub fn shortfalls(self, precision: Precision) -> [i32; 2] {
        let target = FloatType::of(precision);
        match self {
            Self::Integer { bits, .. } if precision == Precision::Bf16 => {
                Self::integer_places(bits).map(|place| -target.least_exponent() - place as i32)
            }
            Self::Float(float) => [target.bias() - float.bias(); 2],
            Self::Table { shortfall, .. } => [shortfall; 2],
            Self::Integer { .. } | Self::Plain(_) => [0; 2],
        }
    }

    /// In row g's registers, every element is less than two to this power.
    pub fn bound_exponent(self, precision: Precision) -> i32 {
        let shortfall = self.shortfalls(precision)[0];
        match self {
            Self::Integer { bits, .. } => bits as i32 - shortfall,
            Self::Float(float) | Self::Plain(float) => float.largest_exponent() + 1 - shortfall,
            Self::Table { entries, .. } => largest_exponent(entries, precision) + 1,
        }
    }
}

fn round(value: f32, precision: Precision) -> u16 {
    match precision {
        Precision::Bf16 => bf16::from_f32(value).to_bits(),
        Precision::F16 => f16::from_f32(value).to_bits(),
    }
}

fn widen(bits: u16, precision: Precision) -> f64 {
    match precision {
        Precision::Bf16 => bf16::from_bits(bits).to_f64(),
        Precision::F16 => f16::from_bits(bits).to_f64(),
    }
}

/// The exponent of the largest magnitude, or 0 if all are zero.
fn largest_exponent(entries: [u16; 16], precision: Precision) -> i32 {
    let magnitudes = entries.into_iter().map(|bits| bits & 0x7FFF).filter(|&bits| bits != 0);
    magnitudes.max().map_or(0, |bits| (widen(bits, precision).to_bits() >> 52) as i32 - 1023)
}
