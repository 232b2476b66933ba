//! The range of each element of an output, and the comparison with it.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use half::bf16;

use super::interval::Interval;

/// Failures that a [`Mismatch`] lists one by one.
const LISTED: usize = 8;

/// Every output that a correct kernel may give for one batch.
pub struct Expected {
    pub(super) rows: Vec<Arc<[Interval]>>,
}

impl Expected {
    /// Allows only these values, in rows of `hidden`. The two zeros count as equal.
    pub fn exactly(values: &[bf16], hidden: usize) -> Self {
        let points = |row: &[bf16]| row.iter().map(|value| value.to_f32().into()).collect();
        Self { rows: values.chunks_exact(hidden).map(points).collect() }
    }

    /// How far the ranges reach from their middles, relative to the output, both in the L2 norm.
    /// Zero if only one output is allowed.
    pub fn tolerance(&self) -> f64 {
        let (mut middles, mut radii) = (0.0, 0.0);
        for (middle, radius) in self.ranges().map(Interval::middle_and_radius) {
            middles += middle * middle;
            radii += radius * radius;
        }
        if radii == 0.0 { 0.0 } else { (radii / middles).sqrt() }
    }

    /// Checks each element of a dense `[T, H]` output. One with no finite range fails.
    ///
    /// # Panics
    /// If the output is not of the batch's size.
    pub fn check(&self, output: &[bf16]) -> Result<(), Mismatch> {
        let hidden = self.rows.first().map_or(0, |row| row.len());
        assert_eq!(output.len(), self.rows.len() * hidden, "the output is of another batch");
        let mut mismatch = Mismatch { total: output.len(), ..Mismatch::default() };
        for (index, (allowed, got)) in self.ranges().zip(output).enumerate() {
            let got = got.to_f32();
            if !(allowed.is_finite() && allowed.contains(got)) {
                mismatch.add(Failure {
                    token: index / hidden,
                    column: index % hidden,
                    got,
                    allowed,
                });
            }
        }
        if mismatch.count == 0 { Ok(()) } else { Err(mismatch) }
    }

    fn ranges(&self) -> impl Iterator<Item = Interval> {
        self.rows.iter().flat_map(|row| row.iter().copied())
    }
}

/// The elements of an output that lie outside their ranges.
#[derive(Debug, Default)]
pub struct Mismatch {
    total: usize,
    count: usize,
    not_finite: usize,
    tokens: BTreeSet<usize>,
    columns: BTreeSet<usize>,
    first: Vec<Failure>,
}

#[derive(Debug)]
struct Failure {
    token: usize,
    column: usize,
    got: f32,
    allowed: Interval,
}

impl Mismatch {
    /// The first token with a failure.
    pub fn first_token(&self) -> usize {
        self.first[0].token
    }

    fn add(&mut self, failure: Failure) {
        self.count += 1;
        self.not_finite += usize::from(!failure.got.is_finite());
        self.tokens.insert(failure.token);
        self.columns.insert(failure.column);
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
        for Failure { token, column, got, allowed } in &self.first {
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

impl std::error::Error for Mismatch {}

/// Lists indices as runs, whose pattern shows which tile or lane is at fault.
fn runs(indices: &BTreeSet<usize>) -> String {
    let indices: Vec<usize> = indices.iter().copied().collect();
    let mut runs = indices.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    let listed = runs.by_ref().take(2 * LISTED).collect::<Vec<_>>().join(", ");
    format!("{listed}{} ({} in all)", runs.next().map_or("", |_| ", …"), indices.len())
}
