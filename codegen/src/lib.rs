//! What a layer computes, and the CUDA kernels that compute it. Pure: no GPU and no files.
//!
//! This crate is internal. Only what `nibble-moe` re-exports is kept stable.

mod arch;
mod call;
mod cast;
mod chain;
mod dtype;
mod emit;
mod emitted;
mod error;
pub mod exchange;
mod kernel;
mod order;
mod packing;
mod plan;
mod problem;
mod quantizer;
mod schedule;
mod shape;
pub mod spec;

pub use arch::{Arch, Facts, Target};
pub use call::{CallAddresses, RouteAddresses, ScaleAddresses};
pub use dtype::DType;
pub use emit::probe::Probes;
pub use emitted::{Emitted, kernel_paths, kernels_of};
pub use error::{Error, ErrorKind};
pub use kernel::{Arguments, HEADERS, Header, Kernel, Launch, Task};
pub use order::Gate;
pub use packing::Packing;
pub use plan::{BandReport, MAX_TOKENS, Plan};
pub use quantizer::QuantizerCall;
pub use schedule::candidates::{candidates, check_tiles, same_kernels};
pub use shape::{Shape, ShapeBuilder};
pub use spec::{Activations, BlockFormat, ScaleLayout, Spec, TensorSpec};
