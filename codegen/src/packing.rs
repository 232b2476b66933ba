//! The launches that pack a layer's weights, and the faults that they report.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use crate::{
    Error, Shape, Spec,
    cast::{NEGLIGIBLE_SCALE_EXPONENT, SCALE_SPREAD_LIMIT},
    emit,
    kernel::{Arguments, Kernel, Launch},
    layout::{PROJECTIONS, PackedLayout, STATUS_BYTES, halves},
    main_loop::Operands,
    problem::Problem,
    schedule::GEMMS,
    spec::{Definition, Element, Fp8Weights, Gemm, Kind, Precision, Projection},
    units::{SLAB_ROWS, STRIP_ROWS},
};

/// Pack blocks loop over their work, so the grid only has to fill any GPU.
const MOST_BLOCKS: u64 = 1 << 15;

/// `HostTensors` in `pack/host_matrix.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct HostTensors {
    weights: u64,
    scales: u64,
    zero_points: u64,
    offsets: u64,
    group_indices: u64,
    biases: u64,
    global_scales: u64,
    global_scale_stride: u64,
}

/// `PackCall` in `pack/host_matrix.cuh`.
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

/// `InputScaleCall` in `pack/input_scales.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct InputScaleArguments {
    packed: u64,
    input_scales: [u64; 2],
    first_expert: u32,
    experts: u32,
}

/// `LiftCall` in `pack/lift_rows.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct LiftArguments {
    packed: u64,
    first_expert: u32,
    experts: u32,
}

/// `PackStep` in `pack/host_matrix.cuh`.
#[derive(Clone, Copy)]
enum PackStep {
    ForgetScales,
    ScanGateUp,
    ScanDown,
    PackGateUp,
    PackDown,
    CopyParameter,
}

/// How to pack a layer's weights. It does not depend on tiles or token counts.
#[derive(Debug, Clone)]
pub struct Packing {
    spec: Spec,
    shape: Shape,
    problem: Problem,
    layout: PackedLayout,
    kernels: Vec<Kernel>,
}

impl Packing {
    /// For a spec and a shape that have passed [`Definition::check`].
    pub fn new(spec: &impl AsRef<Definition>, shape: &Shape) -> Self {
        let definition = spec.as_ref();
        let emitter = emit::Emitter::new(definition, shape);
        let input_scales = definition.has_input_scales().then(|| emitter.pack_input_scales());
        // No layer has both.
        let second = input_scales
            .or_else(|| definition.has(Fp8Weights::Lifted).then(|| emitter.lift_rows()));
        Self {
            spec: definition.clone().into(),
            shape: shape.clone(),
            problem: emitter.problem,
            layout: emitter.layout,
            kernels: emitter
                .problem
                .has_gemms()
                .then(|| emitter.pack())
                .into_iter()
                .chain(second)
                .collect(),
        }
    }

    /// The kernels that the launches index.
    pub fn kernels(&self) -> &[Kernel] {
        &self.kernels
    }

    /// The size of the allocation, a multiple of its alignment. It must be zeroed before packing.
    pub fn bytes(&self) -> usize {
        self.layout.bytes as usize
    }

    /// For a tensor that no kernel packs, the bytes to which the host copies it, in FP32, before it
    /// packs these local experts.
    pub fn place_of(&self, name: &str, experts: Range<usize>) -> Option<Range<usize>> {
        let (definition, layout) = (Definition::of(&self.spec), &self.layout);
        let is_shared = definition.is_shared_by_experts(name);
        let input_scale = GEMMS.into_iter().position(|it| definition.input_scale_name(it) == name);
        let (start, values) = if definition.norm_weight_name() == Some(name) {
            let (rows, width) = (if is_shared { 0..1 } else { experts }, self.shape.hidden());
            (layout.norm_weights, rows.start * width..rows.end * width)
        } else if let Some(gemm) = input_scale.filter(|_| is_shared) {
            (layout.input_scales, gemm..gemm + 1)
        } else {
            let start = layout.routing_tensor(definition.routing()?, &self.problem, name)?;
            (start, 0..self.shape.experts())
        };
        Some(start as usize + 4 * values.start..start as usize + 4 * values.end)
    }

    /// Where the first GEMM's G lies, as an FP32 value, if the layer has input scales.
    pub fn encode_scale_offset(&self) -> usize {
        self.layout.encode_scales as usize
    }

    /// The bytes to hand to [`Self::check_status`] after packing.
    pub fn status_range(&self) -> Range<usize> {
        self.layout.status as usize..(self.layout.status + STATUS_BYTES) as usize
    }

    /// All the bytes that packing these local experts reads or writes, apart from the status and
    /// what [`Self::place_of`] gives.
    pub fn expert_ranges(&self, experts: Range<usize>) -> Vec<Range<usize>> {
        self.layout.expert_ranges(Definition::of(&self.spec), &self.problem, experts)
    }

