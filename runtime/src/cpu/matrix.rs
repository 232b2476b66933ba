//! One projection of every local expert, read from the host's tensors.

use std::collections::BTreeMap;
use std::ops::Range;

use nibble_moe_codegen::Shape;
use nibble_moe_codegen::spec::{
    BinaryOp, Definition, Format, GlobalScale, Projection, ScaleType, Source,
};
use rayon::prelude::*;

use super::number::Number;
use super::{HostTensor, decode};

/// Rows dequantized at a time: enough to pay for reading the activations again.
const ROWS_PER_TASK: usize = 64;

pub(super) struct Matrix {
    source: Source,
    format: Format,
    codes: HostTensor,
    scales: HostTensor,
    /// Where an expert keeps the scale of each block of each of the projection's rows.
    scale_offsets: Vec<u32>,
    /// One per expert, or none.
    global_scales: Vec<f32>,
    bias: Option<HostTensor>,
}

/// Dequantized rows, without their global scale.
pub(crate) struct Rows {
    pub(crate) width: usize,
    pub(crate) weights: Vec<f64>,
    /// For each row, a power of two that divides all its weights.
    pub(crate) quanta: Vec<f64>,
}

impl Matrix {
    pub(super) fn new(
        definition: &Definition,
        projection: Projection,
        shape: &Shape,
        tensors: &BTreeMap<String, HostTensor>,
    ) -> Result<Self, String> {
        let source = definition.source(projection, shape);
        let storage = definition.matrix(projection.gemm());
        let name = |part| format!("{}.{part}", source.prefix);

        let blocks = source.columns / storage.format.transitional_block();
        let padded = storage.scales.padded(source.tensor_rows, blocks);
        let scale_offsets = (0..source.rows * blocks).into_par_iter().map(|index| {
            let row = tensor_row(&source, index / blocks);
            storage.scales.offset(row, index % blocks, padded).expect("the layout is checked")
                as u32
        });
        let global_scales =
            tensors.get(&name("global_scale")).map(|tensor| match tensor.shape[..] {
                [_, 2] => {
                    tensor.floats().into_iter().skip(source.global_index).step_by(2).collect()
                }
                _ => tensor.floats(),
            });
        let matrix = Self {
            source,
            format: storage.format,
            codes: tensors[&name("weight")].clone(),
            scales: tensors[&name("scale")].clone(),
            scale_offsets: scale_offsets.collect(),
            global_scales: global_scales.unwrap_or_default(),
            bias: tensors.get(&name("bias")).cloned(),
        };
        let experts = (0..shape.local_experts().len()).into_par_iter();
        experts.find_map_first(|expert| matrix.bad_scale(expert)).map_or(Ok(matrix), Err)
    }

    fn bad_scale(&self, expert: usize) -> Option<String> {
        let prefix = self.source.prefix;
        if let Some(&global) = self.global_scales.get(expert) {
            let divides = self.format.global == Some(GlobalScale::Divisor);
            if !global.is_finite() || (divides && global == 0.0) {
                return Some(format!(
                    "`{prefix}.global_scale` is {global} for local expert {expert}; \
                     a global scale must be finite, and a divisor must not be zero"
                ));
            }
        }
        let scales = self.scales.outer(expert);
        let values = self
            .scale_offsets
            .iter()
            .map(|&at| decode::scale(self.format.transitional_scale(), scales, at as _));
        let (index, value) = values.enumerate().find(|(_, value)| !value.is_finite())?;
        let blocks = self.source.columns / self.format.transitional_block();
        Some(format!(
            "`{prefix}.scale` is {value} for local expert {expert}, row {}, block {}; \
             every scale must be finite, so check the tensor and the declared scale layout",
            tensor_row(&self.source, index / blocks),
            index % blocks
        ))
    }

