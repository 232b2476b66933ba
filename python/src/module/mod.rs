//! A layer, a linear or a block on one of torch's devices.

pub(crate) mod dispatch;
pub(crate) mod kept;
pub(crate) mod run;

use std::{path::PathBuf, sync::Arc};

use kept::{Kept, Origin};
use nibble_moe::{Builder, Bundle, Error, Shape, Spec, Tensor, TensorSpec};
use nibble_moe_codegen::spec::Definition;
use nibble_moe_runtime::module::hosted::{Allocator, Lent, Request};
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
struct Options {
    device: Py<PyAny>,
    max_tokens: usize,
    pdl: bool,
    batch_invariant: bool,
    tuning: Option<PathBuf>,
    bundle: Option<PathBuf>,
    like: Option<String>,
    keep_tensors: bool,
    /// Only our own hosts have one. It gives a uint8 tensor for a [`Request`]'s fields, and they
    /// leave that tensor's storage as it is.
    #[pyo3(default)]
    allocate: Option<Py<PyAny>>,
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
    kept: Arc<Kept>,
    /// Those that it was built with, with no `allocate`.
    #[pyo3(get)]
    options: Py<PyDict>,
}

impl Module {
    /// Compiles and packs, without the GIL. It first waits for the work that torch has queued.
    pub fn build(
        spec: Spec,
        shape: &Shape,
        tensors: Vec<(String, Tensor)>,
        origin: Origin,
        options: &Bound<PyDict>,
    ) -> PyResult<Self> {
        let (py, settled, options) = (options.py(), options.copy()?, options.extract::<Options>()?);
        settled.set_item("allocate", py.None())?;
        let spec = if options.batch_invariant { spec.with_batch_invariance() } else { spec };
        let place = Place::new("device", options.device.bind(py))?;
        let kept = Kept::new(options.keep_tensors || !place.device.is_cuda());
        let build = |tensors| {
            let device = match options.like {
                Some(arch) => place.device.like(arch.parse()?)?,
                None => place.device.clone(),
            };
            let builder = nibble_moe::Module::builder(spec, shape).tensors(tensors);
            let mut builder = options.tuning.into_iter().fold(builder, Builder::tuning);
            if let Some(file) = options.bundle {
                // SAFETY: whoever names a bundle chooses the code that runs.
                builder = unsafe { builder.bundle(&Bundle::open(file)?) };
            }
            if let Some(allocate) = options.allocate {
                // SAFETY: by the terms of the option, and each tensor is checked and held.
                builder = unsafe { builder.allocator(allocator(allocate)) };
            }
            builder.max_tokens(options.max_tokens).pdl(options.pdl).build(&device)
        };
        let built = py.detach(|| kept.set(tensors, origin, build)).map_err(exception)?;
        Ok(Self { built, place, kept: kept.into(), options: settled.unbind() })
    }
}

fn allocator(allocate: Py<PyAny>) -> Allocator {
    Arc::new(move |Request { is_main, bytes }| {
        let lent = Python::attach(|py| {
            let tensor = allocate.bind(py).call1((is_main, bytes))?;
            let address = torch::stored_address("memory", &tensor, 1, bytes)?;
            PyResult::Ok(Lent { address, owner: Box::new(tensor.unbind()) })
        });
        lent.map_err(|error| Error::device(format!("the host could not allocate: {error}")))
    })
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
        options: &Bound<PyDict>,
    ) -> PyResult<Self> {
        let experts = experts.unwrap_or_default();
        let mut spec = declared::item(declaration, kind, name)?.needing_ids(experts.by_token_id);
        if let Some(mode) = &experts.activations {
            spec = mode.parse().and_then(|mode| spec.with_activations(mode)).map_err(exception)?;
        }
        // SAFETY: building waits for the device, and keeps no reference to the tensors.
        let borrowed = unsafe { Borrowed::new(tensors) }?;
        let shape = declared::shape(&spec, &borrowed.tensors, experts)?;
        declared::check_fp4(&spec, &shape, &borrowed)?;
        Self::build(spec, &shape, borrowed.tensors.clone(), Origin::Torch, options)
    }

    /// The declaration's only layer, with no weights. The sizes are H, I, E and k.
    #[staticmethod]
    fn borrowing(
        declaration: &str,
        sizes: [usize; 4],
        local: (usize, usize),
        options: &Bound<PyDict>,
    ) -> PyResult<Self> {
        let spec = declared::item(declaration, "layer", None)?.borrowing_weights();
        let shape = Shape::builder().hidden(sizes[0]).intermediate(sizes[1]).experts(sizes[2]);
        let shape = shape.top_k(sizes[3]).local_experts(local.0..local.1).build();
        let (spec, shape) = (spec.map_err(exception)?, shape.map_err(exception)?);
        Self::build(spec, &shape, Vec::new(), Origin::Torch, options)
    }

    /// Another from the tensors that it has kept, if it has.
    fn rebuilt(&self, py: Python, options: &Bound<PyDict>) -> PyResult<Option<Self>> {
        let (spec, shape) = (self.built.spec().clone(), self.built.shape());
        let build = |(tensors, origin)| Self::build(spec, shape, tensors, origin, options);
        py.detach(|| self.kept.get()).map(build).transpose()
    }

    /// Copies on the CPU of the tensors that it has kept, if it has.
    fn tensors<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyDict>>> {
        py.detach(|| self.kept.get()).map(|(tensors, _)| torch::copies(py, tensors)).transpose()
    }

    #[getter]
    fn intermediate(&self) -> usize {
        self.built.shape().intermediate()
    }

    #[getter]
    fn kind(&self) -> &'static str {
        Definition::of(self.built.spec()).keyword()
    }

    #[getter]
    fn declaration(&self) -> String {
        self.built.spec().to_string()
    }

    #[getter]
    fn tensor_names(&self) -> PyResult<Vec<String>> {
        let listed = self.built.spec().tensors(self.built.shape()).map_err(exception)?;
        Ok(listed.iter().map(|it| it.name().into()).collect())
    }

    /// The start and end of each run of packed bytes that has a slice for every local expert.
    fn expert_runs(&self) -> PyResult<Vec<(usize, usize)>> {
        let runs = self.built.expert_runs().map_err(exception)?;
        Ok(runs.into_iter().map(|run| (run.start, run.end)).collect())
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
        let (new, Self { built, kept, .. }) = (borrowed.tensors.clone(), self);
        let local = |id: usize| id.saturating_sub(built.shape().local_experts().start);
        let replaced = tensors.py().detach(|| match ids {
            Some((start, end)) => kept.set_rows(local(start)..local(end), new, |it| {
                built.replace_experts(start..end, it)
            }),
            None => kept.set(new, Origin::Torch, |it| built.replace_weights(it)),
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
        let place = Place::new("device", self.place.torch_device.bind(py))?;
        Ok(Self { built, place, kept: self.kept.clone(), options: self.options.clone_ref(py) })
    }
}
