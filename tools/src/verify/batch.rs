//! Seeded inputs.
//!
//! The worst case of two long products of arbitrary data would be as large as the output. So two
//! tokens in three are integers that keep the first product exact, and the third is sparse.

use fastrand::Rng;
use half::{bf16, f16, slice::HalfFloatSliceExt};
use nibble_moe_codegen::spec::{
    Activations, Buffer, Definition, Fp8Weights, Part, Projection, Role,
};
use nibble_moe_codegen::{DType, Operands, Shape, Spec};
use nibble_moe_reference::host::narrow;
use nibble_moe_runtime::Tensor;

use super::Kind;
use super::random::{bell, generator, uniform};
use super::recipe::Recipe;

/// The most that a coarse token's integers add up to in magnitude. With [`Kind::Varied`] weights of
/// MxInt4, NVFP4 or MXFP4, every partial sum of the first product then fits FP32's 24 bits.
const COARSE_SUM: f32 = 16_000.0;
/// The least that they add up to, for weights too fine for any sum to be exact.
const SPARSE_SUM: f32 = 128.0;
/// The same for weights rounded to E4M3, which no sum of 14 bits holds exactly.
const SPARSE_SUM_OF_ROUNDED: f32 = 16.0;
/// Quantized to NVFP4, 1 is a code of 6 times a scale with four significant bits: up to 3·15 units.
const NVFP4_QUANTA: f32 = 45.0;
/// FP8's accumulator has 10 bits fewer, of which products of either sign need only some.
const FP8_QUANTA: f32 = 128.0;
/// Values in a fine token. The bound on a sum that rounds grows with the number of its terms.
const FINE_VALUES: usize = 64;
const FINE_VALUES_IN_FP8: usize = 8;
/// The root mean square of a [`Kind::Varied`] token.
const TOKEN_RMS: f32 = 1.5;

/// The inputs of one call, dense and on the host.
#[derive(Debug, Clone, Default)]
pub struct Batch {
    /// T.
    pub tokens: usize,
    /// `[T, H]`. Seeded values are exact in F16 too.
    pub x: Vec<bf16>,
    /// `[T, k]`, distinct within a token.
    pub ids: Vec<i32>,
    /// `[T, k]`.
    pub weights: Vec<f32>,
    /// `[T, E]`, unrelated to the ids and weights.
    pub logits: Vec<f32>,
}

impl Batch {
    /// Tokens that all differ. With one seed, a smaller batch is the start of a larger one.
    pub fn synthetic(shape: &Shape, kind: Kind, tokens: usize, seed: u64) -> Self {
        Self::seeded(shape, kind, tokens, seed, (COARSE_SUM, FINE_VALUES), 1.0)
    }

    /// [`Self::synthetic`] for the seeded tensors of any layer. Finer weights get sparser tokens,
    /// which keeps the bound tight, and weights that no scale makes small get smaller tokens.
    pub fn for_layer(spec: &Spec, shape: &Shape, kind: Kind, tokens: usize, seed: u64) -> Self {
        let parts = Definition::of(spec).parts(shape).expect("the block suits the shape");
        let readers = parts.iter().filter(|part| match part.role {
            Some(role) => role != Role::Router && !role.is_norm() && reads_input(spec, role, shape),
            None => true,
        });
        let (mut sum, mut fine, mut gain) = (COARSE_SUM, FINE_VALUES, 1.0f32);
        for Part { definition, shape, .. } in readers {
            let first = Recipe::new(definition, Projection::Up, shape, Kind::Varied);
            // A linear has no second product to magnify the first one's bound.
            if definition.gemms().len() > 1 {
                let finer = match definition.activation_mode() {
                    Activations::NvFp4 => NVFP4_QUANTA,
                    mode if mode == Activations::Fp8 || definition.fp8_weights().is_some() => {
                        FP8_QUANTA
                    }
                    _ => 1.0,
                };
                let exact = (1 << f32::MANTISSA_DIGITS) as f32 / (finer * first.quanta());
                sum = sum.min(match definition.fp8_weights() {
                    Some(Fp8Weights::Rounded) => SPARSE_SUM_OF_ROUNDED,
                    _ => exact.max(SPARSE_SUM),
                });
            }
            if Operands::of(Definition::of(spec)).is_fp8() {
                fine = FINE_VALUES_IN_FP8;
            }
            gain = gain.max(first.excess_gain());
        }
        let size = if kind == Kind::Varied { 1.0 / gain } else { 1.0 };
        Self::seeded(shape, kind, tokens, seed, (sum, fine), size)
    }

