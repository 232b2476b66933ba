//! Rounding row-major matrices into a format, on all cores.

use std::{collections::BTreeSet, iter::repeat_n};

use nibble_moe_spec::{BlockScale, Element, Format, GlobalScale, Precision, ScaleType, Span};
use rayon::prelude::*;

use super::codebook::Codebook;
use super::grid::{Brain, Grid, Integers, Minifloat, Table};
use super::rule::{Block, Extent, Rule};
use super::search::{EMPHASIS, Search, outlier};
use crate::{Error, decode, rotation::rotate};

/// About how many weights one task takes.
const TASK: usize = 1 << 15;
/// Every row and every block is a multiple of this many weights.
const GRANULE: usize = 16;

/// How weights become a format.
pub struct Rounding {
    rule: Rule,
    codebook: Codebook,
    search: bool,
    rotation: Option<usize>,
}

/// A matrix or some of its rows, as the bytes of row-major tensors.
#[derive(Default)]
pub struct Rounded {
    pub codes: Vec<u8>,
    /// Empty if the format has none.
    pub scales: Vec<u8>,
    /// One to a byte. Empty if the format has none.
    pub zero_points: Vec<u8>,
    /// Empty if the format has none.
    pub offsets: Vec<u8>,
    /// As the format stores it, and 1 if it has none.
    pub global_scale: f32,
    /// The sum of the squares of what each weight changed by.
    pub squared_error: f64,
    /// The sum of the squares of the weights.
    pub squared_size: f64,
}

/// A weight that cannot be rounded.
#[derive(Debug, Clone, Copy)]
pub struct Fault {
    /// Which of the matrices holds it.
    pub matrix: usize,
    /// Its row there, or the first of its block.
    pub row: usize,
    /// Only of one that is not finite.
    column: Option<usize>,
    value: f32,
}

impl Fault {
    /// With the name and the row that a user knows it by.
    pub fn error(self, name: &str, row: usize) -> Error {
        let value = self.value;
        Error::tensor(match self.column {
            Some(column) => {
                format!(
                    "{name} is {value} at row {row}, column {column}; every weight must be finite"
                )
            }
            None => format!(
                "{name} reaches {value} in the block at row {row}, which is more than its format \
                 holds; declare a wider scale or a global one"
            ),
        })
    }
}

impl Rounding {
    /// With each scale from its block's extremes. A table's values are first rounded to `precision`.
    pub fn new(format: Format, precision: Precision) -> Self {
        let codebook = match format.element {
            Element::Table(_) => Codebook::new(format.element.values_in(precision)),
            element => Codebook::new(element.values()),
        };
        Self {
            rule: Rule { format, range: codebook.range() },
            codebook,
            search: false,
            rotation: None,
        }
    }

    /// Whether scales are searched for the least error.
    #[must_use]
    pub fn search(self, search: bool) -> Self {
        Self { search: search && self.rule.format.element.bits() < 16, ..self }
    }

    /// The size of a rotation of each row, which comes first and must divide it.
    #[must_use]
    pub fn rotation(self, rotation: Option<usize>) -> Self {
        Self { rotation, ..self }
    }

    /// The rows and columns that share a scale.
    pub(super) fn block_size(&self, columns: usize) -> [usize; 2] {
        self.rule.format.scale.map_or([1, columns], |scale| scale.per.extent(columns))
    }

    /// Rounds matrices that share a global scale, as exporters have gate and up do. `columns` must
    /// be a multiple of 16.
    pub fn round(&self, matrices: &[Vec<f32>], columns: usize) -> Result<Vec<Rounded>, Fault> {
        assert!(columns.is_multiple_of(GRANULE), "the sizes were checked");
        if let Some(size) = self.rotation {
            finite_extent(matrices, columns)?;
            let mut rotated = matrices.to_vec();
            let rows = rotated.par_iter_mut().flat_map(|it| it.par_chunks_mut(columns));
            rows.for_each(|row| rotate(row, size));
            return self.round_as_they_are(&rotated, columns);
        }
        self.round_as_they_are(matrices, columns)
    }

    fn round_as_they_are(
        &self,
        matrices: &[Vec<f32>],
        columns: usize,
    ) -> Result<Vec<Rounded>, Fault> {
        let (element, codebook) = (self.rule.format.element, &self.codebook);
        match element {
            Element::Table(values) if values.len() <= 8 => {
                self.round_to(&Table::<8>::new(codebook), matrices, columns)
            }
            Element::Table(_) => self.round_to(&Table::<16>::new(codebook), matrices, columns),
            Element::Bf16 => self.round_to(&Brain, matrices, columns),
            Element::Float(float) => self.round_to(&Minifloat::of(float), matrices, columns),
            _ => self.round_to(&Integers::new(codebook, element.bits()), matrices, columns),
        }
    }

