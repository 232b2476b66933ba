//! The generated kernels, compiled for the host and run on a model of a GPU.
//!
//! It needs a C++20 compiler, `CXX`. Only CUDA's builtins and the PTX wrappers are replaced.
//! Buffers end at an unmapped page and start as NaN, and until a thread waits for the previous
//! kernel it loads what was there before that kernel.
//!
//! The orders are a sample. Blocks run one after another, a warp's lanes take their turns together,
//! and any thread's proxy fence counts for its block, so a missing `__syncwarp` or fence can go
//! unnoticed. Registers, caches and speed are not modelled, and the twins' arithmetic is more
//! accurate than a GPU's.

mod activations;
mod blocks;
mod borrowed;
mod calls;
mod compile;
mod dispatch;
#[path = "../../../support/draws.rs"]
mod draws;
mod formats;
mod headers;
mod isolation;
mod layer;
mod layers;
mod memory;
mod mistakes;
mod names;
#[path = "../../../support/patterns.rs"]
mod patterns;
mod programs;
mod random;
mod rotations;
mod together;
#[path = "../../../support/values.rs"]
mod values;
mod w4a8;
mod w8a8;

use nibble_moe_codegen::{Arch, Shape, ShapeBuilder, Spec};

/// The orders of warps, blocks and completions that each call is run in.
const SEEDS: [u64; 3] = [1, 2, 3];

/// One architecture for each main loop.
const MAIN_LOOPS: [Arch; 2] = [Arch::Sm90a, Arch::Sm120];

/// The layer with these fields.
fn spec(fields: &str) -> Spec {
    declared(&format!("pub layer Tested {{ {fields} }}"))
}

fn declared(text: &str) -> Spec {
    let declared = nibble_moe_dsl::parse(text);
    declared.unwrap_or_else(|error| panic!("{error}")).layers()[0].clone()
}

/// From H, I, E and k.
fn sizes([hidden, intermediate, experts, top_k]: [usize; 4]) -> ShapeBuilder {
    Shape::builder().hidden(hidden).intermediate(intermediate).experts(experts).top_k(top_k)
}
