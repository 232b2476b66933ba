//! The error of a product whose FP8 codes are multiplied as they are, and scaled in FP32 after each
//! group of 128 columns.
//!
//! Neither side is then rounded to the layer's precision. Within a group, the steps are those of `fp8.rs`.

use std::ops::Range;

use nibble_moe_spec::{ActivationFormat, Adder, Element, Fp8Span, UnaryOp};

use super::{
    fp8::{Accumulator, LEAST_NORMAL_CODE, Value},
    interval::{Interval, SMALLEST_NORMAL, ULP},
};
use crate::evaluate::{
    Expert, Number,
    rounding::{fp8_scale, nearest_e4m3},
};

/// In ulps: of a code times its scale, of the two scales' product, and of the last factors.
const SCALING_ERROR: usize = 4;

/// Rows of ranges of codes times their scales, by token and group.
pub struct PromotedActivations(Vec<Vec<Group>>);

struct Group {
    scale: f64,
    adder: Adder,
    /// By step, the codes that may be other than zero.
    steps: Vec<Vec<Value>>,
}

/// The greatest scale that some values may have been quantized under, and whether it is the only one.
fn scale_of(values: &[Interval], span: Fp8Span) -> (f32, bool) {
    let sizes = values.iter().map(|value| value.unary(UnaryOp::Abs));
    let (low, high) =
        sizes.fold((0.0, 0.0), |(low, high), it| (it.low.max(low), it.high.max(high)));
    if span == Fp8Span::Layer { (1.0, true) } else { (fp8_scale(high), low == high) }
}

impl Group {
    fn new(
        row: &[Interval],
        columns: Range<usize>,
        (scale, is_sure): (f32, bool),
        adder: Adder,
    ) -> Self {
        let code = |column: usize| {
            let Interval { low, high } = row[column];
            let (middle, radius) = match is_sure && low == high {
                true => (nearest_e4m3(low / scale).into(), 0.0),
                false => {
                    let (middle, radius) = row[column].middle_and_radius();
                    (middle / f64::from(scale), radius / f64::from(scale) + SMALLEST_NORMAL)
                }
            };
            Value { column, middle, radius, apparent: LEAST_NORMAL_CODE.max(middle.abs() + radius) }
        };
        let step = |first: usize| {
            let own = first..columns.end.min(first + adder.products_per_step);
            Vec::from_iter(own.filter(|&column| row[column].magnitude() != 0.0).map(code))
        };
        let steps = columns.clone().step_by(adder.products_per_step).map(step);
        // Under a lesser scale, a code may lie in the next binade.
        let fraction_bits = adder.fraction_bits - u32::from(!is_sure);
        Self {
            scale: scale.into(),
            adder: Adder { fraction_bits, ..adder },
            steps: steps.filter(|step| !step.is_empty()).collect(),
        }
    }
}

impl PromotedActivations {
    pub(super) fn new(values: &[Interval], width: usize, adder: Adder, span: Fp8Span) -> Self {
        let extent = ActivationFormat::Fp8(span).extent(width).max(Fp8Span::GROUP);
        let token = |row: &[Interval]| {
            let scales = Vec::from_iter(row.chunks(extent).map(|values| scale_of(values, span)));
            let group = |first: usize| {
                Group::new(
                    row,
                    first..width.min(first + Fp8Span::GROUP),
                    scales[first / extent],
                    adder,
                )
            };
            (0..width).step_by(Fp8Span::GROUP).map(group).collect()
        };
        Self(values.chunks_exact(width).map(token).collect())
    }

    /// As `[tokens, rows]`.
    pub(super) fn multiply(&self, matrix: &Expert, rows: Range<usize>) -> Vec<Interval> {
        let table = Vec::from_iter(Element::E4m3.values());
        let rows = Vec::from_iter(rows.map(|row| {
            let codes = Vec::from_iter(matrix.look_up(row, &table).into_iter().map(f64::from));
            (codes, matrix.by_column(&matrix.scales(row)))
        }));
        let pairs = self.0.iter().flat_map(|groups| rows.iter().map(move |row| (groups, row)));
        pairs.map(|(groups, (codes, scales))| product(groups, codes, scales)).collect()
    }
}

/// With one row's codes, and the scale of each.
fn product(groups: &[Group], codes: &[f64], scales: &[f32]) -> Interval {
    let (mut middle, mut radius) = (0.0, 0.0);
    let roundings = (groups.len() + SCALING_ERROR) as f64 * ULP;
    for (group, &row_scale) in groups.iter().zip(scales.iter().step_by(Fp8Span::GROUP)) {
        let (mut sum, scale) = (Accumulator::ZERO, group.scale * f64::from(row_scale));
        group.steps.iter().for_each(|step| sum.add(step, codes, LEAST_NORMAL_CODE, group.adder));
        let size: f64 =
            group.steps.iter().flatten().map(|it| it.apparent * codes[it.column].abs()).sum();
        middle += scale * sum.middle;
        radius += scale.abs() * (sum.radius + roundings * size);
    }
    Interval::around(middle - radius, middle + radius)
}
