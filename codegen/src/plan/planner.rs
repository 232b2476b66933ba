//! Makes a plan: schedules each part, joins the parts into programs, and emits their kernels.

use std::collections::BTreeSet;

use itertools::iproduct;

use super::{Band, Plan, emitting};
use crate::{
    arch::Target,
    main_loop::{MainLoop, Operands},
    problem::Problem,
    program::{CallAddresses, OwnSort, Program, Request, Scheduled},
    schedule::Chooser,
    spec::{Buffer, Definition, Error, Fp8Weights, Part, Shape, Tile},
};

/// The most tokens in one call.
pub const MAX_TOKENS: usize = 1 << 22;

/// CUDA's limit on a grid, which also keeps a tile's number within 32 bits.
const MAX_BLOCKS: u64 = i32::MAX as u64;

/// Keeps the place of a result within 32 bits, and is more than any GPU holds.
const MAX_WORKSPACE_BYTES: usize = 1 << 39;

/// All that a plan depends on.
#[derive(Debug, Clone)]
pub struct Planner {
    /// In the order that they run.
    pub parts: Vec<Part>,
    /// By part. Declared tiles beat these, and a part past the end has none.
    pub tuning: Vec<Vec<Tile>>,
    /// The card that the schedules and the kernels are for.
    pub target: Target,
    /// The SMs that the grids are for. No block waits for another, so any number is correct.
    pub sm_count: u32,
    /// The most tokens in a call.
    pub max_tokens: usize,
    /// Whether the weights fit FP8, which shows only once they are packed. Most do.
    pub fits_fp8: bool,
}

impl Plan {
    /// Plans a layer, a linear or a block, with this tuning for its first part.
    pub fn new(
        definition: &impl AsRef<Definition>,
        shape: &Shape,
        target: Target,
        max_tokens: usize,
        tuning: &[Tile],
    ) -> Result<Self, Error> {
        let planner = Planner::new(definition.as_ref().parts(shape)?, target, max_tokens);
        Planner { tuning: vec![tuning.to_vec()], ..planner }.plan()
    }
}

impl Planner {
    /// With no tuning.
    pub fn new(parts: Vec<Part>, target: Target, max_tokens: usize) -> Self {
        let (tuning, sm_count) = (Vec::new(), target.sm_count);
        Self { parts, tuning, target, sm_count, max_tokens, fits_fp8: true }
    }

    /// Checks the parts against their shapes, and that every call can be launched.
    pub fn plan(self) -> Result<Plan, Error> {
        let max_tokens = self.max_tokens;
        if !(1..=MAX_TOKENS).contains(&max_tokens) {
            return Err(Error::shape(format!(
                "`max_tokens` is {max_tokens}, but must be 1 to {MAX_TOKENS}"
            )));
        }
        let plan = self.unlimited()?;
        plan.check_limits().map(|()| plan)
    }

    /// Whether [`Self::fits_fp8`] matters.
    pub fn prefers_fp8(&self) -> bool {
        let has_loop = MainLoop::best(Operands::Fp8, self.target.facts()).operands.is_fp8();
        has_loop && self.parts.iter().any(|it| it.definition.has(Fp8Weights::Lifted))
    }

    /// One for each answer that packing can give to [`Self::fits_fp8`], where that matters.
    pub fn for_any_weights(self) -> impl Iterator<Item = Self> {
        let other = self.prefers_fp8().then(|| Self { fits_fp8: false, ..self.clone() });
        [Self { fits_fp8: true, ..self }].into_iter().chain(other)
    }

    /// A plan with the kernels of every token count, whose largest calls may be impossible to launch.
    pub(crate) fn plan_every_batch(self) -> Result<Plan, Error> {
        let problems = self.problems();
        let limits = (0..problems.len())
            .flat_map(|part| Vec::from_iter(self.chooser(part, &problems).limits()));
        let sorts = problems.iter().any(|it| it.is_routed).then_some(OwnSort::MOST_TOKENS);
        let changes =
            limits.chain(sorts).map(|limit| limit as usize + 1).filter(|&it| it <= MAX_TOKENS);
        Self { max_tokens: changes.max().unwrap_or(1), ..self }.unlimited()
    }

    /// Whether a part computes the logits.
    pub(super) fn has_router(&self) -> bool {
        self.parts.iter().any(|part| part.wiring.output == Buffer::LOGITS)
    }

    fn problems(&self) -> Vec<Problem> {
        let problem = |part: &Part| match Problem::new(&part.definition, &part.shape) {
            it if part.definition.has(Fp8Weights::Lifted) && !self.fits_fp8 => {
                Problem { operands: Operands::Values, ..it }
            }
            it => it,
        };
        self.parts.iter().map(problem).collect()
    }

