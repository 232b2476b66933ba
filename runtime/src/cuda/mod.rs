//! Owned handles over the CUDA driver API. No other module calls the driver.

mod card;
mod chain;
mod context;
mod driver;
mod function;
mod graph;
mod handle;
mod host_graphs;
mod memory;
mod stalls;
mod stream;
pub(crate) mod tensor_map;

use std::{ffi::CStr, mem};

pub(crate) use chain::Chain;
pub(crate) use context::{Context, Current};
use cudarc::driver::{DriverError, sys::CUresult};
pub use driver::Driver;
pub(crate) use function::Function;
pub(crate) use graph::GraphExec;
pub(crate) use handle::Loan;
use handle::{Handle, Owned};
pub(crate) use memory::{Allocation, Mapped, Rows, Transfer, Way};
pub(crate) use stream::Queue;

use crate::{Error, Result};

/// Turns the driver's status into an error that says what could not be done.
fn check(action: &str, status: CUresult) -> Result<()> {
    status.result().map_err(|error| failure(action, error))
}

/// The one value that a call writes.
///
/// # Safety
/// All zeros are a valid `T`.
unsafe fn ask<T>(action: &str, call: impl FnOnce(*mut T) -> CUresult) -> Result<T> {
    // SAFETY: by the caller's terms.
    let mut answer = unsafe { mem::zeroed() };
    check(action, call(&mut answer)).map(|()| answer)
}

#[cold]
fn failure(action: &str, error: DriverError) -> Error {
    let text = |text: Result<&CStr, _>| text.unwrap_or(c"unknown").to_string_lossy().into_owned();
    Error::device(format!(
        "CUDA could not {action}: {} ({})",
        text(error.error_string()),
        text(error.error_name())
    ))
}
