//! A module's weights under other plans: other schedules, one of its parts, or fewer steps.

use std::{ops::RangeInclusive, sync::Arc};

use nibble_moe_codegen::{
    Kernel, Plan, Planner,
    spec::{Part, Tile},
};

use super::{BuildTimes, Layer, Module, Prepared, Stage, enqueue::Kernels, prepared::Engine};
use crate::{Error, Result, jit, schedule::Schedule};

impl Module {
    /// Valid schedules for a call of this many tokens: the one in use, then the others that are
    /// worth timing. The CPU has none, and a block refuses.
    pub fn schedules(&self, tokens: usize) -> Result<Vec<Schedule>> {
        self.scheduled(tokens..=tokens)?;
        let Some(target) = self.device().target() else { return Ok(Vec::new()) };
        let mut listed = vec![self.schedule(tokens)?];
        let mut others = Schedule::candidates(self.spec(), self.shape(), target, tokens)?;
        others.retain(|other| !listed.contains(other));
        listed.extend(others);
        Ok(listed)
    }

    /// Another that runs these token counts with `schedule`, whatever is declared or tuned, and all
    /// others as this one does. The two share their weights. It may compile, and a block refuses.
    pub fn with_schedule(
        &self,
        tokens: RangeInclusive<usize>,
        schedule: &Schedule,
    ) -> Result<Self> {
        let mut tiles = schedule.tiles(self.scheduled(tokens)?);
        let bands = self.plan()?.schedules();
        tiles.extend(bands.flat_map(|(range, knobs)| Schedule(knobs).tiles(range)));
        self.replanned(tiles, self.max_tokens())
    }

    /// Token counts whose schedule a host may ask about.
    fn scheduled(&self, tokens: RangeInclusive<usize>) -> Result<RangeInclusive<u32>> {
        if self.spec().is_block() {
            return Err(Error::usage(format!(
                "`{}` is a block, whose parts take schedules only from tiles or tuning",
                self.spec().name()
            )));
        }
        let ((first, last), most) = (tokens.into_inner(), self.max_tokens());
        if !(1 <= first && first <= last && last <= most) {
            let asked = if first == last { first.to_string() } else { format!("{first}..={last}") };
            return Err(Error::usage(format!(
                "`tokens` is {asked}, but the layer has schedules for 1 to {most}, its `max_tokens`"
            )));
        }
        Ok(first as u32..=last as u32)
    }
}

/// What the tools work with. The CPU has no plan, and refuses all that needs one.
#[doc(hidden)]
impl Module {
    /// In the order that they run.
    pub fn parts(&self) -> impl Iterator<Item = &Part> {
        self.0.stages.iter().map(|stage| &stage.part)
    }

    pub fn plan(&self) -> Result<&Plan> {
        Ok(&self.0.kernels()?.plan)
    }

    pub fn build_times(&self) -> BuildTimes {
        self.0.build_times
    }

    pub fn packed_bytes(&self) -> usize {
        self.0.stages.iter().filter_map(Stage::weights).map(|it| it.memory.byte_count()).sum()
    }

    /// The one that the routed experts, or the only part, have at a token count that is served.
    pub fn schedule(&self, tokens: usize) -> Result<Schedule> {
        let band = self.plan()?.schedules().find(|band| band.0.contains(&(tokens as u32)));
        Ok(Schedule(band.expect("the bands cover every count up to `max_tokens`").1))
    }

    /// A layer or a linear with these tiles in place of the declared ones. The first that applies wins.
    pub fn replanned(&self, tiles: Vec<Tile>, max_tokens: usize) -> Result<Self> {
        let Kernels { plan, context, .. } = self.0.kernels()?;
        let (fits_fp8, target) = (plan.planner().fits_fp8, context.target()?);
        let definition = self.0.stages[0].definition.clone().with_tiling(Vec::new());
        let parts = vec![Part::alone(definition, self.shape().clone())];
        let planner = Planner::new(parts, target, max_tokens);
        let plan = Planner { tuning: vec![tiles], fits_fp8, ..planner }.plan()?;
        Prepared { max_tokens, ..self.prepared() }.under(plan)
    }

    /// A block's routed experts on their own, with the same schedules and weights.
    pub fn experts_alone(&self) -> Result<Self> {
        let index = self.0.stages.iter().position(Stage::is_routed);
        let index = index.ok_or_else(|| Error::usage("a linear has no experts".into()))?;
        let Stage { part: Part { definition, shape, .. }, engine } = self.0.stages[index].clone();
        let part = Part::alone(definition.clone(), shape.clone());
        let stages = vec![Stage { part: part.clone(), engine }];
        let alone = Prepared { spec: definition.into(), shape, stages, ..self.prepared() };
        let Ok(whole) = self.plan().map(Plan::planner) else { return Ok(Self(Arc::new(alone))) };
        let tuning = Vec::from_iter(whole.tuning.get(index).cloned());
        alone.under(Planner { parts: vec![part], tuning, ..whole.clone() }.plan()?)
    }

    /// The same with only the first steps of each program.
    pub fn shortened(&self, steps: usize) -> Result<Self> {
        self.prepared().under(self.plan()?.clone().shortened(steps))
    }

    /// The same with its own copy of the packed weights that every token reads.
    pub fn with_own_dense_weights(&self) -> Result<Self> {
        let mut other = self.prepared();
        for stage in other.stages.iter_mut().filter(|stage| !stage.is_routed()) {
            if let Engine::Gpu(weights) = &mut stage.engine {
                *weights = weights.copy()?;
            }
        }
        Ok(Self(Arc::new(other)))
    }

    /// The same kernels on the weights of another that comes from the same build.
    pub fn on_weights_of(&self, other: &Self) -> Self {
        let packers = |it: &Self| {
            Vec::from_iter(it.0.stages.iter().map(|it| Some(Arc::as_ptr(&it.weights()?.packer))))
        };
        assert_eq!(packers(self), packers(other), "the weights are packed alike");
        Self(Arc::new(Prepared { stages: other.0.stages.clone(), ..self.prepared() }))
    }

    fn prepared(&self) -> Prepared {
        Prepared::clone(&self.0)
    }
}

impl Layer {
    /// The same with this text for each of its kernels.
    ///
    /// # Safety
    /// The new kernels touch no memory that the layer's own would not.
    #[doc(hidden)]
    pub unsafe fn with_sources(&self, source: impl Fn(&Kernel) -> String) -> Result<Self> {
        self.prepared().under(self.plan()?.clone().with_sources(source)).map(Self)
    }
}

impl Prepared {
    /// Loads a plan for the same weights, with the kernels that it has already where they serve.
    fn under(self, plan: Plan) -> Result<Module> {
        let old = self.kernels()?;
        let loaded = |kernel: &Kernel| old.plan.kernels().iter().position(|known| known == kernel);
        let new = Vec::from_iter(plan.kernels().iter().filter(|it| loaded(it).is_none()));
        let mut new =
            if new.is_empty() { Vec::new() } else { jit::load(old.context, &new)? }.into_iter();
        let functions = plan.kernels().iter().filter_map(|kernel| {
            loaded(kernel).map_or_else(|| new.next(), |index| Some(old.functions[index].clone()))
        });
        let functions = functions.collect();
        let kernels = Some(Arc::new(Kernels::new(old.context, plan, functions, old.pdl)?));
        Ok(Module(Arc::new(Self { kernels, warnings: Vec::new(), ..self })))
    }
}
