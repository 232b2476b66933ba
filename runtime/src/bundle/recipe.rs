//! Making a bundle. It needs NVRTC, and no GPU.

use std::{collections::BTreeMap, path::PathBuf};

use itertools::{Itertools, iproduct};
use nibble_moe_codegen::{Arch, Kernel, Packing, Planner, Shape, Spec, Target, spec::Definition};

use super::{
    Bundle, container,
    manifest::{Card, Item, Manifest, Sizes, Source},
    serve,
};
use crate::{
    Error, Result,
    jit::{self, Compiler, Key, source_key},
    sizes::{DEFAULT_MAX_TOKENS, own_shape},
    tuning::{Gpu, TuningFile},
};

/// What a bundle is made from. `nibble_moe::Bundler` fills it in.
#[derive(Debug, Clone)]
pub struct Recipe {
    /// What kernels are compiled for.
    pub items: Vec<(Spec, Shape)>,
    /// The cards that schedules are chosen for.
    pub cards: Vec<Target>,
    /// The most tokens in one call.
    pub max_tokens: usize,
    /// A tuning file, in place of that of the bundle that is being rebuilt.
    pub tuning: Option<PathBuf>,
    rebuilt: Option<Bundle>,
}

impl Default for Recipe {
    fn default() -> Self {
        let (items, cards) = Default::default();
        Self { items, cards, max_tokens: DEFAULT_MAX_TOKENS, tuning: None, rebuilt: None }
    }
}

/// Kernels to compile, each once.
type Wanted = BTreeMap<Key, (Arch, Kernel)>;

impl Recipe {
    /// What a bundle of any release was made from. `declare` reads the item of a name from texts.
    pub fn of(
        bundle: &Bundle,
        declare: impl Fn(&[(&str, &[usize])], &str) -> Result<Spec>,
    ) -> Result<Self> {
        let Manifest { max_tokens, cards, items: listed, .. } = &bundle.0.manifest;
        let mut items = Vec::new();
        for Item { name, activations, batch_invariant, sources, shapes } in listed {
            let texts = Vec::from_iter(sources.iter().map(|it| (&*it.text, &*it.imports)));
            let spec = declare(&texts, name)?;
            // The mode is that of the routed experts, and says nothing of a shared one.
            let mode = activations.parse()?;
            let spec = if mode == spec.activations() { spec } else { spec.with_activations(mode)? };
            let spec = if *batch_invariant { spec.with_batch_invariance() } else { spec };
            for sizes in shapes {
                items.push((spec.clone(), sizes.shape()?));
            }
        }
        let cards = cards.iter().map(Card::target).collect::<Result<_>>()?;
        let rebuilt = Some(bundle.clone());
        Ok(Self { items, cards, max_tokens: *max_tokens, tuning: None, rebuilt })
    }

    /// Plans everything, so that a mistake costs no compilation, and then compiles on all cores.
    pub fn compile(&self) -> Result<Bundle> {
        let (mut manifest, wanted) = self.plan_all()?;
        let compiler = Compiler::find()?;
        for arch in self.cards.iter().map(|card| card.arch).unique() {
            compiler.note(arch).inspect(|note| tracing::warn!("{note}"));
        }
        let cubins = jit::map_on_all_cores(&Vec::from_iter(wanted), |(key, (arch, kernel))| {
            Ok((*key, compiler.compile_cached(kernel, *arch)?.cubin))
        })?;
        manifest.nvrtc = compiler.version().into();
        let manifest = toml::to_string(&manifest).map_err(|error| refused(error.to_string()))?;
        Bundle::from_bytes(
            container::pack(&manifest, &cubins.into_iter().collect()).map_err(refused)?,
        )
    }

    /// All that [`Self::compile`] does before it needs NVRTC.
    pub fn check(&self) -> Result<()> {
        self.plan_all().map(drop)
    }

