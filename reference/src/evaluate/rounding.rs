//! What a product reads in place of each of its inputs, where those are quantized.

use nibble_moe_spec::{ActivationFormat, FloatType, Fp8Span, Precision};

use crate::{
    block_format::Rule,
    quantize::grid::{Grid, Minifloat},
};

const LARGEST_E4M3: f32 = 448.0;

/// A format of activations, for values of one precision.
#[derive(Debug, Clone, Copy)]
pub struct Rounding {
    pub format: ActivationFormat,
    pub precision: Precision,
    /// G, the reciprocal of a calibrated input scale.
    pub encode_scale: f32,
}

impl Rounding {
    /// The place of a block's scale among all that it can have. It never falls as the block's largest
    /// magnitude grows.
    pub(crate) fn rank_for(self, largest: f32) -> u16 {
        match self.format {
            ActivationFormat::Blocks(format) => {
                Rule { format, encode_scale: self.encode_scale }.scale_for(largest).into()
            }
            _ if !largest.is_finite() => self.precision.encode(f32::NAN),
            ActivationFormat::STATIC_FP8 => 0,
            ActivationFormat::Fp8(_) => self.precision.encode(largest),
        }
    }

    /// A value's code times the scale of this rank. Under a calibrated scale that is still G times the
    /// value. It is monotonic in the value.
    pub(crate) fn round(self, value: f32, rank: u16) -> f32 {
        let span = match self.format {
            ActivationFormat::Blocks(format) => {
                return Rule { format, encode_scale: self.encode_scale }.round(value, rank as u8);
            }
            ActivationFormat::Fp8(span) => span,
        };
        match FloatType::of(self.precision).value(rank.into()) {
            largest if largest.is_nan() => f32::NAN,
            _ if span == Fp8Span::Layer => nearest_e4m3(value * self.encode_scale),
            largest => nearest_e4m3(value / fp8_scale(largest)) * fp8_scale(largest),
        }
    }
}

/// The scale of FP8 values with this largest magnitude.
pub(crate) fn fp8_scale(largest: f32) -> f32 {
    largest.max(Fp8Span::LEAST_LARGEST) / LARGEST_E4M3
}

/// It saturates.
pub(crate) fn nearest_e4m3(value: f32) -> f32 {
    Minifloat::of(FloatType::E4M3).nearest(value, 0.0).0
}
