//! What is computed: definitions, shapes, formats and the tensors that they expect.
//!
//! This crate is internal. Only what `nibble-moe` re-exports is kept stable.
#![allow(missing_docs, reason = "it is turned on again for what `nibble-moe` re-exports")]

#[warn(missing_docs)]
mod activations;
mod adder;
#[warn(missing_docs)]
mod arch;
mod block;
mod definition;
#[warn(missing_docs)]
mod dtype;
mod element;
#[warn(missing_docs)]
mod error;
mod experts;
mod expr;
mod float;
mod format;
mod fp8_weights;
mod layout;
mod norm;
mod options;
mod parts;
mod print;
mod quantization;
mod quantized;
mod routing;
#[warn(missing_docs)]
mod shape;
mod sizes;
mod storage;
mod tensors;
mod tiling;
mod wiring;
mod words;

pub use activations::{Activations, BlockFormat, ScaleLayout};
pub use adder::Adder;
pub use arch::Arch;
pub use block::{Block, Role, Shared};
pub use definition::{Body, Definition, Kind};
pub use dtype::DType;
pub use element::{Element, Table};
pub use error::{Error, ErrorKind};
pub use experts::{Epilogue, Experts, GateUpOrder, Linear, Matrix, Mlp};
pub use expr::{BinaryOp, Binding, Comparison, Condition, Expr, Function, UnaryOp};
pub use float::{FloatType, Precision, ScaleType};
pub use format::{BlockScale, Format, GlobalScale, Span};
pub use fp8_weights::Fp8Weights;
pub use layout::{IndexExpr, IndexOp, Layout};
pub use norm::{Norm, NormScale, NormWeight};
pub use options::{Options, Pdl, Trigger};
pub use parts::Part;
pub use print::{Batch, Fields};
pub use quantization::{ActivationFormat, Fp8Span, Quantization};
pub use routing::{ApplyWeights, Groups, Normalize, RankBy, Routing, Score};
pub use shape::{MAX_EXPERTS, Shape, ShapeBuilder};
pub use sizes::COLUMN_GRANULE;
pub use storage::Storage;
pub use tensors::{Projection, Source, TensorSpec};
pub use tiling::{Gemm, Knobs, Scheduler, Tile};
pub use wiring::{Buffer, Wiring};
