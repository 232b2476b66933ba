//! Quantizing activations to NVFP4, MXFP8 and MXFP4, and reading them back.

use nibble_moe_spec::{BlockFormat, FloatType};

use crate::loops::largest_magnitude;
use crate::quantize::grid::{Grid, Minifloat};

/// The nearest code, the even one in a tie. It saturates.
fn encode(float: FloatType, value: f32) -> u8 {
    Minifloat::of(float).nearest(value, 0.0).1 as u8
}

/// A format with its global scale.
#[derive(Debug, Clone, Copy)]
pub struct Rule {
    pub format: BlockFormat,
    /// NVFP4's G, the reciprocal of ModelOpt's input scale. The other formats ignore it.
    pub encode_scale: f32,
}

impl Rule {
    /// The scale of a block with this largest magnitude. It never falls as that grows, and is a
    /// NaN for a NaN or an infinity.
    pub(crate) fn scale_for(self, largest: f32) -> u8 {
        let element = self.format.element();
        let ideal = largest * (1.0 / element.value(element.largest));
        match self.format {
            BlockFormat::NvFp4 if !largest.is_finite() => 0x7f,
            BlockFormat::NvFp4 => encode(self.format.scale(), self.encode_scale * ideal),
            _ if !largest.is_finite() => 0xff,
            _ => ideal.to_bits().div_ceil(1 << 23) as u8,
        }
    }

    /// The code of a value in a block with this scale. It is monotonic in the value.
    fn code_for(self, value: f32, scale: u8) -> u8 {
        let factor = match (self.format, self.scale_value(scale)) {
            (_, scale) if scale.is_nan() => return 0,
            (BlockFormat::NvFp4, 0.0) => 0.0,
            (BlockFormat::NvFp4, scale) => 1.0 / (scale * (1.0 / self.encode_scale)),
            (_, scale) => 1.0 / scale,
        };
        encode(self.format.element(), value * factor)
    }

    fn scale_value(self, scale: u8) -> f32 {
        self.format.scale().value(scale.into())
    }

    /// A code times its block's scale. For NVFP4 that is still G times the value.
    fn value_of(self, code: u8, scale: u8) -> f32 {
        self.format.element().value(code.into()) * self.scale_value(scale)
    }

    /// What a value becomes in a block with this scale.
    pub(crate) fn round(self, value: f32, scale: u8) -> f32 {
        self.value_of(self.code_for(value, scale), scale)
    }

    /// Quantizes a row. Any codes and scales past its width become zero bits.
    pub fn encode_row(self, values: &[f32], codes: &mut [u8], scales: &mut [u8]) {
        let (size, bits) = (self.format.block(), self.format.element().bits() as usize);
        codes.fill(0);
        scales.fill(0);
        for (index, block) in values.chunks(size).enumerate() {
            scales[index] = self.scale_for(largest_magnitude(block));
            for (column, &value) in (index * size..).zip(block) {
                let bit = column * bits;
                codes[bit / 8] |= self.code_for(value, scales[index]) << (bit % 8);
            }
        }
    }

    /// Each code times its scale, for the first `width` values of a row.
    pub fn decode_row(self, codes: &[u8], scales: &[u8], width: usize) -> Vec<f32> {
        let (size, bits) = (self.format.block(), self.format.element().bits() as usize);
        let code = |bit: usize| codes[bit / 8] >> (bit % 8);
        (0..width).map(|at| self.value_of(code(at * bits), scales[at / size])).collect()
    }
}
