//! How a format's scales and zero points follow from the weights.

use half::{bf16, f16};
use nibble_moe_spec::{Element, FloatType, Format, ScaleType};

use super::grid::{Brain, Grid, Minifloat};

/// How far past its largest value a format may be asked to go: half of E4M3's last step.
const SATURATION: f32 = 1.0 + 1.0 / 28.0;

#[derive(Clone, Copy)]
pub(super) struct Rule {
    pub(super) format: Format,
    /// The least element and the greatest.
    pub(super) range: (f32, f32),
}

/// The least and the greatest of some weights and zero.
#[derive(Clone, Copy)]
pub(super) struct Extent {
    pub(super) low: f32,
    pub(super) high: f32,
}

impl Extent {
    pub(super) const EMPTY: Self = Self { low: -0.0, high: 0.0 };

    pub(super) fn with(self, other: Self) -> Self {
        Self::of(&[self.low, self.high, other.low, other.high])
    }

    /// It compares bits, which vectorises and lets no NaN or infinity be lost.
    #[inline(always)]
    pub(super) fn of(weights: &[f32]) -> Self {
        let (mut low, mut high) = (Self::EMPTY.low.to_bits(), 0);
        for weight in weights {
            low = low.max(weight.to_bits());
            high = high.max(weight.to_bits() as i32);
        }
        Self { low: f32::from_bits(low), high: f32::from_bits(high as u32) }
    }

    pub(super) fn is_finite(self) -> bool {
        self.low.is_finite() && self.high.is_finite()
    }

    pub(super) fn negated(self) -> Self {
        Self { low: -self.high, high: -self.low }
    }

    pub(super) fn largest(self) -> f32 {
        self.high.max(-self.low)
    }
}

/// What the weights of a block share.
#[derive(Clone, Copy)]
pub(super) struct Block {
    pub(super) scale: f32,
    pub(super) scale_bits: u32,
    /// Or where the format has offsets, the offset, before the global scale.
    pub(super) zero_point: f32,
    /// What its weights are multiplied by, in place of a division by their scales.
    pub(super) reciprocal: Option<f32>,
}

impl Rule {
    pub(super) fn has_zero_points(&self) -> bool {
        self.format.element.has_zero_points()
    }

    pub(super) fn has_offsets(&self) -> bool {
        self.format.element.offsets().is_some()
    }

    /// What is taken from a weight before it is divided by its scales, and the code of zero.
    #[inline(always)]
    pub(super) fn shift_and_zero(&self, zero_point: f32, global: f32) -> (f32, f32) {
        if self.has_offsets() { (zero_point * global, 0.0) } else { (0.0, zero_point) }
    }

    /// The nearest offset, and its bits.
    #[inline(always)]
    pub(super) fn offset(&self, wanted: f32) -> (f32, u32) {
        let (value, code) = match self.format.element.offsets() {
            Some(ScaleType::Bf16) => Brain.nearest(wanted, 0.0),
            Some(ScaleType::F16) => Minifloat::F16.nearest(wanted, 0.0),
            _ => return (wanted, wanted.to_bits()),
        };
        (value, code.into())
    }

    pub(super) fn scale_type(&self) -> Option<ScaleType> {
        self.format.scale.map(|scale| scale.of_type)
    }

    /// The size of a scale, and 0 if there are none.
    pub(super) fn scale_bytes(&self) -> usize {
        self.scale_type().map_or(0, |of_type| of_type.dtype().size())
    }

    /// The largest scale, in a type of one byte that saturates there. Others overflow to a value that
    /// is not finite.
    #[inline(always)]
    fn saturation(&self) -> Option<f32> {
        let float = self.scale_type()?.float();
        (float.bits() == 8 && float != FloatType::UE8M0).then(|| float.value(float.largest))
    }

    /// The nearest that there is.
    #[inline(always)]
    pub(super) fn zero_point(&self, wanted: f32) -> f32 {
        wanted.round_ties_even().max(0.0).min(self.range.1)
    }

