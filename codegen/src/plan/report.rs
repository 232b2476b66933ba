//! What a plan chose, for people and for tuning.

use std::ops::RangeInclusive;

use super::{Band, Plan};
use crate::{
    program::Gate,
    spec::{Gemm, Knobs, Part},
};

/// What a plan does for a range of token counts.
#[derive(Debug, Clone)]
pub struct BandReport<'a> {
    /// The token counts.
    pub tokens: RangeInclusive<u32>,
    /// In the order that they run.
    pub gemms: Vec<GemmReport<'a>>,
    /// The steps of the longest such call. Each has its index in [`Plan::kernels`] and its gates, of
    /// which there are none on an architecture without PDL.
    pub kernels: Vec<(usize, &'a [Gate])>,
}

/// A GEMM's geometry, and the reason for that.
#[derive(Debug, Clone)]
#[allow(missing_docs)]
pub struct GemmReport<'a> {
    pub part: &'a Part,
    pub gemm: Gemm,
    pub knobs: Knobs,
    pub reason: &'static str,
}

impl Plan {
    /// Each range of token counts of the routed experts, or of the only part, with the choices made
    /// for their two GEMMs. A linear's second has none.
    pub fn schedules(&self) -> impl Iterator<Item = (RangeInclusive<u32>, [Knobs; 2])> {
        let main_part = self.problems.iter().position(|it| it.is_routed).unwrap_or(0);
        self.bands[main_part].iter().scan(0, |served, band| {
            let first = std::mem::replace(served, band.most_tokens) + 1;
            Some((first..=band.most_tokens, band.schedule.knobs()))
        })
    }

    /// The least token count at which given tiles keep routed experts from multiplying in FP8.
    pub fn first_to_miss_fp8(&self) -> Option<u32> {
        let part = self.problems.iter().position(|it| it.is_routed)?;
        let misses =
            |band: &Band| band.schedule.misses_fp8(&self.problems[part], self.planner.target);
        let index = self.bands[part].iter().position(misses)?;
        Some(index.checked_sub(1).map_or(0, |it| self.bands[part][it].most_tokens) + 1)
    }

    /// Each range of token counts in which no part changes its schedule.
    pub fn explain(&self) -> impl Iterator<Item = BandReport<'_>> {
        self.programs.chunk_by(|a, b| a.tokens == b.tokens).map(|programs| {
            let longest =
                programs.iter().rev().max_by_key(|it| it.steps.len()).expect("a chunk has one");
            let gemms = self.planner.parts.iter().zip(&self.bands).flat_map(|(part, bands)| {
                let band = Band::at(bands, *longest.tokens.end());
                let choices = band.schedule.knobs().into_iter().zip(band.reasons);
                let gemms = part.definition.gemms().iter().zip(choices);
                gemms.map(move |(&gemm, (knobs, reason))| GemmReport { part, gemm, knobs, reason })
            });
            let kernels = longest.kernels().map(|kernel| (kernel, &self.uses[kernel].gates[..]));
            BandReport {
                tokens: longest.tokens.clone(),
                gemms: gemms.collect(),
                kernels: kernels.collect(),
            }
        })
    }
}
