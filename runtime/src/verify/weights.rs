//! Seeded tensors for any layer.

use std::collections::BTreeMap;

use fastrand::Rng;
use half::bf16;
use nibble_moe_codegen::spec::{Definition, Format, GlobalScale, Matrix, Projection, ScaleType};
use nibble_moe_codegen::{Shape, Spec, TensorSpec};
use rayon::prelude::*;

use super::random::{generator, uniform};
use crate::cpu::decode;
use crate::{Error, Result, Tensor};

/// Fills the padding between scales. It is NaN in every scale type, so reading it shows.
const JUNK: u8 = 0xFF;
/// Weights in a [`Kind::SmallIntegers`] row of the down matrix. Gate and up are at most 5 (two
/// products of up to 2, and a bias), their product 25, and so a row's result 5·2·25 + 1 < 256.
const SMALL_DOWN_WEIGHTS: usize = 5;

/// What synthetic data looks like.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// Every code, scales that differ from block to block, and global scales that differ from
    /// matrix to matrix. Values going into the epilogue are of the order of 1.
    Varied,
    /// Sparse small integers. With an epilogue such as `Relu2` or `gate * up`, no rounding before
    /// the last changes a value, so there is one right output.
    SmallIntegers,
}

/// Host tensors for a layer, by name. They depend only on the arguments.
pub fn synthetic_tensors(
    spec: &Spec,
    shape: &Shape,
    kind: Kind,
    seed: u64,
) -> Result<BTreeMap<String, Tensor>> {
    let definition = Definition::of(spec);
    definition.check(shape)?;
    let make = |tensor: TensorSpec| {
        let (prefix, part) = tensor.name().split_once('.').expect("a name has two parts");
        let projection = if prefix == "down" { Projection::Down } else { Projection::Up };
        let source = definition.source(projection, shape);
        let matrix = SyntheticMatrix {
            storage: definition.matrix(projection.gemm()),
            rows: source.tensor_rows,
            columns: source.columns,
            sparse: projection == Projection::Down,
            kind,
        };
        let floats = |value: &(dyn Fn(&mut Rng) -> f32 + Sync)| {
            fill(&tensor, seed, |rng, bytes| {
                bytes.as_chunks_mut().0.fill_with(|| value(rng).to_le_bytes())
            })
        };
        let filled = match (prefix, part, kind) {
            ("routing", ..) => floats(&|rng| uniform(rng, -0.1, 0.1)),
            ("epilogue", _, Kind::Varied) => floats(&|rng| uniform(rng, 1.0, 3.0)),
            ("epilogue", _, Kind::SmallIntegers) => floats(&|rng| rng.u8(1..=3).into()),
            (_, "global_scale", _) => floats(&|rng| matrix.global_scale(rng)),
            (_, "weight", _) => fill(&tensor, seed, |rng, bytes| matrix.codes(rng, bytes)),
            (_, "bias", _) => fill(&tensor, seed, |rng, bytes| matrix.biases(rng, bytes)),
            (_, "scale", _) => {
                let offsets = matrix.scale_offsets();
                fill(&tensor, seed, |rng, bytes| matrix.scales(&offsets, rng, bytes))
            }
            _ => unreachable!("a layer has no tensor `{}`", tensor.name()),
        };
        Ok((tensor.name().to_owned(), filled?))
    };
    spec.tensors(shape)?.into_iter().map(make).collect()
}

/// Makes a tensor, giving each expert a generator of its own.
fn fill(
    tensor: &TensorSpec,
    seed: u64,
    expert: impl Fn(&mut Rng, &mut [u8]) + Sync,
) -> Result<Tensor> {
    let size = tensor.shape().iter().product::<usize>() * tensor.dtype().size();
    let mut bytes: Vec<u8> = bytemuck::allocation::try_zeroed_vec(size).map_err(|()| {
        Error::Device(format!(
            "the host could not allocate {size} bytes for `{}`; try fewer experts",
            tensor.name()
        ))
    })?;
    bytes.par_chunks_mut(size / tensor.shape()[0]).enumerate().for_each(|(index, bytes)| {
        expert(&mut generator(seed, tensor.name(), index), bytes);
    });
    Tensor::from_bytes(tensor.dtype(), tensor.shape(), bytes)
}

/// One expert's share of the tensors with one prefix.
struct SyntheticMatrix<'a> {
    storage: &'a Matrix,
    rows: usize,
    columns: usize,
    sparse: bool,
    kind: Kind,
}

