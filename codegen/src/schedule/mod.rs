//! Chooses the kernels for a token count: by declaration, else by tuning, else by heuristic.

pub(crate) mod candidates;
mod dense;
mod estimate;
mod heuristic;
mod misfit;
mod per_gemm;
mod resources;
mod slot;
#[cfg(test)]
mod tests;
mod tiled;

use std::cell::LazyCell;

pub(crate) use per_gemm::PerGemm;
pub(crate) use resources::BOX_TOKENS;
pub(crate) use slot::Slot;
pub(crate) use tiled::Tiled;

use crate::{
    Arch, Error, Shape, Target,
    cast::Footprint,
    main_loop::{MainLoop, Operands, TileSize},
    problem::{PackedMatrix, Problem},
    spec::{Definition, Gemm, Knobs, Scheduler, Tile},
};

pub(crate) const GEMMS: [Gemm; 2] = [Gemm::GateUp, Gemm::Down];

/// The geometry of a layer's GEMMs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Schedule {
    /// With no sort.
    PerSlot(PerGemm<Slot>),
    /// In a routed layer, between a sort and a sum.
    Tiled(PerGemm<Tiled>),
    /// A norm has no GEMM, and nothing to choose.
    ByRows,
}

impl Schedule {
    pub fn knobs(&self) -> [Knobs; 2] {
        match self {
            Self::PerSlot(slots) => slots.both(Slot::knobs),
            Self::Tiled(tiles) => tiles.both(Tiled::knobs),
            Self::ByRows => Default::default(),
        }
    }

    /// Whether the layer has a main loop in FP8 that these tiles do not fit.
    pub fn misses_fp8(&self, problem: &Problem, target: Target) -> bool {
        self.on_best_loop(problem, target).is_none()
    }

    /// The same on the layer's best main loop, unless its tiles do not fit that.
    pub fn on_best_loop(&self, problem: &Problem, target: Target) -> Option<Self> {
        let best = problem.main_loop(target);
        match self {
            Self::Tiled(tiles) if tiles.first.main_loop != best => {
                let on_best =
                    |gemm| tiles.get(gemm).on(best, problem.matrix(gemm), target).ok_or(());
                PerGemm::try_new(problem, on_best).ok().map(Self::Tiled)
            }
            _ => Some(*self),
        }
    }
}

/// What a schedule is chosen from.
pub(crate) struct Chooser<'a> {
    pub problem: &'a Problem,
    pub target: Target,
    pub declared: &'a [Tile],
    pub tuned: &'a [Tile],
}

