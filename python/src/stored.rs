//! Tensors that a host has read itself, under the names that a checkpoint's files have for them.

use std::{convert::identity, sync::Mutex};

use nibble_moe::DType;
use nibble_moe_checkpoint::{Stored, StoredType};
use pyo3::prelude::*;

use crate::{
    exception, named,
    torch::{self, Place},
};

const TYPES: [(&str, StoredType); 10] = [
    ("torch.bfloat16", StoredType::BF16),
    ("torch.float16", StoredType::F16),
    ("torch.float32", StoredType::F32),
    ("torch.float8_e4m3fn", StoredType::F8_E4M3),
    ("torch.float8_e5m2", StoredType::F8_E5M2),
    ("torch.float8_e8m0fnu", StoredType::F8_E8M0),
    ("torch.int8", StoredType::I8),
    ("torch.int32", StoredType::I32),
    ("torch.int64", StoredType::I64),
    ("torch.uint8", StoredType::U8),
];

/// Copies on the host, since a sender may reuse its buffer for the next tensor.
#[pyclass(frozen, module = "nibble_moe._native")]
#[derive(Default)]
pub(crate) struct StoredTensors(pub Mutex<Vec<Stored>>);

#[pymethods]
impl StoredTensors {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn add(&self, name: String, tensor: &Bound<PyAny>) -> PyResult<()> {
        let py = tensor.py();
        torch::check_storage(&name, tensor)?;
        let dtype = named(&format!("{name}.dtype"), &tensor.getattr("dtype")?.to_string(), &TYPES)?;
        let shape: Vec<usize> = tensor.getattr("shape")?.extract()?;
        let flat = tensor.call_method0("contiguous")?.call_method1("view", (-1,))?;
        let bytes = flat.call_method1("view", (torch::dtype(py, DType::U8)?,))?;
        let place = Place::new(&name, &bytes.getattr("device")?)?;
        // SAFETY: it is held until it has been read, which waits for the device.
        let borrowed = unsafe { place.shaped(&name, &bytes, identity) }?;
        let data = py.detach(|| borrowed.to_vec::<u8>()).map_err(exception)?.into();
        crate::lock(&self.0).push(Stored { name, dtype, shape, data });
        Ok(())
    }
}
