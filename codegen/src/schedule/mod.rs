//! Chooses the kernels for a token count: by declaration, else by tuning, else by heuristic.

pub(crate) mod candidates;
mod heuristic;
mod slot;
#[cfg(test)]
mod tests;
mod tiled;

pub(crate) use slot::Slot;
pub(crate) use tiled::{TileSize, Tiled};

use crate::{
    Arch, Error, Target,
    cast::Footprint,
    problem::{PackedMatrix, Problem},
    spec::{Gemm, Knobs, Scheduler, Tile},
};

pub(crate) const GEMMS: [Gemm; 2] = [Gemm::GateUp, Gemm::Down];

/// The geometry of both GEMMs, in order.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Schedule {
    /// Two kernels, with no sort.
    PerSlot([Slot; 2]),
    /// A sort, two grouped GEMMs and a sum.
    Tiled([Tiled; 2]),
}

impl Schedule {
    pub fn knobs(&self) -> [Knobs; 2] {
        match self {
            Self::PerSlot(slots) => slots.map(|slot| slot.knobs()),
            Self::Tiled(tiles) => tiles.map(|tiled| tiled.knobs()),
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
        heuristic::limits(self.problem).chain(edges)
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

    pub fn choose(&self, tokens: u32) -> Result<Schedule, Error> {
        let find = |tiles: &[Tile]| {
            GEMMS.map(|gemm| {
                let applies = |tile: &&Tile| {
                    tile.arch.is_none_or(|arch| arch == self.target.arch)
                        && tile.gemm.is_none_or(|own| own == gemm)
                        && tile.batch.contains(&tokens)
                };
                tiles.iter().find(applies).map(|tile| tile.knobs)
            })
        };
        let (declared, tuned) = (find(self.declared), find(self.tuned));
        // Tuning fills in for a GEMM that has no declared tile, if it is of the same kind.
        let declared_kind = declared.iter().flatten().next().map(is_per_slot);
        let suits = |knobs: &Knobs| declared_kind.is_none_or(|kind| kind == is_per_slot(knobs));
        let knobs = [0, 1].map(|i| declared[i].or(tuned[i].filter(suits)));
        self.complete(knobs, tokens).map_err(|problem| {
            Error::Tiling(format!("the tiling for {tokens} tokens does not work: {problem}"))
        })
    }

    /// Makes the choices that `knobs` leave open.
    pub fn complete(&self, knobs: [Option<Knobs>; 2], tokens: u32) -> Result<Schedule, String> {
        let (problem, arch) = (self.problem, self.target.arch);
        let given = |gemm: Gemm| knobs[gemm as usize].unwrap_or_default();
        let per_slot = || -> Result<_, String> {
            let [first, second] = GEMMS.map(|gemm| {
                Slot::complete(
                    &given(gemm),
                    problem.matrix(gemm),
                    problem.top_k,
                    tokens,
                    self.target,
                )
            });
            Ok([first?, second?])
        };
        let tiled = || {
            let [first, second] = GEMMS.map(|gemm| {
                let preferred = heuristic::tile_size(problem, gemm, tokens);
                Tiled::complete(&given(gemm), preferred, problem.matrix(gemm), arch)
            });
            Ok(Schedule::Tiled([first?, second?]))
        };
        match knobs.map(|knobs| knobs.as_ref().map(is_per_slot)) {
            [Some(first), Some(second)] if first != second => {
                Err("`PerSlot` skips the sort, so it must be chosen for both GEMMs or neither"
                    .into())
            }
            [Some(true), _] | [_, Some(true)] => per_slot().map(Schedule::PerSlot),
            [None, None] => match per_slot() {
                Ok(kernels) if heuristic::prefers(&kernels, problem, tokens, self.target) => {
                    Ok(Schedule::PerSlot(kernels))
                }
                _ => tiled(),
            },
            _ => tiled(),
        }
    }
}

fn is_per_slot(knobs: &Knobs) -> bool {
    knobs.scheduler == Some(Scheduler::PerSlot)
}

impl Tile {
    /// Rejects a tile that no format and no shape could make work.
    pub fn check(&self) -> Result<(), Error> {
        let gemm = self.gemm.unwrap_or(Gemm::Down);
        let smallest = PackedMatrix {
            gemm,
            gated: gemm == Gemm::GateUp,
            slabs: 1,
            units: 1,
            is_last: gemm == Gemm::Down,
            footprint: Footprint::LEAST,
        };
        let arch = self.arch.unwrap_or(Arch::Sm90a);
        let completed = if is_per_slot(&self.knobs) {
            Slot::complete(&self.knobs, &smallest, 1, 1, Target::reference(arch)).map(drop)
        } else {
            let least = TileSize { rows: 64, tokens: 8, k: 64 };
            Tiled::complete(&self.knobs, least, &smallest, arch).map(drop)
        };
        completed.map_err(Error::Tiling)
    }
}

/// Asks for more than half an SM's shared memory. A grid with a block per SM that starts while
/// another kernel is draining would otherwise double up on the SMs that come free first.
fn to_have_an_sm_alone(shared_bytes: u32, arch: Arch) -> u32 {
    shared_bytes.max(arch.facts().shared_bytes_per_sm / 2)
}

fn one_of(name: &str, value: u32, allowed: &[u32]) -> Result<(), String> {
    if allowed.contains(&value) {
        return Ok(());
    }
    Err(format!("`{name}` is {value}, but must be one of {allowed:?}"))
}

fn check_shared_memory(needed: u32, arch: Arch, what_to_lower: &str) -> Result<(), String> {
    let allowed = arch.facts().shared_bytes_per_block;
    if needed <= allowed {
        return Ok(());
    }
    Err(format!(
        "the tile needs {needed} bytes of shared memory, and {arch} allows {allowed}; \
         lower {what_to_lower}"
    ))
}
