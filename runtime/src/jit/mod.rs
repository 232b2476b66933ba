//! From generated source to loaded kernels: NVRTC, the disk cache and the modules in memory.

mod compiler;
mod nvrtc;
mod search;

pub use compiler::{Compiled, Compiler};
pub use search::add_site_packages;
