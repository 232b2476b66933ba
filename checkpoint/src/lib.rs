//! A Hugging Face model folder as a `Spec`, a `Shape` and views of its mapped tensors.
//!
//! Each module uses only those before it:
//!
//! - `options`: what a caller asks for.
//! - `files`: a folder's JSON and tensors, as they are stored.
//! - `matrix`: one matrix in any packing, and its values.
//! - `exporters`: how each tool stores a matrix.
//! - `model`: an open folder, its family and where its blocks are.
//! - `survey`: a block's tensors, from headers alone.
//! - `read`: its declaration, and one rank's part of its tensors.
//! - `export`: a new folder, with the routed experts in another format.
//!
//! This crate is internal. Only what `nibble-moe` re-exports is kept stable.
#![allow(missing_docs, reason = "`nibble-moe` re-exports none of it")]

mod export;
mod exporters;
mod files;
mod matrix;
mod model;
mod options;
mod read;
mod survey;

pub use export::{Event, Exported, Watcher};
pub use files::{Stored, TensorFile, locate, narrow, widen};
pub use model::Checkpoint;
pub use options::{Host, Options, Progress, Quantize, Rank, Scope, Shard};
pub use read::{Description, Loaded, TensorView};
pub use safetensors::Dtype as StoredType;

use nibble_moe_spec::Error;

type Result<T, E = Error> = std::result::Result<T, E>;