impl Chooser<'_> {
    /// The token counts after which the schedule may change.
    pub fn limits(&self) -> impl Iterator<Item = u32> {
        let tiles = self.declared.iter().chain(self.tuned);
        let edges =
            tiles.flat_map(|tile| [tile.batch.start().saturating_sub(1), *tile.batch.end()]);
        let own = self.problem.has_gemms().then(|| heuristic::limits(self.problem, self.target));
        own.into_iter().flatten().chain(edges)
    }

    /// The schedules up to `max_tokens`, each with the most tokens that it serves.
    pub fn bands(&self, max_tokens: u32) -> Result<Vec<(u32, Schedule)>, Error> {
        let mut limits: Vec<u32> = self.limits().chain([max_tokens]).collect();
        limits.retain(|limit| (1..=max_tokens).contains(limit));
        limits.sort_unstable();
        limits.dedup();

        let mut bands: Vec<(u32, Schedule)> = Vec::new();
        for limit in limits {
            let schedule = self.choose(limit)?;
            bands.pop_if(|(_, previous)| *previous == schedule);
            bands.push((limit, schedule));
        }
        Ok(bands)
    }

    /// By GEMM: the knobs of the declared tile that applies, and of the tuned one.
    fn given(&self, tokens: u32) -> [[Option<Knobs>; 2]; 2] {
        let find = |tiles: &[Tile]| {
            GEMMS.map(|gemm| {
                let applies = |tile: &&Tile| {
                    tile.arch.is_none_or(|arch| arch == self.target.arch)
                        && tile.gemm.is_none_or(|own| own == gemm)
                        && tile.batch.contains(&tokens)
                        && self.problem.matrix(gemm).slabs > 0
                };
                tiles.iter().find(applies).map(|tile| tile.knobs)
            })
        };
        let declared = find(self.declared);
        // Tuning fills in for a GEMM that has no declared tile, if it is of the same kind.
        let declared_kind = declared.iter().flatten().next().map(is_per_slot);
        let suits = |knobs: &Knobs| declared_kind.is_none_or(|kind| kind == is_per_slot(knobs));
        [declared, find(self.tuned).map(|tuned| tuned.filter(suits))]
    }

    pub fn choose(&self, tokens: u32) -> Result<Schedule, Error> {
        let [declared, tuned] = self.given(tokens);
        self.complete([0, 1].map(|i| declared[i].or(tuned[i])), tokens).map_err(|problem| {
            Error::tiling(format!("the tiling does not work at `batch: {tokens}`: {problem}"))
        })
    }

    /// Why each GEMM has the geometry that was chosen for this many tokens.
    pub fn reasons(&self, schedule: &Schedule, tokens: u32) -> [&'static str; 2] {
        let [declared, tuned] = self.given(tokens);
        let misses_fp8 = self.problem.is_routed && schedule.misses_fp8(self.problem, self.target);
        GEMMS.map(|gemm| match schedule {
            _ if misses_fp8 => "given, and in 16 bits: a tile is too large for FP8, or splits K",
            _ if declared[gemm as usize].is_some() => "declared",
            _ if tuned[gemm as usize].is_some() => "from the tuning file",
            Schedule::ByRows => "",
            Schedule::PerSlot(_) => heuristic::PER_SLOT_REASON,
            Schedule::Tiled(tiles) if !self.problem.is_routed => dense::reason(tiles.get(gemm)),
            Schedule::Tiled(_) => heuristic::tile_size(self.problem, gemm, tokens, self.target).1,
        })
    }

    /// Makes the choices that `knobs` leave open.
    pub fn complete(&self, knobs: [Option<Knobs>; 2], tokens: u32) -> Result<Schedule, String> {
        let (problem, target) = (self.problem, self.target);
        if !problem.has_gemms() {
            return Ok(Schedule::ByRows);
        }
        let knobs = [knobs[0], knobs[1].filter(|_| !problem.gate_up.is_last)];
        let given = |gemm: Gemm| knobs[gemm as usize].unwrap_or_default();
        let blame = |gemm: Gemm, problem: String| match knobs[gemm as usize] {
            Some(knobs) => format!("in `Tile {{ gemm: {gemm:?}, {knobs} }}`, {problem}"),
            None => problem,
        };
        let per_slot = || {
            PerGemm::try_new(problem, |gemm| {
                Slot::complete(&given(gemm), problem.matrix(gemm), problem.top_k, tokens, target)
                    .map_err(|problem| blame(gemm, problem))
            })
        };
        let best = problem.main_loop(target);
        let main_loop = best.fallback.unwrap_or(best);
        let tiled = || {
            PerGemm::try_new(problem, |gemm| {
                if !problem.is_routed && given(gemm) == Knobs::default() {
                    return Ok(dense::choose(problem, gemm, tokens, target));
                }
                let (preferred, _) = heuristic::tile_size(problem, gemm, tokens, target);
                Tiled::complete(&given(gemm), preferred, main_loop, problem.matrix(gemm), target)
                    .map_err(|problem| blame(gemm, problem))
            })
        };
        if problem.is_batch_invariant {
            knobs.iter().flatten().try_for_each(check_order_of_sums)?;
            return tiled().map(Schedule::Tiled).and_then(|it| self.check_operands(it));
        }
        match knobs.map(|knobs| knobs.as_ref().map(is_per_slot)) {
            [Some(first), Some(second)] if first != second => {
                Err("`PerSlot` skips the sort, so it must be chosen for both GEMMs or neither"
                    .into())
            }
            [Some(true), _] | [_, Some(true)] => per_slot().map(Schedule::PerSlot),
            [None, None] => match per_slot() {
                Ok(kernels) if heuristic::prefers(&kernels, problem, tokens, target) => {
                    Ok(Schedule::PerSlot(kernels))
                }
                _ => tiled().map(Schedule::Tiled),
            },
            _ => tiled().map(Schedule::Tiled),
        }
    }

    /// FP8 rounds differently, so a batch-invariant layer uses it at every size or at none.
    fn check_operands(&self, schedule: Schedule) -> Result<Schedule, String> {
        if schedule.misses_fp8(self.problem, self.target) {
            return Err("the tile does not fit in FP8, which `batch_invariant` needs at every \
                        size; lower `tile_tokens` or `tile_rows`"
                .into());
        }
        Ok(schedule)
    }
}

