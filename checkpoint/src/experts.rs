//! One block's routed experts: their declaration, sizes and tensors.

use bytes::Bytes;
use nibble_moe_codegen::{DType, Shape, Spec};

use crate::{
    Checkpoint, Error, Result, Router,
    exporters::{Format, Matrix, Size},
    family::unsuitable_sizes,
};

/// Everything that a layer is built from.
#[derive(Debug, Clone)]
pub struct Experts {
    /// The declaration that was inferred, as `.moe` text.
    pub declaration: String,
    /// What that text declares.
    pub spec: Spec,
    /// The sizes.
    pub shape: Shape,
    /// The tensors that `spec` lists.
    pub tensors: Vec<TensorView>,
    /// The router's matrix.
    pub router: Router,
}

/// A tensor under the name that a `Spec` gives it. Weights and scales stay in the mapped files.
#[derive(Debug, Clone)]
pub struct TensorView {
    /// Its name, such as `down.scale`.
    pub name: String,
    /// Its element type.
    pub dtype: DType,
    /// Its dimensions, experts first.
    pub shape: Vec<usize>,
    /// Its bytes.
    pub data: Data,
}

/// The bytes of a tensor.
#[derive(Debug, Clone)]
pub enum Data {
    /// In one piece.
    Whole(Bytes),
    /// In one piece per expert.
    PerExpert(Vec<Bytes>),
}

/// One projection of every expert, all in one format.
pub(crate) struct Projection {
    /// What its tensors' names start with.
    pub role: &'static str,
    pub size: Size,
    pub experts: Vec<Matrix>,
}

impl Experts {
    pub(crate) fn read(checkpoint: &Checkpoint, block: &str) -> Result<Self> {
        let Checkpoint { config, family, exporters, folder, .. } = checkpoint;
        let shape = family.shape(config)?;
        let container = folder.module(format!("{block}.experts"));
        let projections = match exporters.read_fused(&container, &shape)? {
            Some(projections) => projections,
            None => read_separate(checkpoint, &container.name, &container.suffixes, &shape)?,
        };
        let declaration = declare(checkpoint, block, &projections)?;
        let parsed = nibble_moe_dsl::parse(&declaration).map_err(|error| {
            Error::Checkpoint(format!("config.json describes a layer that cannot be run:\n{error}"))
        })?;
        let spec = parsed.layers()[0].clone();
        spec.tensors(&shape).map_err(unsuitable_sizes)?;

        let (router, selection_bias) = Router::read(checkpoint, block, shape.experts())?;
        let tensors = projections.iter().flat_map(Projection::tensors).chain(selection_bias);
        Ok(Self { declaration, spec, shape, tensors: tensors.collect(), router })
    }
}

/// Reads modules named `<container>.<expert>.<projection>`.
fn read_separate(
    checkpoint: &Checkpoint,
    container: &str,
    names: &[String],
    shape: &Shape,
) -> Result<Vec<Projection>> {
    let (gate, up, down) = checkpoint.family.projections;
    let first = Size { rows: shape.intermediate(), columns: shape.hidden() };
    let second = Size { rows: shape.hidden(), columns: shape.intermediate() };
    let gate = gate.map(|gate| ("gate", gate, first));
    let roles: Vec<_> =
        gate.into_iter().chain([("up", up, first), ("down", down, second)]).collect();
    let count = shape.experts();

    for name in names {
        let mut parts = name.split('.');
        let expert = parts.next().and_then(|number| number.parse::<usize>().ok());
        let projection = parts.next().filter(|&part| roles.iter().any(|role| role.1 == part));
        if expert.is_some_and(|expert| expert >= count) {
            return Err(Error::Checkpoint(format!(
                "config.json counts {count} experts, but there is a tensor `{container}.{name}`"
            )));
        }
        if expert.is_none() || projection.is_none() {
            let known: Vec<_> = roles.iter().map(|role| role.1).collect();
            return Err(Error::Unsupported(format!(
                "`{container}.{name}` is not supported: this family's experts are named \
                 `{container}.<number>.{{{}}}`",
                known.join(",")
            )));
        }
    }

    let read = |&(role, projection, size): &(&'static str, &str, Size)| {
        let matrices = (0..count).map(|expert| {
            let module = checkpoint.folder.module(format!("{container}.{expert}.{projection}"));
            if module.suffixes.is_empty() {
                return Err(Error::Checkpoint(format!(
                    "expert {expert} of {count} is missing: there is no tensor under `{}`",
                    module.name
                )));
            }
            checkpoint.exporters.read(&module, size)
        });
        Ok(Projection { role, size, experts: matrices.collect::<Result<_>>()? })
    };
    roles.iter().map(read).collect()
}

