//! From a declaration's text and its tensors to a spec and a shape.

use nibble_moe::{ParseError, Shape, Spec, Tensor};
use nibble_moe_codegen::spec::{Block, Definition, Element, Gemm, Matrix};
use nibble_moe_runtime::module::hosted;
use pyo3::{
    exceptions::{PyTypeError, PyValueError},
    prelude::*,
};

use crate::{exception, torch::Borrowed};

/// What the tensors do not say about routed experts.
#[derive(FromPyObject, Default)]
#[pyo3(from_item_all)]
pub(crate) struct Experts {
    pub activations: Option<String>,
    pub top_k: usize,
    pub experts: Option<usize>,
    pub local_experts: Option<(usize, usize)>,
    pub by_token_id: bool,
}

/// For an argument that holds text in the language.
pub(crate) fn invalid(argument: &str) -> impl Fn(ParseError) -> PyErr {
    move |error| PyValueError::new_err(format!("`{argument}` is not valid:\n{error}"))
}

/// The `pub` item of this kind in a declaration's text that has this name, or the only one.
pub(crate) fn item(declaration: &str, kind: &str, name: Option<&str>) -> PyResult<Spec> {
    let parsed = nibble_moe::parse(declaration).map_err(invalid("declaration"))?;
    parsed.choose(&[kind], name).map_err(exception)
}

pub(crate) fn shape(spec: &Spec, tensors: &[(String, Tensor)], sizes: Experts) -> PyResult<Shape> {
    let definition = Definition::of(spec);
    if spec.is_linear() {
        let [_, rows, columns] =
            measure(tensors, "weight", definition.matrix(Gemm::GateUp), false)?;
        return Shape::linear(columns, rows).map_err(exception);
    }
    let down = if spec.is_block() { "experts.down.weight" } else { "down.weight" };
    let [held, width, intermediate] = measure(tensors, down, definition.matrix(Gemm::Down), true)?;
    let mut shape = Shape::builder().hidden(width).intermediate(intermediate).top_k(sizes.top_k);
    let mut experts = sizes.experts.unwrap_or(held);
    if let Some(block) = definition.block() {
        let Some(&[all, hidden]) = find(tensors, Block::ROUTER_WEIGHT).map(Tensor::shape) else {
            return Err(missing(Block::ROUTER_WEIGHT, "[experts, hidden]"));
        };
        let weightless = block.identity_experts + block.zero_experts;
        experts = all.checked_sub(weightless).filter(|&it| it > 0).ok_or_else(|| {
            PyValueError::new_err(format!(
                "`{}` has {all} rows, but the identity and zero experts alone take {weightless}",
                Block::ROUTER_WEIGHT
            ))
        })?;
        if block.latent.is_some() {
            shape = shape.hidden(hidden).latent(width);
        }
        if let Some(shared) = &block.shared {
            shape =
                shape.shared(measure(tensors, "shared.down.weight", &shared.mlp.down, false)?[2]);
        }
    }
    let local = match sizes.local_experts {
        Some((start, end)) if end - start == held && end <= experts => start..end,
        None if held == experts => 0..held,
        Some((start, end)) => {
            return Err(PyValueError::new_err(format!(
                "`local_experts` is range({start}, {end}), but must be {held} ids, as many as \
                 `{down}` holds, below `experts`, which is {experts}"
            )));
        }
        None => {
            return Err(PyValueError::new_err(format!(
                "`{down}` holds {held} of {experts} experts; say which with `local_experts`"
            )));
        }
    };
    shape.experts(experts).local_experts(local).build().map_err(exception)
}

/// The size on a GPU of a linear with so many inputs and outputs, or of so many routed experts of
/// all, with that hidden and intermediate size.
#[pyfunction]
pub(crate) fn packed_bytes(
    declaration: &str,
    kind: &str,
    sizes: [usize; 2],
    experts: [usize; 2],
) -> PyResult<usize> {
    let ([hidden, width], [local, all]) = (sizes, experts);
    let spec = Spec::from(Definition::of(&item(declaration, kind, None)?).clone().without_block());
    let routed = Shape::builder().hidden(hidden).intermediate(width).experts(all).top_k(1);
    let shape = match spec.is_linear() {
        true => Shape::linear(hidden, width),
        false => routed.local_experts(0..local).build(),
    };
    shape.and_then(|shape| hosted::packed_bytes(&spec, &shape)).map_err(exception)
}

/// The experts, rows and weights per row of a matrix, whose storage may be blocked.
fn measure(
    tensors: &[(String, Tensor)],
    name: &str,
    matrix: &Matrix,
    has_experts: bool,
) -> PyResult<[usize; 3]> {
    let [experts, blocks, rows, columns] =
        match (has_experts, find(tensors, name).map(Tensor::shape)) {
            (true, Some(&[experts, rows, columns])) => [experts, 1, rows, columns],
            (true, Some(&[experts, blocks, rows, columns])) => [experts, blocks, rows, columns],
            (true, _) => return Err(missing(name, "[experts, rows, columns]")),
            (false, Some(&[rows, columns])) => [1, 1, rows, columns],
            (false, Some(&[blocks, rows, columns])) => [1, blocks, rows, columns],
            (false, _) => return Err(missing(name, "[rows, columns]")),
        };
    let element = matrix.format.element;
    Ok([experts, rows, blocks * columns * element.dtype().size() * 8 / element.bits()])
}

fn find<'a>(tensors: &'a [(String, Tensor)], name: &str) -> Option<&'a Tensor> {
    tensors.iter().find(|it| it.0 == name).map(|it| &it.1)
}

fn missing(name: &str, shape: &str) -> PyErr {
    PyValueError::new_err(format!("`tensors` must have `{name}`, of shape {shape}"))
}

/// The module sees packed FP4 as bytes, which would also pass for other codes or for scales.
pub(crate) fn check_fp4(spec: &Spec, shape: &Shape, given: &Borrowed) -> PyResult<()> {
    let mut unexpected = given.fp4_names.clone();
    for part in Definition::of(spec).parts(shape).map_err(exception)? {
        let (definition, prefix) = (&part.definition, part.prefix());
        for &projection in definition.projections() {
            if definition.matrix(projection.gemm()).format.element == Element::E2m1 {
                let name = definition.source(projection, &part.shape).tensor("weight");
                unexpected.retain(|it| *it != format!("{prefix}{name}"));
            }
        }
    }
    let Some(name) = unexpected.first() else { return Ok(()) };
    Err(PyTypeError::new_err(format!(
        "`{name}` is torch.float4_e2m1fn_x2, but the declaration has no E2m1 weights there"
    )))
}
