//! Ranges that hold every value a correct kernel may compute.
//!
//! With `u` as 2^-23: `+ − ×` round outwards. Division and `sqrt` are within `8u`, and `exp` and
//! `sigmoid` within a further `2u·|x|`, all relative. `log`, `tanh`, `erf` and `softplus` are
//! within `8u`, both relative and absolute. An `if` that is not settled takes both branches.

use std::ops::Range;

use nibble_moe_spec::{BinaryOp, Comparison, DType, Precision, UnaryOp};

use super::{
    Adders,
    accumulate::{Activations, SPLIT_ERROR, Total},
    fp8::{Fp8Activations, LEAST_CODE},
    rows::Rows,
};
use crate::evaluate::{
    Expert,
    number::{self, Number},
    rounding::{Rounding, fp8_scale},
};

/// One unit in the last place of FP32, relative to the value.
pub(super) const ULP: f64 = f32::EPSILON as f64;
/// What a fast exponential, reciprocal or other approximate function may be off by.
const FAST_FUNCTION_ERROR: f64 = 8.0 * ULP;
/// Fast functions flush results below this to zero.
pub(super) const SMALLEST_NORMAL: f64 = f32::MIN_POSITIVE as f64;
/// Under so many scales, a value may end anywhere within half a step of E4M3.
const MOST_FP8_SCALES: u16 = 16;
const HALF_E4M3_STEP: f64 = 1.0 / 16.0;

/// The FP32 values from `low` to `high`. Both are NaN if the value may be NaN.
#[derive(Debug, Clone, Copy)]
pub struct Interval {
    pub low: f32,
    pub high: f32,
}

impl Interval {
    const UNKNOWN: Self = Self { low: f32::NAN, high: f32::NAN };

    /// Rounds outwards, so the result holds the value both before and after an FP32 rounding. That
    /// covers fused multiply-adds, and leaves an exact result a single point.
    pub(super) fn around(low: f64, high: f64) -> Self {
        if low.is_nan() || high.is_nan() {
            return Self::UNKNOWN;
        }
        let (near_low, near_high) = (low as f32, high as f32);
        Self {
            low: if f64::from(near_low) > low { near_low.next_down() } else { near_low },
            high: if f64::from(near_high) < high { near_high.next_up() } else { near_high },
        }
    }

    pub(super) fn ends(self) -> (f64, f64) {
        (self.low.into(), self.high.into())
    }

    /// The radius is half its width.
    pub fn middle_and_radius(self) -> (f64, f64) {
        let (low, high) = self.ends();
        ((low + high) / 2.0, (high - low) / 2.0)
    }

    pub(super) fn magnitude(self) -> f64 {
        self.low.abs().max(self.high.abs()).into()
    }

    pub(super) fn is_point(self) -> bool {
        self.low == self.high
    }

    pub fn is_finite(self) -> bool {
        self.low.is_finite() && self.high.is_finite()
    }

    /// Never for a NaN.
    pub fn contains(self, value: f32) -> bool {
        self.low <= value && value <= self.high
    }

    fn widen(self, relative: f64, absolute: f64) -> Self {
        let (low, high) = self.ends();
        Self::around(
            low * (1.0 - relative.copysign(low)) - absolute,
            high * (1.0 + relative.copysign(high)) + absolute,
        )
    }

    /// The range of an operation whose extremes lie at the corners.
    fn corners(self, other: Self, op: impl Fn(f64, f64) -> f64) -> Self {
        let ((a, b), (c, d)) = (self.ends(), other.ends());
        let corners = [op(a, c), op(a, d), op(b, c), op(b, d)];
        if corners.iter().any(|corner| corner.is_nan()) {
            return Self::UNKNOWN;
        }
        Self::around(
            corners.into_iter().fold(f64::INFINITY, f64::min),
            corners.into_iter().fold(f64::NEG_INFINITY, f64::max),
        )
    }

    fn divide(self, divisor: Self) -> Self {
        if divisor.contains(0.0) {
            return Self::UNKNOWN;
        }
        let quotient = self.corners(divisor, |a, b| a / b);
        // Either the reciprocal or the product may be flushed to zero.
        quotient.widen(FAST_FUNCTION_ERROR, SMALLEST_NORMAL * self.magnitude().max(1.0))
    }
}

impl From<f32> for Interval {
    fn from(value: f32) -> Self {
        Self { low: value, high: value }
    }
}

pub enum Operand {
    Values(Activations),
    Codes(Fp8Activations),
}

impl Number for Interval {
    type Operand = Operand;
    type Adders = Adders;
    type Total = Total;