    /// The launches that pack some local experts, or pack them anew. `source` gives, for a tensor's
    /// name, the device address of the first of those experts and the shape of the whole tensor.
    pub fn launches<'a>(
        &self,
        packed: u64,
        experts: Range<usize>,
        source: &dyn Fn(&str) -> (u64, &'a [usize]),
    ) -> Vec<Launch> {
        let definition = Definition::of(&self.spec);
        let launch = |step: PackStep, halves, parameter: usize, jobs_per_expert: u64| Launch {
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
        if !self.problem.has_gemms() {
            return Vec::new();
        }
        let mut launches = vec![launch(PackStep::ForgetScales, Zeroable::zeroed(), 0, 0)];
        for &gemm in definition.gemms() {
            let (scan, pack) = match gemm {
                Gemm::GateUp => (PackStep::ScanGateUp, PackStep::PackGateUp),
                Gemm::Down => (PackStep::ScanDown, PackStep::PackDown),
            };
            let tensors = halves(definition, gemm).map(|half| self.host_tensors(half, source));
            let matrix = self.problem.matrix(gemm);
            let slabs = u64::from(matrix.slabs);
            if definition.matrix(gemm).format.scale.is_some() {
                launches.push(launch(scan, tensors, 0, u64::from(SLAB_ROWS / STRIP_ROWS) * slabs));
            }
            launches.push(launch(pack, tensors, 0, slabs * u64::from(matrix.units)));
        }
        for (index, name) in definition.epilogue().per_expert.iter().enumerate() {
            let global_scales = source(&format!("epilogue.{name}")).0;
            let tensors = HostTensors { global_scales, ..Zeroable::zeroed() };
            launches.push(launch(PackStep::CopyParameter, [tensors; 2], index, 1));
        }
        let (first_expert, experts) = (experts.start as u32, experts.len() as u32);
        if definition.has(Fp8Weights::Lifted) {
            let slabs = u64::from(self.problem.gate_up.slabs + self.problem.down.slabs);
            let blocks = (u64::from(experts) * slabs).min(MOST_BLOCKS) as u32;
            let arguments = Arguments::new(&LiftArguments { packed, first_expert, experts });
            launches.push(Launch { kernel: 1, blocks, arguments });
        }
        if definition.has_input_scales() {
            let input_scales = GEMMS.map(|gemm| {
                let name = definition.input_scale_name(gemm);
                let place = self.place_of(name, 0..1);
                place.map_or_else(|| source(name).0, |place| packed + place.start as u64)
            });
            let arguments = InputScaleArguments { packed, input_scales, first_expert, experts };
            launches.push(Launch { kernel: 1, blocks: 1, arguments: Arguments::new(&arguments) });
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
        let format = definition.matrix(projection.gemm()).format;
        let address = |part, present| if present { source(&place.tensor(part)).0 } else { 0 };
        let mut tensors = HostTensors {
            weights: address("weight", true),
            scales: address("scale", format.scale.is_some()),
            zero_points: address("zero_point", format.element.has_zero_points()),
            offsets: address("offset", format.element.offsets().is_some()),
            group_indices: address("group_index", format.has_group_index()),
            biases: address("bias", definition.has_bias()),
            ..Zeroable::zeroed()
        };
        if format.global.is_some() {
            let (address, shape) = source(&place.tensor("global_scale"));
            let per_expert = shape.iter().product::<usize>() / self.problem.local_experts as usize;
            tensors.global_scales = address + (place.global_index % per_expert * 4) as u64;
            tensors.global_scale_stride = per_expert as u64;
        }
        tensors
    }

    /// Whether the status says that FP8 holds every weight that was packed, in a layer that may use it.
    pub fn fits_fp8(&self, status: &[u8]) -> bool {
        self.problem.operands == Operands::Fp8 && status[4..] == [0; 4]
    }

    /// Turns what the kernel reported into an error that names the tensor.
    pub fn check_status(&self, status: &[u8]) -> Result<(), Error> {
        let &[expert_low, expert_high, projection, fault @ 1..=u8::MAX, ..] = status else {
            return Ok(());
        };
        let definition = Definition::of(&self.spec);
        let projection = PROJECTIONS[usize::from(projection)];
        let place = definition.source(projection, &self.shape);
        let format = definition.matrix(projection.gemm()).format;
        let precision = definition.precision;
        // The cases of `Fault` in `pack/host_matrix.cuh`.
        let (part, problem) = match fault {
            1 => (
                "scale",
                format!(
                    "cannot be applied in BF16: a block's scale must be within \
                     2^{SCALE_SPREAD_LIMIT} of its matrix's largest, or below \
                     2^{NEGLIGIBLE_SCALE_EXPONENT}; check the declared format"
                ),
            ),
            2 => (
                if format.scale.is_some() { "scale" } else { "global_scale" },
                "is too large: the weights must be well within FP32's range; \
                 check the declared format"
                    .into(),
            ),
            3 if format.element == Element::Bf16 && precision == Precision::F16 => (
                "weight",
                "holds a NaN, an infinity or a value past F16's 65504; declare it `as Bf16`".into(),
            ),
            3 => ("weight", "holds a NaN or an infinity; check the declared format".into()),
            4 => {
                let groups = format.scale.map_or(1, |scale| scale.per.grid(1, place.columns)[1]);
                ("group_index", format!("holds an index that is not 0 to {}", groups - 1))
            }
            5 => {
                let last = (1 << format.element.bits()) - 1;
                ("zero_point", format!("holds a value above {last}; give each its own byte"))
            }
            6 => ("global_scale", "is NaN, infinite or a zero divisor".into()),
            _ => (
                if fault == 7 { "offset" } else { "scale" },
                "holds a NaN or an infinity; check the declared format and scale layout".into(),
            ),
        };
        let expert = match definition.kind() {
            Kind::Routed => format!(" of expert {}", u16::from_le_bytes([expert_low, expert_high])),
            Kind::Dense | Kind::Linear | Kind::Norm => String::new(),
        };
        Err(Error::tensor(format!("`{}`{expert} {problem}", place.tensor(part))))
    }
}
