//! The error of one step of an FP8 tensor core.
//!
//! On Hopper a step of 32 columns truncates its products and its accumulator 13 bits below the
//! leading bit of the largest, and then its result to as many.

use nibble_moe_spec::Adder;

use crate::loops::{leading_bit, quantum};

pub(super) const LEAST_NORMAL_CODE: f64 = 1.0 / 64.0;

/// The range of an activation's code.
pub(super) struct Value {
    pub column: usize,
    pub middle: f64,
    pub radius: f64,
    /// The tensor core aligns by exponents, and gives a subnormal that of the least normal.
    pub apparent: f64,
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

    /// One step, with the codes of a row of weights.
    pub fn add(&mut self, values: &[Value], weights: &[f64], adder: Adder) {
        let size =
            |weight: f64| if weight == 0.0 { 0.0 } else { weight.abs().max(LEAST_NORMAL_CODE) };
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
