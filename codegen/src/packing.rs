//! The packed weights: one layout for every schedule, and the launches that write it.
//!
//! A matrix is `[expert][slab of 64 rows][unit of 64 columns]`. A unit holds the codes of its four
//! strips of 16 rows, 16 bytes per lane in the order of the MMA's A operand, and then their scales.
//! A slab is contiguous along its columns, so a pipeline stage of any depth is one bulk copy.
//! In a gated matrix rows g and g + 8 of a strip are the gate and the up of one channel, which
//! puts both in the same thread.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use crate::{
    Error, Shape, Spec,
    cast::{NEGLIGIBLE_SCALE_EXPONENT, SCALE_SPREAD_LIMIT},
    emit,
    kernel::{Arguments, Kernel, Launch},
    problem::{Arena, Problem, SLAB_ROWS},
    spec::{Definition, Gemm, Projection},
};

/// An expert's record starts with a multiplier per projection, in this order; its epilogue's
/// parameters follow.
pub(crate) const PROJECTIONS: [Projection; 3] =
    [Projection::Gate, Projection::Up, Projection::Down];

/// Pack blocks loop over their work, so the grid only has to fill any GPU.
const MOST_BLOCKS: u64 = 1 << 15;

/// Byte offsets within the one allocation that holds a layer's constants.
#[derive(Debug, Clone, Copy)]
pub(crate) struct PackedLayout {
    pub status: u64,
    pub largest_exponents: u64,
    pub selection_bias: u64,
    pub records: u64,
    pub record_fields: u32,
    /// By GEMM.
    pub biases: [u64; 2],
    pub units: [u64; 2],
    pub bytes: u64,
}

impl PackedLayout {
    pub fn new(definition: &Definition, problem: &Problem) -> Self {
        let experts = u64::from(problem.local_experts);
        let matrices = [problem.gate_up, problem.down];
        let record_fields = (PROJECTIONS.len() + definition.epilogue.per_expert.len()) as u32;
        let bias_bytes = if definition.bias { 2 } else { 0 };
        let mut arena = Arena::default();
        Self {
            status: arena.take(4),
            largest_exponents: arena.take(experts * PROJECTIONS.len() as u64 * 4),
            selection_bias: arena.take(u64::from(problem.experts) * 4),
            records: arena.take(experts * u64::from(record_fields) * 4),
            record_fields,
            biases: matrices
                .map(|m| arena.take(experts * u64::from(m.slabs * SLAB_ROWS) * bias_bytes)),
            units: matrices.map(|m| arena.take(experts * m.expert_bytes())),
            bytes: arena.end,
        }
    }
}

/// `HostTensors` in `pack.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct HostTensors {
    weights: u64,
    scales: u64,
    biases: u64,
    global_scales: u64,
    global_scale_stride: u64,
}

/// `PackCall` in `pack.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct PackArguments {
    packed: u64,
    halves: [HostTensors; 2],
    first_expert: u32,
    experts: u32,
    step: u32,
    parameter: u32,
}

/// `PackStep` in `pack.cuh`.
#[derive(Clone, Copy)]
enum Step {
    ScanGateUp,
    ScanDown,
    PackGateUp,
    PackDown,
    CopyParameter,
}

/// The projections in rows g and rows g + 8 of a GEMM's strips.
pub(crate) fn halves(definition: &Definition, gemm: Gemm) -> [Projection; 2] {
    match gemm {
        Gemm::GateUp if definition.epilogue.gated => [Projection::Gate, Projection::Up],
        Gemm::GateUp => [Projection::Up; 2],
        Gemm::Down => [Projection::Down; 2],
    }
}

/// How to pack a layer's weights. It does not depend on tiles or token counts.
#[derive(Debug, Clone)]
pub struct Packing {
    spec: Spec,
    shape: Shape,
    problem: Problem,
    layout: PackedLayout,
    kernel: Kernel,
}

impl Packing {
    /// For a spec and a shape that have passed [`Definition::check`].
    pub fn new(spec: &Spec, shape: &Shape) -> Self {
        let emitter = emit::Emitter::new(Definition::of(spec), shape);
        Self {
            spec: spec.clone(),
            shape: shape.clone(),
            problem: emitter.problem,
            layout: emitter.layout,
            kernel: emitter.pack(),
        }
    }

    /// The kernels that the launches index.
    pub fn kernels(&self) -> &[Kernel] {
        std::slice::from_ref(&self.kernel)
    }

