use std::fmt;

/// Anything that can go wrong, from reading a declaration to launching its kernels. The message
/// names the thing at fault and the way out.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A declaration does not parse.
    #[error("{0}")]
    Declaration(String),
    /// A tensor is missing, unexpected, or of the wrong type, shape, layout or device.
    #[error("{0}")]
    Tensor(String),
    /// A checkpoint's file, setting or tensor is missing, damaged or at odds with another.
    #[error("{0}")]
    Checkpoint(String),
    /// A checkpoint may be sound, but its family or format cannot be run.
    #[error("{0}")]
    Unsupported(String),
    /// A layer or a stream is asked for something that it does not do.
    #[error("{0}")]
    Usage(String),
    /// There is no driver or no such GPU, memory ran out, or the driver reports a failure.
    #[error("{0}")]
    Device(String),
    /// NVRTC cannot be found, or rejects a kernel.
    #[error("{0}")]
    Compiler(String),
    /// A size is missing, out of range, or does not suit the weight format.
    #[error("{0}")]
    Shape(String),
    /// A scale layout does not give each scale a place of its own.
    #[error("{0}")]
    Layout(String),
    /// A tile cannot be built or does not fit the architecture.
    #[error("{0}")]
    Tiling(String),
    /// A tuning file cannot be read or written.
    #[error("{0}")]
    Tuning(String),
    /// A bundle cannot be made, read or written, or lacks kernels that cannot be compiled either.
    #[error("{0}")]
    Bundle(String),
    /// Dispatch and combine have stopped, because a rank is missing, has failed or disagrees.
    #[error("{0}")]
    Exchange(String),
    /// There are no kernels for an architecture.
    #[error("{0}")]
    Arch(String),
}

/// The same as `Display`, so that `unwrap` and `?` in `main` keep a message's lines.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
