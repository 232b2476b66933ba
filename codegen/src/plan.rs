//! The kernels of a layer for every token count, and the launches of a call.

use std::ops::RangeInclusive;

use crate::{
    Error, Shape, Spec, Target,
    call::{CallAddresses, CallArguments, WorkspaceLayout},
    emit::{Emitter, SORT_THREADS, SUM_THREADS, TOP_K_THREADS},
    kernel::{Arguments, Kernel, Launch},
    problem::Problem,
    schedule::{Chooser, GEMMS, Schedule},
    spec::{Definition, Gemm, Knobs, Tile},
};

/// The most tokens in one call.
pub const MAX_TOKENS: usize = 1 << 22;

/// CUDA's limit on a grid, which also keeps a tile's number within 32 bits.
const MAX_BLOCKS: u64 = i32::MAX as u64;

/// Keeps the place of a result within 32 bits, and is more than any GPU holds.
const MAX_WORKSPACE_BYTES: u64 = 1 << 39;

/// How a kernel's grid follows from the token count.
#[derive(Debug, Clone, Copy)]
enum Grid {
    PerToken(u32),
    /// A block for every so many tokens.
    TokensPerBlock(u32),
    /// A block for every 1024 slots, up to a limit.
    Sort {
        most: u32,
    },
    /// A block for every tile that there could be, up to a limit.
    Tiles {
        gemm: Gemm,
        most: u32,
    },
}

/// The launches for a range of token counts.
#[derive(Debug, Clone)]
struct Band {
    most_tokens: u32,
    schedule: Schedule,
    steps: Vec<(usize, Grid)>,
}

/// Everything that is decided before a layer's first call.
#[derive(Debug, Clone)]
pub struct Plan {
    problem: Problem,
    kernels: Vec<Kernel>,
    top_k: Option<(usize, Grid)>,
    bands: Vec<Band>,
}

impl Plan {
    /// Checks the spec against the shape and schedules it. Declared tiles beat `tuning`.
    pub fn new(
        spec: &Spec,
        shape: &Shape,
        target: Target,
        max_tokens: usize,
        tuning: &[Tile],
    ) -> Result<Self, Error> {
        if !(1..=MAX_TOKENS).contains(&max_tokens) {
            return Err(Error::Shape(format!(
                "`max_tokens` is {max_tokens}, but must be 1 to {MAX_TOKENS}"
            )));
        }
        let plan = Self::unlimited(spec, shape, target, max_tokens as u32, tuning)?;
        let workspace_bytes = plan.workspace_bytes(max_tokens);
        if workspace_bytes as u64 > MAX_WORKSPACE_BYTES {
            return Err(Error::Shape(format!(
                "{max_tokens} tokens need a workspace of {workspace_bytes} bytes, and the limit is \
                 {MAX_WORKSPACE_BYTES}; lower `max_tokens`"
            )));
        }
        plan.bands.iter().try_for_each(|band| plan.check_grids(band))?;
        Ok(plan)
    }

    /// A plan to take the kernels from, whose largest calls may be impossible to launch.
    pub(crate) fn unlimited(
        spec: &Spec,
        shape: &Shape,
        target: Target,
        max_tokens: u32,
        tuning: &[Tile],
    ) -> Result<Self, Error> {
        let definition = Definition::of(spec);
        definition.check(shape)?;
        let emitter = Emitter::new(definition, shape);
        let problem = emitter.problem;
        let mut plan = Self { problem, kernels: Vec::new(), top_k: None, bands: Vec::new() };
        if let Some(routing) = &definition.routing {
            let grid = Grid::TokensPerBlock(TOP_K_THREADS / 32);
            plan.top_k = Some((plan.add(emitter.top_k(routing)), grid));
        }
        let chooser =
            Chooser { problem: &problem, target, declared: &definition.tiling, tuned: tuning };
        for (most_tokens, schedule) in chooser.bands(max_tokens)? {
            let steps = plan.add_steps(&emitter, &schedule, target);
            plan.bands.push(Band { most_tokens, schedule, steps });
        }
        Ok(plan)
    }

    fn add(&mut self, kernel: Kernel) -> usize {
        self.kernels.iter().position(|known| known.name == kernel.name).unwrap_or_else(|| {
            self.kernels.push(kernel);
            self.kernels.len() - 1
        })
    }