    /// The size of the allocation, which must be zeroed before packing.
    pub fn bytes(&self) -> usize {
        self.layout.bytes as usize
    }

    /// Where the host copies `routing.bias`.
    pub fn routing_bias_offset(&self) -> usize {
        self.layout.selection_bias as usize
    }

    /// The bytes to hand to [`Self::check_status`] after packing.
    pub fn status_range(&self) -> Range<usize> {
        self.layout.status as usize..self.layout.status as usize + 4
    }

    /// The launches that pack some local experts. `source` gives, for a tensor's name, the device
    /// address of the first of those experts and the shape of the whole tensor.
    pub fn launches<'a>(
        &self,
        packed: u64,
        experts: Range<usize>,
        source: &dyn Fn(&str) -> (u64, &'a [usize]),
    ) -> Vec<Launch> {
        let definition = Definition::of(&self.spec);
        let launch = |step: Step, halves, parameter: usize, jobs_per_expert: u64| Launch {
            kernel: 0,
            blocks: (experts.len() as u64 * jobs_per_expert).clamp(1, MOST_BLOCKS) as u32,
            arguments: Arguments::new(&PackArguments {
                packed,
                halves,
                first_expert: experts.start as u32,
                experts: experts.len() as u32,
                step: step as u32,
                parameter: parameter as u32,
            }),
        };
        let mut launches = Vec::new();
        for (gemm, scan, pack) in [
            (Gemm::GateUp, Step::ScanGateUp, Step::PackGateUp),
            (Gemm::Down, Step::ScanDown, Step::PackDown),
        ] {
            let tensors = halves(definition, gemm).map(|half| self.host_tensors(half, source));
            let matrix = self.problem.matrix(gemm);
            let slabs = u64::from(matrix.slabs);
            launches.push(launch(scan, tensors, 0, 4 * slabs));
            launches.push(launch(pack, tensors, 0, slabs * u64::from(matrix.units)));
        }
        for (index, name) in definition.epilogue.per_expert.iter().enumerate() {
            let global_scales = source(&format!("epilogue.{name}")).0;
            let tensors = HostTensors { global_scales, ..Zeroable::zeroed() };
            launches.push(launch(Step::CopyParameter, [tensors; 2], index, 1));
        }
        launches
    }

    fn host_tensors<'a>(
        &self,
        projection: Projection,
        source: &dyn Fn(&str) -> (u64, &'a [usize]),
    ) -> HostTensors {
        let definition = Definition::of(&self.spec);
        let place = definition.source(projection, &self.shape);
        let part = |part: &str| source(&format!("{}.{part}", place.prefix));
        let mut tensors = HostTensors {
            weights: part("weight").0,
            scales: part("scale").0,
            biases: if definition.bias { part("bias").0 } else { 0 },
            ..Zeroable::zeroed()
        };
        if definition.matrix(projection.gemm()).format.global.is_some() {
            let (address, shape) = part("global_scale");
            let per_expert = shape.get(1).copied().unwrap_or(1);
            tensors.global_scales = address + (place.global_index % per_expert * 4) as u64;
            tensors.global_scale_stride = per_expert as u64;
        }
        tensors
    }

    /// Turns what the kernel reported into an error that names the tensor.
    pub fn check_status(&self, status: &[u8]) -> Result<(), Error> {
        let &[expert_low, expert_high, projection, fault @ 1..=u8::MAX] = status else {
            return Ok(());
        };
        let expert = u16::from_le_bytes([expert_low, expert_high]);
        let projection = PROJECTIONS[usize::from(projection)];
        let prefix = Definition::of(&self.spec).source(projection, &self.shape).prefix;
        // The cases of `Fault` in `pack.cuh`.
        Err(Error::Tensor(match fault {
            1 => format!(
                "`{prefix}.scale` of expert {expert} cannot be applied in BF16: a block's scale \
                 must be within 2^{SCALE_SPREAD_LIMIT} of its matrix's largest, or below \
                 2^{NEGLIGIBLE_SCALE_EXPONENT}, and the weights must be finite in FP32; \
                 check the declared format"
            ),
            2 => format!(
                "`{prefix}.global_scale` of expert {expert} is NaN, infinite or a zero divisor"
            ),
            _ => format!(
                "`{prefix}.scale` of expert {expert} holds a NaN or an infinity; \
                 check the declared format and scale layout"
            ),
        }))
    }
}
