//! A prepared layer.

use std::path::PathBuf;

use nibble_moe::{Device, Route, Shape, Spec, Stream, Tensor, Workspace};
use nibble_moe_codegen::spec::Definition;
use pyo3::{
    exceptions::{PyTypeError, PyValueError},
    prelude::*,
};

use crate::{
    exception,
    tensor::{self, Raw},
};

/// The fields of the dictionary that `nibble_moe.Layer` passes.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Options {
    name: Option<String>,
    ordinal: Option<usize>,
    hidden: usize,
    /// The elements in a row of `down.weight`.
    down_columns: usize,
    experts: usize,
    top_k: usize,
    local_experts: (usize, usize),
    max_tokens: usize,
    like: Option<String>,
    pdl: bool,
    tuning: Option<PathBuf>,
}

#[pyclass(frozen, module = "nibble_moe._native")]
pub(crate) struct Layer {
    layer: nibble_moe::Layer,
    device: Device,
}

#[pymethods]
impl Layer {
    #[new]
    fn new(py: Python, declaration: &str, tensors: Vec<Raw>, options: Options) -> PyResult<Self> {
        py.detach(|| {
            let spec = choose(declaration, options.name.as_deref())?;
            let element = Definition::of(&spec).down.format.element;
            let weights_per_column = element.dtype().size() * 8 / element.bits();
            let shape = Shape::builder()
                .hidden(options.hidden)
                .intermediate(options.down_columns.saturating_mul(weights_per_column))
                .experts(options.experts)
                .top_k(options.top_k)
                .local_experts(options.local_experts.0..options.local_experts.1)
                .build()
                .map_err(exception)?;
            // SAFETY: the caller holds the tensors, and `build` waits for the work that fills them.
            // It copies the weights, so the borrows end with this call.
            let tensors = tensors.into_iter().map(|raw| unsafe { raw.borrow() });
            let tensors: Vec<_> = tensors.collect::<PyResult<_>>()?;
            check_types(&spec, &shape, &tensors)?;

            let mut device = tensor::device(options.ordinal)?;
            if let Some(arch) = options.like {
                device = arch.parse().and_then(|arch| device.like(arch)).map_err(exception)?;
            }
            let mut builder = nibble_moe::Layer::builder(spec, &shape);
            if let Some(file) = options.tuning {
                builder = builder.tuning(file);
            }
            let layer = builder
                .tensors(tensors)
                .max_tokens(options.max_tokens)
                .pdl(options.pdl)
                .build(&device)
                .map_err(exception)?;
            Ok(Self { layer, device })
        })
    }

    fn workspace_bytes(&self, tokens: usize) -> usize {
        self.layer.workspace_bytes_for(tokens)
    }

    /// The types of the input and the output.
    #[getter]
    fn dtypes(&self) -> (String, String) {
        let definition = Definition::of(self.layer.spec());
        (definition.precision.dtype().to_string(), definition.output_dtype().to_string())
    }

    #[getter]
    fn tuning_warnings(&self) -> Vec<String> {
        nibble_moe_runtime::internal::tuning_warnings(&self.layer).to_vec()
    }

    /// `route` is the logits, or the ids and the weights.
    fn launch(
        &self,
        py: Python,
        x: Raw,
        route: (Raw, Option<Raw>),
        out: Raw,
        workspace: Raw,
        stream: u64,
    ) -> PyResult<()> {
        py.detach(|| {
            // SAFETY: the caller holds the tensors during this call, and torch's allocator hands
            // their memory on only to later work of this stream, as with its own operators.
            let borrow = |raw: Raw| unsafe { raw.borrow() }.map(|(_, tensor)| tensor);
            let (x, mut out) = (borrow(x)?, borrow(out)?);
            let (first, weights) = (borrow(route.0)?, route.1.map(borrow).transpose()?);
            let route = match &weights {
                Some(weights) => Route::top_k(&first, weights),
                None => Route::logits(&first),
            };
            let mut workspace = Workspace::from_tensor(borrow(workspace)?).map_err(exception)?;
            // SAFETY: it is torch's current stream on this device. Torch uses the primary context
            // and never destroys its streams.
            let stream = unsafe { Stream::from_raw(&self.device, stream) };
            self.layer.call(&x, route).launch(&mut out, &mut workspace, &stream).map_err(exception)
        })
    }
}

/// The layer with this name, or the only `pub` one.
fn choose(declaration: &str, name: Option<&str>) -> PyResult<Spec> {
    let parsed = nibble_moe::parse(declaration)
        .map_err(|error| PyValueError::new_err(format!("`declaration` is not valid:\n{error}")))?;
    let layers: Vec<_> =
        parsed.layers().iter().filter(|it| !it.is_block() && !it.is_linear()).collect();
    let chosen = match (name, &layers[..]) {
        (Some(name), _) => layers.iter().copied().find(|layer| layer.name() == name),
        (None, &[only]) => Some(only),
        (None, _) => None,
    };
    chosen.cloned().ok_or_else(|| {
        let names: Vec<_> = layers.iter().map(|layer| layer.name()).collect();
        PyValueError::new_err(match names[..] {
            [] => "`declaration` has no `pub layer`".into(),
            _ => format!("`name` must be one of the declaration's layers: {}", names.join(", ")),
        })
    })
}

/// Python tells a wrong type from a wrong value, which the builder does not.
fn check_types(spec: &Spec, shape: &Shape, tensors: &[(String, Tensor)]) -> PyResult<()> {
    for wanted in spec.tensors(shape).map_err(exception)? {
        if let Some((name, given)) = tensors.iter().find(|(name, _)| name == wanted.name())
            && !wanted.accepts(given.dtype(), wanted.shape())
        {
            let (given, wanted) = (given.dtype(), wanted.dtype());
            return Err(PyTypeError::new_err(format!("`{name}` is {given}, but must be {wanted}")));
        }
    }
    Ok(())
}
