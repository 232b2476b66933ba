//! How a format is stored once packed, so that a few instructions turn it into 16-bit weights.
//!
//! A cast has two steps. The first moves codes into pairs of exact elements, which may come out too
//! small by a power of two: their *shortfall*. The second applies the scale, which is stored
//! *lifted*, by the power of two that gives the matrix's largest scale the cast's top exponent. The
//! product is of ordinary size and is rounded as `element × scale` would be. The shortfall and the
//! lift are undone on the FP32 sum.

mod elements;
mod growth;
mod moves;
mod scaling;
#[cfg(test)]
mod tests;

pub(crate) use elements::Elements;
pub(crate) use moves::{Gather, Move};
pub(crate) use scaling::{ScaleBits, Scaling};

pub(crate) use crate::spec::FloatType;
use crate::spec::{BlockScale, Definition, Format, Fp8Weights, Gemm, Precision, ScaleType, Span};

/// In BF16, a block with weights may have a scale this many binades below its matrix's largest…
pub(crate) const SCALE_SPREAD_LIMIT: i32 = 100;
/// …or any scale below two to this power, which may then lose precision or become zero.
pub(crate) const NEGLIGIBLE_SCALE_EXPONENT: i32 = -60;

/// It gives a BF16 the exponent field of its E4M3.
const SHORTFALL_AHEAD_OF_ROUNDING: i32 = 120;

/// The columns of one MMA.
const SLICE_COLUMNS: usize = 16;
const SLICES_PER_UNIT: u32 = 4;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Cast {
    pub precision: Precision,
    pub elements: Elements,
    pub scaling: Scaling,
    /// The exponent of a matrix's largest scale, once lifted.
    pub top_exponent: i32,
    /// Slices of 16 columns that share a stored scale: 1, 2 or 4.
    pub slices_per_scale: u32,
    /// Whether each scale has an offset, which is lifted and stored as it is.
    pub has_offsets: bool,
    /// Whether a strip's eight pairs of rows share one copy of their scale words.
    pub rows_share_scales: bool,
    /// What a main loop in FP8 makes of the same bytes. Unless it rounds the results of this cast,
    /// the codes lie as it needs them, at some cost to this cast.
    pub fp8: Option<Fp8Weights>,
}

/// What a cast asks of memory and of registers, which is all that schedules know of it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Footprint {
    /// The codes of 16 rows and 64 columns: a multiple of 128.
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
    pub const LEAST: Self = Self::of_bits(2);
    /// What the default tiles were chosen for.
    pub const FOUR_BITS: Self = Self::of_bits(4);

    const fn of_bits(bits: u32) -> Self {
        Self {
            strip_code_bytes: 128 * bits,
            strip_scale_bytes: 0,
            fragment_registers: bits,
            working_registers: 0,
        }
    }
}

impl Cast {
    pub fn of(format: Format, precision: Precision) -> Self {
        let elements = Elements::of(format.element, precision);
        let (scaling, top_exponent) = match format.scale.zip(format.element.offsets()) {
            Some((scale, offsets)) => Scaling::with_offsets(scale, offsets, elements, precision),
            None => Scaling::of(format.scale, elements, precision),
        };
        let span = format.scale.map_or(Span::Row, |scale| scale.per);
        let span_slices = span.extent(SLICES_PER_UNIT as usize * SLICE_COLUMNS)[1] / SLICE_COLUMNS;
        // A lane loads at least one word of scales per unit, so longer blocks repeat theirs.
        let most_slices = if scaling.bits_per_scale() == 8 { 2 } else { SLICES_PER_UNIT };
        Self {
            precision,
            elements,
            scaling,
            top_exponent,
            slices_per_scale: 1 << span_slices.trailing_zeros().min(most_slices.ilog2()),
            has_offsets: format.element.offsets().is_some(),
            rows_share_scales: matches!(span, Span::Tile(..)) || scaling == Scaling::Indexed,
            fp8: None,
        }
    }

    pub fn in_layer(definition: &Definition, gemm: Gemm) -> Self {
        let (format, fp8) = (definition.matrix(gemm).format, definition.fp8_weights());
        let cast = Self { fp8, ..Self::of(format, definition.precision) };
        match fp8 {
            Some(Fp8Weights::Codes) => cast.with_plain_scales(),
            Some(Fp8Weights::Rounded) => Self::ahead_of_rounding(format),
            Some(Fp8Weights::Lifted) | None => cast,
        }
    }

    /// The FP8 loop reads a scale as a BF16 or an FP32. Only those that rows share have room for a pair too.
    fn with_plain_scales(self) -> Self {
        let scaling = match self.scaling {
            Scaling::Constant => Scaling::Constant,
            Scaling::Packed(_) if self.precision == Precision::Bf16 => {
                Scaling::Packed(ScaleBits::Whole)
            }
            Scaling::Paired { .. } if self.rows_share_scales => {
                Scaling::Paired { keeps_wide: true }
            }
            _ => Scaling::Wide,
        };
        Self { scaling, slices_per_scale: SLICES_PER_UNIT, ..self }
    }

