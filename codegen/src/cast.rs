//! How a format is stored once packed, so that a few instructions turn it into BF16.
//!
//! Masking a code out of a word gives a tiny BF16: the element times 2^-126 or less. Its scale is
//! therefore stored *lifted*, by the power of two that takes the matrix's largest scale to the top
//! of BF16's range. One multiply gives a weight of ordinary size, rounded as `element × scale`
//! would be, and the lift is undone on the FP32 sum.

use crate::spec::{Element, Format, Precision, ScaleType};

/// A block with weights may have a scale this many binades below its matrix's largest…
pub(crate) const SCALE_SPREAD_LIMIT: i32 = 100;
/// …or any scale below two to this power, which may then lose precision or become zero.
pub(crate) const NEGLIGIBLE_SCALE_EXPONENT: i32 = -60;

/// How a word of eight codes becomes four BF16 pairs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Codes {
    /// The bits are permuted offline, so that shifts and a multiply move them into place.
    E2m1,
    /// Offset-8 nibbles, which are subnormal BF16s as they lie.
    Int4,
}

/// Which bits of a lifted BF16 scale are stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Scales {
    /// The exponent byte of a power of two.
    Exponent,
    /// Five exponent bits and three of the mantissa; an E4M3 lifted by 2^119 varies in no others.
    Minifloat,
    /// All sixteen.
    Whole,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Cast {
    pub codes: Codes,
    pub scales: Scales,
    /// Slices of 16 columns that share a stored scale: 1, 2 or 4.
    pub slices_per_scale: u32,
}

/// What a cast asks of memory and of registers, which is all that schedules know of it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Footprint {
    /// The codes of 16 rows and 64 columns: a multiple of 512.
    pub strip_code_bytes: u32,
    /// Their scales: a multiple of 16, or none.
    pub strip_scale_bytes: u32,
    /// What a lane holds of those, until they are cast.
    pub fragment_registers: u32,
    /// What the cast itself needs besides, beyond what a shift and a multiply do.
    pub working_registers: u32,
}

impl Footprint {
    /// No format needs less of anything.
    pub const LEAST: Self = Self {
        strip_code_bytes: 512,
        strip_scale_bytes: 0,
        fragment_registers: 4,
        working_registers: 0,
    };
}

impl Cast {
    pub fn footprint(self) -> Footprint {
        Footprint {
            strip_scale_bytes: 32 * self.scale_words(),
            fragment_registers: 6,
            ..Footprint::LEAST
        }
    }

    pub fn of(format: Format, _: Precision) -> Self {
        let (codes, scales) = match (format.element, format.transitional_scale()) {
            (Element::E2m1, ScaleType::Ue8m0) => (Codes::E2m1, Scales::Exponent),
            (Element::E2m1, ScaleType::E4m3) => (Codes::E2m1, Scales::Minifloat),
            (Element::E2m1, ScaleType::Bf16) => (Codes::E2m1, Scales::Whole),
            (Element::Int4 | Element::Int4Offset8, _) => (Codes::Int4, Scales::Whole),
            _ => unreachable!("the parser does not accept it"),
        };
        // A lane loads at least one word of scales per unit, so longer blocks repeat theirs.
        let most_slices = 4 / scales.pairs_per_word();
        let slices_per_scale =
            (1 << (format.transitional_block() / 16).trailing_zeros().min(2)).min(most_slices);
        Self { codes, scales, slices_per_scale }
    }

    /// Words of scales that a pair of rows has in each unit of 64 columns.
    pub fn scale_words(self) -> u32 {
        4 / self.slices_per_scale / self.scales.pairs_per_word()
    }
}

impl Scales {
    /// A pair is the scales of rows g and g + 8.
    pub fn pairs_per_word(self) -> u32 {
        if self == Self::Whole { 1 } else { 2 }
    }

    /// The bits of a pair that are stored, and the bits that are always set.
    pub fn stored_and_fixed_bits(self) -> (u32, u32) {
        match self {
            Self::Exponent => (0x7F80_7F80, 0),
            Self::Minifloat => (0x0FF0_0FF0, 0x7000_7000),
            Self::Whole => (u32::MAX, 0),
        }
    }
}

impl Codes {
    /// For each of the four registers, and its low and high half, the bits of the packed word that
    /// hold a code, from the code's lowest bit up.
    pub fn bit_places(self) -> [[[u32; 4]; 2]; 4] {
        match self {
            Self::E2m1 => [
                [[6, 7, 8, 15], [22, 23, 24, 31]],
                [[3, 4, 5, 12], [19, 20, 21, 28]],
                [[0, 1, 2, 9], [16, 17, 18, 25]],
                [[29, 30, 26, 27], [13, 14, 10, 11]],
            ],
            Self::Int4 => {
                [0, 4, 8, 12].map(|at| [at, at + 16].map(|at| [0, 1, 2, 3].map(|i| at + i)))
            }
        }
    }

    /// Minus the power of two by which a masked code of row g, or of row g + 8, is too small.
    pub fn exponents(self) -> [i32; 2] {
        match self {
            Self::E2m1 => [126, 126],
            Self::Int4 => [133, 129],
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_bit_of_a_packed_word_holds_one_bit_of_one_code() {
        for codes in [Codes::E2m1, Codes::Int4] {
            let mut places = codes.bit_places().as_flattened().as_flattened().to_vec();
            places.sort_unstable();
            assert_eq!(places, (0..32).collect::<Vec<_>>(), "{codes:?}");
        }
    }

    #[test]
    fn the_common_formats_pack_no_more_scale_bytes_than_they_came_with() {
        for (element, scale, block) in [
            (Element::E2m1, ScaleType::Ue8m0, 32),
            (Element::E2m1, ScaleType::E4m3, 16),
            (Element::Int4, ScaleType::Bf16, 32),
        ] {
            let per = crate::spec::Span::Columns(block);
            let scales = Some(crate::spec::BlockScale { of_type: scale, per, act_order: false });
            let cast = Cast::of(Format { element, scale: scales, global: None }, Precision::Bf16);
            assert_eq!(cast.scale_words() as usize * 4, 2 * 64 / block * scale.dtype().size());
        }
    }
}
