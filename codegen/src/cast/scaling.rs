//! The second step of a cast: how a scale is stored and applied.

use super::{Elements, FloatType, SCALE_SPREAD_LIMIT};
use crate::spec::{BlockScale, Precision, ScaleType};

/// The bits of an F16's mantissa that a BF16 lacks.
const SPLIT_BITS: u32 = FloatType::F16.mantissa_bits - FloatType::BF16.mantissa_bits;
/// The exponents of BF16 that share their top three bits.
const MINIFLOAT_BINADES: i32 = 32;
/// An F16 cut to a byte is zero below 2^-17, which must be 2^22 or more below the top.
const LEAST_TOP_FOR_F16_BYTES: i32 = 5;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Scaling {
    /// The format has no scales, so the lifted one is a constant.
    Constant,
    /// The precision holds the scale exactly, so one multiply rounds two weights.
    Packed(ScaleBits),
    /// An F16 is the sum of two BF16s, the lesser so short that its product is exact.
    Split,
    /// An FP32 is stored as two BF16s that round each element as it would; see `pack/paired_scale.cuh`.
    /// Where a main loop needs the FP32 too, that comes first.
    Paired { keeps_wide: bool },
    /// Stored and multiplied in FP32.
    Wide,
    /// As `Wide`, but each weight looks up its own scale.
    Indexed,
}

/// Which bits of a lifted 16-bit scale are stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum ScaleBits {
    /// Eight, from `lowest` up, of what the scale has beyond `fixed`. The sign goes into the codes.
    Byte { lowest: u32, fixed: u32 },
    /// All sixteen.
    Whole,
}

impl Scaling {
    /// The cheapest that is exact, and the exponent that it lifts a matrix's largest scale to.
    pub(super) fn of(
        scale: Option<BlockScale>,
        elements: Elements,
        precision: Precision,
    ) -> (Self, i32) {
        let target = FloatType::of(precision);
        let true_size = match elements {
            Elements::Table { .. } => 0,
            _ => elements.shortfalls(precision)[0].min(target.bias()),
        };
        let Some(scale) = scale else { return (Self::Constant, true_size) };
        // F16 has few binades, so products go as high as they can without rounding to infinity.
        let top = match precision {
            Precision::Bf16 => true_size,
            Precision::F16 => target.bias() - elements.bound_exponent(precision).max(0),
        };
        let takes_bytes = precision == Precision::Bf16 || top >= LEAST_TOP_FOR_F16_BYTES;
        let takes_signs = matches!(elements, Elements::Float(_));
        let below_the_sign = Self::Packed(ScaleBits::Byte { lowest: 7, fixed: 0 });
        let scaling = match (scale.of_type, precision) {
            _ if scale.act_order => Self::Indexed,
            (ScaleType::F32, Precision::Bf16) if can_pair(elements) => {
                Self::Paired { keeps_wide: false }
            }
            (ScaleType::F32, _) => Self::Wide,
            (ScaleType::F16, Precision::Bf16) => {
                let product_bits = elements.significant_bits(precision) + SPLIT_BITS;
                if product_bits <= target.mantissa_bits + 1 { Self::Split } else { Self::Wide }
            }
            (ScaleType::Ue8m0, _) if takes_bytes => below_the_sign,
            (ScaleType::E4m3, Precision::F16) if takes_bytes && takes_signs => below_the_sign,
            (ScaleType::E4m3, Precision::Bf16) if takes_signs => return minifloat(top),
            _ => Self::Packed(ScaleBits::Whole),
        };
        (scaling, top)
    }

    /// The same for scales with offsets. A sum may be twice as large as a product.
    pub(super) fn with_offsets(
        scale: BlockScale,
        offsets: ScaleType,
        elements: Elements,
        precision: Precision,
    ) -> (Self, i32) {
        let is_exact = [scale.of_type, offsets].map(ScaleType::dtype) == [precision.dtype(); 2];
        let top = Self::of(Some(scale), elements, precision).1 - 1;
        (if is_exact { Self::Packed(ScaleBits::Whole) } else { Self::Wide }, top)
    }

    /// The same for a matrix whose largest scale has this exponent.
    pub(super) fn lifted_to(self, top: i32) -> Self {
        match self {
            Self::Packed(ScaleBits::Byte { lowest, fixed: 1.. }) => {
                let fixed = FloatType::BF16.power_of_two(top + 1 - MINIFLOAT_BINADES);
                Self::Packed(ScaleBits::Byte { lowest, fixed })
            }
            other => other,
        }
    }

    pub fn bits_per_scale(self) -> u32 {
        match self {
            Self::Constant => 0,
            Self::Packed(ScaleBits::Byte { .. }) => 8,
            Self::Packed(ScaleBits::Whole) | Self::Split => 16,
            Self::Paired { keeps_wide: false } | Self::Wide | Self::Indexed => 32,
            Self::Paired { keeps_wide: true } => 64,
        }
    }
}

/// Whether these have at most 4 significant bits, and none is so small that its product with the last
/// bit of the smallest scale would vanish.
fn can_pair(elements: Elements) -> bool {
    let Elements::Float(float) = elements else { return false };
    let least = float.least_exponent() - SCALE_SPREAD_LIMIT - FloatType::F32.mantissa_bits as i32;
    float.significant_bits() <= 4 && least >= FloatType::BF16.least_exponent()
}

/// An E4M3 as a BF16, lifted far enough that all its values share their top three exponent bits.
fn minifloat(least_top: i32) -> (Scaling, i32) {
    let (scale, target) = (FloatType::E4M3, FloatType::BF16);
    let spread = scale.largest_exponent() - scale.least_exponent();
    let top = least_top + (spread - (least_top + target.bias()) % MINIFLOAT_BINADES).max(0);
    let lowest = target.mantissa_bits - scale.mantissa_bits;
    let fixed = target.power_of_two(top) >> (lowest + 8) << (lowest + 8);
    (Scaling::Packed(ScaleBits::Byte { lowest, fixed }), top)
}
