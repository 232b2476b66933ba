//! Rounding to the nearest element. Nothing here branches, so that loops over it vectorise.

use half::bf16;
use nibble_moe_spec::FloatType;

use super::codebook::Codebook;

const SIGN: u32 = 1 << 31;
const EXPONENT: u32 = 0xff << 23;

/// The values of an element type. Rounding saturates, and a tie goes to the even code.
pub(crate) trait Grid: Sync {
    /// The nearest value to `x` and its code, where the code `zero_point` stands for zero.
    fn nearest(&self, x: f32, zero_point: f32) -> (f32, u16);
}

/// Unlike `f32::clamp`, this is one instruction for each bound.
#[inline(always)]
fn clamp(x: f32, low: f32, high: f32) -> f32 {
    let x = if x > low { x } else { low };
    if x < high { x } else { high }
}

/// Consecutive whole numbers.
pub(super) struct Integers {
    low: f32,
    high: f32,
    code_of_zero: u16,
    mask: u16,
}

impl Integers {
    pub(super) fn new(codebook: &Codebook, bits: usize) -> Self {
        let (low, high) = codebook.range();
        Self { low, high, code_of_zero: codebook.nearest(0.0).1, mask: (1 << bits) - 1 }
    }
}

impl Grid for Integers {
    #[inline(always)]
    fn nearest(&self, x: f32, zero_point: f32) -> (f32, u16) {
        // Near 1.5 · 2^23 the last bit of an F32 is worth 1, so adding it rounds to a whole number
        // and leaves that, in two's complement, in the low bits.
        const SHIFT: f32 = 12_582_912.0;
        let shifted = clamp(x, self.low - zero_point, self.high - zero_point) + SHIFT;
        let code = ((shifted + zero_point).to_bits() as u16).wrapping_add(self.code_of_zero);
        (shifted - SHIFT, code & self.mask)
    }
}

/// A sign, an exponent and a mantissa, with subnormals.
#[derive(Clone, Copy)]
pub(crate) struct Minifloat {
    bits: u32,
    mantissa_bits: u32,
    least_normal: f32,
    largest: f32,
}

impl Minifloat {
    pub(super) const E4M3: Self = Self::of(FloatType::E4M3);
    pub(super) const F16: Self = Self::of(FloatType::F16);

    /// For any type whose exponent is narrower than an F32's.
    pub(crate) const fn of(float: FloatType) -> Self {
        Self {
            bits: float.bits(),
            mantissa_bits: float.mantissa_bits,
            least_normal: float.value(1 << float.mantissa_bits),
            largest: float.value(float.largest),
        }
    }
}

impl Grid for Minifloat {
    #[inline(always)]
    fn nearest(&self, x: f32, _: f32) -> (f32, u16) {
        let (size, sign) = (x.abs(), x.to_bits() & SIGN);
        let size = if size < self.largest { size } else { self.largest };
        // The last bit of `shift` is worth one step of the value's binade, so adding it rounds, and
        // the sum's low bits count the steps.
        let (least, dropped) = (self.least_normal.to_bits(), 23 - self.mantissa_bits);
        let binade = (size.to_bits() & EXPONENT).max(least);
        let shift = f32::from_bits(binade.wrapping_add(dropped << 23));
        let shifted = size + shift;
        let steps = shifted.to_bits().wrapping_sub(shift.to_bits());
        let code = steps.wrapping_add(binade.wrapping_sub(least) >> dropped);
        let value = f32::from_bits((shifted - shift).to_bits() | sign);
        (value, (code | sign >> (32 - self.bits)) as u16)
    }
}

/// BF16, whose exponents leave a [`Minifloat`] no room to shift.
pub(super) struct Brain;

impl Grid for Brain {
    #[inline(always)]
    fn nearest(&self, x: f32, _: f32) -> (f32, u16) {
        const LARGEST: f32 = bf16::MAX.to_f32_const();
        let bits = clamp(x, -LARGEST, LARGEST).to_bits();
        let code = bits.wrapping_add(0x7fff).wrapping_add(bits >> 16 & 1) >> 16;
        (f32::from_bits(code << 16), code as u16)
    }
}

/// Up to N values, rising.
pub(super) struct Table<const N: usize> {
    /// The [`rank`] of the least number that rounds to each.
    starts: [i32; N],
    values: [f32; N],
    codes: [u32; N],
}

impl<const N: usize> Table<N> {
    pub(super) fn new(codebook: &Codebook) -> Self {
        let last = codebook.entries().len() - 1;
        let start = |place: usize| {
            let (mut low, mut high) = (rank(f32::NEG_INFINITY), rank(f32::INFINITY));
            while low < high {
                let middle = low.midpoint(high).min(high - 1);
                // `rank` is its own inverse.
                let value = f32::from_bits(rank(f32::from_bits(middle as u32)) as u32);
                if codebook.place(value) < place { low = middle + 1 } else { high = middle }
            }
            low
        };
        Self {
            starts: std::array::from_fn(start),
            values: std::array::from_fn(|place| codebook.entries()[place.min(last)].0),
            codes: std::array::from_fn(|place| codebook.entries()[place.min(last)].1.into()),
        }
    }
}

impl<const N: usize> Grid for Table<N> {
    #[inline(always)]
    fn nearest(&self, x: f32, _: f32) -> (f32, u16) {
        let (rank, mut value, mut code) = (rank(x), self.values[0], self.codes[0]);
        for place in 1..N {
            let (reached, next) = (rank >= self.starts[place], self.values[place]);
            value = std::hint::select_unpredictable(reached, next, value);
            code = std::hint::select_unpredictable(reached, self.codes[place], code);
        }
        (value, code as u16)
    }
}

/// An integer that orders as the value does, with −0 before 0.
#[inline(always)]
fn rank(x: f32) -> i32 {
    let bits = x.to_bits() as i32;
    bits ^ ((bits >> 31) as u32 >> 1) as i32
}

#[cfg(test)]
mod tests {
    use nibble_moe_spec::Element;

    use super::*;

    /// On every value, every midpoint, their neighbours, and numbers of any size.
    fn agrees(grid: &impl Grid, codebook: &Codebook) {
        let mut random = fastrand::Rng::with_seed(1);
        let pairs = codebook.entries().windows(2);
        let edges = pairs.flat_map(|it| [it[0].0, it[1].0, it[0].0 / 2.0 + it[1].0 / 2.0]);
        let near = edges.flat_map(|x| [x.next_down(), x, x.next_up()]);
        let any = (0..10_000).map(|_| f32::from_bits(random.u32(..))).filter(|x| !x.is_nan());
        for x in near.chain(any).chain([0.0, -0.0]) {
            assert_eq!(grid.nearest(x, 0.0), codebook.nearest(x), "{x:e}");
        }
    }

    #[test]
    fn each_grid_rounds_as_a_search_among_its_decoded_values() {
        for (_, element) in Element::NAMED {
            let codebook = Codebook::new(element.values());
            match *element {
                Element::Bf16 => agrees(&Brain, &codebook),
                Element::Float(float) => agrees(&Minifloat::of(float), &codebook),
                Element::Table(_) => {}
                _ => agrees(&Integers::new(&codebook, element.bits()), &codebook),
            }
        }
        for values in
            [[0.5, -0.0, 3.0, 0.0, -1.0, 3.0, 0.5, 0.7], [-1., 1., 2., 3., 4., 5., 6., 7.]]
        {
            let codebook = Codebook::new(values);
            agrees(&super::Table::<8>::new(&codebook), &codebook);
        }
    }
}
