//! How a product's input is quantized, and which way a host's choice of activations stands for.

use std::ops::RangeInclusive;

use crate::{Activations, BlockFormat, Element, Format, ScaleType, Span, words};

words! {
    /// The E4M3 values that share an FP32 scale. Unless it is calibrated, that is their largest
    /// magnitude, or at least [`Self::LEAST_LARGEST`], over 448; and a code is the nearest to a
    /// value over it.
    pub enum Fp8Span {
        /// [`Self::GROUP`] consecutive values of a row, whose last group may be short.
        Group = "128",
        Row,
        /// All that a product reads. Its scale is the `input_scale` tensor, and a code is the
        /// nearest to a value times the reciprocal of that.
        Layer,
    }
}

impl Fp8Span {
    pub const GROUP: usize = 128;
    pub const LEAST_LARGEST: f32 = 1e-10;
}

/// What a product's input is rounded to.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ActivationFormat {
    /// Not `MxFp4`.
    Blocks(BlockFormat),
    Fp8(Fp8Span),
}

impl ActivationFormat {
    pub const MXFP8: Self = Self::Blocks(BlockFormat::MxFp8);
    pub const NVFP4: Self = Self::Blocks(BlockFormat::NvFp4);
    pub const STATIC_FP8: Self = Self::Fp8(Fp8Span::Layer);

    pub fn blocks(self) -> Option<BlockFormat> {
        if let Self::Blocks(format) = self { Some(format) } else { None }
    }

    /// The consecutive values whose largest decides their codes, in a row this wide.
    pub fn extent(self, width: usize) -> usize {
        match self {
            Self::Blocks(format) => format.block(),
            Self::Fp8(Fp8Span::Group) => Fp8Span::GROUP,
            Self::Fp8(Fp8Span::Row) => width,
            Self::Fp8(Fp8Span::Layer) => 1,
        }
    }

    /// Whether it needs a calibrated `input_scale`.
    pub fn is_calibrated(self) -> bool {
        matches!(self, Self::NVFP4 | Self::STATIC_FP8)
    }

    pub fn mode(self) -> Activations {
        match self {
            Self::NVFP4 => Activations::NvFp4,
            Self::Blocks(_) => Activations::MxFp8,
            Self::Fp8(_) => Activations::Fp8,
        }
    }
}

/// How the input of each product is quantized, once it is rounded to the layer's precision. A
/// product reads each code times its scale, rounded to that precision, and a calibrated input
/// scale applies to the FP32 sum.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Quantization {
    pub format: ActivationFormat,
    /// Whether each expert has input scales of its own. Only for `NvFp4` in routed experts.
    pub per_expert: bool,
    /// Whether tiled GEMMs use the block-scaled MMA where there is one. Only for `NvFp4`, and if
    /// both matrices [are NVFP4](crate::Format::is_nvfp4).
    pub block_scaled: bool,
}

impl Quantization {
    /// The values that an input scale may have, in either convention. Within them no factor of the
    /// quantizer leaves FP32's range.
    pub const INPUT_SCALES: RangeInclusive<f32> = 1e-15..=1e15;

    /// With the defaults of the language.
    pub fn of(format: ActivationFormat) -> Self {
        Self { format, per_expert: false, block_scaled: false }
    }
}

impl Activations {
    /// What they are quantized to beside these weights, if they are. Not public API.
    #[doc(hidden)]
    pub fn format(self, weights: Format, has_input_scales: bool) -> Option<ActivationFormat> {
        let is_fp8 = weights.element == Element::E4m3;
        let scale = weights.scale.filter(|_| is_fp8);
        match (self, scale.map(|it| (it.of_type, it.per))) {
            (Self::Bf16, _) => None,
            (Self::NvFp4, _) => Some(ActivationFormat::NVFP4),
            (Self::MxFp8, _) | (_, Some((ScaleType::Ue8m0, Span::Columns(32)))) => {
                Some(ActivationFormat::MXFP8)
            }
            // Those of other weights are for another range.
            _ if is_fp8 && has_input_scales => Some(ActivationFormat::STATIC_FP8),
            (_, Some((_, Span::Columns(_) | Span::Tile(..)))) => {
                Some(ActivationFormat::Fp8(Fp8Span::Group))
            }
            _ => Some(ActivationFormat::Fp8(Fp8Span::Row)),
        }
    }

    /// Whether asking for these applies to a linear or a shared expert with such weights. Not public API.
    #[doc(hidden)]
    pub fn reaches_dense(self, weights: Format) -> bool {
        self == Self::Bf16 || (self == Self::Fp8 && weights.element == Element::E4m3)
    }
}
