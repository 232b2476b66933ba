//! The scale, and the zero point or offset, with the least squared error.
//!
//! The plain scale is always tried. A float scale tries 16 multiples of it, as many negative ones
//! where the elements are not symmetric, and then 16 around the best. E4M3 tries six codes below
//! and nine above, and UE8M0 three below. A global scale is searched only where there is no other.
//! Columns with an outlier count more, unless they are many or scales span rows.
//!
//! A vector's lanes hold candidates and each weight is broadcast to them. So blocks may have any
//! size, and sums keep their order on every processor.

use nibble_moe_spec::{Element, ScaleType};

use super::grid::{Brain, Grid, Minifloat};
use super::rule::{Block, Extent, Rule};

const LANES: usize = 16;
type Lanes = [f32; LANES];
/// Weights whose errors are summed before they join the total, which would otherwise absorb them.
const RUN: usize = 1024;

/// Unlike `array::from_fn`, this is always inlined into the caller's instruction set.
#[inline(always)]
fn lanes(value: impl Fn(usize) -> f32) -> Lanes {
    let mut values = [0.0; LANES];
    for (lane, place) in values.iter_mut().enumerate() {
        *place = value(lane);
    }
    values
}

/// A weight is an outlier if its square is over so many times the mean square of the rest of its row.
const OUTLIER: f32 = 256.0;
/// How many more times the error of a weight in an outlier's column counts.
pub(super) const EMPHASIS: usize = 63;

/// The column of a row's outlier, if it has one. Models meet such a weight with an activation
/// thousands of times the usual size, which then magnifies the errors of its whole column.
#[inline(always)]
pub(super) fn outlier(row: &[f32]) -> Option<usize> {
    let mut squares = [0.0; LANES];
    for weights in row.as_chunks::<LANES>().0 {
        squares = lanes(|lane| squares[lane] + weights[lane] * weights[lane]);
    }
    let (largest, total) = (Extent::of(row).largest(), squares.iter().sum::<f32>());
    let rest = (total - largest * largest) / (row.len() - 1) as f32;
    (largest * largest > OUTLIER * rest).then(|| row.iter().position(|it| it.abs() == largest))?
}

/// What is tried for the blocks of one size.
pub(super) struct Search {
    rule: Rule,
    /// Multiples of the plain scale, of which the first is 1.
    coarse: Lanes,
    /// Multiples of the best of those, which reach to its neighbours.
    fine: Lanes,
    tries_negative: bool,
}

#[derive(Clone, Copy)]
struct Candidate {
    error: f32,
    scale: f32,
    zero_point: f32,
}

impl Search {
    /// `None` if the rule has no scales.
    pub(super) fn new(rule: Rule, block_size: usize, is_symmetric: bool) -> Option<Self> {
        let is_exact = !matches!(rule.scale_type()?, ScaleType::E4m3 | ScaleType::Ue8m0);
        // The larger a block, the more it gains by clipping its outliers. Floats gain by moving
        // their largest weights to where the steps are finer.
        let clipped = match block_size {
            0..=32 => 0.78,
            33..=256 => 0.6,
            _ => 0.35,
        };
        // So does a block with few steps.
        let clipped = clipped * [0.6, 0.8, 1.0][rule.format.element.bits().min(4) - 2];
        let (least, most): (f32, f32) = match rule.format.element {
            Element::E4m3 | Element::E5m2 => (0.96, 1.9),
            Element::E2m3 | Element::E3m2 => (0.9, 1.6),
            element if element.bits() > 5 => (clipped + (1.0 - clipped) * 0.7, 1.03),
            Element::E2m1 => (clipped, 1.6),
            _ => (clipped, 1.15),
        };
        // Products alone, since `powf` differs between machines. Four roots give a sixteenth.
        let step = (most / least).sqrt().sqrt().sqrt().sqrt();
        let power = |lane| (0..lane).fold(least, |ratio, _| ratio * step);
        Some(Self {
            rule,
            coarse: lanes(|lane| if lane == 0 { 1.0 } else { power(lane) }),
            fine: lanes(|lane| 1.0 + (step - 1.0) * (lane as f32 - 7.5) / 8.0),
            // A negative scale mirrors the elements, which then suit other blocks.
            tries_negative: is_exact
                && !is_symmetric
                && !rule.has_zero_points()
                && !rule.has_offsets(),
        })
    }