    fn chooser<'a>(&'a self, part: usize, problems: &'a [Problem]) -> Chooser<'a> {
        let (declared, tuned) = (self.parts[part].definition.tiling(), self.tuning.get(part));
        Chooser {
            problem: &problems[part],
            target: self.target,
            declared,
            tuned: tuned.map_or(&[], Vec::as_slice),
        }
    }

    fn bands(&self, part: usize, problems: &[Problem]) -> Result<Vec<Band>, Error> {
        let chooser = self.chooser(part, problems);
        let band = |(most_tokens, schedule)| Band {
            most_tokens,
            reasons: chooser.reasons(&schedule, most_tokens),
            schedule,
        };
        Ok(chooser.bands(self.max_tokens as u32)?.into_iter().map(band).collect())
    }

    /// The kinds of call that the module takes.
    fn requests(&self, first: &Problem) -> Vec<Request> {
        let usual = Request::default();
        if self.has_router() {
            return [false, true]
                .map(|in_turn| Request { has_logits: true, in_turn, ..usual })
                .into();
        }
        let up_to = |can: bool| [false, true].into_iter().take(1 + usize::from(can));
        let routes = self.parts[0].definition.routing().is_some();
        let whole = iproduct!(up_to(routes), up_to(first.only_decodes()));
        let whole = whole.map(|(has_logits, has_codes)| Request { has_logits, has_codes, ..usual });
        whole
            .chain(routes.then_some(Request { has_logits: true, only_routes: true, ..usual }))
            .collect()
    }

    fn unlimited(self) -> Result<Plan, Error> {
        self.parts
            .iter()
            .try_for_each(|it| it.definition.check(&it.shape).map_err(|error| it.blame(error)))?;
        let problems = self.problems();
        let bands =
            self.parts.iter().enumerate().map(|(index, part)| {
                self.bands(index, &problems).map_err(|error| part.blame(error))
            });
        let bands: Vec<_> = bands.collect::<Result<_, _>>()?;

        let scheduled = |tokens| {
            let parts = itertools::izip!(&self.parts, &problems, &bands);
            Vec::from_iter(parts.map(|(part, problem, bands)| {
                let schedule = Band::at(bands, tokens).schedule;
                let schedule = schedule.on_best_loop(problem, self.target).unwrap_or(schedule);
                let own_sorts = OwnSort::of(problem, &schedule, tokens, self.target);
                Scheduled { part, problem, schedule, own_sorts }
            }))
        };
        let mut limits = BTreeSet::from_iter(bands.iter().flatten().map(|band| band.most_tokens));
        let few = OwnSort::MOST_TOKENS.min(self.max_tokens as u32);
        limits.extend(scheduled(few).iter().any(|it| it.own_sorts.is_some()).then_some(few));

        let (mut programs, mut first) = (Vec::new(), 1);
        for last in limits {
            let scheduled = scheduled(last);
            let requests = self.requests(&problems[0]).into_iter();
            programs
                .extend(requests.map(|request| Program::new(&scheduled, first..=last, request)));
            first = last + 1;
        }
        let (kernels, uses) = emitting::kernels(&self, &mut programs);
        Ok(Plan { planner: self, problems, bands, programs, kernels, uses })
    }
}

impl Band {
    pub(super) fn at(bands: &[Self], tokens: u32) -> &Self {
        &bands[bands.partition_point(|band| band.most_tokens < tokens)]
    }
}

impl Plan {
    fn check_limits(&self) -> Result<(), Error> {
        let max_tokens = self.planner.max_tokens;
        let workspace_bytes = self.workspace_bytes(max_tokens);
        if workspace_bytes > MAX_WORKSPACE_BYTES {
            return Err(Error::shape(format!(
                "{max_tokens} tokens need a workspace of {workspace_bytes} bytes, and the limit is \
                 {MAX_WORKSPACE_BYTES}; lower `max_tokens`"
            )));
        }
        let per_token = self.problems.iter().map(|it| it.input_rows * it.hidden).max();
        let input_values = max_tokens as u64 * u64::from(per_token.unwrap_or(0));
        if input_values > CallAddresses::MAX_SPAN {
            return Err(Error::shape(format!(
                "{max_tokens} tokens have {input_values} values of quantized input, and the limit \
                 is {}; lower `max_tokens`",
                CallAddresses::MAX_SPAN
            )));
        }
        for program in &self.programs {
            let tokens = *program.tokens.end();
            let work =
                program.steps.iter().map(|it| it.grid.work(&self.problems[it.part], tokens).0);
            if let Some(tiles) = work.max().filter(|&tiles| tiles > MAX_BLOCKS) {
                return Err(Error::tiling(format!(
                    "{tokens} tokens could need {tiles} tiles, and the limit is {MAX_BLOCKS}; \
                     lower `max_tokens` or use larger tiles"
                )));
            }
        }
        Ok(())
    }
}
