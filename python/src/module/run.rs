//! One call on torch's tensors. They are only converted here, and the module checks them.

use std::convert::identity;

use nibble_moe::{DType, Route, ScaleLayout, Tensor, TensorSpec, Workspace};
use nibble_moe_runtime::module::Names;
use pyo3::prelude::*;

use super::Module;
use crate::{
    exception, quantizer,
    torch::{self, Place},
};

pub(super) type Optional<'py> = Option<Bound<'py, PyAny>>;
pub(super) type Four<'py> = [Optional<'py>; 4];

const NAMES: Names = Names {
    ids: "topk_ids",
    weights: "topk_weights",
    recorded_ids: "routing_out[0]",
    recorded_weights: "routing_out[1]",
    recorded_logits: "logits_out",
};

/// Queues a call on torch's current stream, and returns its output.
#[pyfunction]
pub(crate) fn run<'py>(
    module: &Module,
    x: &Bound<'py, PyAny>,
    read: Four<'py>,
    written: Four<'py>,
    layout: &str,
    unsummed: bool,
    borrowed: Vec<Bound<'py, PyAny>>,
) -> PyResult<Bound<'py, PyAny>> {
    let [ids, weights, logits, input_scales] = &read;
    let [out, ids_out, weights_out, logits_out] = &written;
    let (py, Module { built, place, .. }) = (x.py(), module);
    let format = input_scales.as_ref().and_then(|_| built.spec().quantized_input());
    let codes = format.map(|format| torch::codes("x", x, format)).transpose()?;
    // SAFETY: every tensor that is borrowed here is held until the launch on torch's stream.
    let batch = unsafe { Batch::new(place, codes.as_ref().unwrap_or(x)) }?;

    let routing = batch.routing([ids, weights, logits])?;
    let mut ids_out = batch.rows(NAMES.recorded_ids, ids_out)?;
    let mut weights_out = batch.rows(NAMES.recorded_weights, weights_out)?;
    let mut logits_out = batch.rows(NAMES.recorded_logits, logits_out)?;
    let input_scales = input_scales.as_ref().map(|scales| batch.scales(scales, layout));
    let input_scales = input_scales.transpose()?;

    // SAFETY: as for `x`.
    let borrow =
        |(need, tensor): (&TensorSpec, _)| unsafe { place.shaped(need.name(), tensor, identity) };
    let borrowed = built.borrowed().iter().zip(&borrowed).map(borrow).collect::<PyResult<_>>()?;

    let mut call = built.call(&batch.x).route(route(&routing)).borrowing(borrowed);
    if let Some((ids, weights)) = ids_out.as_mut().zip(weights_out.as_mut()) {
        call = call.record_routing(ids, weights);
    }
    if let Some(logits) = &mut logits_out {
        call = call.record_logits(logits);
    }
    if let Some((scales, layout)) = &input_scales {
        call = call.input_scales(scales, *layout);
    }
    if unsummed {
        call = call.unsummed();
    }

    let (out, mut target) = batch.output(py, out, call.output().map_err(exception)?)?;
    let bytes = built.workspace_bytes_for(batch.x.shape()[0]);
    let ((_scratch, mut workspace), stream) = (batch.workspace(py, bytes)?, place.stream(py)?);
    py.detach(|| call.launch(&mut target, &mut workspace, &stream)).map_err(exception)?;
    Ok(out)
}

pub(super) fn route([ids, weights, logits]: &[Option<Tensor>; 3]) -> Route<'_> {
    Route::given(ids.as_ref(), weights.as_ref(), logits.as_ref()).named(&NAMES)
}

/// Borrows a call's tensors, with the leading axes of `x` as one axis of tokens. A tensor that lacks
/// those keeps its shape, for the module to take or refuse.
pub(super) struct Batch<'a> {
    pub x: Tensor,
    place: &'a Place,
    leading: Vec<usize>,
}

impl<'a> Batch<'a> {
    /// # Safety
    /// The terms of [`Place::shaped`] hold for `x`, and for each torch tensor that a method takes or
    /// returns.
    pub unsafe fn new(place: &'a Place, x: &Bound<PyAny>) -> PyResult<Self> {
        let mut leading = Vec::new();
        let as_matrix = |shape: Vec<usize>| {
            leading = shape;
            leading.pop().map_or_else(Vec::new, |width| vec![leading.iter().product(), width])
        };
        // SAFETY: by the caller's terms.
        let x = unsafe { place.shaped("x", x, as_matrix) }?;
        Ok(Self { x, place, leading })
    }

    /// The ids, the weights and the logits.
    pub fn routing(&self, [ids, weights, logits]: [&Optional; 3]) -> PyResult<[Option<Tensor>; 3]> {
        let (ids, weights) = (self.rows(NAMES.ids, ids)?, self.rows(NAMES.weights, weights)?);
        Ok([ids, weights, self.rows("logits", logits)?])
    }

    fn rows(&self, name: &str, value: &Optional) -> PyResult<Option<Tensor>> {
        value.as_ref().map(|value| self.per_token(name, value, 1)).transpose()
    }

    fn scales(&self, value: &Bound<PyAny>, layout: &str) -> PyResult<(Tensor, ScaleLayout)> {
        let (name, layout) = ("input_scales", quantizer::scale_layout(layout)?);
        let scales = match layout {
            ScaleLayout::Linear => self.per_token(name, value, 1),
            // SAFETY: by the terms of `new`.
            _ => unsafe { self.place.shaped(name, value, identity) },
        };
        Ok((scales?, layout))
    }

    /// A tensor that has so many axes for each token.
    fn per_token(&self, name: &str, value: &Bound<PyAny>, axes: usize) -> PyResult<Tensor> {
        let flatten = |shape: Vec<usize>| match shape.strip_prefix(&self.leading[..]) {
            Some(each) if each.len() == axes => [&[self.leading.iter().product()], each].concat(),
            _ => shape,
        };
        // SAFETY: by the terms of `new`.
        unsafe { self.place.shaped(name, value, flatten) }
    }

    /// The given output, or else a new one for a call that needs this type and shape.
    pub fn output<'py>(
        &self,
        py: Python<'py>,
        given: &Optional<'py>,
        (dtype, shape): (DType, Vec<usize>),
    ) -> PyResult<(Bound<'py, PyAny>, Tensor)> {
        let each = &shape[1..];
        if let Some(out) = given {
            return Ok((out.clone(), self.per_token("out", out, each.len())?));
        }
        // SAFETY: by the terms of `new`.
        unsafe { self.place.empty(py, dtype, &[&self.leading, each].concat(), &shape) }
    }

    pub fn workspace<'py>(
        &self,
        py: Python<'py>,
        bytes: usize,
    ) -> PyResult<(Bound<'py, PyAny>, Workspace)> {
        // SAFETY: by the terms of `new`.
        let (scratch, memory) = unsafe { self.place.empty(py, DType::U8, &[bytes], &[bytes]) }?;
        Ok((scratch, Workspace::from_tensor(memory).map_err(exception)?))
    }
}
