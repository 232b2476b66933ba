/// Why a declaration, its sizes or its tiling cannot be turned into kernels.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A size is missing, out of range, or does not suit the weight format.
    #[error("{0}")]
    Shape(String),
    /// A scale layout does not give each scale a place of its own.
    #[error("{0}")]
    Layout(String),
    /// A tile cannot be built or does not fit the architecture.
    #[error("{0}")]
    Tiling(String),
    /// There are no kernels for an architecture.
    #[error("{0}")]
    Arch(String),
}
