//! The product of activations with one expert's matrix.

use nibble_moe_spec::{BinaryOp, GlobalScale};
use rayon::prelude::*;

use super::{Expert, Number};
use crate::loops;

/// Rows dequantized at a time: enough to pay for reading the activations again.
const ROWS_PER_TASK: usize = 64;

impl Expert<'_> {
    /// Multiplies activations by one expert's matrix, then divides by their calibrated G and applies its
    /// global scale, each token's factor and the bias, where there are any. The result is `[tokens, rows]`.
    pub(super) fn apply<N: Number>(
        &self,
        operand: &N::Operand,
        encode_scale: Option<f32>,
        factors: &[f32],
    ) -> Vec<N> {
        let height = self.of.places.source.rows;
        let slab = |first| {
            let rows = first..height.min(first + ROWS_PER_TASK);
            let biases = Vec::from_iter(rows.clone().map(|row| self.bias(row)));
            let mut sums = N::multiply(operand, self, rows);
            for (token, sums) in sums.chunks_mut(biases.len()).enumerate() {
                let factor = factors.get(token);
                for (sum, bias) in sums.iter_mut().zip(&biases) {
                    *sum = encode_scale.map_or(*sum, |it| sum.binary(BinaryOp::Div, it.into()));
                    *sum = self.with_global_scale(*sum);
                    *sum = factor.map_or(*sum, |&it| sum.binary(BinaryOp::Mul, it.into()));
                    *sum = bias.map_or(*sum, |it| sum.binary(BinaryOp::Add, N::bias(it)));
                }
            }
            (biases.len(), sums)
        };
        let slabs: Vec<_> = (0..height).into_par_iter().step_by(ROWS_PER_TASK).map(slab).collect();
        let tokens = slabs[0].1.len() / slabs[0].0;
        let row = |token| slabs.iter().map(move |(width, sums)| &sums[token * width..][..*width]);
        Vec::from_iter((0..tokens).flat_map(row)).concat()
    }

    pub(super) fn with_global_scale<N: Number>(&self, value: N) -> N {
        match self.global_scale {
            None => value,
            Some((GlobalScale::Multiplier, scale)) => value.binary(BinaryOp::Mul, scale.into()),
            Some((GlobalScale::Divisor, scale)) => value.binary(BinaryOp::Div, scale.into()),
        }
    }
}

/// The dot product of each row of `left` with each row of `right`, as `[left rows, right rows]`.
pub(crate) fn dot_products(left: &[f64], right: &[f64], width: usize) -> Vec<f64> {
    let (height, columns) = (left.len() / width, right.len() / width);
    let mut sums = vec![0.0; height * columns];
    if cfg!(loops_linked) {
        loops::add_products(left, right, width, &mut sums);
        return sums;
    }
    // SAFETY: the strides describe `height` and `columns` dense rows of `width` values, which the
    // inputs hold, and `height` dense rows of `columns` values, which is the size of `sums`.
    unsafe {
        let (a, b, c) = (left.as_ptr(), right.as_ptr(), sums.as_mut_ptr());
        let (row, c_row) = (width as isize, columns as isize);
        matrixmultiply::dgemm(height, width, columns, 1.0, a, row, 1, b, 1, row, 0.0, c, c_row, 1);
    }
    sums
}
