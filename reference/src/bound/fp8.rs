//! The error of a product on Hopper's FP8 wgmma.
//!
//! Each step of 32 columns truncates its products and its accumulator 13 bits below the leading bit
//! of the largest, and then its result to as many.

use nibble_moe_spec::Adder;

use super::{interval::Interval, rows::Rows};
use crate::loops::quantum;

/// A row's scale is at most its largest value over this.
const LEAST_TOP_CODE: f64 = 224.0;
pub(super) const LEAST_NORMAL_CODE: f64 = 1.0 / 64.0;
/// MXFP8's rounding and the row's are each at most half of this from the value before either.
pub(super) const LEAST_CODE: f64 = 1.0 / 512.0;

/// Rows of ranges, as they are under one scale for each row.
pub struct Fp8Activations {
    adder: Adder,
    width: usize,
    /// By token and step, the values that may be other than zero.
    steps: Vec<Vec<Value>>,
}

pub(super) struct Value {
    pub column: usize,
    pub middle: f64,
    pub radius: f64,
    /// The tensor core aligns by exponents, and gives a subnormal that of the least normal.
    pub apparent: f64,
}

fn leading_bit(magnitude: f64) -> f64 {
    f64::from_bits(magnitude.to_bits() >> 52 << 52)
}

/// A sum as the tensor core holds it.
pub(super) struct Accumulator {
    pub middle: f64,
    pub radius: f64,
    /// A power of two that divides it, or 0.
    quantum: f64,
}

impl Accumulator {
    pub const ZERO: Self = Self { middle: 0.0, radius: 0.0, quantum: f64::INFINITY };

    fn magnitude(&self) -> f64 {
        self.middle.abs() + self.radius
    }

    fn truncate(&mut self, last_bit: f64) {
        if self.quantum < last_bit {
            self.radius += last_bit;
        }
    }

    /// One step. A weight below `least_normal` is aligned as that is.
    pub fn add(&mut self, values: &[Value], weights: &[f64], least_normal: f64, adder: Adder) {
        let size = |weight: f64| if weight == 0.0 { 0.0 } else { weight.abs().max(least_normal) };
        let apparent = values.iter().map(|it| it.apparent * size(weights[it.column]));
        let last_bit = leading_bit(apparent.fold(self.magnitude(), f64::max)) * adder.last_bit();
        self.truncate(last_bit);
        for value in values.iter().filter(|it| weights[it.column] != 0.0) {
            let weight = weights[value.column];
            let (term, radius) = (value.middle * weight, value.radius * weight.abs());
            let (lost, quantum) = match radius {
                0.0 => ((term / last_bit).fract().abs() * last_bit, quantum(term)),
                _ => (last_bit.min(term.abs() + radius), 0.0),
            };
            self.middle += term;
            self.radius += radius + lost;
            self.quantum = self.quantum.min(quantum);
        }
        self.truncate(leading_bit(self.magnitude()) * adder.last_bit());
    }
}

impl Fp8Activations {
    pub(super) fn new(values: &[Interval], width: usize, adder: Adder) -> Self {
        let mut steps = Vec::new();
        for row in values.chunks_exact(width) {
            let largest = row.iter().map(|value| value.magnitude()).fold(0.0, f64::max);
            let scale = leading_bit(largest / LEAST_TOP_CODE);
            let normal = scale * LEAST_NORMAL_CODE;
            let value = |column: usize| {
                let (middle, radius) = row[column].middle_and_radius();
                let lost = if middle.abs() - radius <= normal { scale * LEAST_CODE } else { 0.0 };
                let apparent = normal.max(middle.abs() + radius + lost);
                Value { column, middle, radius: radius + lost, apparent }
            };
            steps.extend((0..width).step_by(adder.products_per_step).map(|first| {
                let columns = first..width.min(first + adder.products_per_step);
                columns.filter(|&column| row[column].magnitude() != 0.0).map(value).collect()
            }));
        }
        Self { adder, width, steps }
    }

    /// As `[tokens, rows]`. These kernels never split K, so the steps come in order.
    pub(super) fn multiply(&self, rows: &Rows) -> Vec<Interval> {
        let tokens = self.steps.chunks(self.width.div_ceil(self.adder.products_per_step));
        let pairs =
            tokens.flat_map(|steps| rows.weights.chunks(self.width).map(move |w| (steps, w)));
        let product = |(steps, weights): (&[Vec<Value>], &[f64])| {
            let mut sum = Accumulator::ZERO;
            steps
                .iter()
                .filter(|step| !step.is_empty())
                .for_each(|step| sum.add(step, weights, 0.0, self.adder));
            Interval::around(sum.middle - sum.radius, sum.middle + sum.radius)
        };
        pairs.map(product).collect()
    }
}
