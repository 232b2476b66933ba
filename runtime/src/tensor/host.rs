//! Tensors on their way to and from the reference, which works on the host alone.

use std::{collections::BTreeMap, slice};

use bytes::Bytes;
use nibble_moe_codegen::DType;
use nibble_moe_reference::host::{HostTensor, HostTensors};

use super::{Memory, Pieces, Tensor, ensure_room};
use crate::Result;

/// Shares the memory of a dense host tensor, and copies any other.
pub fn to_host(tensor: &Tensor) -> Result<HostTensor> {
    let Pieces { count, get, .. } = tensor.dense_pieces()?;
    Ok(HostTensor::in_pieces(tensor.dtype, &tensor.shape, count, move |at| get(at)))
}

/// [`to_host`] that also shares a host's own memory, and so must not outlive the call that reads it.
pub(crate) fn lend_to_host(tensor: &Tensor) -> Result<HostTensor> {
    struct Lent(Tensor);

    impl AsRef<[u8]> for Lent {
        fn as_ref(&self) -> &[u8] {
            let rows = self.0.extent();
            // SAFETY: the rows are dense, and valid and unwritten by the terms of `Tensor::from_raw`.
            unsafe { slice::from_raw_parts(rows.address as *const u8, rows.bytes()) }
        }
    }

    let rows = tensor.extent();
    if !matches!(*tensor.memory, Memory::BorrowedHost(_)) || !rows.is_dense() || rows.bytes() == 0 {
        return to_host(tensor);
    }
    Ok(HostTensor::new(tensor.dtype, &tensor.shape, Bytes::from_owner(Lent(tensor.clone()))))
}

/// [`to_host`] for each.
pub fn all_to_host(tensors: &BTreeMap<String, Tensor>) -> Result<HostTensors> {
    tensors.iter().map(|(name, tensor)| Ok((name.clone(), to_host(tensor)?))).collect()
}

/// With no copy.
pub fn from_host(tensor: &HostTensor) -> Result<Tensor> {
    Tensor::from_bytes(tensor.dtype, &tensor.shape, tensor.bytes())
}

/// The elements of a BF16, F16 or F32 tensor.
pub fn widen(tensor: &Tensor) -> Result<Vec<f32>> {
    let dense = to_host(tensor)?;
    ensure_room(tensor.shape().iter().product::<usize>() * size_of::<f32>())?;
    Ok(dense.floats())
}

/// I32 or I64 ids. One that is negative or does not fit 32 bits is no expert's.
pub(crate) fn expert_ids(ids: &Tensor) -> Result<Vec<i32>> {
    if ids.dtype() != DType::I64 {
        return ids.to_vec();
    }
    let narrow = |id: i64| u32::try_from(id).map_or(-1, u32::cast_signed);
    Ok(ids.to_vec()?.into_iter().map(narrow).collect())
}
