//! The ranges that a correct kernel's results lie in: a layer, evaluated on intervals.
//!
//! A weight is one value, rounded as a kernel's cast is. In F16 it widens by `2^-22` of its
//! matrix's largest possible weight, if it or its scale is small enough to lose bits. `accumulate`
//! bounds the products and `interval` all other arithmetic. An expert's result counts with and
//! without a rounding to the output's type. An element whose interval is not finite fails.

mod accumulate;
mod fp8;
mod fp8_step;
mod interval;
mod routing;
mod rows;

pub use interval::Interval;
pub use routing::{check_choice, check_weights};

use nibble_moe_spec::{ActivationFormat, Adder};

use crate::{
    evaluate::{CpuLayer, Inputs, Number},
    threads,
};

/// The tensor cores whose roundings are allowed.
#[derive(Debug, Clone, Copy)]
pub struct Adders {
    /// For 16-bit products.
    pub wide: Adder,
    /// If a kernel may multiply in FP8 instead.
    pub fp8: Option<Fp8Loop>,
}

/// How a kernel multiplies in FP8.
#[derive(Debug, Clone, Copy)]
pub struct Fp8Loop {
    pub adder: Adder,
    /// Of the activations.
    pub format: ActivationFormat,
    /// Whether it adds each sum of 128 products in FP32.
    pub promotes_sums: bool,
}

/// The range of each element of the output.
pub fn ranges(layer: &CpuLayer, inputs: &Inputs, adders: Adders) -> Vec<Interval> {
    threads::run(|| {
        let mut ranges: Vec<Interval> = layer.evaluate(inputs, Adders { fp8: None, ..adders });
        // Its operands differ by a rounding, which one evaluation of both would carry into every code.
        if adders.fp8.is_some() {
            let others = layer.evaluate(inputs, adders);
            ranges.iter_mut().zip(others).for_each(|(range, other)| *range = range.either(other));
        }
        ranges
    })
}
