//! A variant that the compiler has never seen. `docs/tutorial.md` walks through it.

pub mod layers;
mod parts;

use nibble_moe::{Result, Shape};

/// Sizes are not declared: they arrive with the weights.
pub fn shape() -> Result<Shape> {
    Shape::builder().hidden(384).intermediate(192).experts(12).top_k(3).build()
}
