//! Which weights can meet FP8 activations on FP8 tensor cores, and how they become E4M3.

use crate::{
    ActivationFormat, Definition, Element, FloatType, Format, Fp8Span, Precision, ScaleType,
};

/// What a card multiplies FP8 activations by, if it can.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fp8Weights {
    /// E4M3 codes, with a scale for each sum of 128 products. Where powers of two scale shorter
    /// blocks, as in MXFP8, 128 columns take the largest of those whose block is not all zeros, and
    /// the other blocks' codes are rounded to that, on every device.
    Codes,
    /// MXFP4's, which E4M3 holds exactly if each row's scales lie close together.
    Lifted,
    /// Each weight rounded to E4M3, on every device. The unit of its code is the power of two that
    /// gives its matrix's largest scale the exponent [`Format::rounded_scale_exponent`]. In that unit
    /// the scale, and then the weight, are first rounded to 8 bits or a multiple of 2^-13, with ties
    /// to even. The last rounding takes ties away from zero.
    Rounded,
}

impl Definition {
    /// Without any, quantized activations are multiplied in 16 bits.
    pub fn fp8_weights(&self) -> Option<Fp8Weights> {
        let all = |suits: fn(&Format) -> bool| {
            let mut formats = self.gemms().iter().map(|&gemm| self.matrix(gemm).format);
            formats.all(|format| !format.has_group_index() && suits(&format))
        };
        let is_bf16 = self.precision == Precision::Bf16;
        let (is_mxfp8, by_rows) = match self.activations()?.format {
            ActivationFormat::MXFP8 if is_bf16 => (true, false),
            ActivationFormat::Fp8(span) => (false, span == Fp8Span::Row),
            ActivationFormat::Blocks(_) => return None,
        };
        if all(|it| it.element == Element::E4m3 && (it.spans_groups() || it.has_powers_of_two())) {
            Some(Fp8Weights::Codes)
        } else if !self.is_routed() {
            None
        } else if (is_mxfp8 || by_rows) && is_bf16 && all(Format::is_mxfp4) {
            Some(Fp8Weights::Lifted)
        } else {
            (by_rows && all(Format::gains_by_rounding)).then_some(Fp8Weights::Rounded)
        }
    }

    /// Whether these are its [`Self::fp8_weights`].
    pub fn has(&self, weights: Fp8Weights) -> bool {
        self.fp8_weights() == Some(weights)
    }
}

impl Format {
    /// Whether no group of 128 columns has two scales.
    pub fn spans_groups(&self) -> bool {
        self.scale.is_none_or(|it| it.per.extent(Fp8Span::GROUP)[1].is_multiple_of(Fp8Span::GROUP))
    }

    /// The greatest under which no weight can pass E4M3's 448.
    pub fn rounded_scale_exponent(&self) -> i32 {
        let largest = self.element.values().map(f32::abs).fold(0.0, f32::max);
        let top = FloatType::E4M3.value(FloatType::E4M3.largest);
        (top / largest).log2().floor() as i32 - 1
    }

    fn has_powers_of_two(&self) -> bool {
        self.scale.is_some_and(|it| it.of_type == ScaleType::Ue8m0)
    }

    fn is_mxfp4(&self) -> bool {
        let has_blocks = self.block_columns().is_some_and(|columns| columns % 32 == 0);
        self.element == Element::E2m1 && has_blocks && self.has_powers_of_two()
    }

    /// Wider elements would lose more than their own error, a table's cast is too slow, and offsets
    /// can take a weight to any size.
    fn gains_by_rounding(&self) -> bool {
        let is_plain = !matches!(self.element, Element::Table(_) | Element::Affine { .. });
        self.element.bits() <= 4 && is_plain && self.scale.is_some()
    }
}
