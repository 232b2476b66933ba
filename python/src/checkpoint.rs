//! A Hugging Face model's weights.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    sync::Arc,
};

use nibble_moe::Declarations;
use nibble_moe_checkpoint::{Host, Scope};
use nibble_moe_codegen::spec::{Definition, GateUpOrder, Gemm, Precision, Role};
use pyo3::{exceptions::PyValueError, prelude::*, types::PyDict};

use crate::{
    declared::invalid,
    exception, lock,
    module::{Module, kept::Origin},
    named,
    stored::StoredTensors,
    torch,
};

const PLAIN_ROLES: [Role; 3] = [Role::Router, Role::Experts, Role::Shared];

#[pyclass(frozen, module = "nibble_moe._native")]
pub(crate) struct Checkpoint {
    model: nibble_moe::Checkpoint,
    declared: Option<Declarations>,
}

/// Text in the language, or the path of a file of it.
#[derive(FromPyObject)]
enum Declaration {
    Text(String),
    File(PathBuf),
}

/// The fields of [`Host`], with the routing as a flag and a text.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Decided {
    precision: String,
    top_k: Option<usize>,
    epilogue: Option<String>,
    routes: bool,
    routing: Option<String>,
    keeps_shared: bool,
}

impl Declaration {
    fn parse(self) -> PyResult<Declarations> {
        let parsed = match self {
            Self::Text(text) => nibble_moe::parse(&text),
            Self::File(path) => nibble_moe::parse_file(path),
        };
        parsed.map_err(invalid("declaration"))
    }
}

#[pymethods]
impl Checkpoint {
    #[new]
    #[allow(clippy::too_many_arguments)]
    fn new(
        py: Python,
        model: PathBuf,
        tensor_parallel: (usize, usize),
        expert_parallel: (usize, usize),
        names: BTreeMap<String, String>,
        by_token_id: bool,
        activations: Option<&str>,
        declaration: Option<Declaration>,
        quantize: Option<&str>,
        search: bool,
    ) -> PyResult<Self> {
        let declared = declaration.map(Declaration::parse).transpose()?;
        let mut model = py
            .detach(|| nibble_moe::Checkpoint::open(&model))
            .map_err(exception)?
            .tensor_parallel(tensor_parallel.0, tensor_parallel.1)
            .expert_parallel(expert_parallel.0, expert_parallel.1);
        let options = &mut model.options;
        (options.names, options.by_token_id) = (Vec::from_iter(names), by_token_id);
        options.activations = activations.map(str::parse).transpose().map_err(exception)?;
        options.families = declared.iter().flat_map(Declarations::families).cloned().collect();
        if let Some(text) = quantize {
            let format = declared.as_ref().map_or_else(|| text.parse(), |it| it.format(text));
            model = model.quantize_with(format.map_err(invalid("quantize"))?, search);
        }
        Ok(Self { model, declared })
    }

    #[getter]
    fn folder(&self) -> PathBuf {
        self.model.folder().into()
    }

    #[getter]
    fn blocks(&self) -> PyResult<Vec<String>> {
        self.model.blocks().map_err(exception)
    }

    /// Those that the families of its `declaration` are for.
    #[getter]
    fn declared_model_types(&self) -> Vec<String> {
        self.model.options.families.iter().flat_map(|it| it.model_types()).cloned().collect()
    }

    /// A model's configuration with just these tensors.
    #[staticmethod]
    fn of_tensors(model: PathBuf, tensors: &StoredTensors) -> PyResult<Self> {
        let files = nibble_moe_checkpoint::Checkpoint::of_tensors(&model, lock(&tensors.0).clone());
        let (files, options) = (files.map_err(exception)?.into(), Default::default());
        Ok(Self { model: nibble_moe::Checkpoint { files, options }, declared: None })
    }

    /// The same for one rank of a host that runs a model of its own.
    fn for_host(
        &self,
        tensor_parallel: (usize, usize),
        expert_parallel: (usize, usize),
        decided: Decided,
    ) -> PyResult<Self> {
        let Decided { precision, top_k, epilogue, routes, routing, keeps_shared } = decided;
        let precisions = [("torch.bfloat16", Precision::Bf16), ("torch.float16", Precision::F16)];
        let precision = Some(named("dtype", &precision, &precisions)?);
        let model = self.model.clone().tensor_parallel(tensor_parallel.0, tensor_parallel.1);
        let mut model = model.expert_parallel(expert_parallel.0, expert_parallel.1);
        let routing = routes.then_some(routing);
        model.options.host = Host { precision, top_k, epilogue, routing, keeps_shared };
        Ok(Self { model, declared: None })
    }

    /// The same with these tensors in place of its files'.
    fn holding(&self, tensors: &StoredTensors) -> Self {
        let mut model = self.model.clone();
        model.files = Arc::new(model.files.holding(lock(&tensors.0).clone()));
        Self { model, declared: self.declared.clone() }
    }