/// All other schedules add a token's columns from first to last.
fn check_order_of_sums(knobs: &Knobs) -> Result<(), String> {
    let culprit = match knobs {
        _ if is_per_slot(knobs) => "`PerSlot`",
        Knobs { split_k: Some(2..), .. } => "`split_k`",
        Knobs { cluster_k: Some(2..), .. } => "`cluster_k`",
        _ => return Ok(()),
    };
    Err(format!("{culprit} adds in another order, which `batch_invariant` forbids; leave it out"))
}

fn is_per_slot(knobs: &Knobs) -> bool {
    knobs.scheduler == Some(Scheduler::PerSlot)
}

/// Rejects a tile that no format and no shape could make work.
pub fn check_tile(tile: &Tile) -> Result<(), Error> {
    let gemm = tile.gemm.unwrap_or(Gemm::GateUp);
    // Results that go straight to the output need the least shared memory.
    check_matrix(
        tile,
        &PackedMatrix {
            gemm,
            is_routed: false,
            gated: false,
            is_last: true,
            writes_output: true,
            writes_f32: false,
            is_ragged: false,
            slabs: 1,
            units: 1,
            footprint: Footprint::LEAST,
            is_borrowed: false,
        },
    )
}

/// For each of a layer's tiles, whether some shape could make it work there.
pub fn check_declared_tiles(definition: &Definition) -> impl Iterator<Item = Result<(), Error>> {
    let smallest = LazyCell::new(|| {
        Problem::new(definition, &Shape::linear(1, 1).expect("1 is a valid width"))
    });
    definition.tiling().iter().map(move |tile| {
        if definition.is_batch_invariant() {
            check_order_of_sums(&tile.knobs).map_err(Error::tiling)?;
        }
        let mut gemms =
            definition.gemms().iter().filter(|&&gemm| tile.gemm.is_none_or(|own| own == gemm));
        gemms.try_for_each(|&gemm| check_matrix(tile, smallest.matrix(gemm)))
    })
}

/// A tile that names no architecture applies on Hopper too, and is held to its limits.
fn check_matrix(tile: &Tile, matrix: &PackedMatrix) -> Result<(), Error> {
    let target = Target::reference(tile.arch.unwrap_or(Arch::Sm90a));
    let completed = if is_per_slot(&tile.knobs) {
        Slot::complete(&tile.knobs, matrix, 1, 1, target).map(drop)
    } else {
        let least = TileSize { rows: 64, tokens: 8, k: 64, split_k: 1, warps: 8 };
        let main_loop = MainLoop::best(Operands::Values, target.facts());
        Tiled::complete(&tile.knobs, least, main_loop, matrix, target).map(drop)
    };
    completed.map_err(Error::tiling)
}

/// Asks for more than half an SM's shared memory. A grid with a block per SM that starts while
/// another kernel is draining would otherwise double up on the SMs that come free first.
fn to_have_an_sm_alone(shared_bytes: u32, target: Target) -> u32 {
    shared_bytes.max(target.shared_bytes_per_sm / 2).min(target.shared_bytes_per_block)
}
