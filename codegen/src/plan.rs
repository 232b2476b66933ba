//! The kernels of a layer for every token count, and the launches of a call.

use std::ops::RangeInclusive;

use crate::{
    Error, Shape, Spec, Target,
    call::{CallAddresses, CallArguments, QuantizeArguments, WorkspaceLayout},
    emit::{CallEmitter, Emitter, QUANTIZE_THREADS, SORT_THREADS, SUM_THREADS},
    kernel::{Arguments, Kernel, Launch},
    order::Gate,
    problem::Problem,
    schedule::{Chooser, GEMMS, Schedule, Slot, Tiled},
    spec::{Definition, Gemm, Knobs, Tile},
};

/// The most tokens in one call.
pub const MAX_TOKENS: usize = 1 << 22;

/// CUDA's limit on a grid, which also keeps a tile's number within 32 bits.
const MAX_BLOCKS: u64 = i32::MAX as u64;

/// Keeps the place of a result within 32 bits, and is more than any GPU holds.
const MAX_WORKSPACE_BYTES: u64 = 1 << 39;

/// A warp quantizes a row.
const FP8_ROWS_PER_BLOCK: u32 = QUANTIZE_THREADS / 32;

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
        tile_tokens: u32,
        row_tiles: u32,
        most: u32,
    },
}

/// Which form of a call's arguments a kernel takes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Parameter {
    Call,
    /// It writes the input that the GEMM then reads.
    Quantize,
    /// Each row of that input is a token to it.
    ByInputRows,
}

/// One launch of a call.
#[derive(Debug, Clone, Copy)]
struct Step {
    kernel: usize,
    grid: Grid,
    parameter: Parameter,
}

