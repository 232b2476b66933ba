//! Where a layer runs and a tensor lives.

use std::fmt;

use nibble_moe_codegen::{Arch, Target};

use crate::{Error, Result, cuda::Context};

/// A GPU, or the CPU. Two are equal if they are the same hardware.
#[derive(Clone, derive_more::Debug)]
#[debug("{self}")]
pub struct Device(pub(crate) Option<&'static Context>);

impl Device {
    /// The GPU with this number. Its primary context is used, which PyTorch and the CUDA runtime
    /// share. Nothing starts CUDA before this call. It fails if there are no kernels for the GPU.
    pub fn cuda(ordinal: usize) -> Result<Self> {
        let context = Context::get(ordinal)?;
        context.target().map(|_| Self(Some(context)))
    }

    /// The CPU, which needs no driver and no NVRTC. It is a reference, not a fast path.
    pub fn cpu() -> Self {
        Self(None)
    }

    /// The same GPU, standing in for another architecture. Whatever is built on it takes that
    /// architecture's source, schedules and shared-memory limit, and this card's number of SMs.
    /// Tensors and streams of either device serve both.
    ///
    /// Its times can be too long, since a larger SM may hold two blocks and leave another SM idle.
    ///
    /// It fails on the CPU, and where the card lacks an instruction or the shared memory.
    pub fn like(&self, arch: Arch) -> Result<Self> {
        let refusal =
            || Error::usage(format!("the CPU runs no kernels, so only a GPU can be like {arch}"));
        Ok(Self(Some(self.0.ok_or_else(refusal)?.standing_in_for(arch)?)))
    }

    /// Whether this is a GPU.
    pub fn is_cuda(&self) -> bool {
        self.0.is_some()
    }

    /// Whose kernels a GPU gets, and within what limits.
    #[doc(hidden)]
    pub fn target(&self) -> Option<Target> {
        self.0?.target().ok()
    }

    /// The card's own, whichever architecture it stands in for.
    #[doc(hidden)]
    pub fn compute_capability(&self) -> Option<(u32, u32)> {
        Some(self.0?.card.compute_capability)
    }

    pub(crate) fn ordinal(&self) -> Option<usize> {
        self.0.map(|context| context.ordinal)
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        self.ordinal() == other.ordinal()
    }
}

impl Eq for Device {}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(context) = self.0 else { return f.write_str("cpu") };
        write!(f, "cuda:{} ({})", context.ordinal, context.name)?;
        context.like.map_or(Ok(()), |arch| write!(f, " like {arch}"))
    }
}