/// Writes the declaration. It holds only numbers and our own names, never a checkpoint's text.
fn declare(checkpoint: &Checkpoint, block: &str, projections: &[Projection]) -> Result<String> {
    let Checkpoint { config, family, .. } = checkpoint;
    let (down, first) = projections.split_last().expect("every family has a down projection");
    let (format, down_format) = (one_format(first)?, one_format(std::slice::from_ref(down))?);
    let mut matrices = projections.iter().flat_map(|projection| &projection.experts);
    let bias = matrices.clone().any(|matrix| matrix.bias.is_some());
    if let Some(Matrix { module, .. }) = matrices.find(|matrix| matrix.bias.is_some() != bias) {
        return Err(Error::Checkpoint(format!(
            "`{module}` has no bias, but other matrices of `{block}` have one"
        )));
    }

    let fields = [
        Some(format!("weights: {format} as Bf16")),
        (first[0].role == "gate_up").then(|| "gate_up: InterleavedGateFirst".into()),
        bias.then(|| "bias: true".into()),
        Some(format!("epilogue: {}", family.epilogue(config)?)),
        Some(format!("routing: {}", family.routing(config)?)),
        (down_format != format).then(|| format!("down: {{ weights: {down_format} }}")),
    ];
    let body: String = fields.iter().flatten().map(|field| format!("    {field},\n")).collect();
    Ok(format!("pub layer {} {{\n{body}}}\n", family.layer))
}

/// The format that all the matrices of one GEMM share.
fn one_format(projections: &[Projection]) -> Result<Format> {
    let first = &projections[0].experts[0];
    let mut matrices = projections.iter().flat_map(|projection| &projection.experts);
    match matrices.find(|matrix| matrix.format != first.format) {
        None => Ok(first.format),
        Some(other) => Err(Error::Unsupported(format!(
            "`{}` is {}, but `{}` is {}; they must share one format",
            first.module, first.format, other.module, other.format
        ))),
    }
}

impl Projection {
    fn tensors(&self) -> Vec<TensorView> {
        let (experts, Size { rows, columns }) = (self.experts.len(), self.size);
        let format = self.experts[0].format;
        let view = |part: &str, dtype, shape: &[usize], data| TensorView {
            name: format!("{}.{part}", self.role),
            dtype,
            shape: [&[experts], shape].concat(),
            data,
        };
        let pieces = |piece: fn(&Matrix) -> Option<&Bytes>| -> Option<Vec<Bytes>> {
            self.experts.iter().map(|matrix| piece(matrix).cloned()).collect()
        };
        let scale_shape = [rows, columns / format.block()];
        [
            pieces(|matrix| Some(&matrix.weight))
                .map(|all| view("weight", DType::U8, &[rows, columns / 2], Data::PerExpert(all))),
            pieces(|matrix| Some(&matrix.scale))
                .map(|all| view("scale", format.scale_type(), &scale_shape, Data::PerExpert(all))),
            pieces(|matrix| matrix.global_scale.as_ref())
                .map(|all| view("global_scale", DType::F32, &[], Data::Whole(all.concat().into()))),
            pieces(|matrix| matrix.bias.as_ref())
                .map(|all| view("bias", DType::Bf16, &[rows], Data::PerExpert(all))),
        ]
        .into_iter()
        .flatten()
        .collect()
    }
}
