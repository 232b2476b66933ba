//! A gated layer with a kernel's roundings, written apart from the CPU device: separate gate and
//! up, linear scales, biases and SwiGLU.

use std::f32::consts::LOG2_E;
use std::iter;

use half::bf16;
use nibble_moe::DType;
use nibble_moe_runtime::verify::Batch;

use crate::support::vector;
use crate::{Model, rounded};

/// Choices that the bound leaves to a kernel.
#[derive(Debug, Clone, Copy)]
pub struct Schedule {
    pub splits: usize,
    pub rounds_experts: bool,
}

pub struct Emulator<'a> {
    model: &'a Model,
    /// Gate, up and down.
    matrices: [Matrix; 3],
}

struct Matrix {
    weights: Vec<f32>,
    factors: Vec<f32>,
    biases: Vec<bf16>,
}

impl<'a> Emulator<'a> {
    /// MxInt4 if the scales are BF16, else FP4; a global scale is a divisor.
    pub fn new(model: &'a Model) -> Self {
        let matrices = ["gate", "up", "down"].map(|prefix| {
            let part = |part: &str| model.tensors.get(&format!("{prefix}.{part}"));
            let scales = part("scale").unwrap();
            let table = |name| {
                let table = vector::<f32>("quantizers", name).1;
                scales
                    .to_vec::<u8>()
                    .unwrap()
                    .iter()
                    .map(|&byte| table[usize::from(byte)])
                    .collect()
            };
            let values: Vec<f32> = match scales.dtype() {
                DType::F8E4M3 => table("table.e4m3"),
                DType::F8E8M0 => table("table.ue8m0"),
                _ => scales.to_vec::<bf16>().unwrap().into_iter().map(f32::from).collect(),
            };
            let element =
                |code: u8| match (scales.dtype(), code >> 3, code >> 1 & 3, f32::from(code & 1)) {
                    (DType::Bf16, ..) => f32::from((code << 4) as i8 >> 4),
                    (_, sign, 0, mantissa) => mantissa * (0.5 - f32::from(sign)),
                    (_, sign, exponent, mantissa) => {
                        (2.0 + mantissa) * f32::from(1u8 << exponent) * (0.5 - f32::from(sign))
                            / 2.0
                    }
                };
            let bytes = part("weight").unwrap().to_vec::<u8>().unwrap();
            let block = 2 * bytes.len() / values.len();
            let codes = bytes.iter().flat_map(|byte| [byte & 15, byte >> 4]).enumerate();
            let divisors = part("global_scale").map(|tensor| tensor.to_vec::<f32>().unwrap());
            Matrix {
                weights: codes
                    .map(|(at, code)| rounded(element(code) * values[at / block]))
                    .collect(),
                factors: divisors
                    .unwrap_or(vec![1.0; model.shape.experts()])
                    .iter()
                    .map(|d| 1.0 / d)
                    .collect(),
                biases: part("bias").unwrap().to_vec().unwrap(),
            }
        });
        Self { model, matrices }
    }

    pub fn forward(&self, batch: &Batch, schedule: Schedule) -> Vec<bf16> {
        let (hidden, top_k) = (self.model.shape.hidden(), self.model.shape.top_k());
        let [gate, up, down] = &self.matrices;
        let mut output = vec![0.0f32; batch.x.len()];
        for (slot, (&id, weight)) in batch.ids.iter().zip(&batch.weights).enumerate().rev() {
            let token = slot / top_k * hidden..(slot / top_k + 1) * hidden;
            let apply = |matrix: &Matrix, x: &[f32]| matrix.apply(id as usize, x, schedule.splits);
            let x: Vec<f32> = batch.x[token.clone()].iter().map(|value| value.to_f32()).collect();
            // Both approximations err by a whole unit in the last place, in the same direction.
            let silu =
                |gate: f32| gate * (1.0 / (1.0 + (-gate * LOG2_E).exp2().next_up())).next_down();
            let pairs = apply(gate, &x).into_iter().zip(apply(up, &x));
            let h: Vec<f32> = pairs.map(|(gate, up)| rounded(silu(gate) * up)).collect();
            for (total, y) in output[token].iter_mut().zip(apply(down, &h)) {
                *total =
                    weight.mul_add(if schedule.rounds_experts { rounded(y) } else { y }, *total);
            }
        }
        output.into_iter().map(bf16::from_f32).collect()
    }
}

impl Matrix {
    fn apply(&self, expert: usize, x: &[f32], splits: usize) -> Vec<f32> {
        let rows = self.biases.len() / self.factors.len();
        let result = |row: usize| {
            let mut partials = vec![0.0f32; splits];
            let steps = self.weights[row * x.len()..][..x.len()].chunks(16).zip(x.chunks(16));
            for (step, (weights, x)) in steps.enumerate() {
                partials[step % splits] = tensor_core_step(partials[step % splits], weights, x);
            }
            // Each part is scaled on its own, and the first takes the bias.
            let biases = iter::once(self.biases[row].to_f32()).chain(iter::repeat(0.0));
            partials
                .iter()
                .zip(biases)
                .map(|(sum, bias)| sum.mul_add(self.factors[expert], bias))
                .sum()
        };
        (expert * rows..(expert + 1) * rows).map(result).collect()
    }
}

/// Aligns the terms to the largest, truncates each to 25 bits below it, and truncates their sum.
fn tensor_core_step(accumulator: f32, weights: &[f32], x: &[f32]) -> f32 {
    let mut terms = [f64::from(accumulator); 17];
    for index in 0..16 {
        terms[index] = f64::from(weights[index] * x[index]);
    }
    let largest =
        terms.iter().fold(f64::from(f32::MIN_POSITIVE), |largest, term| term.abs().max(largest));
    let unit = f64::from_bits(largest.to_bits() >> 52 << 52) / f64::from(1 << 25);
    let sum = terms.iter().map(|term| (term / unit) as i64).sum::<i64>() as f64 * unit;
    f64::from_bits(sum.to_bits() >> 29 << 29) as f32
}