/// The launches for a range of token counts.
#[derive(Debug, Clone)]
struct Band {
    most_tokens: u32,
    schedule: Schedule,
    reasons: [&'static str; 2],
    steps: Vec<Step>,
    /// In place of those, for weights that fit FP8.
    fp8_steps: Option<Vec<Step>>,
}

impl Band {
    fn steps(&self, fits_fp8: bool) -> &[Step] {
        self.fp8_steps.as_ref().filter(|_| fits_fp8).unwrap_or(&self.steps)
    }
}

/// What a plan does for a range of token counts, for a person to read.
#[derive(Debug, Clone)]
pub struct BandReport {
    /// The token counts.
    pub tokens: RangeInclusive<u32>,
    /// Each GEMM, with its geometry and the reason for that.
    pub gemms: Vec<(Gemm, Knobs, &'static str)>,
    /// The kernels of a call from logits, if the layer takes them, in order. Each has its index in
    /// [`Plan::kernels`] and its gates, of which there are none on an architecture without PDL.
    pub kernels: Vec<(usize, Vec<Gate>)>,
}

/// Everything that is decided before a layer's first call.
#[derive(Debug, Clone)]
pub struct Plan {
    problem: Problem,
    kernels: Vec<Kernel>,
    /// By kernel.
    gates: Vec<Vec<Gate>>,
    top_k: Option<Step>,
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
            return Err(Error::shape(format!(
                "`max_tokens` is {max_tokens}, but must be 1 to {MAX_TOKENS}"
            )));
        }
        let plan = Self::unlimited(spec, shape, target, max_tokens as u32, tuning)?;
        let workspace_bytes = plan.workspace_bytes(max_tokens);
        if workspace_bytes as u64 > MAX_WORKSPACE_BYTES {
            return Err(Error::shape(format!(
                "{max_tokens} tokens need a workspace of {workspace_bytes} bytes, and the limit is \
                 {MAX_WORKSPACE_BYTES}; lower `max_tokens`"
            )));
        }
        let input_values =
            max_tokens as u64 * u64::from(plan.problem.input_rows * plan.problem.hidden);
        if input_values > CallAddresses::MAX_SPAN {
            return Err(Error::shape(format!(
                "{max_tokens} tokens have {input_values} values of quantized input, and the limit \
                 is {}; lower `max_tokens`",
                CallAddresses::MAX_SPAN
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
        let layer = Emitter::new(definition, shape);
        let (problem, emitter) = (layer.problem, CallEmitter { layer: &layer, target });
        let mut plan = Self {
            problem,
            kernels: Vec::new(),
            gates: Vec::new(),
            top_k: None,
            bands: Vec::new(),
        };
        if let Some(routing) = &definition.routing {
            let kernel = plan.add(emitter.top_k(routing));
            plan.top_k = Some(Step { kernel, grid: Grid::PerToken(1), parameter: Parameter::Call });
        }
        let chooser =
            Chooser { problem: &problem, target, declared: &definition.tiling, tuned: tuning };
        for (most_tokens, schedule) in chooser.bands(max_tokens)? {
            let (steps, fp8_steps) = plan.add_both_steps(&emitter, &schedule);
            let reasons = chooser.reasons(&schedule, most_tokens);
            plan.bands.push(Band { most_tokens, schedule, reasons, steps, fp8_steps });
        }
        Ok(plan)
    }

    fn add(&mut self, (kernel, gates): (Kernel, Vec<Gate>)) -> usize {
        self.kernels.iter().position(|known| known.name == kernel.name).unwrap_or_else(|| {
            self.kernels.push(kernel);
            self.gates.push(gates);
            self.kernels.len() - 1
        })
    }

    fn add_both_steps(
        &mut self,
        emitter: &CallEmitter,
        schedule: &Schedule,
    ) -> (Vec<Step>, Option<Vec<Step>>) {
        let fp8 = schedule.in_fp8(&self.problem, emitter.target);
        (self.add_steps(emitter, schedule), fp8.map(|fp8| self.add_steps(emitter, &fp8)))
    }

    fn add_steps(&mut self, emitter: &CallEmitter, schedule: &Schedule) -> Vec<Step> {
        use Parameter::*;
        let (problem, sm_count) = (self.problem, emitter.target.sm_count);
        let parameter = |gemm| if gemm == Gemm::GateUp { ByInputRows } else { Call };
        let mut steps = Vec::new();
        let grid_of_rows = match schedule {
            Schedule::PerSlot(slots) => {
                steps.extend(slots.iter().map(|(gemm, &slot)| {
                    let (slot, rows) = on_input_rows(slot, gemm, &problem);
                    let grid = Grid::PerToken(slot.blocks_per_token * rows);
                    (emitter.slot_gemm(gemm, &slot), grid, parameter(gemm))
                }));
                Grid::PerToken(problem.top_k)
            }
            Schedule::Tiled(tiles) => {
                steps.extend(tiles.iter().map(|(gemm, tiled)| {
                    let resident = tiled.resident_blocks(&problem, gemm, sm_count);
                    let grid = Grid::Tiles {
                        tile_tokens: tiled.tile_tokens,
                        row_tiles: problem.matrix(gemm).row_tiles(tiled.tile_rows),
                        most: if tiled.persistent { resident } else { u32::MAX },
                    };
                    (emitter.tiled_gemm(gemm, tiled), grid, parameter(gemm))
                }));
                let tile_tokens = tiles.first.tile_tokens;
                Grid::Tiles { tile_tokens, row_tiles: tile_tokens, most: u32::MAX }
            }
        };
        let is_tiled = matches!(schedule, Schedule::Tiled(_));
        let fp8 = match schedule {
            Schedule::Tiled(tiles) => Some(tiles.first).filter(|tiled| tiled.is_fp8),
            Schedule::PerSlot(_) => None,
        };
        if let Some(Tiled { tile_tokens, .. }) = fp8 {
            let row_tiles = tile_tokens / FP8_ROWS_PER_BLOCK;
            let grid = Grid::Tiles { tile_tokens, row_tiles, most: u32::MAX };
            steps.insert(1, (emitter.fp8_operand(Gemm::Down), grid, Call));
        } else if problem.quantizes {
            steps.insert(1, (emitter.quantize_intermediate(is_tiled), grid_of_rows, Call));
        }
        if problem.is_routed && is_tiled {
            steps.insert(
                0,
                (emitter.sort(fp8.is_some()), Grid::Sort { most: sm_count }, ByInputRows),
            );
            let blocks = (problem.hidden / 8).div_ceil(SUM_THREADS);
            steps.push((emitter.sum(), Grid::PerToken(blocks), Call));
        }
        if fp8.is_some() {
            let grid = Grid::TokensPerBlock(FP8_ROWS_PER_BLOCK);
            steps.insert(0, (emitter.fp8_operand(Gemm::GateUp), grid, Quantize));
        } else if problem.input_rows > 0 {
            steps.insert(
                0,
                (emitter.quantize_input(is_tiled), Grid::PerToken(problem.input_rows), Quantize),
            );
        }
        let step = |(kernel, grid, parameter)| Step { kernel: self.add(kernel), grid, parameter };
        steps.into_iter().map(step).collect()
    }

    /// The pieces of work in a step, and how many blocks may share them.
    fn work(&self, grid: Grid, tokens: u32) -> (u64, u32) {
        let slots = tokens * self.problem.top_k;
        match grid {
            Grid::PerToken(blocks) => (u64::from(tokens) * u64::from(blocks), u32::MAX),
            Grid::TokensPerBlock(each) => (tokens.div_ceil(each).into(), u32::MAX),
            Grid::Sort { most } => (slots.div_ceil(SORT_THREADS).into(), most),
            Grid::Tiles { tile_tokens, row_tiles, most } => {
                let token_tiles = self.problem.most_token_tiles(slots, tile_tokens);
                (u64::from(token_tiles) * u64::from(row_tiles), most)
            }
        }
    }

    fn check_grids(&self, band: &Band) -> Result<(), Error> {
        let work = band.steps.iter().map(|step| self.work(step.grid, band.most_tokens).0);
        match work.max() {
            Some(tiles) if tiles > MAX_BLOCKS => Err(Error::tiling(format!(
                "{} tokens could need {tiles} tiles, and the limit is {MAX_BLOCKS}; \
                 lower `max_tokens` or use larger tiles",
                band.most_tokens
            ))),
            _ => Ok(()),
        }
    }

    /// The same kernels, with their grids sized for another card's SMs. No block waits for
    /// another, so a schedule is correct on any number of them.
    pub fn on_sms(mut self, spec: &Spec, shape: &Shape, target: Target) -> Self {
        let emitter = CallEmitter { layer: &Emitter::new(Definition::of(spec), shape), target };
        for index in 0..self.bands.len() {
            let schedule = self.bands[index].schedule;
            (self.bands[index].steps, self.bands[index].fp8_steps) =
                self.add_both_steps(&emitter, &schedule);
        }
        self
    }

    /// The kernels that the launches index.
    pub fn kernels(&self) -> &[Kernel] {
        &self.kernels
    }

    /// The size of a workspace for calls of up to this many tokens, at most [`MAX_TOKENS`].
    pub fn workspace_bytes(&self, tokens: usize) -> usize {
        WorkspaceLayout::new(&self.problem, tokens as u32).bytes as usize
    }

    /// Each range of token counts, with the choices made for its two GEMMs. A linear's second
    /// has none.
    pub fn schedules(&self) -> impl Iterator<Item = (RangeInclusive<u32>, [Knobs; 2])> {
        self.bands.iter().scan(0, |served, band| {
            let first = std::mem::replace(served, band.most_tokens) + 1;
            Some((first..=band.most_tokens, band.schedule.knobs()))
        })
    }

    /// The same ranges, with the reasons and the kernels.
    pub fn explain(&self) -> impl Iterator<Item = BandReport> {
        self.schedules().zip(&self.bands).map(|((tokens, knobs), band)| {
            let gemms = GEMMS.into_iter().filter(|&gemm| self.problem.matrix(gemm).slabs > 0);
            let steps = self.top_k.iter().chain(band.steps(true));
            BandReport {
                tokens,
                gemms: gemms
                    .map(|it| (it, knobs[it as usize], band.reasons[it as usize]))
                    .collect(),
                kernels: steps
                    .map(|&Step { kernel, .. }| (kernel, self.gates[kernel].clone()))
                    .collect(),
            }
        })
    }

    /// The launches of a call, in order. The caller has checked the token count against the
    /// plan's, and that a layer called with logits has a routing.
    pub fn launches<'a>(&'a self, call: &CallAddresses) -> impl Iterator<Item = Launch> + use<'a> {
        let (call, tokens) = (*call, call.tokens);
        let top_k = self.top_k.filter(|_| call.route.has_logits());
        let band = self.bands.iter().find(|band| (1..=band.most_tokens).contains(&tokens));
        band.into_iter().flat_map(move |band| {
            let workspace = WorkspaceLayout::new(&self.problem, tokens);
            let problem = &self.problem;
            let given = CallArguments::new(&call, problem, &workspace, &band.schedule);
            let quantize = QuantizeArguments::new(&call, &workspace, given);
            // With 16-bit activations, only input that is quantized goes through the workspace.
            let converts = problem.quantizes || call.input_scales.is_some();
            let plain = if converts { given.on_quantized_input(&quantize, problem) } else { given };
            let steps = top_k.into_iter().chain(band.steps(call.fits_fp8).iter().copied());
            steps.filter(move |step| converts || step.parameter != Parameter::Quantize).map(
                move |step| {
                    let (work, most) = self.work(step.grid, tokens);
                    let arguments = match step.parameter {
                        Parameter::Call => Arguments::new(&plain),
                        Parameter::Quantize => Arguments::new(&quantize),
                        Parameter::ByInputRows => Arguments::new(&plain.by_input_rows(problem)),
                    };
                    Launch { kernel: step.kernel, blocks: (work as u32).min(most), arguments }
                },
            )
        })
    }
}

/// A block holds one row of input, so where each slot has its own, each has its own blocks. Also
/// gives the rows of a token.
fn on_input_rows(slot: Slot, gemm: Gemm, problem: &Problem) -> (Slot, u32) {
    if gemm == Gemm::Down || problem.input_rows <= 1 {
        return (slot, 1);
    }
    let blocks_per_token = problem.gate_up.row_tiles(slot.tile_rows).div_ceil(slot.teams);
    (Slot { blocks_per_token, ..slot }, problem.input_rows)
}
