//! Loading a build's kernels, and choosing those of its bundle for the card at hand.

use std::{cmp::Reverse, sync::Arc};

use itertools::Itertools;
use nibble_moe_codegen::{Facts, Kernel, Packing, Plan, Planner, Shape, Spec, Target};

use super::{
    Bundle, Contents,
    manifest::{Manifest, Sizes, modes},
};
use crate::{
    Error, Result,
    cuda::{Context, Function},
    jit::{self, Compiler, source_key},
};

/// A plan, with a function for each of its [`kernels`].
type Loaded = (Plan, Vec<Arc<Function>>);

/// All that a module loads, in the order that it takes their functions.
pub(super) fn kernels<'a>(plan: &'a Plan, packings: &'a [Packing]) -> Vec<&'a Kernel> {
    plan.kernels().iter().chain(packings.iter().flat_map(Packing::kernels)).collect()
}

/// Where one build's kernels come from.
pub(crate) struct Loader<'a> {
    pub context: &'static Context,
    /// The host has vouched for it, in `Builder::bundle`.
    pub bundle: Option<&'a Bundle>,
    pub spec: &'a Spec,
    pub shape: &'a Shape,
    pub warnings: &'a mut Vec<String>,
}

impl Loader<'_> {
    /// From the bundle if it can serve, and else from NVRTC. The plan is another card's if the bundle
    /// has only that.
    pub fn load(&mut self, plan: Plan, packings: &[Packing]) -> Result<Loaded> {
        if let Some(Bundle(bundle)) = self.bundle {
            let why = match self.load_bundled(bundle, &plan, packings) {
                Ok(loaded) => return Ok(loaded),
                Err(why) => why,
            };
            let miss = format!("{} cannot serve `{}`: {why}", bundle.label, self.spec.name());
            if let Err(absent) = Compiler::for_driver(Some(self.context.driver.version.0)) {
                return Err(Error::bundle(format!(
                    "{miss}\nNor can it be compiled here: {absent}"
                )));
            }
            self.warn(format!("{miss}\nNVRTC compiles it instead."));
        }
        jit::load(self.context, &kernels(&plan, packings)).map(|functions| (plan, functions))
    }

    pub fn warn(&mut self, warning: String) {
        tracing::warn!("{warning}");
        self.warnings.push(warning);
    }

    fn load_bundled(
        &mut self,
        bundle: &Contents,
        plan: &Plan,
        packings: &[Packing],
    ) -> Result<Loaded, String> {
        let (context, own) = (self.context, self.context.target().map_err(|it| it.to_string())?);
        let ([needed, _], driver) = (bundle.manifest.nvrtc, context.driver.version.0);
        if needed > driver {
            return Err(format!(
                "NVRTC {needed} compiled it, and the driver runs CUDA {driver}; rebuild it with \
                 NVRTC {driver}, or upgrade the driver"
            ));
        }
        if jit::is_tegra(context.card.compute_capability) {
            return Err(format!(
                "this GPU is {}, a Jetson, and NVIDIA does not support other GPUs' machine code \
                 there; use NVRTC",
                context.card.arch_name()
            ));
        }
        let cards = serving(&bundle.manifest, context, own);
        if cards.is_empty() {
            return Err(format!(
                "it is for {}, and this GPU is {} with {} bytes of shared memory per block; add \
                 `--arch {}:{}`",
                bundle.manifest.describe_cards(),
                context.card.arch_name(),
                own.shared_bytes_per_block,
                own.arch,
                own.sm_count
            ));
        }
        let load = |plan: &Plan, card: Target| {
            let cubins = kernels(plan, packings).into_iter().map(|kernel| {
                Some((kernel, &bundle.cubins.get(&source_key(kernel, card.arch))?[..]))
            });
            let cubins: Vec<_> = cubins.collect::<Option<_>>()?;
            if card.arch != own.arch && cubins.iter().any(|(kernel, _)| kernel.needs_exact_arch) {
                let (made_for, own) = (card.arch, own.arch);
                let tied = format!("its block-scaled kernels run only on {made_for}");
                return Some(Err(format!("{tied}; add `--arch {own}`")));
            }
            // SAFETY: the host has vouched for the bundle, which matches its checksum, and each
            // cubin is filed under its kernel's source.
            Some(unsafe { jit::load_cubins(context, &cubins) }.map_err(|it| it.to_string()))
        };

        if let Some(functions) = (cards[0].arch == own.arch).then(|| load(plan, own)).flatten() {
            return Ok((plan.clone(), functions?));
        }
        for card in cards {
            let other = Planner { target: card, tuning: Vec::new(), ..plan.planner().clone() };
            let Ok(other) = other.plan() else { continue };
            let Some(functions) = load(&other, card).transpose()? else { continue };
            let (label, name) = (&bundle.label, self.spec.name());
            self.warn(format!(
                "{label} lacks the schedules that `{name}` would get on this GPU, so it gets the \
                 untuned ones of {} with {} SMs, which may be slower; make it with `--arch {}:{}` \
                 and the same tuning file",
                card.arch, card.sm_count, own.arch, own.sm_count
            ));
            return Ok((other, functions));
        }
        Err(self.what_is_lacking(&bundle.manifest, plan.planner().max_tokens))
    }

    fn what_is_lacking(&self, manifest: &Manifest, tokens: usize) -> String {
        let Manifest { release, max_tokens, items, .. } = manifest;
        let (name, sizes) = (self.spec.name(), Sizes::of(self.shape));
        let wanted = modes(&self.spec.activations().to_string(), self.spec.is_batch_invariant());
        let mut alike = (items.iter())
            .filter(|it| it.name == name && modes(&it.activations, it.batch_invariant) == wanted);
        if !alike.any(|item| item.shapes.contains(&sizes)) {
            let held = manifest.describe_items().join("; ");
            return format!("it was not made for that {wanted} at {sizes}, but for {held}");
        }
        if tokens > *max_tokens {
            return format!(
                "it was made for up to {max_tokens} tokens, and `max_tokens` is {tokens}"
            );
        }
        format!(
            "its kernels are from another declaration of that name, or from another release \
             ({release}; this is {}), whose bundles `nibble-moe compile --from BUNDLE` rebuilds",
            env!("CARGO_PKG_VERSION")
        )
    }
}

/// The bundle's cards whose kernels this GPU can run, the best first.
fn serving(manifest: &Manifest, context: &Context, own: Target) -> Vec<Target> {
    let gpu = context.card.compute_capability;
    let runs = |card: &Target| {
        jit::runs_code_of(gpu, Facts::of(card.arch).compute_capability)
            && card.shared_bytes_per_block <= own.shared_bytes_per_block
            && context.like.is_none_or(|arch| arch == card.arch)
    };
    let mut cards =
        Vec::from_iter(manifest.cards.iter().filter_map(|card| card.target().ok()).filter(runs));
    // Schedules for more SMs than there are take a second wave, where fewer only leave some idle.
    cards.sort_by_key(|card| {
        let newest = Reverse(Facts::of(card.arch).compute_capability);
        (newest, card.sm_count > own.sm_count, card.sm_count.abs_diff(own.sm_count))
    });
    cards
}
