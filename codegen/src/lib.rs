//! What a layer computes, and the CUDA kernels that compute it. Pure: no GPU and no files.
//!
//! This crate is internal. Only what `nibble-moe` re-exports is kept stable.

mod arch;
mod dtype;
mod error;
mod shape;
pub mod spec;

pub use arch::{Arch, Target};
pub use dtype::DType;
pub use error::Error;
pub use shape::{Shape, ShapeBuilder};
pub use spec::{Spec, TensorSpec};
