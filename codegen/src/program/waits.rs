//! Derives each kernel's dependency waits from the steps that come before it.
//!
//! Under programmatic dependent launch a kernel starts while its predecessor still runs. The first
//! kernel of a group lets its successor start only after its own wait, so all earlier groups are
//! complete by then. The group's other kernels need nothing more, and each waits only as it ends, so
//! that a wait for the last is a wait for all. Only the previous group's writes are thus unsettled.
//!
//! A sum lets its successor start at once, which also unsettles what the group before the sum writes:
//! the experts' results, which only the sum reads, and the shared expert's, which a later step reads
//! only in a phase that adds to it, and so waits.

use itertools::Itertools;

use super::{Phase, Port, Program};
use crate::spec::Pdl;

/// The start of a stretch of device code, where it calls `before_<phase>()`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Gate {
    /// What the stretch does, such as `loading_weights`.
    pub phase: &'static str,
    /// Whether it waits for the previous kernel.
    pub waits: bool,
    /// A sentence that says why, or why not.
    pub reason: String,
}

impl Program {
    /// Whether an earlier kernel may still be writing there when a step starts.
    fn is_unsettled(&self, step: usize, port: Port) -> bool {
        let step = &self.steps[step];
        let mut previous = self.steps.iter().filter(|other| other.group + 1 == step.group);
        match step.group {
            // The host's kernel may write anything, but packing is synchronised.
            0 => port != Port::PackedWeights,
            _ => previous.any(|other| other.written().contains(&step.places[&port])),
        }
    }
}

/// The gates of one kernel, which are safe in each of the steps that launch it.
pub(crate) fn gates(uses: &[(&Program, usize)], pdl: Pdl) -> Vec<Gate> {
    let (program, step) = uses[0];
    let gate = |(index, Phase { name, reads, writes }): (usize, &Phase)| {
        let unsettled = uses.iter().flat_map(|&(program, step)| {
            let reads = program.steps[step].phases[index].reads.iter().enumerate();
            reads.filter(move |&(_, &port)| program.is_unsettled(step, port))
        });
        let (waits, reason) = match (writes.first(), unsettled.min()) {
            _ if program.runs_beside(step) => {
                (false, "This has nothing to do with the previous kernel.".into())
            }
            // A workspace is reused, so any earlier kernel may still be reading it.
            (Some(written), _) => (true, format!("Nothing may write {} early.", written.name())),
            (_, Some((_, read))) => {
                (true, format!("The previous kernel may be writing {}.", read.name()))
            }
            _ if !pdl.load_weights_early && reads.contains(&Port::PackedWeights) => {
                (true, "The declaration loads no weights early.".into())
            }
            _ if reads.is_empty() => (false, "This reads no memory.".into()),
            _ => {
                let names = reads.iter().map(|port| port.name()).join("; ");
                (false, format!("Older than the previous kernel: {names}."))
            }
        };
        Gate { phase: name, waits, reason }
    };
    program.steps[step].phases.iter().enumerate().map(gate).collect()
}
