//! The kernels that a call can run, and what each phase of each reads and writes.
//!
//! This is the only statement of a call's dataflow. A kernel is handed the addresses of just the
//! ports that it lists, so one that it forgets is a null pointer and not a race.

use Port::*;

use super::OwnSort;
use crate::{
    problem::Problem,
    schedule::{Slot, Tiled},
    spec::Gemm,
};

/// One kernel, with its geometry.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Op {
    TopK,
    /// It also rotates, and decodes input that arrives quantized.
    QuantizeInput {
        to_fp8: bool,
    },
    Sort {
        passes_on_fp8_scales: bool,
    },
    /// Both of those, side by side.
    QuantizingSort {
        to_fp8: bool,
    },
    TiledGemm(Gemm, Tiled, Option<OwnSort>),
    SlotGemm(Gemm, Slot),
    /// Between two tiled GEMMs.
    QuantizeIntermediate {
        to_fp8: bool,
    },
    Sum,
    NormedSum {
        from_panels: bool,
    },
    Norm,
}

/// What timing tells apart.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Task {
    Gemm { gemm: Gemm, is_fp8: bool },
    Sum,
    Other,
}

/// Some memory, as a part of a block names it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Port {
    PackedWeights,
    /// In place of those: the host's own tensors, which any of its kernels may write.
    BorrowedWeights,
    Input,
    Output,
    /// A routed layer's, or the column that gates a dense expert.
    Logits,
    Ids,
    RoutingWeights,
    QuantizedInput,
    Tiles,
    RowTokens,
    RowFactors,
    SlotPlaces,
    Intermediate,
    Partials,
}

impl Port {
    /// Those that no other part sees.
    pub const SCRATCH: [Self; 9] = [
        Ids,
        RoutingWeights,
        QuantizedInput,
        Tiles,
        RowTokens,
        RowFactors,
        SlotPlaces,
        Intermediate,
        Partials,
    ];

    pub fn name(self) -> &'static str {
        match self {
            PackedWeights => "the packed weights",
            BorrowedWeights => "the host's weights",
            Input => "the input",
            Output => "the output",
            Logits => "the logits",
            Ids => "the ids",
            RoutingWeights => "the routing weights",
            QuantizedInput => "the quantized input",
            Tiles => "the tiles",
            RowTokens => "the rows' tokens",
            RowFactors => "the rows' factors",
            SlotPlaces => "the slots' places",
            Intermediate => "the intermediate",
            Partials => "the experts' results",
        }
    }

    pub fn exists_in(self, problem: &Problem) -> bool {
        match self {
            Ids | RoutingWeights | Tiles | RowTokens | SlotPlaces => problem.is_routed,
            RowFactors => problem.is_routed || problem.operands.is_fp8(),
            _ => true,
        }
    }
}

/// A stretch of device code, which starts by calling `before_<name>()`.
#[derive(Debug, Clone)]
pub(crate) struct Phase {
    pub name: &'static str,
    pub reads: Vec<Port>,
    pub writes: Vec<Port>,
}