    fn add_steps(
        &mut self,
        emitter: &Emitter,
        schedule: &Schedule,
        target: Target,
    ) -> Vec<(usize, Grid)> {
        let problem = self.problem;
        let steps: Vec<(Kernel, Grid)> = match schedule {
            Schedule::PerSlot(slots) => GEMMS
                .into_iter()
                .zip(slots)
                .map(|(gemm, slot)| {
                    (emitter.slot_gemm(gemm, slot), Grid::PerToken(slot.blocks_per_token))
                })
                .collect(),
            Schedule::Tiled(tiles) => {
                let [first, second] = GEMMS.map(|gemm| {
                    let tiled = &tiles[gemm as usize];
                    let resident = tiled.resident_blocks(problem.matrix(gemm), target.sm_count);
                    let most = if tiled.persistent { resident } else { u32::MAX };
                    (emitter.tiled_gemm(gemm, tiled, target.arch), Grid::Tiles { gemm, most })
                });
                let sort = (emitter.sort(), Grid::Sort { most: target.sm_count });
                let sum =
                    (emitter.sum(), Grid::PerToken((problem.hidden / 8).div_ceil(SUM_THREADS)));
                vec![sort, first, second, sum]
            }
        };
        steps.into_iter().map(|(kernel, grid)| (self.add(kernel), grid)).collect()
    }

    /// The pieces of work in a step, and how many blocks may share them.
    fn work(&self, grid: Grid, schedule: &Schedule, tokens: u32) -> (u64, u32) {
        match (grid, schedule) {
            (Grid::PerToken(blocks), _) => (u64::from(tokens) * u64::from(blocks), u32::MAX),
            (Grid::TokensPerBlock(each), _) => (tokens.div_ceil(each).into(), u32::MAX),
            (Grid::Sort { most }, _) => {
                ((tokens * self.problem.top_k).div_ceil(SORT_THREADS).into(), most)
            }
            (Grid::Tiles { gemm, most }, Schedule::Tiled(tiles)) => {
                (tiles[gemm as usize].most_tiles(&self.problem, gemm, tokens), most)
            }
            (Grid::Tiles { .. }, Schedule::PerSlot(_)) => {
                unreachable!("only tiled steps have tiles")
            }
        }
    }

    fn check_grids(&self, band: &Band) -> Result<(), Error> {
        let work =
            band.steps.iter().map(|&(_, grid)| self.work(grid, &band.schedule, band.most_tokens).0);
        match work.max() {
            Some(tiles) if tiles > MAX_BLOCKS => Err(Error::Tiling(format!(
                "{} tokens could need {tiles} tiles, and the limit is {MAX_BLOCKS}; \
                 lower `max_tokens` or use larger tiles",
                band.most_tokens
            ))),
            _ => Ok(()),
        }
    }

    /// The kernels that the launches index.
    pub fn kernels(&self) -> &[Kernel] {
        &self.kernels
    }

    /// The size of a workspace for calls of up to this many tokens, at most [`MAX_TOKENS`].
    pub fn workspace_bytes(&self, tokens: usize) -> usize {
        WorkspaceLayout::new(&self.problem, tokens as u32).bytes as usize
    }

    /// Whether the layer has a routing.
    pub fn takes_logits(&self) -> bool {
        self.top_k.is_some()
    }

    /// Each range of token counts, with the choices made for its two GEMMs.
    pub fn schedules(&self) -> impl Iterator<Item = (RangeInclusive<u32>, [Knobs; 2])> {
        self.bands.iter().scan(0, |served, band| {
            let first = std::mem::replace(served, band.most_tokens) + 1;
            Some((first..=band.most_tokens, band.schedule.knobs()))
        })
    }

    /// The launches of a call, in order. The caller has checked the token count against the
    /// plan's, and that a layer called with logits has a routing.
    pub fn launches(&self, call: &CallAddresses) -> impl Iterator<Item = Launch> {
        let tokens = call.tokens;
        let top_k = self.top_k.filter(|_| call.route.has_logits());
        let band = self.bands.iter().find(|band| (1..=band.most_tokens).contains(&tokens));
        band.into_iter().flat_map(move |band| {
            let workspace = WorkspaceLayout::new(&self.problem, tokens);
            let arguments = Arguments::new(&CallArguments::new(call, &workspace, &band.schedule));
            top_k.into_iter().chain(band.steps.iter().copied()).map(move |(kernel, grid)| {
                let (work, most) = self.work(grid, &band.schedule, tokens);
                Launch { kernel, blocks: (work as u32).min(most), arguments }
            })
        })
    }
}
