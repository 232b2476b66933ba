//! Rounding tensors into a declared format.

use nibble_moe::{Shape, Spec, Tensor};
use nibble_moe_codegen::spec::{Definition, Element, Format, GateUpOrder, Matrix};
use nibble_moe_runtime::quantize_with;
use pyo3::{exceptions::PyValueError, prelude::*, types::PyDict};

use crate::{
    declared::{self, Experts},
    exception, named,
    torch::{self, Borrowed},
};

#[pyfunction]
pub(crate) fn quantize<'py>(
    declaration: &str,
    name: Option<&str>,
    tensors: &Bound<'py, PyDict>,
    gate_up: Option<&str>,
    search: bool,
) -> PyResult<Bound<'py, PyDict>> {
    let parsed = nibble_moe::parse(declaration).map_err(declared::invalid("declaration"))?;
    let is_block = name.is_none() && parsed.layers().iter().any(Spec::is_block);
    let kinds: &[_] = if is_block { &["block"] } else { &["layer", "linear", "block"] };
    let (py, spec) = (tensors.py(), parsed.choose(kinds, name).map_err(exception)?);
    // SAFETY: the results are copied while it is held, and the package passes no tensor on a GPU.
    let borrowed = unsafe { Borrowed::new(tensors) }?;
    let given = &borrowed.tensors;
    let (shape, order) = (shape(&spec, given)?, order(&spec, given, gate_up)?);
    let made = py.detach(|| quantize_with(&spec, &shape, given.clone(), order, search));
    torch::copies(py, made.map_err(exception)?)
}

/// Rounding depends on neither top-k nor which of the experts these are.
fn shape(spec: &Spec, tensors: &[(String, Tensor)]) -> PyResult<Shape> {
    let unquantized = |matrix: &Matrix| Matrix {
        format: Format { element: Element::Bf16, ..matrix.format },
        ..matrix.clone()
    };
    let mut plain = Definition::of(spec).clone().with_matrices(unquantized);
    if let Some(shared) = plain.block_mut().and_then(|block| block.shared.as_mut()) {
        shared.mlp.down = unquantized(&shared.mlp.down);
    }
    let count = |names: [&str; 2]| {
        tensors.iter().find(|it| names.contains(&&*it.0))?.1.shape().first().copied()
    };
    let held = count(["down.weight", "experts.down.weight"]).unwrap_or(1);
    let all = count(["routing.bias", "router.weight"]).unwrap_or_else(|| {
        let groups = plain.routing().and_then(|routing| routing.groups);
        groups.map_or(held, |it| held.max(it.count * it.best).next_multiple_of(it.count))
    });
    let sizes = Experts {
        top_k: 1,
        experts: Some(all),
        local_experts: Some((0, held)),
        ..Experts::default()
    };
    declared::shape(&plain.into(), tensors, sizes)
}

/// That of the fused tensors that were given. Their shapes never show a wrong one.
fn order(spec: &Spec, tensors: &[(String, Tensor)], said: Option<&str>) -> PyResult<GateUpOrder> {
    use GateUpOrder::{GateFirst, Separate};
    let orders = GateUpOrder::FUSED.map(|order| (order.word(), order));
    if let Some(said) = said {
        return named("gate_up", said, &orders);
    }
    let definition = Definition::of(spec);
    let shared = definition.block().and_then(|block| block.shared.as_ref());
    for (name, _) in tensors {
        let declared = match name.strip_suffix("gate_up.weight") {
            Some("shared.") => shared.map_or(Separate, |shared| shared.mlp.order),
            Some(_) => definition.order(),
            None => continue,
        };
        if !matches!(declared, Separate | GateFirst) {
            return Err(PyValueError::new_err(format!(
                "`{name}` may be gate first, or {declared} as is declared; say how the given rows \
                 lie with `gate_up`, which is one of {}",
                orders.map(|it| it.0).join(", ")
            )));
        }
    }
    Ok(GateFirst)
}
