//! Where a layer runs and a tensor lives.

use std::fmt;

use crate::{Result, Stream, cuda::Context};

/// A GPU, or the CPU.
#[derive(Clone)]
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

    /// Whether this is a GPU.
    pub fn is_cuda(&self) -> bool {
        self.0.is_some()
    }

    /// A new stream, which runs independently of every other.
    pub fn stream(&self) -> Result<Stream> {
        Stream::new(self)
    }

    fn ordinal(&self) -> Option<usize> {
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
        match self.0 {
            Some(context) => write!(f, "cuda:{} ({})", context.ordinal, context.name),
            None => f.write_str("cpu"),
        }
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