    /// The multiplier that takes the largest block scale to its [`Self::saturation`], or else to 1.
    pub(super) fn global_scale(&self, whole: Extent) -> f32 {
        if self.format.global.is_none() || self.format.element.bits() == 16 {
            return 1.0;
        }
        let top = self.saturation().unwrap_or(1.0);
        let (reach, element) = self.fit(whole);
        if reach == 0.0 { 1.0 } else { (reach / (element * top)).max(f32::MIN_POSITIVE) }
    }

    /// A weight and the element that it is to become, whose ratio is the least scale that holds all.
    #[inline(always)]
    pub(super) fn fit(&self, extent: Extent) -> (f32, f32) {
        let (Extent { low, high }, (least, greatest)) = (extent, self.range);
        if self.has_zero_points() || self.has_offsets() {
            (high - low, greatest)
        } else if least < 0.0 && greatest > 0.0 {
            ((high * (-least / greatest)).max(-low), -least)
        } else {
            (extent.largest(), greatest.max(-least).max(f32::MIN_POSITIVE))
        }
    }

    /// `None` if no scale is large enough.
    #[inline(always)]
    pub(super) fn block(&self, extent: Extent, global: f32) -> Option<Block> {
        let (reach, element) = self.fit(extent);
        let ideal = match self.scale_type() {
            Some(ScaleType::Ue8m0) => reach * (1.0 / (element * global)),
            _ if reach == 0.0 => 1.0,
            _ => reach / (element * global),
        };
        let (scale, scale_bits) = self.round_scale(ideal);
        if !scale.is_finite() || (ideal > scale * SATURATION && self.is_largest(scale)) {
            return None;
        }
        let reciprocal = self.is_mxint4().then(|| 1.0 / ideal.max(f32::MIN_POSITIVE));
        let zero_point = match self.has_zero_points() {
            true => self.zero_point(-extent.low / (scale * global)),
            false if self.has_offsets() => self.offset(extent.low / global).0,
            false => 0.0,
        };
        if self.has_offsets() && extent.low / global < zero_point * SATURATION - scale {
            return None;
        }
        Some(Block { scale, scale_bits, zero_point, reciprocal })
    }

    /// The scale's value and its bits.
    #[inline(always)]
    pub(super) fn round_scale(&self, ideal: f32) -> (f32, u32) {
        match self.scale_type() {
            None => (1.0, 0),
            Some(ScaleType::Bf16) => {
                let scale = bf16::from_f32(ideal.max(f32::MIN_POSITIVE));
                (scale.to_f32(), scale.to_bits().into())
            }
            Some(ScaleType::F16) => {
                let scale = f16::from_f32(ideal).max(f16::MIN_POSITIVE_SUBNORMAL);
                (scale.to_f32(), scale.to_bits().into())
            }
            Some(ScaleType::F32) => {
                let scale = ideal.max(f32::MIN_POSITIVE);
                (scale, scale.to_bits())
            }
            // Upwards, so that nothing clips.
            Some(ScaleType::Ue8m0) => {
                let byte = ideal.to_bits().div_ceil(1 << 23).min(255);
                (FloatType::UE8M0.value(byte), byte)
            }
            Some(small) => {
                let float = small.float();
                let (scale, code) = Minifloat::of(float).nearest(ideal.max(float.value(1)), 0.0);
                (scale, code.into())
            }
        }
    }

    fn is_largest(&self, scale: f32) -> bool {
        self.scale_type().is_none() || self.saturation() == Some(scale)
    }

    /// FlashInfer multiplies such weights by the reciprocal of the scale before its rounding.
    fn is_mxint4(&self) -> bool {
        matches!(self.format.element, Element::Int4 | Element::Int4Offset8)
            && self.scale_type() == Some(ScaleType::Bf16)
            && self.format.global.is_none()
    }
}
