//! Torch's memory, borrowed for one call.

use nibble_moe::{DType, Device, Tensor};
use pyo3::{exceptions::PyValueError, prelude::*};

use crate::exception;

/// The fields of `nibble_moe._tensors.Raw`.
#[derive(FromPyObject)]
pub(crate) struct Raw(String, Option<usize>, u64, String, Vec<usize>, usize);

impl Raw {
    /// # Safety
    /// The torch tensor that this describes meets the terms of [`Tensor::from_raw`].
    pub unsafe fn borrow(self) -> PyResult<(String, Tensor)> {
        use DType::*;
        let Self(name, ordinal, address, dtype, shape, row_stride) = self;
        let failed = |problem| PyValueError::new_err(format!("`{name}`: {problem}"));
        let known = [U8, I8, I32, F8E4M3, F8E5M2, F8E8M0, F16, Bf16, F32];
        let dtype = known.into_iter().find(|known| known.to_string() == dtype);
        let dtype = dtype.ok_or_else(|| failed("its type is not supported".into()))?;
        // SAFETY: by the caller's terms.
        let tensor =
            unsafe { Tensor::from_raw(&device(ordinal)?, address, dtype, &shape, row_stride) };
        let tensor = tensor.map_err(|error| failed(error.to_string()))?;
        Ok((name, tensor))
    }
}

/// The GPU with this number, or the CPU.
pub(crate) fn device(ordinal: Option<usize>) -> PyResult<Device> {
    ordinal.map_or(Ok(Device::cpu()), Device::cuda).map_err(exception)
}