    /// Multiplies activations by one expert's matrix, then applies its global scale and bias.
    /// The result is `[tokens, rows]`.
    pub(super) fn apply<N: Number>(&self, expert: usize, operand: &N::Operand) -> Vec<N> {
        let tasks = (0..self.source.rows).into_par_iter().step_by(ROWS_PER_TASK).map(|first| {
            let rows = first..self.source.rows.min(first + ROWS_PER_TASK);
            let mut sums = N::multiply(operand, self.dequantize(expert, rows.clone()));
            for (sum, row) in sums.iter_mut().zip(rows.clone().cycle()) {
                *sum = self.finish(expert, row, *sum);
            }
            (rows.len(), sums)
        });
        let slabs: Vec<_> = tasks.collect();
        let tokens = slabs[0].1.len() / slabs[0].0;
        let mut result = Vec::with_capacity(tokens * self.source.rows);
        for token in 0..tokens {
            for (width, sums) in &slabs {
                result.extend_from_slice(&sums[token * width..][..*width]);
            }
        }
        result
    }

    fn finish<N: Number>(&self, expert: usize, row: usize, sum: N) -> N {
        let global = |op| sum.binary(op, self.global_scales[expert].into());
        let scaled = match self.format.global {
            None => sum,
            Some(GlobalScale::Multiplier) => global(BinaryOp::Mul),
            Some(GlobalScale::Divisor) => global(BinaryOp::Div),
        };
        self.bias.as_ref().map_or(scaled, |bias| {
            let bias = decode::bf16_at(bias.outer(expert), tensor_row(&self.source, row));
            scaled.binary(BinaryOp::Add, N::bias(bias))
        })
    }

    fn dequantize(&self, expert: usize, rows: Range<usize>) -> Rows {
        let (width, block) = (self.source.columns, self.format.transitional_block());
        let (codes, scales) = (self.codes.outer(expert), self.scales.outer(expert));
        let elements = decode::elements(self.format.element);
        let element_quantum =
            elements.iter().map(|&e| decode::quantum(e.into())).fold(f64::INFINITY, f64::min);

        let mut weights = vec![0.0; rows.len() * width];
        let mut quanta = Vec::with_capacity(rows.len());
        for (row, weights) in rows.zip(weights.chunks_exact_mut(width)) {
            let codes = &codes[tensor_row(&self.source, row) * width / 2..][..width / 2];
            let offsets = &self.scale_offsets[row * (width / block)..];
            let blocks = weights.chunks_exact_mut(block).zip(codes.chunks_exact(block / 2));
            let mut scale_quantum = f64::INFINITY;
            for ((weights, codes), &offset) in blocks.zip(offsets) {
                let scale =
                    decode::scale(self.format.transitional_scale(), scales, offset as usize);
                scale_quantum = scale_quantum.min(decode::quantum(scale.into()));
                let mut values = elements.map(|element| element * scale);
                // With a one-byte scale the product already fits BF16's eight bits.
                if self.format.transitional_scale() == ScaleType::Bf16 {
                    values = values.map(Number::round_to_bf16);
                }
                for (pair, &byte) in weights.as_chunks_mut().0.iter_mut().zip(codes) {
                    *pair = [byte & 15, byte >> 4].map(|code| values[usize::from(code)].into());
                }
            }
            quanta.push(element_quantum * scale_quantum);
        }
        Rows { width, weights, quanta }
    }
}

fn tensor_row(source: &Source, row: usize) -> usize {
    source.first_row + row * source.row_step
}

/// The dot product of each row of `left` with each row of `right`, as `[left rows, right rows]`.
pub(crate) fn dot_products(left: &[f64], right: &[f64], width: usize) -> Vec<f64> {
    let (height, columns) = (left.len() / width, right.len() / width);
    let mut sums = vec![0.0; height * columns];
    // SAFETY: the strides describe `height` and `columns` dense rows of `width` values, which the
    // inputs hold, and `height` dense rows of `columns` values, which is the size of `sums`.
    unsafe {
        let (a, b, c) = (left.as_ptr(), right.as_ptr(), sums.as_mut_ptr());
        let (row, c_row) = (width as isize, columns as isize);
        matrixmultiply::dgemm(height, width, columns, 1.0, a, row, 1, b, 1, row, 0.0, c, c_row, 1);
    }
    sums
}