    fn round_to(
        &self,
        grid: &impl Grid,
        matrices: &[Vec<f32>],
        columns: usize,
    ) -> Result<Vec<Rounded>, Fault> {
        let whole = finite_extent(matrices, columns)?;
        let (unclipped, global) =
            (self.rule.global_scale(whole), self.global_scale(grid, matrices, whole));
        let [height, width] = self.block_size(columns);
        let entries = self.codebook.entries();
        let is_symmetric = entries.iter().zip(entries.iter().rev()).all(|(a, b)| a.0 == -b.0);
        let search = Search::new(self.rule, height * width, is_symmetric).filter(|_| self.search);
        let task =
            Task { rule: self.rule, search, grid, global, unclipped, columns, height, width };
        let rows = (TASK / columns).max(1).next_multiple_of(height);

        let round = |(matrix, weights): (usize, &Vec<f32>)| {
            let emphasized = if task.search.is_some() && height == 1 {
                outliers(weights, columns)
            } else {
                Vec::new()
            };
            let parts = weights.par_chunks(rows * columns).map(|part| {
                with_widest_vectors(
                    #[inline(always)]
                    || task.round(part, &emphasized),
                )
            });
            let is_divisor = self.rule.format.global == Some(GlobalScale::Divisor);
            let global_scale = if is_divisor { 1.0 / global } else { global };
            let mut whole = Rounded { global_scale, ..Rounded::default() };
            whole.codes.reserve_exact(weights.len() * self.rule.format.element.bits() / 8);
            for (index, part) in parts.collect::<Vec<_>>().into_iter().enumerate() {
                let part = part.map_err(|it| Fault { matrix, row: index * rows + it.row, ..it })?;
                whole.codes.extend(part.codes);
                whole.scales.extend(part.scales);
                whole.zero_points.extend(part.zero_points);
                whole.offsets.extend(part.offsets);
                whole.squared_error += part.squared_error;
                whole.squared_size += part.squared_size;
            }
            Ok(whole)
        };
        matrices.iter().enumerate().map(round).collect()
    }

    /// As a multiplier. Where it is the only scale, it is searched as that of one large block.
    fn global_scale(&self, grid: &impl Grid, matrices: &[Vec<f32>], whole: Extent) -> f32 {
        let (plain, format) = (self.rule.global_scale(whole), self.rule.format);
        if !self.search || format.scale.is_some() || format.global.is_none() {
            return plain;
        }
        let scale = BlockScale { of_type: ScaleType::F32, per: Span::Row, act_order: false };
        let rule = Rule { format: Format { scale: Some(scale), ..format }, ..self.rule };
        let weights = matrices.concat();
        // A global scale is never negative.
        let search = Search::new(rule, weights.len(), true).expect("it has a scale");
        let block = Block { scale: plain, scale_bits: 0, zero_point: 0.0, reciprocal: None };
        with_widest_vectors(
            #[inline(always)]
            || search.improve(grid, &weights, (whole, block), 1.0).scale,
        )
    }
}

fn finite_extent(matrices: &[Vec<f32>], columns: usize) -> Result<Extent, Fault> {
    let mut whole = Extent::EMPTY;
    for (matrix, weights) in matrices.iter().enumerate() {
        let parts = weights.par_chunks(TASK).map(|it| with_widest_vectors(|| Extent::of(it)));
        whole = whole.with(parts.reduce(|| Extent::EMPTY, Extent::with));
        if !whole.is_finite() {
            let at = weights.iter().position(|it| !it.is_finite()).expect("the extent shows one");
            let (row, column) = (at / columns, Some(at % columns));
            return Err(Fault { matrix, row, column, value: weights[at] });
        }
    }
    Ok(whole)
}

/// The columns that hold an outlier, rising. If many do, they tell nothing.
fn outliers(weights: &[f32], columns: usize) -> Vec<usize> {
    let rows = weights.par_chunks(columns).with_min_len(TASK.div_ceil(columns));
    let found = rows.filter_map(|row| {
        with_widest_vectors(
            #[inline(always)]
            || outlier(row),
        )
    });
    let found: BTreeSet<_> = found.collect();
    if found.len() * 64 <= columns { found.into_iter().collect() } else { Vec::new() }
}

/// What all rows of a matrix have in common.
struct Task<'a, G> {
    rule: Rule,
    search: Option<Search>,
    grid: &'a G,
    global: f32,
    /// The global scale before any search, by which a weight is judged too large.
    unclipped: f32,
    columns: usize,
    /// Of a block.
    height: usize,
    width: usize,
}

