//! Derives each kernel's dependency waits from what its phases read and write.
//!
//! Under programmatic dependent launch a kernel starts while its predecessor still runs. Every
//! kernel lets its successor start only after its own wait, so whatever is older than the
//! predecessor is complete, and only the predecessor's own writes are unsettled.

use Buffer::*;

use crate::spec::Gemm;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Buffer {
    PackedWeights,
    Input,
    Logits,
    Routes,
    SortedRows,
    Intermediate,
    Partials,
    Output,
}

impl Buffer {
    fn name(self) -> &'static str {
        match self {
            PackedWeights => "the packed weights",
            Input => "the input",
            Logits => "the logits",
            Routes => "the ids and weights",
            SortedRows => "the sorted rows and tiles",
            Intermediate => "the intermediate",
            Partials => "the experts' results",
            Output => "the output",
        }
    }
}

/// The kernels of a launch.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Step {
    TopK,
    Sort,
    TiledGemm(Gemm),
    SlotGemm(Gemm),
    Sum,
}

/// A stretch of device code that begins by calling `before_<name>()`.
pub(crate) struct Phase {
    pub name: &'static str,
    reads: &'static [Buffer],
    writes: &'static [Buffer],
}

/// What `before_<name>()` does, and why.
pub(crate) struct Gate {
    pub phase: &'static str,
    pub waits: bool,
    pub reason: String,
}

impl Step {
    fn phases(self) -> Vec<Phase> {
        let phase = |name, reads, writes| Phase { name, reads, writes };
        match self {
            Self::TopK => vec![phase("routing", &[Logits], &[Routes])],
            Self::Sort => vec![phase("sorting", &[Routes], &[SortedRows])],
            Self::TiledGemm(gemm) => {
                let (activations, results): (&[_], &[_]) = match gemm {
                    Gemm::GateUp => (&[SortedRows, Input], &[Intermediate]),
                    Gemm::Down => (&[Intermediate], &[Partials]),
                };
                vec![
                    phase("prefetching", &[Routes, PackedWeights], &[]),
                    phase("reading_tiles", &[SortedRows], &[]),
                    phase("loading_weights", &[SortedRows, PackedWeights], &[]),
                    phase("loading_activations", activations, &[]),
                    phase("storing", &[PackedWeights], results),
                ]
            }
            Self::SlotGemm(Gemm::GateUp) => vec![
                phase("loading_weights", &[Routes, Input, PackedWeights], &[]),
                phase("multiplying", &[PackedWeights], &[Intermediate]),
            ],
            Self::SlotGemm(Gemm::Down) => vec![
                phase("loading_weights", &[Routes, PackedWeights], &[]),
                phase("multiplying", &[Intermediate, PackedWeights], &[Output]),
            ],
            Self::Sum => vec![
                phase("reading_routes", &[SortedRows, Routes], &[]),
                phase("summing", &[Partials], &[Output]),
            ],
        }
    }

    /// `None` for a step that can come first, behind any kernel of the host's.
    pub fn predecessor(self) -> Option<Self> {
        match self {
            Self::TopK | Self::Sort | Self::SlotGemm(Gemm::GateUp) => None,
            Self::TiledGemm(Gemm::GateUp) => Some(Self::Sort),
            Self::TiledGemm(Gemm::Down) => Some(Self::TiledGemm(Gemm::GateUp)),
            Self::SlotGemm(Gemm::Down) => Some(Self::SlotGemm(Gemm::GateUp)),
            Self::Sum => Some(Self::TiledGemm(Gemm::Down)),
        }
    }

    fn is_unsettled(self, buffer: Buffer) -> bool {
        match self.predecessor() {
            Some(step) => step.phases().iter().any(|phase| phase.writes.contains(&buffer)),
            // Packing is synchronised before a layer is handed out.
            None => buffer != PackedWeights,
        }
    }

    pub fn gates(self) -> Vec<Gate> {
        let gate = |phase: Phase| {
            let unsettled = phase.reads.iter().find(|&&buffer| self.is_unsettled(buffer));
            let reason = match (unsettled, phase.writes.first()) {
                (Some(read), _) => format!("The previous kernel may be writing {}.", read.name()),
                // A workspace is reused, so any earlier kernel may still be reading it.
                (None, Some(written)) => format!("Nothing may write {} early.", written.name()),
                (None, None) => {
                    let names: Vec<_> = phase.reads.iter().map(|buffer| buffer.name()).collect();
                    format!("Older than the previous kernel: {}.", names.join("; "))
                }
            };
            let waits = unsettled.is_some() || !phase.writes.is_empty();
            Gate { phase: phase.name, waits, reason }
        };
        self.phases().into_iter().map(gate).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn early_phases(step: Step) -> Vec<&'static str> {
        step.gates().into_iter().filter(|gate| !gate.waits).map(|gate| gate.phase).collect()
    }

    #[test]
    fn a_kernel_that_can_follow_the_host_does_nothing_early() {
        for step in [Step::TopK, Step::Sort, Step::SlotGemm(Gemm::GateUp)] {
            assert_eq!(early_phases(step), [""; 0], "{step:?}");
        }
    }

    #[test]
    fn the_first_gemm_only_prefetches_early_and_the_second_also_loads_weights() {
        assert_eq!(early_phases(Step::TiledGemm(Gemm::GateUp)), ["prefetching"]);
        assert_eq!(
            early_phases(Step::TiledGemm(Gemm::Down)),
            ["prefetching", "reading_tiles", "loading_weights"]
        );
        assert_eq!(early_phases(Step::SlotGemm(Gemm::Down)), ["loading_weights"]);
    }
}
