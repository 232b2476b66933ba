//! Declare a quantized Mixture-of-Experts layer and run it on generated CUDA kernels.

pub use nibble_moe_codegen::{Arch, DType, Shape, ShapeBuilder, Spec, TensorSpec};
