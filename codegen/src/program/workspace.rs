//! Lays out the workspace, where buffers that are never in use together share their bytes.

use std::{
    collections::BTreeMap,
    ops::{Add, RangeInclusive},
};

use super::{Place, Port, Scheduled, Step};
use crate::{
    problem::Problem,
    spec::Buffer,
    units::{SLAB_ROWS, UNIT_COLUMNS},
};

const ALIGNMENT: u64 = 256;

/// A size or an offset in bytes, for any token count, so that a call has nothing to lay out.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Extent {
    fixed: u64,
    per_token: u64,
}

impl Extent {
    pub fn at(self, tokens: u32) -> u64 {
        (self.fixed + self.per_token * u64::from(tokens)).next_multiple_of(ALIGNMENT)
    }

    /// A size, with room for its start to be rounded up where its end is not rounded as far.
    fn of(fixed: u64, per_token: u64) -> Self {
        let is_aligned = (fixed | per_token).is_multiple_of(ALIGNMENT);
        Self { fixed: if is_aligned { fixed } else { fixed + ALIGNMENT }, per_token }
    }

    fn max(self, other: Self) -> Self {
        Self { fixed: self.fixed.max(other.fixed), per_token: self.per_token.max(other.per_token) }
    }

    fn of_scratch(port: Port, problem: &Problem) -> Self {
        let (slots, down) = (u64::from(problem.top_k), &problem.down);
        let per_token = match port {
            _ if !port.exists_in(problem) => 0,
            // Two lists, with 16 bytes for the length, for each expert and for every 8 slots.
            Port::Tiles => {
                return Self::of(32 + 32 * u64::from(problem.local_experts), 4 * slots);
            }
            Port::SlotPlaces => 8 * slots,
            Port::QuantizedInput => 2 * u64::from(problem.input_rows * problem.hidden),
            Port::Intermediate if down.slabs == 0 => 0,
            Port::Intermediate => 2 * u64::from(problem.top_k * down.units * UNIT_COLUMNS),
            Port::Partials if !problem.is_routed => 0,
            Port::Partials => {
                // A warpgroup stores up to two slabs as one panel.
                let channels = u64::from(down.slabs.next_multiple_of(2) * SLAB_ROWS);
                slots * channels * if down.writes_f32 { 4 } else { 2 }
            }
            _ => 4 * slots,
        };
        Self::of(0, per_token)
    }
}

impl Add for Extent {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { fixed: self.fixed + other.fixed, per_token: self.per_token + other.per_token }
    }
}

#[derive(Debug, Clone, Default)]
pub(super) struct Workspace {
    pub starts: BTreeMap<Place, Extent>,
    pub end: Extent,
}

impl Workspace {
    pub fn new(parts: &[Scheduled], steps: &[Step]) -> Self {
        let span = |uses: &dyn Fn(&&Step) -> bool| {
            Some(steps.iter().find(uses)?.group..=steps.iter().rfind(uses)?.group)
        };
        let results = parts.iter().filter_map(|Scheduled { part, .. }| {
            let place = Place::Rows(Some(part.wiring.output).filter(|&it| it != Buffer::Output)?);
            let row =
                part.definition.output_width(&part.shape) * part.definition.output_dtype().size();
            Some((
                place,
                Extent::of(0, row as u64),
                span(&|step| step.places.values().any(|it| *it == place))?,
            ))
        });
        // A part has all of its scratch for all of its steps, so that a workspace that serves one
        // schedule serves every other.
        let scratch = parts.iter().enumerate().filter_map(|(index, Scheduled { problem, .. })| {
            let span = span(&|step| step.part == index)?;
            Some(Port::SCRATCH.map(|port| {
                (Place::Own(index, port), Extent::of_scratch(port, problem), span.clone())
            }))
        });

        let mut workspace = Self::default();
        let mut placed: Vec<(RangeInclusive<usize>, Extent)> = Vec::new();
        for (place, size, span) in results.chain(scratch.flatten()) {
            if workspace.starts.contains_key(&place) {
                continue;
            }
            let meets = |other: &RangeInclusive<_>| {
                other.start() <= span.end() && span.start() <= other.end()
            };
            let below = placed.iter().filter(|(other, _)| meets(other));
            let start = below.fold(Extent::default(), |start, &(_, end)| start.max(end));
            workspace.starts.insert(place, start);
            workspace.end = workspace.end.max(start + size);
            placed.push((span, start + size));
        }
        workspace
    }
}
