//! A Hugging Face model's weights.

use std::{collections::BTreeMap, path::PathBuf};

use pyo3::{prelude::*, types::PyDict};

use crate::{
    declared, exception,
    module::{Module, Options},
    torch::Place,
};

#[pyclass(frozen, module = "nibble_moe._native")]
pub(crate) struct Checkpoint(nibble_moe::Checkpoint);

#[pymethods]
impl Checkpoint {
    #[new]
    fn new(
        py: Python,
        model: PathBuf,
        tensor_parallel: (usize, usize),
        expert_parallel: (usize, usize),
        names: BTreeMap<String, String>,
        by_token_id: bool,
        activations: Option<&str>,
    ) -> PyResult<Self> {
        let mut checkpoint = py
            .detach(|| nibble_moe::Checkpoint::open_with_names(&model, Vec::from_iter(names)))
            .map_err(exception)?
            .tensor_parallel(tensor_parallel.0, tensor_parallel.1)
            .expert_parallel(expert_parallel.0, expert_parallel.1);
        if let Some(mode) = activations {
            checkpoint = checkpoint.activations(mode.parse().map_err(exception)?);
        }
        Ok(Self(if by_token_id { checkpoint.by_token_id() } else { checkpoint }))
    }

    #[getter]
    fn folder(&self) -> PathBuf {
        self.0.folder().into()
    }

    #[getter]
    fn blocks(&self) -> PyResult<Vec<String>> {
        self.0.blocks().map_err(exception)
    }

    /// What to build a "block", a "layer" or a "linear" from.
    fn weights(
        &self,
        py: Python,
        kind: &str,
        name: Option<&str>,
        declaration: Option<String>,
    ) -> PyResult<Weights> {
        let mut checkpoint = self.0.clone();
        if let Some(text) = &declaration {
            checkpoint = checkpoint.declaration(declared::choose(text, kind, None)?);
        }
        let weights = py.detach(|| match kind {
            "linear" => checkpoint.linear(name.unwrap_or_default()),
            "block" => checkpoint.block(&checkpoint.choose_block(name)?),
            _ => checkpoint.routed_experts(&checkpoint.choose_block(name)?),
        });
        let weights = weights.map_err(exception)?;
        let declaration = declaration.or(weights.declaration().map(Into::into)).unwrap_or_default();
        Ok(Weights { weights, declaration })
    }
}

#[pyclass(frozen, module = "nibble_moe._native")]
pub(crate) struct Weights {
    weights: nibble_moe::Weights,
    #[pyo3(get)]
    declaration: String,
}

#[pymethods]
impl Weights {
    fn build(&self, py: Python, options: Options) -> PyResult<Module> {
        let weights = &self.weights;
        Module::build(py, weights.spec(), weights.shape(), weights.tensors().collect(), options)
    }

    fn tensors<'py>(&self, device: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyDict>> {
        let (place, copies) = (Place::new(device)?, PyDict::new(device.py()));
        for (name, tensor) in self.weights.tensors() {
            copies.set_item(name, place.copy_of(device.py(), &tensor)?)?;
        }
        Ok(copies)
    }

    fn token_table<'py>(&self, device: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyAny>>> {
        let table = self.weights.token_table();
        table.map(|table| Place::new(device)?.copy_of(device.py(), table)).transpose()
    }
}