    /// The manifest, but for NVRTC's version, and the kernels.
    fn plan_all(&self) -> Result<(Manifest, Wanted)> {
        if self.items.is_empty() || self.cards.is_empty() {
            let problem = "it needs at least one declaration and one architecture";
            return Err(refused(problem.into()));
        }
        let named = self.tuning.as_deref().map(TuningFile::open).transpose()?;
        let tuning = named.as_ref().or_else(|| self.rebuilt.as_ref()?.tuning());
        let cards = Vec::from_iter(self.cards.iter().copied().unique());
        let is_served = |gpu: &Gpu| cards.iter().any(|card| card.arch == gpu.target.arch);
        let tuned_gpus = tuning.into_iter().flat_map(TuningFile::gpus).filter(is_served);
        let tuned_gpus = Vec::from_iter(tuned_gpus.unique());
        if tuning.is_some() && tuned_gpus.is_empty() {
            tracing::warn!("the tuning file has no entry for any of the bundle's architectures");
        }
        for target in cards.iter().chain(tuned_gpus.iter().map(|gpu| &gpu.target)) {
            Card::of(*target).target()?;
        }

        let (mut wanted, mut items) = (Wanted::new(), Vec::<(&Spec, Item)>::new());
        for (spec, shape) in &self.items {
            let shape = own_shape(spec, shape)?;
            if list(&mut items, spec, &shape) {
                self.plan(spec, &shape, &cards, tuning.map(|it| (it, &*tuned_gpus)), &mut wanted)
                    .map_err(|error| {
                    refused(format!("`{}` at {}: {error}", spec.name(), Sizes::of(&shape)))
                })?;
            }
        }

        let manifest = Manifest {
            release: env!("CARGO_PKG_VERSION").into(),
            nvrtc: [0, 0],
            max_tokens: self.max_tokens,
            tuning: tuning.map(|file| file.text.clone()),
            cards: cards.into_iter().map(Card::of).collect(),
            items: items.into_iter().map(|(_, item)| item).collect(),
        };
        Ok((manifest, wanted))
    }

    /// Adds what building this on any of the cards would compile.
    fn plan(
        &self,
        spec: &Spec,
        shape: &Shape,
        cards: &[Target],
        tuning: Option<(&TuningFile, &[Gpu])>,
        wanted: &mut Wanted,
    ) -> Result<()> {
        spec.tensors(shape)?;
        // However many terms a block's router turns out to need, they share their kernels.
        let parts = Definition::of(spec).parts(shape)?;
        let planner = |target| Planner::new(parts.clone(), target, self.max_tokens);
        let mut planners = Vec::from_iter(cards.iter().copied().map(planner));
        if let Some((file, gpus)) = tuning {
            planners.extend(gpus.iter().map(|&gpu| {
                let mut tuned = planner(gpu.target);
                file.tune(gpu, &mut tuned);
                tuned
            }));
        }
        let packings =
            Vec::from_iter(parts.iter().map(|it| Packing::new(&it.definition, &it.shape)));
        // A bundle names its cards by their SMs alone, so it serves them with either memory.
        let on_either_memory = iproduct!(planners, [false, true]).map(|(it, has_fast_memory)| {
            Planner { target: Target { has_fast_memory, ..it.target }, ..it }
        });
        for planner in on_either_memory.flat_map(Planner::for_any_weights) {
            let arch = planner.target.arch;
            for kernel in serve::kernels(&planner.plan()?, &packings) {
                wanted.insert(source_key(kernel, arch), (arch, kernel.clone()));
            }
            container::check_kernels(wanted.len()).map_err(Error::bundle)?;
        }
        Ok(())
    }
}

fn refused(problem: String) -> Error {
    Error::bundle(format!("cannot make a bundle: {problem}"))
}

/// Lists a spec at a shape. False if it is listed already.
fn list<'a>(items: &mut Vec<(&'a Spec, Item)>, spec: &'a Spec, shape: &Shape) -> bool {
    // Equal specs may differ in the names of their `let`s, and so in their kernels' source.
    let is_same = |known: &Spec| known == spec && known.to_string() == spec.to_string();
    let place = items.iter().position(|(known, _)| is_same(known)).unwrap_or_else(|| {
        let sources = vec![Source { text: spec.to_string(), imports: Vec::new() }];
        let (name, activations) = (spec.name().into(), spec.activations().to_string());
        let (batch_invariant, shapes) = (spec.is_batch_invariant(), Vec::new());
        items.push((spec, Item { name, activations, batch_invariant, sources, shapes }));
        items.len() - 1
    });
    let (shapes, sizes) = (&mut items[place].1.shapes, Sizes::of(shape));
    let is_new = !shapes.contains(&sizes);
    shapes.extend(is_new.then_some(sizes));
    is_new
}
