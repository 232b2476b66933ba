//! The first step of a cast: what a code is, and what it becomes in a 16-bit float.

use crate::spec::{Element, FloatType, Precision};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Elements {
    /// Packed as an unsigned number: the host's code XOR `flip`. The element is that minus `zero`,
    /// or else minus its block's zero point.
    Integer { bits: u32, flip: u32, zero: Option<u32> },
    /// Its fields are moved to the low ends of the precision's, so subnormals stay subnormals.
    Float(FloatType),
    /// Values of the precision, divided by 2^`shortfall`. Fewer than 16 are repeated.
    Table { bits: u32, entries: [u16; 16], shortfall: i32 },
    /// The packer converts it from this type.
    Plain(FloatType),
}

impl Elements {
    pub fn of(element: Element, precision: Precision) -> Self {
        let half = |bits: u32| 1 << (bits - 1);
        match element {
            Element::Int { bits } => {
                Self::Integer { bits, flip: half(bits), zero: Some(half(bits)) }
            }
            Element::OffsetInt { bits } => Self::Integer { bits, flip: 0, zero: Some(half(bits)) },
            Element::Uint { bits } => Self::Integer { bits, flip: 0, zero: None },
            Element::Affine { bits, .. } => Self::Integer { bits, flip: 0, zero: Some(0) },
            Element::Float(float) if float.bits() == 16 => Self::Plain(float),
            Element::Float(float) => Self::Float(float),
            Element::Table(values) => Self::table(&values, precision),
        }
    }

    /// Brings the largest entry to between 1 and 2, unless that could cost F16 entries their bits.
    fn table(values: &[f32], precision: Precision) -> Self {
        let rounded = std::array::from_fn(|code| precision.encode(values[code % values.len()]));
        let shortfall = match precision {
            Precision::Bf16 => largest_exponent(rounded, precision),
            Precision::F16 => largest_exponent(rounded, precision).min(0),
        };
        let entries = rounded
            .map(|bits| precision.encode((widen(bits, precision) * 2f64.powi(-shortfall)) as f32));
        Self::Table { bits: values.len().ilog2(), entries, shortfall }
    }

    pub fn bits(self) -> u32 {
        match self {
            Self::Integer { bits, .. } | Self::Table { bits, .. } => bits,
            Self::Float(float) | Self::Plain(float) => float.bits(),
        }
    }

    /// The most significant bits that an element has.
    pub fn significant_bits(self, precision: Precision) -> u32 {
        match self {
            Self::Integer { bits, .. } => bits,
            Self::Float(float) => float.significant_bits(),
            Self::Table { .. } | Self::Plain(_) => FloatType::of(precision).significant_bits(),
        }
    }

    /// The bit at which an integer of row g, and one of row g + 8, lies in its half word. Two that
    /// fit a byte lie side by side, which saves every other shift.
    pub fn integer_places(bits: u32) -> [u32; 2] {
        [0, if bits <= 4 { bits } else { 0 }]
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

fn widen(bits: u16, precision: Precision) -> f64 {
    FloatType::of(precision).value(bits.into()).into()
}

/// The exponent of the largest magnitude, or 0 if all are zero.
fn largest_exponent(entries: [u16; 16], precision: Precision) -> i32 {
    let magnitudes = entries.into_iter().map(|bits| bits & 0x7FFF).filter(|&bits| bits != 0);
    magnitudes.max().map_or(0, |bits| (widen(bits, precision).to_bits() >> 52) as i32 - 1023)
}