    /// To BF16 whatever the layer's precision, and as small as `cast/rounded.cuh` needs the weights.
    fn ahead_of_rounding(mut format: Format) -> Self {
        if let Some(BlockScale { of_type: wide @ (ScaleType::F16 | ScaleType::F32), .. }) =
            &mut format.scale
        {
            *wide = ScaleType::Bf16;
        }
        let cast = Self::of(format, Precision::Bf16);
        let top_exponent =
            format.rounded_scale_exponent() + cast.shortfalls()[0] - SHORTFALL_AHEAD_OF_ROUNDING;
        let scaling = cast.scaling.lifted_to(top_exponent);
        Self { fp8: Some(Fp8Weights::Rounded), scaling, top_exponent, ..cast }
    }

    /// The power of two that a product is too small by, besides its lift, when it is multiplied.
    pub fn final_shortfall(self) -> i32 {
        let is_undone = self.fp8 == Some(Fp8Weights::Rounded);
        self.shortfalls()[0] - if is_undone { SHORTFALL_AHEAD_OF_ROUNDING } else { 0 }
    }

    pub fn footprint(self) -> Footprint {
        let (code_words, words) = (self.elements.bits(), self.scale_words());
        let copies = if self.rows_share_scales { 1 } else { 8 };
        let for_elements = match self.elements {
            Elements::Table { .. } => 8,
            Elements::Integer { zero: None, .. } => 4,
            Elements::Integer { .. } if !self.fuses_offset() => 2,
            _ => 0,
        };
        let for_scaling = match self.scaling {
            Scaling::Constant | Scaling::Packed(_) => 0,
            Scaling::Split | Scaling::Paired { .. } | Scaling::Wide => 8,
            Scaling::Indexed => 32,
        };
        Footprint {
            strip_code_bytes: Footprint::of_bits(code_words).strip_code_bytes,
            strip_scale_bytes: (copies * 4 * words).next_multiple_of(16),
            // What is worked out from a lone word of scales is held beside it.
            fragment_registers: code_words + words + u32::from(words == 1),
            working_registers: for_elements + for_scaling,
        }
    }

    /// The words that a pair of rows has in each unit of 64 columns, besides its codes.
    pub fn scale_words(self) -> u32 {
        match self.scaling {
            Scaling::Indexed => 4,
            _ if self.has_offsets => 2 * self.words_of_scales(),
            _ if self.has_zero_points() => {
                self.words_of_scales() + SLICES_PER_UNIT.div_ceil(self.slices_per_zero_point_word())
            }
            _ => self.words_of_scales(),
        }
    }

    /// Zero points or offsets follow these.
    pub fn words_of_scales(self) -> u32 {
        SLICES_PER_UNIT / self.slices_per_scale * 2 * self.scaling.bits_per_scale() / 32
    }

    /// A word holds four pairs of zero points of up to 4 bits, or two wider ones.
    pub fn slices_per_zero_point_word(self) -> u32 {
        self.slices_per_scale * if self.elements.bits() <= 4 { 4 } else { 2 }
    }

    /// Where a unit's paired scales start.
    pub fn first_paired_word(self) -> u32 {
        if self.scaling == (Scaling::Paired { keeps_wide: true }) { 2 } else { 0 }
    }

    pub fn has_zero_points(self) -> bool {
        matches!(self.elements, Elements::Integer { zero: None, .. })
    }

    /// Whether one FMA both scales an integer and takes off its offset. The offset must be a power
    /// of two, for its product with the scale to be exact.
    pub fn fuses_offset(self) -> bool {
        matches!(self.elements, Elements::Integer { zero: Some(1..), .. })
            && matches!(self.scaling, Scaling::Constant | Scaling::Packed(_))
            && self.precision == Precision::Bf16
    }

    /// The powers of two by which the elements of row g and of row g + 8 come out too small.
    pub fn shortfalls(self) -> [i32; 2] {
        self.elements.shortfalls(self.precision)
    }

    /// The exponents that the matrix's largest scale has when it multiplies row g and row g + 8.
    pub fn applied_exponents(self) -> [i32; 2] {
        let shortfalls = self.shortfalls();
        shortfalls.map(|shortfall| self.top_exponent + shortfall - shortfalls[0])
    }

    /// The exponents that it is stored with.
    pub fn stored_exponents(self) -> [i32; 2] {
        match self.scaling {
            Scaling::Split => [FloatType::F16.bias(); 2],
            _ => self.applied_exponents(),
        }
    }

    /// The power of two that takes a stored scale, or 1 if there is none, to what multiplies the sum of
    /// a row's codes as they are.
    pub fn exponent_for_codes(self) -> i32 {
        let lift = if self.scaling == Scaling::Constant { self.top_exponent } else { 0 };
        lift - self.shortfalls()[0]
    }
}
