//! A module that has no weights. Each call brings the host's tensors, which are read where they lie,
//! so no write to them can be missed.

use std::sync::Arc;

use nibble_moe_codegen::{DType, TensorSpec};
use nibble_moe_reference::evaluate::CpuLayer;

use super::{Job, Module, Stage};
use crate::{
    Error, Result,
    tensor::{Tensor, lend_to_host},
};

/// Kernels copy codes and scales in pieces of this many bytes.
const MATRIX_ALIGNMENT: usize = 16;

impl Module {
    /// The tensors that each call must bring, in order. Not public API.
    #[doc(hidden)]
    pub fn borrowed(&self) -> &[TensorSpec] {
        &self.0.borrowed
    }
}

impl Job {
    /// Those tensors, with their names.
    pub(super) fn borrowed(&self) -> impl Iterator<Item = (&str, &Tensor)> {
        self.layer.borrowed.iter().map(TensorSpec::name).zip(&self.options.borrowed)
    }

    pub(super) fn check_borrowed(&self) -> Result<()> {
        let (needed, given) = (&self.layer.borrowed, &self.options.borrowed);
        if needed.len() != given.len() {
            return Err(Error::usage(format!(
                "`{}` borrows {} tensors from each call, but got {}",
                self.layer.spec.name(),
                needed.len(),
                given.len()
            )));
        }
        needed.iter().zip(given).try_for_each(|(need, tensor)| check(need, tensor))
    }

    /// It reads the call's tensors, and so must not outlive the call.
    pub(super) fn on_borrowed(&self, stage: &Stage) -> Result<Arc<CpuLayer>> {
        let lent = self.borrowed().map(|(name, tensor)| Ok((name.into(), lend_to_host(tensor)?)));
        CpuLayer::new(&stage.definition, &stage.shape, &lent.collect::<Result<_>>()?).map(Arc::new)
    }
}

fn check(need: &TensorSpec, tensor: &Tensor) -> Result<()> {
    let (name, dtype) = (need.name(), tensor.dtype());
    let alignment = if need.shape().len() > 1 { MATRIX_ALIGNMENT } else { dtype.size() };
    // The kernels widen a selection bias from BF16, but not from F16.
    let problem = if !need.accepts(dtype, tensor.shape()) || dtype == DType::F16 {
        format!("is {}, but must be {} {:?}", tensor.describe(), need.dtype(), need.shape())
    } else if !tensor.extent().is_dense() {
        "has gaps between its rows; pass a contiguous copy".into()
    } else if !tensor.is_aligned(alignment as u64) {
        format!("does not start at a multiple of {alignment} bytes; pass a fresh copy")
    } else {
        return Ok(());
    };
    Err(Error::tensor(format!("`{name}` {problem}")))
}
