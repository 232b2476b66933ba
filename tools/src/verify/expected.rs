//! The range of each element of an output, and the comparison with it.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use itertools::Itertools;
use nibble_moe_reference::{bound::Interval, threads};
use nibble_moe_runtime::{Tensor, tensor::widen};
use rayon::prelude::*;

/// Failures that a [`Mismatch`] lists one by one.
const LISTED: usize = 8;

/// Every output that a correct kernel may give for one batch.
pub struct Expected {
    pub(super) rows: Vec<Arc<[Interval]>>,
}

impl Expected {
    /// Allows only these values, in rows of `width`. The two zeros count as equal.
    pub fn exactly<T: Copy + Into<f32>>(values: &[T], width: usize) -> Self {
        let points = |row: &[T]| row.iter().map(|&value| Interval::from(value.into())).collect();
        Self { rows: values.chunks_exact(width).map(points).collect() }
    }

    /// How far the ranges reach from their middles, relative to the output, both in the L2 norm.
    /// Zero if only one output is allowed.
    pub fn tolerance(&self) -> f64 {
        let (mut middles, mut radii) = (0.0, 0.0);
        for (middle, radius) in
            self.rows.iter().flat_map(|row| &**row).map(|it| it.middle_and_radius())
        {
            middles += middle * middle;
            radii += radius * radius;
        }
        if radii == 0.0 { 0.0 } else { (radii / middles).sqrt() }
    }

    /// Checks each element of a dense output. One with no finite range fails.
    ///
    /// # Panics
    /// If the output is not of the batch's size.
    pub fn check_values<T: Copy + Sync + Into<f32>>(&self, output: &[T]) -> Result<(), Mismatch> {
        let width = self.rows.first().map_or(1, |row| row.len());
        assert_eq!(output.len(), self.rows.len() * width, "the output is of another batch");
        let failures = |token: usize| {
            let pairs = self.rows[token].iter().zip(&output[token * width..]).enumerate();
            let all =
                pairs.map(move |(column, (&allowed, &got))| (token, column, got.into(), allowed));
            all.filter(|&(.., got, allowed)| !(allowed.is_finite() && allowed.contains(got)))
        };
        let tokens = (0..self.rows.len()).into_par_iter();
        let failed: Vec<usize> =
            threads::run(|| tokens.filter(|&token| failures(token).next().is_some()).collect());
        let mut mismatch = Mismatch { total: output.len(), ..Mismatch::default() };
        failed.into_iter().flat_map(failures).for_each(|failure| mismatch.add(failure));
        if mismatch.count == 0 { Ok(()) } else { Err(mismatch) }
    }

    /// [`Self::check_values`] for a BF16, F16 or F32 tensor on any device.
    ///
    /// # Panics
    /// Also if the tensor cannot be read.
    pub fn check_tensor(&self, output: &Tensor) -> Result<(), Mismatch> {
        self.check_values(&widen(output).expect("the output can be read"))
    }
}

/// The elements of an output that lie outside their ranges.
#[derive(Debug, Default, derive_more::Error)]
pub struct Mismatch {
    total: usize,
    count: usize,
    not_finite: usize,
    tokens: BTreeSet<usize>,
    columns: BTreeSet<usize>,
    first: Vec<Failure>,
}

/// A token and a column, with the value there and its range.
type Failure = (usize, usize, f32, Interval);

impl Mismatch {
    /// The first token with a failure.
    pub fn first_token(&self) -> usize {
        self.first[0].0
    }

    fn add(&mut self, failure @ (token, column, got, _): Failure) {
        self.count += 1;
        self.not_finite += usize::from(!got.is_finite());
        self.tokens.insert(token);
        self.columns.insert(column);
        if self.first.len() < LISTED {
            self.first.push(failure);
        }
    }
}

impl fmt::Display for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { total, count, not_finite, .. } = self;
        write!(f, "{count} of {total} elements are out of range, {not_finite} of them not finite")?;
        write!(f, "\n  tokens: {}\n  columns: {}", runs(&self.tokens), runs(&self.columns))?;
        for (token, column, got, allowed) in &self.first {
            write!(f, "\n  token {token}, column {column}: got {got:?}, ")?;
            if allowed.is_finite() {
                write!(f, "allowed {:?} to {:?}", allowed.low, allowed.high)?;
            } else {
                write!(f, "but the layer as declared may overflow or give NaN on this input")?;
            }
        }
        Ok(())
    }
}

/// Lists indices as runs, whose pattern shows which tile or lane is at fault.
fn runs(indices: &BTreeSet<usize>) -> String {
    let indices: Vec<usize> = indices.iter().copied().collect();
    let mut runs = indices.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    let listed = runs.by_ref().take(2 * LISTED).join(", ");
    format!("{listed}{} ({} in all)", runs.next().map_or("", |_| ", …"), indices.len())
}
