//! A layer, a linear or a block on one of torch's devices.

pub(crate) mod dispatch;
pub(crate) mod run;

use std::path::PathBuf;

use nibble_moe::{Builder, Bundle, Shape, Spec, Tensor, TensorSpec};
use pyo3::{
    prelude::*,
    types::{PyDict, PyTuple},
};

use crate::{
    declared::{self, Experts},
    exception,
    torch::{self, Borrowed, Place},
};

/// What `nibble_moe._options.settle` gives.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub(crate) struct Options {
    device: Py<PyAny>,
    max_tokens: usize,
    pdl: bool,
    batch_invariant: bool,
    tuning: Option<PathBuf>,
    bundle: Option<PathBuf>,
    like: Option<String>,
}

/// The kernels that run a call, from a module's `schedules`. Its text is for people.
#[pyclass(frozen, eq, hash, module = "nibble_moe")]
#[derive(PartialEq, Hash)]
pub(crate) struct Schedule(nibble_moe::Schedule);

#[pymethods]
impl Schedule {
    fn __repr__(&self) -> String {
        self.0.to_string()
    }
}

#[pyclass(frozen, weakref, module = "nibble_moe._native")]
pub(crate) struct Module {
    built: nibble_moe::Module,
    place: Place,
}

impl Module {
    /// Compiles and packs, without the GIL. It first waits for the work that torch has queued.
    pub fn build(
        py: Python,
        spec: Spec,
        shape: &Shape,
        tensors: Vec<(String, Tensor)>,
        options: Options,
    ) -> PyResult<Self> {
        let Options { device, max_tokens, pdl, batch_invariant, tuning, bundle, like } = options;
        let spec = if batch_invariant { spec.with_batch_invariance() } else { spec };
        let place = Place::new("device", device.bind(py))?;
        let built = py.detach(|| {
            let device = match like {
                Some(arch) => place.device.like(arch.parse()?)?,
                None => place.device.clone(),
            };
            let builder = nibble_moe::Module::builder(spec, shape).tensors(tensors);
            let mut builder = tuning.into_iter().fold(builder, Builder::tuning);
            if let Some(file) = bundle {
                // SAFETY: whoever names a bundle chooses the code that runs.
                builder = unsafe { builder.bundle(&Bundle::open(file)?) };
            }
            builder.max_tokens(max_tokens).pdl(pdl).build(&device)
        });
        Ok(Self { built: built.map_err(exception)?, place })
    }
}

#[pymethods]
impl Module {
    #[new]
    fn new(
        kind: &str,
        declaration: &str,
        name: Option<&str>,
        tensors: &Bound<PyDict>,
        experts: Option<Experts>,
        options: Options,
    ) -> PyResult<Self> {
        let mut spec = declared::item(declaration, kind, name)?;
        let experts = experts.unwrap_or_default();
        if let Some(mode) = &experts.activations {
            spec = mode.parse().and_then(|mode| spec.with_activations(mode)).map_err(exception)?;
        }
        // SAFETY: building waits for the device, and keeps no reference to the tensors.
        let borrowed = unsafe { Borrowed::new(tensors) }?;
        let shape = declared::shape(&spec, &borrowed.tensors, experts)?;
        declared::check_fp4(&spec, &shape, &borrowed)?;
        Self::build(tensors.py(), spec, &shape, borrowed.tensors.clone(), options)
    }

    /// The declaration's only layer, with no weights. The sizes are H, I, E and k.
    #[staticmethod]
    fn borrowing(
        py: Python,
        declaration: &str,
        sizes: [usize; 4],
        local: (usize, usize),
        options: Options,
    ) -> PyResult<Self> {
        let spec = declared::item(declaration, "layer", None)?.borrowing_weights();
        let shape = Shape::builder().hidden(sizes[0]).intermediate(sizes[1]).experts(sizes[2]);
        let shape = shape.top_k(sizes[3]).local_experts(local.0..local.1).build();
        Self::build(py, spec.map_err(exception)?, &shape.map_err(exception)?, Vec::new(), options)
    }

    /// The names of the tensors that each call brings, in order.
    #[getter]
    fn borrowed(&self) -> Vec<&str> {
        self.built.borrowed().iter().map(TensorSpec::name).collect()
    }

    /// What `Module._adopt` keeps as its attributes.
    fn describe<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        let (spec, shape) = (self.built.spec(), self.built.shape());
        let input = (torch::dtype(py, spec.input_dtype())?, shape.hidden());
        let output = (torch::dtype(py, spec.output_dtype())?, spec.output_width(shape));
        let local = shape.local_experts();
        let routing = (shape.experts(), shape.top_k(), local.start, local.end);
        let (device, max_tokens) = (&self.place.torch_device, self.built.max_tokens());
        (spec.name(), device, max_tokens, input, output, routing).into_pyobject(py)
    }

    /// Replaces the routed experts from the first id up to the second, or else everything.
    fn replace(&self, ids: Option<(usize, usize)>, tensors: &Bound<PyDict>) -> PyResult<()> {
        // SAFETY: replacing waits for the device, and keeps no reference to the tensors.
        let borrowed = unsafe { Borrowed::new(tensors) }?;
        declared::check_fp4(self.built.spec(), self.built.shape(), &borrowed)?;
        let new = borrowed.tensors.clone();
        let replaced = tensors.py().detach(|| match ids {
            Some((start, end)) => self.built.replace_experts(start..end, new),
            None => self.built.replace_weights(new),
        });
        replaced.map_err(exception)
    }

    fn schedules(&self, tokens: usize) -> PyResult<Vec<Schedule>> {
        Ok(self.built.schedules(tokens).map_err(exception)?.into_iter().map(Schedule).collect())
    }

    /// Compiles without the GIL.
    fn with_schedule(
        &self,
        py: Python,
        least: usize,
        most: usize,
        new: &Schedule,
    ) -> PyResult<Self> {
        let built =
            py.detach(|| self.built.with_schedule(least..=most, &new.0)).map_err(exception)?;
        Ok(Self { built, place: Place::new("device", self.place.torch_device.bind(py))? })
    }
}