    /// A block that is at least as near to these weights as `plain`.
    #[inline(always)]
    pub(super) fn improve(
        &self,
        grid: &impl Grid,
        weights: &[f32],
        (extent, plain): (Extent, Block),
        global: f32,
    ) -> Block {
        let Block { scale, zero_point, .. } = plain;
        let best = Candidate { error: f32::INFINITY, scale, zero_point };
        let mut trial = Trial { rule: self.rule, grid, weights, global, unit: scale, best };
        let first = match self.rule.scale_type() {
            // The neighbouring codes: nine above, then six below.
            Some(ScaleType::E4m3) => lanes(|lane| {
                let codes = (lane as u32).wrapping_sub(if lane < 10 { 0 } else { 16 });
                let moved = f32::from_bits(scale.to_bits().wrapping_add(codes << 20));
                Minifloat::E4M3.nearest(moved, 0.0).0
            }),
            // The plain one is the least that does not clip.
            Some(ScaleType::Ue8m0) => lanes(|lane| scale / (1 << (lane % 4)) as f32),
            _ => self.multiples(scale, &self.coarse),
        };
        let mut zero_points = self.centred(&first, extent, global);
        zero_points[0] = zero_point;
        trial.consider(first, zero_points);

        if self.tries_negative {
            let (reach, element) = self.rule.fit(extent.negated());
            trial.consider(self.multiples(-reach / (element * global), &self.coarse), [0.0; LANES]);
        }
        if self.rule.has_zero_points() {
            let Candidate { scale, zero_point, .. } = trial.best;
            let around = lanes(|lane| self.rule.zero_point(zero_point + lane as f32 - 8.0));
            trial.consider([scale; LANES], around);
        }
        if self.rule.has_offsets() {
            let Candidate { scale, zero_point, .. } = trial.best;
            let moved = |lane| zero_point + scale * (lane as f32 - 7.5) / 8.0;
            trial.consider([scale; LANES], lanes(|lane| self.rule.offset(moved(lane)).0));
        }
        if !matches!(self.rule.scale_type(), Some(ScaleType::E4m3 | ScaleType::Ue8m0)) {
            let Candidate { scale, zero_point, .. } = trial.best;
            let scales = self.multiples(scale, &self.fine);
            let middle = zero_point + 0.5 * self.rule.range.1 * scale;
            let has_offsets = self.rule.has_offsets();
            trial.consider(
                scales,
                if has_offsets { self.offsets(&scales, middle) } else { [zero_point; LANES] },
            );
        }

        let Candidate { scale, zero_point, .. } = trial.best;
        let (size, mut scale_bits) = self.rule.round_scale(scale.abs());
        if scale < 0.0 {
            scale_bits |= 1 << (8 * self.rule.scale_bytes() - 1);
        }
        Block { scale: size.copysign(scale), scale_bits, zero_point, reciprocal: None }
    }

    /// Rounded to the type of the scales.
    #[inline(always)]
    fn multiples(&self, scale: f32, ratios: &Lanes) -> Lanes {
        match self.rule.scale_type() {
            Some(ScaleType::Bf16) => lanes(|lane| Brain.nearest(scale * ratios[lane], 0.0).0),
            Some(ScaleType::F16) => lanes(|it| Minifloat::F16.nearest(scale * ratios[it], 0.0).0),
            _ => lanes(|lane| scale * ratios[lane]),
        }
    }

    /// The zero points at which each scale clips both ends of a block alike.
    #[inline(always)]
    fn centred(&self, scales: &Lanes, extent: Extent, global: f32) -> Lanes {
        let (middle, code) = (0.5 * (extent.low + extent.high), 0.5 * self.rule.range.1);
        match self.rule.has_zero_points() {
            true => lanes(|lane| self.rule.zero_point(code - middle / (scales[lane] * global))),
            false if self.rule.has_offsets() => self.offsets(scales, middle / global),
            false => [0.0; LANES],
        }
    }

    /// Those that give each scale's weights this middle.
    #[inline(always)]
    fn offsets(&self, scales: &Lanes, middle: f32) -> Lanes {
        lanes(|lane| self.rule.offset(middle - 0.5 * self.rule.range.1 * scales[lane]).0)
    }
}

/// The candidates of one block so far.
struct Trial<'a, G> {
    rule: Rule,
    grid: &'a G,
    weights: &'a [f32],
    global: f32,
    /// The scale that errors are counted in, so that their squares neither overflow nor vanish.
    unit: f32,
    best: Candidate,
}

impl<G: Grid> Trial<'_, G> {
    /// A scale of zero or infinity gives an error of NaN, and so never wins.
    #[inline(always)]
    fn consider(&mut self, scales: Lanes, zero_points: Lanes) {
        let reciprocals = lanes(|lane| 1.0 / (scales[lane] * self.global));
        let shifts = lanes(|lane| self.rule.shift_and_zero(zero_points[lane], self.global).0);
        let zeros = lanes(|lane| self.rule.shift_and_zero(zero_points[lane], self.global).1);
        let mut totals = [0.0; LANES];
        for run in self.weights.chunks(RUN) {
            let mut sums = [0.0; LANES];
            for &weight in run {
                for lane in 0..LANES {
                    let x = (weight - shifts[lane]) * reciprocals[lane];
                    let miss = self.grid.nearest(x, zeros[lane]).0 - x;
                    sums[lane] += miss * miss;
                }
            }
            totals = lanes(|lane| totals[lane] + sums[lane]);
        }
        let errors = lanes(|lane| {
            let size = scales[lane] / self.unit;
            totals[lane] * size * size
        });
        // Errors order as their bits do, with NaN last. The lane takes the place of the last four.
        let mut least = u32::MAX;
        for (lane, error) in errors.iter().enumerate() {
            least = least.min(error.to_bits() & !(LANES as u32 - 1) | lane as u32);
        }
        let lane = least as usize % LANES;
        let (error, scale, zero_point) = (errors[lane], scales[lane], zero_points[lane]);
        let new = Candidate { error, scale, zero_point };
        self.best = std::hint::select_unpredictable(error < self.best.error, new, self.best);
    }
}
