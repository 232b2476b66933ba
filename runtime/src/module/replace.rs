//! New weights at the old addresses, so that captured graphs stay valid.

use std::{
    ops::Range,
    sync::{Arc, PoisonError},
};

use nibble_moe_codegen::{
    DType,
    spec::{Part, Role},
};

use super::{
    Module, Prepared, Stage,
    gpu::TOO_WIDE_FOR_FP8,
    pack::pack_into,
    prepared::Engine,
    router,
    tensors::{self, Draft},
};
use crate::{
    Error, Result,
    cuda::{Context, Rows, Transfer, Way::Within},
    device::Device,
    lock,
    tensor::Tensor,
    work::CPU_WEIGHTS,
};

impl Module {
    /// Takes all the tensors anew, as its builder did, and keeps every address, so that graphs stay
    /// valid. It waits for queued work. If it refuses them, nothing changes.
    ///
    /// Other threads' launches on the device wait meanwhile, and no host may be capturing. A block
    /// refuses a router that needs more 16-bit matrices than the one that it was built with.
    pub fn replace_weights(
        &self,
        tensors: impl IntoIterator<Item = (impl Into<String>, Tensor)>,
    ) -> Result<()> {
        let Prepared { spec, shape, device, stages, .. } = &*self.0;
        let tensors = tensors::checked(spec.name(), &spec.tensors(shape)?, tensors, device)?;
        let mut drafts = Draft::all(spec, shape, tensors)?;
        let is_router = |role| role == Some(Role::Router);
        let built = stages.iter().filter(|stage| is_router(stage.role)).count();
        let needed = drafts.iter().filter(|draft| is_router(draft.role)).count();
        if needed > built {
            return Err(Error::tensor(format!(
                "the new router takes {needed} terms in {} to be exact, but `{}` was built with \
                 {built}; round the router to that type, or build the block again",
                spec.input_dtype(),
                spec.name()
            )));
        }
        if let Some(last) = drafts.iter().rposition(|draft| is_router(draft.role)) {
            let zero = Draft {
                tensors: router::zero_term(&drafts[last].tensors)?,
                ..drafts[last].clone()
            };
            drafts.splice(last + 1..last + 1, vec![zero; built - needed]);
        }
        self.replace(stages.iter().zip(drafts).collect())
    }

    /// [`Self::replace_weights`] for the routed experts with these ids, which are local. It takes
    /// just the experts' tensors, with only those experts, and none that all experts share: none of
    /// the routing, and no input scale or norm weight that is per layer. A linear refuses.
    pub fn replace_experts(
        &self,
        ids: Range<usize>,
        tensors: impl IntoIterator<Item = (impl Into<String>, Tensor)>,
    ) -> Result<()> {
        let none = || Error::usage(format!("`{}` has no routed experts", self.spec().name()));
        let stage = self.0.stages.iter().find(|it| it.is_routed()).ok_or_else(none)?;
        let local = stage.shape.local_experts();
        if ids.is_empty() || ids.start < local.start || ids.end > local.end {
            return Err(Error::usage(format!(
                "`ids` is {ids:?}, but must be a non-empty part of the local experts, {local:?}"
            )));
        }
        let shape = stage.shape.to_builder().local_experts(ids).build()?;
        let part = Part { shape, ..stage.part.clone() };
        let (mut needed, prefix) = (part.tensors(), part.prefix());
        let is_per_expert = |name: &str| !stage.definition.is_shared_by_experts(name);
        needed.retain(|it| it.name().strip_prefix(&prefix).is_some_and(is_per_expert));
        let mut tensors = tensors::checked(self.spec().name(), &needed, tensors, self.device())?;
        if let Some(role) = stage.role {
            tensors = tensors::under(role, &tensors);
        }
        self.replace(vec![(stage, Draft { part, tensors })])
    }

    /// Each draft has some or all of its stage's local experts. All are replaced, or none.
    fn replace(&self, changes: Vec<(&Stage, Draft)>) -> Result<()> {
        if !self.borrowed().is_empty() {
            let name = self.spec().name();
            return Err(Error::usage(format!("`{name}` has no weights of its own")));
        }
        match self.device().0 {
            Some(context) => replace_on_gpu(context, &changes),
            None => replace_on_cpu(changes),
        }
    }
}

