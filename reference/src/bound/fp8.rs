//! The error of a product of E4M3 codes, whose scales apply in FP32: to each sum of 128 products in
//! a main loop that promotes its sums, and otherwise to the whole row's.
//!
//! Neither side is then rounded to the layer's precision. These kernels never split K, so the steps
//! come in order.

use std::ops::Range;

use nibble_moe_spec::{ActivationFormat, Adder, Fp8Span, UnaryOp};

use super::{
    Fp8Loop,
    fp8_step::{Accumulator, LEAST_NORMAL_CODE, Value},
    interval::{Interval, SMALLEST_NORMAL, ULP},
};
use crate::{
    evaluate::{
        Expert, Number,
        rounding::{fp8_scale, nearest_e4m3},
    },
    loops::leading_bit,
};

/// A row of MXFP8 has a power of two for a scale, which is at most its largest value over this.
const LEAST_TOP_CODE: f64 = 224.0;
/// MXFP8's rounding and the row's are each at most half of this from the value before either.
pub(super) const LEAST_CODE: f64 = 1.0 / 512.0;
/// In ulps: of a code times its scale, of the two scales' product, and of the last factors.
const SCALING_ERROR: usize = 4;

/// Rows of ranges of codes times their scales, by token and group.
pub struct Fp8Activations(Vec<Vec<Group>>);

/// The columns whose products the tensor cores add.
struct Group {
    scale: f64,
    adder: Adder,
    /// By step, the codes that may be other than zero.
    steps: Vec<Vec<Value>>,
}

/// The greatest scale that some values may have been quantized under.
#[derive(Clone, Copy)]
enum Scale {
    PowerOfTwo(f64),
    Sure(f32),
    AtMost(f32),
}

impl Scale {
    fn of(values: &[Interval], format: ActivationFormat) -> Self {
        let sizes = values.iter().map(|value| value.unary(UnaryOp::Abs));
        let (low, high) =
            sizes.fold((0.0, 0.0), |(low, high), it| (it.low.max(low), it.high.max(high)));
        match format {
            ActivationFormat::Blocks(_) => {
                Self::PowerOfTwo(leading_bit(f64::from(high) / LEAST_TOP_CODE))
            }
            ActivationFormat::STATIC_FP8 => Self::Sure(1.0),
            _ if low == high => Self::Sure(fp8_scale(high)),
            _ => Self::AtMost(fp8_scale(high)),
        }
    }

    fn value(self) -> f64 {
        match self {
            Self::PowerOfTwo(scale) => scale,
            Self::Sure(scale) | Self::AtMost(scale) => scale.into(),
        }
    }

    /// The middle and the radius of a value's code.
    fn code_of(self, value: Interval) -> (f64, f64) {
        let (middle, radius) = value.middle_and_radius();
        let (middle, radius) = (middle / self.value(), radius / self.value());
        match self {
            Self::PowerOfTwo(_) if middle.abs() - radius > LEAST_NORMAL_CODE => (middle, radius),
            Self::PowerOfTwo(_) => (middle, radius + LEAST_CODE),
            Self::Sure(scale) if value.is_point() => (nearest_e4m3(value.low / scale).into(), 0.0),
            _ => (middle, radius + SMALLEST_NORMAL),
        }
    }
}

impl Group {
    fn new(row: &[Interval], columns: Range<usize>, scale: Scale, adder: Adder) -> Self {
        let code = |column: usize| {
            let (middle, radius) = scale.code_of(row[column]);
            Value { column, middle, radius, apparent: LEAST_NORMAL_CODE.max(middle.abs() + radius) }
        };
        let step = |first: usize| {
            let own = first..columns.end.min(first + adder.products_per_step);
            Vec::from_iter(own.filter(|&column| row[column].magnitude() != 0.0).map(code))
        };
        let steps = columns.clone().step_by(adder.products_per_step).map(step);
        // Under a lesser scale, a code may lie in the next binade.
        let fraction_bits = adder.fraction_bits - u32::from(matches!(scale, Scale::AtMost(_)));
        Self {
            scale: scale.value(),
            adder: Adder { fraction_bits, ..adder },
            steps: steps.filter(|step| !step.is_empty()).collect(),
        }
    }
}

impl Fp8Activations {
    pub(super) fn new(values: &[Interval], width: usize, main_loop: Fp8Loop) -> Self {
        let Fp8Loop { adder, format, promotes_sums } = main_loop;
        let by_groups = format == ActivationFormat::Fp8(Fp8Span::Group);
        let [extent, added] =
            [by_groups, promotes_sums].map(|it| if it { Fp8Span::GROUP } else { width });
        let token = |row: &[Interval]| {
            let scales = Vec::from_iter(row.chunks(extent).map(|values| Scale::of(values, format)));
            let group = |first: usize| {
                Group::new(row, first..width.min(first + added), scales[first / extent], adder)
            };
            (0..width).step_by(added).map(group).collect()
        };
        Self(values.chunks_exact(width).map(token).collect())
    }

    /// As `[tokens, rows]`.
    pub(super) fn multiply(&self, matrix: &Expert, rows: Range<usize>) -> Vec<Interval> {
        let rows = Vec::from_iter(rows.map(|row| matrix.fp8_row(row)));
        let pairs = self.0.iter().flat_map(|groups| rows.iter().map(move |row| (groups, row)));
        pairs.map(|(groups, row)| product(groups, &row.codes, &row.scales)).collect()
    }
}

/// With one row's codes, and the scale of each group.
fn product(groups: &[Group], codes: &[f64], scales: &[f64]) -> Interval {
    let (mut middle, mut radius) = (0.0, 0.0);
    let roundings = (groups.len() + SCALING_ERROR) as f64 * ULP;
    for (group, row_scale) in groups.iter().zip(scales) {
        let (mut sum, scale) = (Accumulator::ZERO, group.scale * row_scale);
        group.steps.iter().for_each(|step| sum.add(step, codes, group.adder));
        let size: f64 =
            group.steps.iter().flatten().map(|it| it.apparent * codes[it.column].abs()).sum();
        middle += scale * sum.middle;
        radius += scale.abs() * (sum.radius + roundings * size);
    }
    Interval::around(middle - radius, middle + radius)
}
