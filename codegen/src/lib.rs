//! What a layer computes, and the CUDA kernels that compute it. Pure: no GPU and no files.
//!
//! This crate is internal. Only what `nibble-moe` re-exports is kept stable.

mod arch;
mod call;
mod cast;
mod dtype;
mod emit;
mod emitted;
mod error;
mod kernel;
mod order;
mod packing;
mod plan;
mod problem;
mod schedule;
mod shape;
pub mod spec;

pub use arch::{Arch, Target};
pub use call::{CallAddresses, RouteAddresses};
pub use dtype::DType;
pub use emitted::{Emitted, kernels_of};
pub use error::Error;
pub use kernel::{Arguments, HEADERS, Header, Kernel, Launch};
pub use packing::Packing;
pub use plan::{MAX_TOKENS, Plan};
pub use shape::{Shape, ShapeBuilder};
pub use spec::{Spec, TensorSpec};

thread_local! { #[doc(hidden)] pub static X: std::cell::RefCell<Vec<(String, u32)>> = Default::default(); }
pub(crate) fn x(name: &str) -> u32 {
    X.with_borrow(|x| x.iter().find(|f| f.0 == name).map_or(0, |f| f.1))
}
pub(crate) fn x_defines() -> String {
    X.with_borrow(|x| x.iter().map(|(k, v)| format!("#define X_{k} {v}\n")).collect())
}
