//! Lets a block's parts run side by side.
//!
//! In the smallest batches the router and top-k leave the memory idle, so the shared expert runs beside
//! them. In others it runs beside the routed GEMMs, on the SMs that those leave idle or leave first.
//! Either way it finishes before the routed experts are summed, and they add to its result.

use itertools::Itertools;

use super::{Op, Place, Scheduled, Step, Task};
use crate::spec::{Role, Wiring};

fn is_shared(scheduled: &Scheduled) -> bool {
    matches!(scheduled.part.role, Some(Role::Shared | Role::SharedNorm))
}

/// The parts' wiring for [`interleaved`] steps. Both terms are rounded before they are added, so
/// their order changes no bit.
pub(super) fn rewired(parts: &[Scheduled]) -> Vec<Wiring> {
    let mut wirings = Vec::from_iter(parts.iter().map(|it| it.part.wiring));
    let shared = parts.iter().position(|it| is_shared(it) && it.part.wiring.accumulates);
    if let Some(shared) = shared {
        let total = wirings[shared].output;
        let routed = wirings.iter().position(|it| it.output == total).unwrap_or(shared);
        (wirings[shared].accumulates, wirings[routed].accumulates) = (false, true);
    }
    wirings
}

/// Gives each of the shared expert's steps a companion among the others, while there are any.
pub(super) fn interleaved(parts: &[Scheduled], steps: Vec<Step>) -> Vec<Step> {
    let role = |step: &Step| parts[step.part].part.role;
    let (shared, others): (Vec<_>, Vec<_>) =
        steps.into_iter().partition(|it| is_shared(&parts[it.part]));
    let is_gemm = |step: &Step| matches!(step.op.task(), Task::Gemm { .. });
    let is_experts_gemm = |step: &Step| role(step) == Some(Role::Experts) && is_gemm(step);
    let gemms = Vec::from_iter(others.iter().positions(is_experts_gemm));
    let Some(&first_gemm) = gemms.first() else { return [others, shared].concat() };

    let is_per_slot = |step: &Step| matches!(step.op, Op::SlotGemm(..));
    let is_small = is_per_slot(&others[first_gemm]) || shared.iter().any(is_per_slot);
    let router = others.iter().rposition(|step| role(step) == Some(Role::Router)).unwrap_or(0);
    let companions = if is_small { Vec::from_iter(router..first_gemm) } else { gemms };

    let (mut merged, mut shared) = (Vec::new(), shared.into_iter().peekable());
    for (index, step) in others.into_iter().enumerate() {
        if companions.last().is_none_or(|&last| index > last) {
            merged.extend(shared.by_ref());
        }
        let has_companion = companions.contains(&index);
        if has_companion && !is_small {
            merged.extend(shared.peeking_take_while(|it| !is_gemm(it)));
        }
        let own = has_companion.then(|| shared.next()).flatten();
        // Only the first of two can load weights early, which counts when the batch is small.
        let both = if is_small { [own, Some(step)] } else { [Some(step), own] };
        merged.extend(both.into_iter().flatten());
    }
    merged
}

/// Puts each step in the group of the one before it, if it has nothing to do with any of those.
pub(super) fn group(parts: &[Scheduled], steps: &mut [Step]) {
    let meets = |writer: &Step, other: &Step| {
        writer.written().any(|place: Place| other.places.values().any(|it| *it == place))
    };
    for index in 1..steps.len() {
        let (earlier, [step, ..]) = steps.split_at_mut(index) else { continue };
        let last = earlier[index - 1].group;
        let is_apart = |other: &Step| {
            parts[other.part].part.role != parts[step.part].part.role
                && !meets(other, step)
                && !meets(step, other)
        };
        let joins = earlier.iter().filter(|other| other.group == last).all(is_apart);
        step.group = last + usize::from(!joins);
    }
}
