//! Seeded inputs.

use fastrand::Rng;
use half::bf16;
use nibble_moe_codegen::Shape;

use super::Kind;
use super::random::{generator, uniform};

/// The most that a coarse token's integers add up to in magnitude. With the narrow spread of
/// [`Kind::Varied`] scales, every partial sum of the first product then fits FP32's 24 bits.
const COARSE_SUM: f32 = 16_000.0;
/// Values in a fine token. The bound on a sum that rounds grows with the number of its terms.
const FINE_VALUES: usize = 64;
/// The root mean square of a [`Kind::Varied`] token.
const TOKEN_RMS: f32 = 1.5;

/// The inputs of one call, dense and on the host.
#[derive(Debug, Clone, Default)]
pub struct Batch {
    /// T.
    pub tokens: usize,
    /// `[T, H]`.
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
        let mut batch = Self { tokens, ..Self::default() };
        for token in 0..tokens {
            let rng = &mut generator(seed, "token", token);
            let x = match kind {
                Kind::Varied if token % 3 == 2 => fine_token(shape.hidden(), rng),
                Kind::Varied => coarse_token(shape.hidden(), rng),
                Kind::SmallIntegers => sparse_token(shape.hidden(), 2, rng, sign),
            };
            batch.x.extend(x.into_iter().map(bf16::from_f32));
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
        let mut batch = Self { tokens: tokens.len(), ..Self::default() };
        for &token in tokens {
            batch.x.extend(self.row(&self.x, token));
            batch.ids.extend(self.row(&self.ids, token));
            batch.weights.extend(self.row(&self.weights, token));
            batch.logits.extend(self.row(&self.logits, token));
        }
        batch
    }

    pub(super) fn row<'a, T>(&self, values: &'a [T], token: usize) -> &'a [T] {
        let width = values.len() / self.tokens;
        &values[token * width..][..width]
    }
}

/// Dense, and on a grid coarse enough that the first product is exact at any width.
fn coarse_token(width: usize, rng: &mut Rng) -> Vec<f32> {
    let reach = (2.0 * COARSE_SUM / width as f32).min(255.0);
    // Rounding at random keeps the mean magnitude, also where it is below 1.
    let integer = |_| (reach * rng.f32() + rng.f32()).floor() * sign(rng);
    normalized((0..width).map(integer).collect())
}

/// Sparse, with every bit of BF16 in use.
fn fine_token(width: usize, rng: &mut Rng) -> Vec<f32> {
    normalized(sparse_token(width, FINE_VALUES, rng, bell))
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

/// Roughly normal, with variance 1.
fn bell(rng: &mut Rng) -> f32 {
    (0..3).map(|_| uniform(rng, -1.0, 1.0)).sum()
}