impl Op {
    /// `operand` is where the first GEMM finds its input.
    pub fn phases(self, problem: &Problem, operand: Port) -> Vec<Phase> {
        let phase = |name, reads: &[Port], writes: &[Port]| {
            let exists = |port: &Port| port.exists_in(problem);
            let source = |port| match port {
                PackedWeights if problem.gate_up.is_borrowed => BorrowedWeights,
                other => other,
            };
            let reads = reads.iter().copied().filter(exists).map(source).collect();
            Phase { name, reads, writes: writes.to_vec() }
        };
        let sorted = [Tiles, RowTokens, RowFactors, SlotPlaces];
        let with =
            |ports: &[Port], port, is_read: bool| [ports, &[port][..is_read.into()]].concat();
        let of_gemm = |gemm| {
            let operand = if gemm == Gemm::GateUp { operand } else { Intermediate };
            (operand, !problem.matrix(gemm).is_last, gemm == Gemm::Down && !problem.is_routed)
        };
        match self {
            Self::TopK => vec![
                phase("loading_biases", &[PackedWeights], &[]),
                phase("routing", &[Logits], &[Ids, RoutingWeights]),
            ],
            Self::QuantizeInput { .. } => {
                vec![phase("quantizing", &[Input, Ids, PackedWeights], &[QuantizedInput])]
            }
            Self::Sort { passes_on_fp8_scales } => {
                let reads = with(&[Ids, RoutingWeights], QuantizedInput, passes_on_fp8_scales);
                vec![phase("sorting", &reads, &sorted)]
            }
            Self::QuantizingSort { to_fp8 } => {
                let both =
                    [Self::Sort { passes_on_fp8_scales: false }, Self::QuantizeInput { to_fp8 }];
                both.into_iter().flat_map(|op| op.phases(problem, operand)).collect()
            }
            Self::TiledGemm(gemm, tiled, Some(_)) => {
                let mut phases = Self::TiledGemm(gemm, tiled, None).phases(problem, operand);
                phases.iter_mut().for_each(|it| it.reads.retain(|port| !sorted.contains(port)));
                let places = with(&[], SlotPlaces, gemm == Gemm::GateUp);
                phases
                    .splice(0..0, [phase("sorting", &[Ids], &[]), phase("placing", &[], &places)]);
                phases
            }
            Self::TiledGemm(gemm, _, None) => {
                let (operand, has_next, is_gated) = of_gemm(gemm);
                let last = if problem.is_routed { Partials } else { Output };
                let factors =
                    with(&[PackedWeights, RowFactors, RowTokens, operand], Logits, is_gated);
                vec![
                    phase("prefetching", &[Ids, PackedWeights], &[]),
                    phase("reading_tiles", &[Tiles], &[]),
                    phase("loading_weights", &[Tiles, PackedWeights], &[]),
                    phase("loading_activations", &[Tiles, RowTokens, operand], &[]),
                    phase("storing", &factors, &[if has_next { Intermediate } else { last }]),
                ]
            }
            Self::SlotGemm(gemm, _) => {
                let (operand, has_next, is_gated) = of_gemm(gemm);
                let last = if problem.norms { Partials } else { Output };
                let early = with(&[Ids, RoutingWeights, PackedWeights], Logits, is_gated);
                // The first GEMM asks for its input as soon as it may ask for its ids.
                let early = with(&early, operand, has_next && problem.is_routed);
                let reads = with(&[operand], Input, problem.adds_input && !has_next);
                vec![
                    phase("loading_weights", &early, &[]),
                    phase("multiplying", &reads, &[if has_next { Intermediate } else { last }]),
                ]
            }
            Self::QuantizeIntermediate { to_fp8 } => vec![
                phase("reading_routes", &[Tiles], &[]),
                phase(
                    "quantizing",
                    &[Intermediate, PackedWeights],
                    &with(&[Intermediate], RowFactors, to_fp8),
                ),
            ],
            Self::Sum | Self::NormedSum { .. } => {
                let from_panels = self != Self::NormedSum { from_panels: false };
                let results = with(&[Partials], PackedWeights, problem.norms);
                vec![
                    phase(
                        "reading_routes",
                        &with(&[Ids, RoutingWeights], SlotPlaces, from_panels),
                        &[],
                    ),
                    phase("summing", &with(&results, Input, problem.adds_input), &[Output]),
                ]
            }
            Self::Norm => vec![phase("norming", &[Input, Logits, PackedWeights], &[Output])],
        }
    }

    pub fn task(self) -> Task {
        match self {
            Self::TiledGemm(gemm, tiled, _) => {
                Task::Gemm { gemm, is_fp8: tiled.main_loop.operands.is_fp8() }
            }
            Self::SlotGemm(gemm, _) => Task::Gemm { gemm, is_fp8: false },
            Self::Sum | Self::NormedSum { .. } => Task::Sum,
            _ => Task::Other,
        }
    }

    /// Whether it takes each row of the first GEMM's input for a token, as each slot can have one.
    pub fn takes_input_rows(self) -> bool {
        match self {
            Self::QuantizeInput { .. } | Self::Sort { .. } | Self::QuantizingSort { .. } => true,
            Self::TiledGemm(gemm, ..) | Self::SlotGemm(gemm, _) => gemm == Gemm::GateUp,
            _ => false,
        }
    }

    /// Whether it reads input that may be codes, and so takes a `QuantizeCall`.
    pub fn converts_input(self, problem: &Problem) -> bool {
        match self {
            Self::QuantizeInput { .. } | Self::QuantizingSort { .. } => true,
            Self::SlotGemm(Gemm::GateUp, _) => problem.converts(Gemm::GateUp),
            _ => false,
        }
    }
}