    /// The names of the stored tensors that `weights` would read.
    fn sources(&self, py: Python, kind: &str, name: &str) -> PyResult<BTreeSet<String>> {
        let nibble_moe::Checkpoint { files, options } = &self.model;
        py.detach(|| files.sources(name, scope(kind), options)).map_err(exception)
    }

    /// What `weights` would give, from headers alone unless it quantizes.
    fn describe(&self, py: Python, kind: &str, name: &str) -> PyResult<Description> {
        let nibble_moe::Checkpoint { files, options } = &self.model;
        let found = py.detach(|| files.describe(name, scope(kind), options)).map_err(exception)?;
        let (definition, shape) = (Definition::of(&found.spec), &found.shape);
        let parts = definition.parts(shape).map_err(exception)?;
        let format = definition.matrix(Gemm::GateUp).format;
        Ok(Description {
            declaration: found.declaration.unwrap_or_else(|| found.spec.to_string()),
            format: found.formats[0].1[0].clone(),
            bits: format.element.bits(),
            has_group_index: format.has_group_index(),
            has_bias: definition.has_bias(),
            is_in_halves: matches!(
                definition.order(),
                GateUpOrder::GateFirst | GateUpOrder::UpFirst
            ),
            has_routing: definition.routing().is_some(),
            weighs_input: definition.weights_its_input(),
            shared_modules: found.shared_modules,
            has_more: definition.norm().is_some()
                || definition.block().is_some_and(|it| it.identity_experts + it.zero_experts > 0)
                || parts.iter().filter_map(|it| it.role).any(|it| !PLAIN_ROLES.contains(&it)),
            sizes: [shape.hidden(), shape.intermediate()],
            experts: shape.experts(),
            by_token_id: found.token_table.is_some(),
        })
    }

    /// What to build a "block", a "layer" or a "linear" from. It can be read with one more family,
    /// and as another expert-parallel rank.
    #[pyo3(signature = (kind, name, family=None, part=None))]
    fn weights(
        &self,
        py: Python,
        kind: &str,
        name: Option<&str>,
        family: Option<&str>,
        part: Option<(usize, usize)>,
    ) -> PyResult<Weights> {
        let mut checkpoint = self.model.clone();
        checkpoint =
            part.into_iter().fold(checkpoint, |it, part| it.expert_parallel(part.0, part.1));
        let added = family.map(nibble_moe::parse).transpose().map_err(invalid("family"))?;
        let options = &mut checkpoint.options;
        options.families.extend(added.iter().flat_map(Declarations::families).cloned());
        if let Some(declared) = &self.declared {
            options.declaration = match declared.of_kinds(&[kind])[..] {
                // The text may be given for a format or a family.
                [] if options.quantize.is_some() || !options.families.is_empty() => Ok(None),
                [only] => Ok(Some(only.clone())),
                [] => Err(format!("`declaration` has no `pub {kind}` and no `family`")),
                _ => Err(format!("`declaration` has more than one `pub {kind}`")),
            }
            .map_err(PyValueError::new_err)?;
        }
        let weights = py.detach(|| match kind {
            "linear" => checkpoint.linear(name.unwrap_or_default()),
            "block" => checkpoint.block(&checkpoint.choose_block(name)?),
            _ => checkpoint.routed_experts(&checkpoint.choose_block(name)?),
        });
        let weights = weights.map_err(exception)?;
        let declaration =
            weights.declaration().map_or_else(|| weights.spec().to_string(), Into::into);
        let is_rounded = kind != "linear" && self.model.options.quantize.is_some();
        let origin = if is_rounded { Origin::Memory } else { Origin::Files };
        Ok(Weights { declaration, weights, origin })
    }
}

fn scope(kind: &str) -> Scope {
    match kind {
        "linear" => Scope::Linear,
        "block" => Scope::Block,
        _ => Scope::Experts,
    }
}

/// The format is that of the first matrix, of the routed experts if there are any.
#[pyclass(frozen, get_all, module = "nibble_moe._native")]
pub(crate) struct Description {
    declaration: String,
    format: String,
    bits: usize,
    has_group_index: bool,
    has_bias: bool,
    is_in_halves: bool,
    has_routing: bool,
    weighs_input: bool,
    shared_modules: Vec<String>,
    /// Norms, latent projections, or experts with no weights.
    has_more: bool,
    sizes: [usize; 2],
    experts: usize,
    by_token_id: bool,
}

#[pyclass(frozen, module = "nibble_moe._native")]
pub(crate) struct Weights {
    weights: nibble_moe::Weights,
    origin: Origin,
    #[pyo3(get)]
    declaration: String,
}

#[pymethods]
impl Weights {
    fn build(&self, options: &Bound<PyDict>) -> PyResult<Module> {
        let Self { weights, origin, .. } = self;
        Module::build(
            weights.spec(),
            weights.shape(),
            weights.tensors().collect(),
            *origin,
            options,
        )
    }

    fn tensors<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        torch::copies(py, self.weights.tensors())
    }

    fn token_table<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        let table = self.weights.token_table().map(|table| ("table".into(), table.clone()));
        torch::copies(py, table)?.get_item("table")
    }
}