impl SyntheticMatrix<'_> {
    fn codes(&self, rng: &mut Rng, bytes: &mut [u8]) {
        if self.kind == Kind::Varied {
            return rng.fill(bytes);
        }
        let elements = decode::elements(self.storage.format.element);
        let codes = [0.0, 1.0, -1.0].map(|value| {
            (0..16).find(|&code| elements[usize::from(code)] == value).expect("it has 0 and ±1")
        });
        if !self.sparse {
            return bytes.fill_with(|| codes[rng.usize(..3)] | codes[rng.usize(..3)] << 4);
        }
        let zero: u8 = codes[0];
        bytes.fill(zero | zero << 4);
        for row in bytes.chunks_exact_mut(self.columns / 2) {
            for _ in 0..SMALL_DOWN_WEIGHTS {
                let byte = zero | codes[rng.usize(1..3)] << 4;
                row[rng.usize(..row.len())] = if rng.bool() { byte } else { byte.rotate_left(4) };
            }
        }
    }

    fn biases(&self, rng: &mut Rng, bytes: &mut [u8]) {
        let bias = || match self.kind {
            Kind::Varied => uniform(rng, -1.0, 1.0),
            Kind::SmallIntegers => rng.i8(-1..=1).into(),
        };
        let biases = std::iter::repeat_with(bias).map(|bias| bf16::from_f32(bias).to_le_bytes());
        bytes.as_chunks_mut().0.iter_mut().zip(biases).for_each(|(bytes, bias)| *bytes = bias);
    }

    fn scale_offsets(&self) -> Vec<usize> {
        let blocks = self.columns / self.storage.format.transitional_block();
        let layout = &self.storage.scales;
        let padded = layout.padded(self.rows, blocks);
        let offset = |index| layout.offset(index / blocks, index % blocks, padded);
        (0..self.rows * blocks).into_par_iter().filter_map(offset).collect()
    }

    /// The spread is a few binades, so that the first product can be exact and its bound tight.
    fn scales(&self, offsets: &[usize], rng: &mut Rng, bytes: &mut [u8]) {
        let scale = self.storage.format.transitional_scale();
        let (exponent_bias, mantissa_bits) = match scale {
            ScaleType::Bf16 => (127, 7),
            ScaleType::E4m3 => (7, 3),
            ScaleType::Ue8m0 => (127, 0),
            _ => unreachable!("the parser does not accept it"),
        };
        let bits_of_power = |exponent: i32| ((exponent + exponent_bias) as u16) << mantissa_bits;
        let lowest = self.lowest_exponent();
        let varied = bits_of_power(lowest)..bits_of_power(lowest + self.binades());
        bytes.fill(JUNK);
        for &offset in offsets {
            let bits = match self.kind {
                Kind::Varied => rng.u16(varied.clone()),
                Kind::SmallIntegers => bits_of_power(rng.i32(0..=1)),
            };
            if scale == ScaleType::Bf16 {
                let sign = u16::from(rng.bool()) << 15;
                bytes.as_chunks_mut().0[offset] = (sign | bits).to_le_bytes();
            } else {
                bytes[offset] = bits as u8;
            }
        }
    }

    fn global_scale(&self, rng: &mut Rng) -> f32 {
        if self.kind == Kind::SmallIntegers {
            return 1.0;
        }
        let factor = self.ideal_scale() / libm::ldexpf(1.0, self.lowest_exponent());
        let factor = factor * uniform(rng, 0.5, 2.0);
        if self.storage.format.global == Some(GlobalScale::Divisor) { 1.0 / factor } else { factor }
    }

    fn binades(&self) -> i32 {
        if self.storage.format.transitional_scale() == ScaleType::Bf16 { 2 } else { 4 }
    }

    /// The least block scale at which a row about keeps the size of its input.
    fn ideal_scale(&self) -> f32 {
        let elements = decode::elements(self.storage.format.element);
        let mean_square = elements.iter().map(|element| element * element).sum::<f32>() / 16.0;
        libm::ldexpf(1.0, 1 - self.binades()) / (mean_square * self.columns as f32).sqrt()
    }

    fn lowest_exponent(&self) -> i32 {
        let ideal = libm::ilogbf(self.ideal_scale());
        match self.storage.format {
            // Exporters choose the global scale so that block scales are large.
            Format { global: Some(_), .. } => 4,
            format if format.transitional_scale() == ScaleType::E4m3 => ideal.max(-6),
            _ => ideal,
        }
    }
}