    fn unary(self, op: UnaryOp) -> Self {
        use UnaryOp::*;
        let (low, high) = self.ends();
        let (relative, absolute) = match op {
            Neg => return Self::around(-high, -low),
            Abs if self.contains(0.0) => return Self::around(0.0, self.magnitude()),
            Abs => return Self::around(low.abs().min(high.abs()), self.magnitude()),
            // The error of x·log2(e) grows with x, until the result leaves FP32's range.
            Exp | Sigmoid => {
                (FAST_FUNCTION_ERROR + 2.0 * ULP * self.magnitude().min(128.0), SMALLEST_NORMAL)
            }
            Sqrt => (FAST_FUNCTION_ERROR, SMALLEST_NORMAL),
            // Their fast forms cancel near a zero of the function.
            Log | Tanh | Erf | Softplus => (FAST_FUNCTION_ERROR, FAST_FUNCTION_ERROR),
        };
        let rising = Self::around(number::unary(op, low), number::unary(op, high));
        let result = rising.widen(relative, absolute);
        let never_negative = matches!(op, Exp | Sigmoid | Sqrt | Softplus);
        if never_negative { result.binary(BinaryOp::Max, 0.0.into()) } else { result }
    }

    fn binary(self, op: BinaryOp, other: Self) -> Self {
        let ((a, b), (c, d)) = (self.ends(), other.ends());
        match op {
            BinaryOp::Add => Self::around(a + c, b + d),
            BinaryOp::Sub => Self::around(a - d, b - c),
            BinaryOp::Mul => self.corners(other, |a, b| a * b),
            BinaryOp::Div => self.divide(other),
            BinaryOp::Min | BinaryOp::Max => {
                Self { low: self.low.binary(op, other.low), high: self.high.binary(op, other.high) }
            }
        }
    }

    fn compare(self, comparison: Comparison, other: Self) -> Option<bool> {
        if self.is_point() && other.is_point() || self.high < other.low || other.high < self.low {
            return self.low.compare(comparison, other.low);
        }
        None
    }

    fn either(self, other: Self) -> Self {
        Self {
            low: self.low.binary(BinaryOp::Min, other.low),
            high: self.high.binary(BinaryOp::Max, other.high),
        }
    }

    /// Rounding is monotonic, so it costs nothing unless the range spans a rounding boundary.
    fn round_to(self, dtype: DType) -> Self {
        Self { low: self.low.round_to(dtype), high: self.high.round_to(dtype) }
    }

    /// The scale is monotonic in the largest magnitude, and under one scale a code is monotonic in
    /// its value. So only a range that spans a boundary of either costs anything.
    fn quantize(block: &mut [Self], rounding: Rounding) {
        if !block.iter().all(|value| value.is_finite()) {
            return block.fill(Self::UNKNOWN);
        }
        let sizes = block.iter().map(|value| value.unary(UnaryOp::Abs));
        let largest = sizes.fold(Self::from(0.0), |a, b| a.binary(BinaryOp::Max, b));
        let [least, greatest] = [largest.low, largest.high].map(|it| rounding.rank_for(it));
        if rounding.format.blocks().is_none() && greatest - least >= MOST_FP8_SCALES {
            let least_step = f64::from(fp8_scale(largest.high)) * LEAST_CODE;
            return block.iter_mut().for_each(|it| *it = it.widen(HALF_E4M3_STEP, least_step));
        }
        for value in block {
            let under = |rank| Self {
                low: rounding.round(value.low, rank),
                high: rounding.round(value.high, rank),
            };
            *value = (least..greatest).map(under).fold(under(greatest), Self::either);
        }
    }

    fn reads_codes(adders: Adders) -> bool {
        adders.fp8.is_some_and(|it| it.format.blocks().is_none())
    }

    fn bias(value: f32) -> Self {
        Self::from(value).widen(SPLIT_ERROR, 0.0)
    }

    fn add_to(self, total: &mut Total) {
        total.add(self);
    }

    fn from_total(total: Total) -> Self {
        total.range()
    }

    fn operand(
        values: &[Self],
        width: usize,
        precision: Precision,
        adders: Adders,
    ) -> Self::Operand {
        match adders.fp8 {
            Some(main_loop) => Operand::Codes(Fp8Activations::new(values, width, main_loop)),
            None => Operand::Values(Activations::new(values, width, precision, adders.wide)),
        }
    }

    fn multiply(operand: &Operand, matrix: &Expert, rows: Range<usize>) -> Vec<Self> {
        match operand {
            Operand::Values(values) => values.multiply(Rows::of(matrix, rows)),
            Operand::Codes(codes) => codes.multiply(matrix, rows),
        }
    }
}
