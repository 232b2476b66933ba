//! Building a module from any spec, and calling it.

mod batches;
mod borrowed;
mod builder;
mod call;
mod check;
mod enqueue;
mod evaluate;
mod faces;
mod gpu;
pub mod hosted;
mod identity;
mod job;
mod pack;
mod prepared;
mod replace;
mod route;
mod router;
mod schedules;
mod tensors;

use std::{convert, sync::Arc};

use nibble_moe_codegen::{DType, Shape, Spec};

use crate::{Result, device::Device, tensor::Tensor, workspace::Workspace};

pub use builder::Builder;
pub use call::Call;

pub use faces::{Block, Layer, Linear};
pub use gpu::BuildTimes;
pub(crate) use identity::Identity;
pub(crate) use job::Job;
pub(crate) use prepared::EncodeScale;
use prepared::{Prepared, Stage};
pub use route::{Names, Route};
pub use tensors::under;

/// A layer, a linear or a block with its weights, ready to launch on one device. Threads may share
/// it, and its clones share its weights.
///
/// It serves a host that learns the kind at run time, and refuses an argument that its kind does not
/// take. [`Layer`], [`Linear`] and [`Block`] are the same with the kind in their type.
#[derive(Clone, Debug)]
pub struct Module(pub(crate) Arc<Prepared>);

impl Module {
    /// Starts one from a declaration of any kind and its sizes.
    pub fn builder(spec: Spec, shape: &Shape) -> Builder<Self> {
        Builder::new(spec, shape, None, convert::identity)
    }

    /// Describes a call on `x`, which is `[tokens, hidden]`. A layer's also needs a
    /// [route](Call::route). Nothing runs until it is launched.
    pub fn call<'a>(&'a self, x: &'a Tensor) -> Call<'a, Self> {
        Call::new(self, x, Route::NONE)
    }

    /// What it computes.
    pub fn spec(&self) -> &Spec {
        &self.0.spec
    }

    /// Its sizes.
    pub fn shape(&self) -> &Shape {
        &self.0.shape
    }

    /// Where it runs.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// The most tokens that one call may have.
    pub fn max_tokens(&self) -> usize {
        self.0.max_tokens
    }

    /// What did not apply of its tuning file, its bundle or the FP8 path, for people.
    ///
    /// Other warnings go only to `tracing`: an unknown GPU or NVRTC, an unusable cache, a doubtful
    /// tensor in a checkpoint, a kernel that spills, and a driver that cannot queue a call as a
    /// graph.
    pub fn warnings(&self) -> &[String] {
        &self.0.warnings
    }

    /// The size of a workspace that serves all its calls.
    pub fn workspace_bytes(&self) -> usize {
        self.workspace_bytes_for(self.max_tokens())
    }

    /// The size of a workspace that serves its calls of up to this many tokens.
    pub fn workspace_bytes_for(&self, tokens: usize) -> usize {
        self.0.workspace_bytes(tokens)
    }

    /// Allocates a workspace that serves all its calls.
    pub fn workspace(&self) -> Result<Workspace> {
        self.workspace_for(self.max_tokens())
    }

    /// Allocates one for calls of up to this many tokens.
    #[doc(hidden)]
    pub fn workspace_for(&self, tokens: usize) -> Result<Workspace> {
        Tensor::allocate(self.device(), DType::U8, &[self.workspace_bytes_for(tokens)])
            .map(Workspace)
    }
}
