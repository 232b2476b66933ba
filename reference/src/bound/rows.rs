//! Rows of weights, with what the bound needs to know of them.

use std::ops::Range;

use nibble_moe_spec::Precision;

use crate::{evaluate::Expert, loops};

/// Dequantized rows, without their global scale.
pub(super) struct Rows {
    pub width: usize,
    pub weights: Vec<f64>,
    /// For each row, a power of two that divides all its weights.
    pub quanta: Vec<f64>,
    /// How far from each weight a kernel's may be. Empty if all are exact.
    pub slack: Vec<f64>,
}

impl Rows {
    pub fn of(matrix: &Expert, rows: Range<usize>) -> Self {
        let (stored, weights) = (matrix.of, matrix.dequantize(rows.clone()));
        let (width, mut quanta, mut slack) = (stored.places.source.columns, Vec::new(), Vec::new());
        for (index, (row, own)) in rows.zip(weights.chunks(width)).enumerate() {
            if stored.places.format.scale.is_none() {
                quanta.push(loops::least_quantum(own));
                continue;
            }
            let scales = matrix.scales(row);
            let of_blocks = scales.iter().map(|&it| stored.grid.quantum(it.into(), stored.bits()));
            let offsets = matrix.offsets_as_scales(row);
            quanta.push(match matrix.is_rounded_to_fp8() || !offsets.is_empty() {
                true => loops::least_quantum(own),
                false => of_blocks.fold(f64::INFINITY, f64::min),
            });
            if stored.precision == Precision::F16 {
                let lesser = |(at, &own): (usize, &f32)| {
                    offsets
                        .get(at)
                        .filter(|&&it| it != 0.0)
                        .map_or(own, |it| it.abs().min(own.abs()))
                };
                let scales = Vec::from_iter(scales.iter().enumerate().map(lesser));
                let (scales, largest) = (matrix.by_column(&scales), matrix.largest_scale().into());
                let (top, mut of_row) = (stored.grid.largest * largest, vec![0.0; width]);
                if loops::f16_slack(own, &scales, largest, top, &mut of_row) {
                    slack.resize(weights.len(), 0.0);
                    slack[index * width..][..width].copy_from_slice(&of_row);
                }
            }
        }
        Self { width, weights, quanta, slack }
    }
}