    /// `sum` is that of a coarse token, `fine` the values in a fine one, and `size` a power of two.
    fn seeded(
        shape: &Shape,
        kind: Kind,
        tokens: usize,
        seed: u64,
        (sum, fine): (f32, usize),
        size: f32,
    ) -> Self {
        let mut batch = Self { tokens, ..Self::default() };
        for token in 0..tokens {
            let rng = &mut generator(seed, "token", token);
            let x = match kind {
                Kind::Varied if token % 3 == 2 => fine_token(shape.hidden(), fine, rng),
                Kind::Varied => coarse_token(shape.hidden(), sum, rng),
                Kind::SmallIntegers => sparse_token(shape.hidden(), 2, rng, sign),
            };
            batch.x.extend(x.into_iter().map(|value| in_both_precisions(value * size)));
            let mut ids = rng.choose_multiple(0..shape.experts() as i32, shape.top_k());
            rng.shuffle(&mut ids);
            batch.ids.extend(ids);
            batch.weights.extend((0..shape.top_k()).map(|_| match kind {
                Kind::Varied => uniform(rng, 0.1, 1.0),
                Kind::SmallIntegers => f32::from(rng.u8(1..=3)),
            }));
            batch.logits.extend((0..shape.experts()).map(|_| 2.0 * bell(rng)));
        }
        batch
    }

    /// The first `tokens` tokens, or if there are too few, all of them and then random repeats.
    /// An [`Oracle`](super::Oracle) evaluates a token once, so a large batch costs it no more.
    pub fn resized(&self, tokens: usize) -> Self {
        let mut rng = Rng::with_seed(tokens as u64);
        let source = |token| if token < self.tokens { token } else { rng.usize(..self.tokens) };
        self.select(&(0..tokens).map(source).collect::<Vec<_>>())
    }

    /// The tokens at these positions.
    pub fn select(&self, tokens: &[usize]) -> Self {
        Self {
            tokens: tokens.len(),
            x: rows(&self.x, self.tokens, tokens),
            ids: rows(&self.ids, self.tokens, tokens),
            weights: rows(&self.weights, self.tokens, tokens),
            logits: rows(&self.logits, self.tokens, tokens),
        }
    }

    /// The tokens as a host tensor of a layer's precision.
    pub fn input(&self, dtype: DType) -> Tensor {
        let x = self.x.to_f32_vec();
        let shape = [self.tokens, x.len() / self.tokens.max(1)];
        Tensor::from_bytes(dtype, &shape, narrow(dtype, &x)).expect("the tokens are of one width")
    }
}

/// How many tokens take so many multiply-adds.
pub(crate) fn affordable(work: usize, spec: &Spec, shape: &Shape) -> usize {
    let matrices = shape.top_k() * Definition::of(spec).projections().len();
    work / (matrices * shape.hidden() * shape.intermediate())
}

/// Whether a block's part sees the tokens as they are given.
pub(super) fn reads_input(spec: &Spec, role: Role, shape: &Shape) -> bool {
    let block = Definition::of(spec).block().expect("only a block has parts");
    block.wiring(role, shape).input == Buffer::Input
}

/// One of `count` equal rows.
pub(super) fn row<T>(values: &[T], count: usize, index: usize) -> &[T] {
    let width = values.len() / count;
    &values[index * width..][..width]
}

pub(super) fn rows<T: Copy>(values: &[T], count: usize, indices: &[usize]) -> Vec<T> {
    indices.iter().map(|&index| row(values, count, index)).collect::<Vec<_>>().concat()
}

fn in_both_precisions(value: f32) -> bf16 {
    bf16::from_f32(f16::from_f32(bf16::from_f32(value).to_f32()).to_f32())
}

/// Integers whose magnitudes add up to about `sum`, so that the first product can be exact.
fn coarse_token(width: usize, sum: f32, rng: &mut Rng) -> Vec<f32> {
    let reach = (2.0 * sum / width as f32).min(255.0);
    // Rounding at random keeps the mean magnitude, also where it is below 1.
    let integer = |_| (reach * rng.f32() + rng.f32()).floor() * sign(rng);
    normalized((0..width).map(integer).collect())
}

/// Sparse, with every bit of BF16 in use.
fn fine_token(width: usize, count: usize, rng: &mut Rng) -> Vec<f32> {
    normalized(sparse_token(width, count, rng, bell))
}

fn sparse_token(width: usize, count: usize, rng: &mut Rng, value: fn(&mut Rng) -> f32) -> Vec<f32> {
    let mut token = vec![0.0; width];
    for _ in 0..count {
        token[rng.usize(..width)] = value(rng);
    }
    token
}

/// Scales by a power of two, which keeps a token on its grid.
fn normalized(token: Vec<f32>) -> Vec<f32> {
    let rms = (token.iter().map(|value| value * value).sum::<f32>() / token.len() as f32).sqrt();
    let factor = libm::ldexpf(1.0, (TOKEN_RMS / rms).log2().round() as i32);
    token.into_iter().map(|value| value * factor).collect()
}

fn sign(rng: &mut Rng) -> f32 {
    if rng.bool() { 1.0 } else { -1.0 }
}