/// The draft's experts, counted from its stage's first.
fn local_range(stage: &Stage, draft: &Draft) -> Range<usize> {
    let (first, ids) = (stage.shape.local_experts().start, draft.shape.local_experts());
    ids.start - first..ids.end - first
}

fn replace_on_cpu(changes: Vec<(&Stage, Draft)>) -> Result<()> {
    let mut built = Vec::new();
    for (stage, mut draft) in changes {
        let mut kept = draft.definition.tensors(&draft.shape)?;
        kept.retain(|it| !draft.tensors.contains_key(it.name()));
        for tensor in &kept {
            // What all experts share only completes the new experts' layer, and is not used.
            let ones = vec![1.0f32; tensor.shape().iter().product()];
            draft.tensors.insert(tensor.name().into(), Tensor::from_slice(tensor.shape(), &ones)?);
        }
        let is_whole =
            kept.is_empty() && draft.shape.local_experts() == stage.shape.local_experts();
        let first = (!is_whole).then(|| local_range(stage, &draft).start);
        built.push((stage, first, draft.on_cpu()?));
    }
    let _alone = CPU_WEIGHTS.get().write().unwrap_or_else(PoisonError::into_inner);
    for (stage, first, new) in built {
        let Engine::Cpu(layer) = &stage.engine else { unreachable!("the device is the CPU") };
        let mut layer = lock(layer);
        *layer = Arc::new(match first {
            Some(first) => layer.with_experts(first, new),
            None => new,
        });
    }
    Ok(())
}

fn replace_on_gpu(context: &'static Context, changes: &[(&Stage, Draft)]) -> Result<()> {
    let weights = |stage: &Stage| stage.weights().expect("the device is a GPU").clone();
    // The packer finds what is wrong with new weights only as it writes them, so the old are saved.
    let mut overwritten = Vec::new();
    for (stage, draft) in changes {
        let weights = weights(stage);
        let packing = &weights.packer.packing;
        let mut ranges = packing.expert_ranges(local_range(stage, draft));
        ranges.push(packing.status_range());
        let place = |name: &String| packing.place_of(name, local_range(stage, draft));
        ranges.extend(draft.tensors.keys().filter_map(place));
        for range in ranges {
            overwritten.push(weights.memory.rows(range)?.extent());
        }
    }
    let bytes = overwritten.iter().map(|rows| rows.bytes()).sum();
    let backup = Tensor::allocate(&Device(Some(context)), DType::U8, &[bytes])?;
    let places = overwritten.iter().scan(backup.address(), |next, &live| {
        let saved = live.dense_at(*next);
        *next += live.bytes() as u64;
        Some((live, saved))
    });
    let places: Vec<(Rows, Rows)> = places.collect();

    let _alone = context.weights.write().unwrap_or_else(PoisonError::into_inner);
    let current = context.enter()?;
    Transfer::run(&current, |transfer| {
        places.iter().try_for_each(|&(live, saved)| {
            // SAFETY: they are equal parts of two allocations, which no queued work uses any more.
            unsafe { transfer.copy(Within, saved, live) }?;
            // SAFETY: as above.
            unsafe { transfer.fill(live, 0) }
        })
    })?;
    let packed = changes.iter().try_for_each(|(stage, draft)| {
        let weights = weights(stage);
        let experts = local_range(stage, draft);
        match pack_into(context, &weights.packer, &weights.memory, draft, experts) {
            Ok(false) if weights.in_fp8 => Err(Error::tensor(format!(
                "`{}` multiplies in FP8, but now {TOO_WIDE_FOR_FP8}; build it again",
                draft.definition.name()
            ))),
            packed => packed.map(drop).map_err(|error| draft.blame(error)),
        }
    });
    if packed.is_err() {
        Transfer::run(&current, |transfer| {
            // SAFETY: as when they were saved.
            places
                .iter()
                .try_for_each(|&(live, saved)| unsafe { transfer.copy(Within, live, saved) })
        })?;
    }
    packed
}
