//! What a weight's bits mean.

use std::ops::Deref;

use crate::{DType, FloatType, Precision, ScaleType};

/// The meaning of a weight's code. A row of codes is a little-endian stream of bits, so of 4-bit codes
/// 2j is the low nibble of byte j. A NaN or an infinity among the weights is refused.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Element {
    /// Two's complement.
    Int { bits: u32 },
    /// The value plus 2^(bits − 1).
    OffsetInt { bits: u32 },
    /// The value plus its block's zero point, which is a code too.
    Uint { bits: u32 },
    /// A `Uint` with no zero points. Each scale has an offset of this type beside it, which is added
    /// to the product. The sum is rounded to FP32 first, unless both are of the layer's precision.
    Affine { bits: u32, offset: ScaleType },
    /// One of 16 bits is converted to the layer's [`Precision`], in which it must be finite.
    Float(FloatType),
    /// An index into these finite values, each first rounded to the layer's [`Precision`].
    Table(Table),
}

/// The value of each code.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Table {
    values: [f32; 16],
    len: usize,
}

impl Table {
    /// If there are 4, 8 or 16.
    pub fn new(given: &[f32]) -> Option<Self> {
        let (mut values, len) = ([0.0; 16], given.len());
        [4, 8, 16].contains(&len).then(|| {
            values[..len].copy_from_slice(given);
            Self { values, len }
        })
    }

    pub const fn of_16(values: [f32; 16]) -> Self {
        Self { values, len: 16 }
    }
}

impl Deref for Table {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        &self.values[..self.len]
    }
}

/// Gives each element a constant, spelt as its word in the language. Stored files hold these words,
/// so none may ever change.
macro_rules! elements {
    ($($word:ident = $element:expr,)+) => {
        #[allow(non_upper_case_globals)]
        impl Element {
            $(pub const $word: Self = $element;)+

            /// Each with its word, which a table's values follow.
            pub const NAMED: &[(&str, Self)] =
                &[$((stringify!($word), Self::$word),)+ (TABLE, Self::Table(Table::of_16([0.0; 16])))];
        }
    };
}

const TABLE: &str = "Table";

elements! {
    Int2 = Self::Int { bits: 2 },
    Int3 = Self::Int { bits: 3 },
    Int4 = Self::Int { bits: 4 },
    Int5 = Self::Int { bits: 5 },
    Int6 = Self::Int { bits: 6 },
    Int7 = Self::Int { bits: 7 },
    Int8 = Self::Int { bits: 8 },
    Int4Offset8 = Self::OffsetInt { bits: 4 },
    Uint2 = Self::Uint { bits: 2 },
    Uint3 = Self::Uint { bits: 3 },
    Uint4 = Self::Uint { bits: 4 },
    Uint5 = Self::Uint { bits: 5 },
    Uint6 = Self::Uint { bits: 6 },
    Uint7 = Self::Uint { bits: 7 },
    Uint8 = Self::Uint { bits: 8 },
    E2m1 = Self::Float(FloatType::E2M1),
    E2m3 = Self::Float(FloatType::E2M3),
    E3m2 = Self::Float(FloatType::E3M2),
    E4m3 = Self::Float(FloatType::E4M3),
    E5m2 = Self::Float(FloatType::E5M2),
    Bf16 = Self::Float(FloatType::BF16),
    F16 = Self::Float(FloatType::F16),
}

impl Element {
    /// The one that needs no cast.
    pub fn plain(precision: Precision) -> Self {
        Self::Float(FloatType::of(precision))
    }

    pub fn word(&self) -> &'static str {
        let own = self.with_offsets(None);
        Self::NAMED.iter().find(|named| named.1 == own).map_or(TABLE, |named| named.0)
    }

    /// The type of its offsets, if it has any.
    pub fn offsets(&self) -> Option<ScaleType> {
        if let Self::Affine { offset, .. } = *self { Some(offset) } else { None }
    }

    /// An unsigned integer with these offsets, or with zero points. Others stay as they are.
    pub fn with_offsets(self, offsets: Option<ScaleType>) -> Self {
        let (Self::Uint { bits } | Self::Affine { bits, .. }) = self else { return self };
        offsets.map_or(Self::Uint { bits }, |offset| Self::Affine { bits, offset })
    }

    pub fn bits(&self) -> usize {
        let bits = match *self {
            Self::Int { bits } | Self::OffsetInt { bits } | Self::Uint { bits } => bits,
            Self::Affine { bits, .. } => bits,
            Self::Float(float) => float.bits(),
            Self::Table(values) => values.len().ilog2(),
        };
        bits as usize
    }

    /// Whether each of its scales has a zero point beside it.
    pub fn has_zero_points(&self) -> bool {
        matches!(self, Self::Uint { .. })
    }

    pub fn dtype(&self) -> DType {
        match self {
            Self::Int { bits: 8 } => DType::I8,
            Self::Float(float) => float.dtype,
            _ => DType::U8,
        }
    }

    /// What a code means, before its zero point and before any rounding.
    pub fn value(&self, code: u16) -> f32 {
        match *self {
            Self::Int { bits } => ((code << (16 - bits)).cast_signed() >> (16 - bits)).into(),
            Self::OffsetInt { bits } => f32::from(code) - f32::from(1u16 << (bits - 1)),
            Self::Uint { .. } | Self::Affine { .. } => code.into(),
            Self::Float(float) => float.value(code.into()),
            Self::Table(ref values) => values[usize::from(code) % values.len()],
        }
    }

    /// What each code means, in order.
    pub fn values(&self) -> impl Iterator<Item = f32> {
        (0..=u16::MAX).take(1 << self.bits()).map(|code| self.value(code))
    }

    /// What each code means in a layer of this precision.
    pub fn values_in(&self, precision: Precision) -> Vec<f32> {
        self.values().map(|value| precision.round(value)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn integers_differ_in_the_code_of_zero() {
        for (element, meant) in [
            (Element::Int3, Vec::from_iter((0..4).chain(-4..0))),
            (Element::Int4, Vec::from_iter((0..8).chain(-8..0))),
            (Element::Int4Offset8, Vec::from_iter(-8..8)),
            (Element::Uint4, Vec::from_iter(0..16)),
            (Element::Int8, Vec::from_iter((0..128).chain(-128..0))),
        ] {
            assert!(
                element.values().eq(meant.into_iter().map(|it: i16| f32::from(it))),
                "{element}"
            );
        }
    }
}