impl<G: Grid> Task<'_, G> {
    /// Rows that start at the top of a block.
    #[inline(always)]
    fn round(&self, weights: &[f32], emphasized: &[usize]) -> Result<Rounded, Fault> {
        let Self { rule, columns, height, width, .. } = *self;
        let (mut rounded, mut codes) = (Rounded::default(), vec![0; weights.len()]);
        let (mut blocks, mut tile) = (Vec::new(), Vec::new());
        let bands = weights.chunks(height * columns).zip(codes.chunks_mut(height * columns));
        for (index, (band, codes)) in bands.enumerate() {
            blocks.clear();
            for start in (0..columns).step_by(width) {
                let own = start..columns.min(start + width);
                let mut repeated = emphasized.iter().filter(|it| own.contains(it)).peekable();
                let weights = if height == 1 && repeated.peek().is_none() {
                    &band[own.clone()]
                } else {
                    tile.clear();
                    band.chunks(columns).for_each(|row| tile.extend_from_slice(&row[own.clone()]));
                    // The search counts a weight as often as it is listed.
                    tile.extend(repeated.flat_map(|&column| repeat_n(band[column], EMPHASIS)));
                    &tile[..]
                };
                blocks.push(self.block(weights, index * height)?);
            }
            for block in &blocks {
                rounded.scales.extend(&block.scale_bits.to_le_bytes()[..rule.scale_bytes()]);
                rounded
                    .zero_points
                    .extend(rule.has_zero_points().then_some(block.zero_point as u8));
                let offset_bytes = rule.format.element.offsets().map_or(0, |it| it.dtype().size());
                rounded
                    .offsets
                    .extend(&rule.offset(block.zero_point).1.to_le_bytes()[..offset_bytes]);
            }
            for (row, codes) in band.chunks(columns).zip(codes.chunks_mut(columns)) {
                let [error, size] = self.encode(&blocks, row, codes);
                rounded.squared_error += f64::from(error);
                rounded.squared_size += f64::from(size);
            }
        }
        rounded.codes = decode::bytes_of_codes(rule.format.element.bits(), &codes);
        Ok(rounded)
    }

    #[inline(always)]
    fn block(&self, weights: &[f32], row: usize) -> Result<Block, Fault> {
        let extent = Extent::of(weights);
        let Some(plain) = self.rule.block(extent, self.unclipped) else {
            return Err(Fault { matrix: 0, row, column: None, value: extent.largest() });
        };
        Ok(match &self.search {
            Some(search) => search.improve(self.grid, weights, (extent, plain), self.global),
            None => plain,
        })
    }

    /// Gives the row's squared error and squared size.
    #[inline(always)]
    fn encode(&self, blocks: &[Block], row: &[f32], codes: &mut [u16]) -> [f32; 2] {
        let (mut errors, mut sizes) = ([0.0; GRANULE], [0.0; GRANULE]);
        let runs = row.chunks(self.width).zip(codes.chunks_mut(self.width));
        for (block, (weights, codes)) in blocks.iter().zip(runs) {
            let step = block.scale * self.global;
            let (factor, divisor) = block.reciprocal.map_or((1.0, step), |it| (it, 1.0));
            let (shift, zero) = self.rule.shift_and_zero(block.zero_point, self.global);
            let weights = weights.as_chunks::<GRANULE>().0;
            for (weights, codes) in weights.iter().zip(codes.as_chunks_mut::<GRANULE>().0) {
                for at in 0..GRANULE {
                    let weight = weights[at];
                    let (value, code) =
                        self.grid.nearest((weight - shift) * factor / divisor, zero);
                    let miss = value * step + shift - weight;
                    codes[at] = code;
                    errors[at] += miss * miss;
                    sizes[at] += weight * weight;
                }
            }
        }
        [errors.iter().sum(), sizes.iter().sum()]
    }
}

/// Compiles `work`, and all that is inlined into it, once for each width of vector.
#[inline(always)]
fn with_widest_vectors<T>(work: impl FnOnce() -> T) -> T {
    #[cfg(target_arch = "x86_64")]
    {
        #[target_feature(enable = "avx512f,avx512bw,avx512vl")]
        fn avx512<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        #[target_feature(enable = "avx2")]
        fn avx2<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        if is_x86_feature_detected!("avx512bw") && is_x86_feature_detected!("avx512vl") {
            // SAFETY: the processor has these extensions, and so the foundation that they extend.
            return unsafe { avx512(work) };
        }
        if is_x86_feature_detected!("avx2") {
            // SAFETY: the processor has it.
            return unsafe { avx2(work) };
        }
    }
    work()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_column_of_an_outlier_is_rounded_more_exactly() {
        let scale =
            BlockScale { of_type: ScaleType::F32, per: Span::Columns(32), act_order: false };
        let format = Format { element: Element::Int4, scale: Some(scale), global: None };
        let rounding = Rounding::new(format, Precision::Bf16).search(true);
        let mut random = fastrand::Rng::with_seed(1);
        let mut weights = Vec::from_iter((0..256 * 64).map(|_| random.f32() - random.f32()));
        let error_of_column_0 = |weights: &[f32]| {
            let rounded = rounding.round(&[weights.into()], 64).unwrap().remove(0);
            let miss = |row: usize| {
                let value = format.element.value((rounded.codes[32 * row] & 15).into());
                value * f32::from_le_bytes(rounded.scales.as_chunks().0[2 * row])
                    - weights[64 * row]
            };
            (1..256).map(|row| miss(row).powi(2)).sum::<f32>().sqrt()
        };
        let usual = error_of_column_0(&weights);
        weights[0] = 10.0;
        assert!(error_of_column_0(&weights) < 0.7 * usual);
    }
}
