//! What a definition means, worked out on the CPU: its results, the bound on a kernel's error, and
//! its weights in any format and arrangement. It is the oracle that kernels are compared with, so
//! it cannot see the code that packs or emits.
//!
//! This crate is internal. Only what `nibble-moe` re-exports is kept stable.
#![allow(missing_docs)]

pub mod arrange;
pub mod block_format;
pub mod bound;
pub mod decode;
pub mod evaluate;
pub mod host;
mod loops;
pub mod places;
pub mod quantize;
mod rotation;
pub mod threads;

use nibble_moe_spec::Error;

type Result<T, E = Error> = std::result::Result<T, E>;
