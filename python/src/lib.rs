//! `nibble_moe._native`, which only the package's own Python code calls. Tensors are read through
//! torch's Python API, so nothing links to libtorch.

mod checkpoint;
mod declared;
mod module;
mod quantize;
mod quantizer;
mod stored;
mod torch;
mod warnings;

use std::sync::{Mutex, MutexGuard, PoisonError};

use nibble_moe::{Error, ErrorKind};
use pyo3::{
    exceptions::{PyRuntimeError, PyTypeError, PyValueError},
    prelude::*,
};

#[pymodule]
mod _native {
    use std::{ffi::OsString, path::PathBuf};

    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        checkpoint::{Checkpoint, Description, Weights},
        declared::packed_bytes,
        module::{Module, Schedule, dispatch::Exchange, run::run},
        quantize::quantize,
        quantizer::Quantizer,
        stored::StoredTensors,
        torch::check_storage,
        warnings::{keep_warnings, take_warnings},
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
    #[pymodule_export]
    const DEFAULT_MAX_TOKENS: usize = nibble_moe_runtime::DEFAULT_MAX_TOKENS;

    /// Has the search for NVRTC start in a `site-packages` folder.
    #[pyfunction]
    fn add_site_packages(folder: PathBuf) {
        nibble_moe_runtime::add_site_packages(folder);
    }

    /// Runs the `nibble-moe` command, and returns its exit status.
    #[pyfunction]
    fn command(py: Python, arguments: Vec<OsString>) -> u8 {
        py.detach(|| nibble_moe_cli::main(arguments))
    }
}

/// A `RuntimeError` if the machine is at fault, and a `TypeError` or a `ValueError` if the arguments are.
fn exception(error: Error) -> PyErr {
    match error.kind() {
        ErrorKind::Arch | ErrorKind::Compiler | ErrorKind::Device | ErrorKind::Exchange => {
            PyRuntimeError::new_err(error.to_string())
        }
        _ if error.is_mistyped() => PyTypeError::new_err(error.to_string()),
        _ => PyValueError::new_err(error.to_string()),
    }
}

/// Locks a mutex whose contents are valid at every step.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// What an argument's value stands for.
fn named<T: Copy>(argument: &str, name: &str, choices: &[(&str, T)]) -> PyResult<T> {
    choices.iter().find(|it| it.0 == name).map(|it| it.1).ok_or_else(|| {
        let names = Vec::from_iter(choices.iter().map(|it| it.0)).join(", ");
        PyValueError::new_err(format!("`{argument}` is {name:?}, but must be one of {names}"))
    })
}
