//! Quantized activations: what the two products read, and what crosses between ranks.

use std::str::FromStr;

use crate::{DType, Error, FloatType, words};

words! {
    /// A format of activations, in blocks along each row that share a one-byte scale.
    #[non_exhaustive]
    pub enum BlockFormat {
        /// E2M1 with an E4M3 scale per 16, under one FP32 scale.
        NvFp4,
        /// E4M3 with a power of two per 32.
        MxFp8,
        /// E2M1 with a power of two per 32.
        MxFp4,
    }
}

impl BlockFormat {
    /// What a code means. Not public API.
    #[doc(hidden)]
    #[inline]
    pub fn element(self) -> FloatType {
        if self == Self::MxFp8 { FloatType::E4M3 } else { FloatType::E2M1 }
    }

    /// What a scale means. Not public API.
    #[doc(hidden)]
    #[inline]
    pub fn scale(self) -> FloatType {
        if self == Self::NvFp4 { FloatType::E4M3 } else { FloatType::UE8M0 }
    }

    /// The values that share a scale.
    pub fn block(self) -> usize {
        if self == Self::NvFp4 { 16 } else { 32 }
    }

    /// The bytes that the codes of a row take.
    pub fn code_bytes(self, width: usize) -> usize {
        width.div_ceil(8 / self.element().bits() as usize)
    }

    /// The scales of a row, whose last block may be partial.
    pub fn scales(self, width: usize) -> usize {
        width.div_ceil(self.block())
    }

    /// The type of a tensor of codes. Plain `U8` will also do.
    pub fn code_dtype(self) -> DType {
        self.element().dtype
    }

    /// The type of a tensor of scales. Plain `U8` will also do.
    pub fn scale_dtype(self) -> DType {
        self.scale().dtype
    }
}

/// Where the block scales of quantized activations lie. The names are the language's layouts.
// In the order of `ScaleLayout` in `quantize/block_format.cuh`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ScaleLayout {
    /// A row per token.
    #[default]
    Linear,
    /// Tiles of 128 tokens by 4 scales.
    Swizzled128x4,
    /// Tiles of 8 tokens by 4 scales.
    Swizzled8x4,
}

impl ScaleLayout {
    /// The shape of a tensor with so many scales for each token, padding included.
    pub fn shape(self, tokens: usize, scales: usize) -> [usize; 2] {
        let [rows, columns] = match self {
            Self::Linear => [1, 1],
            Self::Swizzled128x4 => [128, 4],
            Self::Swizzled8x4 => [8, 4],
        };
        [tokens.next_multiple_of(rows), scales.next_multiple_of(columns)]
    }

    /// Where a token's scale lies in a dense tensor of that shape, with so many scales for each
    /// token. Not public API.
    #[doc(hidden)]
    pub fn offset(self, token: usize, scale: usize, scales: usize) -> usize {
        let ([_, padded], tile, within) = (self.shape(0, scales), scale / 4, scale % 4);
        match self {
            Self::Linear => token * padded + scale,
            Self::Swizzled128x4 => {
                token / 128 * 128 * padded
                    + tile * 512
                    + token % 32 * 16
                    + token / 32 % 4 * 4
                    + within
            }
            Self::Swizzled8x4 => token / 8 * 8 * padded + tile * 32 + token % 8 * 4 + within,
        }
    }
}

words! {
    /// What a host may ask the routed experts' activations to be. As text it is `bf16`, `fp8`,
    /// `mxfp8` or `nvfp4`.
    ///
    /// A layer rounds its input, and its 16-bit intermediate, as a `Quantizer` does. A product reads
    /// code times scale in the layer's precision, so in F16, MXFP8 takes 63,488 and more to infinity.
    /// NVFP4's `1/G` applies to the FP32 sum, and its input scales must be 1e-15 to 1e15.
    #[derive(Default)]
    #[non_exhaustive]
    pub enum Activations {
        /// The layer's own 16-bit type, which is BF16 unless it is declared `as F16`.
        #[default]
        Bf16 = "bf16",
        /// [`BlockFormat::MxFp8`].
        MxFp8 = "mxfp8",
        /// [`BlockFormat::NvFp4`], which needs calibrated input scales.
        NvFp4 = "nvfp4",
        /// E4M3, with the scales that the weights were made for: a checkpoint's calibrated ones, those
        /// of MXFP8, one for every 128 values beside scales for blocks, or else one for each row.
        Fp8 = "fp8",
    }
}

impl FromStr for Activations {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        Self::named(&text.to_ascii_lowercase()).ok_or_else(|| {
            Error::usage(format!("unsupported activations {text:?}; use bf16, fp8, mxfp8 or nvfp4"))
        })
    }
}
