//! The handle on a definition that users hold. It lives here so that [`Spec::emit`] can be its method.

use std::{fmt, sync::Arc};

use crate::spec::{
    Activations, BlockFormat, DType, Definition, Error, Kind, Options, Shape, TensorSpec,
};

/// A declared layer: its formats, layouts, epilogue, routing and tiling, but not its sizes.
#[derive(Debug, Clone, PartialEq)]
pub struct Spec(Arc<Definition>);

impl Spec {
    /// The name that the layer was declared with.
    pub fn name(&self) -> &str {
        self.0.name()
    }

    /// Whether it was declared as a `block`.
    pub fn is_block(&self) -> bool {
        self.0.block().is_some()
    }

    /// Whether it was declared as a `linear`.
    pub fn is_linear(&self) -> bool {
        self.0.kind() == Kind::Linear
    }

    /// The type of its input: that after `as`.
    pub fn input_dtype(&self) -> DType {
        self.0.precision.dtype()
    }

    /// The type of its output.
    pub fn output_dtype(&self) -> DType {
        self.0.output_dtype()
    }

    /// The width of its output at this shape. That of its input is always `hidden`.
    pub fn output_width(&self, shape: &Shape) -> usize {
        self.0.output_width(shape)
    }

    /// The number of a token's logits at this shape: one for each expert, and in a block one for
    /// each of its identity and zero experts too.
    pub fn logit_count(&self, shape: &Shape) -> usize {
        self.0.logit_count(shape)
    }

    /// Whether a token's result has the same bits in every batch.
    pub fn is_batch_invariant(&self) -> bool {
        self.0.is_batch_invariant()
    }

    /// The same, as if it declared `batch_invariant: true`. Small batches are then slower.
    #[must_use]
    pub fn with_batch_invariance(&self) -> Self {
        self.with_options(|options| options.batch_invariant = true)
    }

    /// The same, where every call must or need not bring its ids. Not public API.
    #[doc(hidden)]
    #[must_use]
    pub fn needing_ids(&self, needs_ids: bool) -> Self {
        self.with_options(|options| options.needs_ids = needs_ids)
    }

    fn with_options(&self, change: impl FnOnce(&mut Options)) -> Self {
        let mut definition = Definition::clone(&self.0);
        change(&mut definition.options);
        definition.into()
    }

    /// The tensors that it is built from at this shape.
    pub fn tensors(&self, shape: &Shape) -> Result<Vec<TensorSpec>, Error> {
        self.0.tensors(shape)
    }

    /// What its routed experts' activations are.
    pub fn activations(&self) -> Activations {
        self.0.activation_mode()
    }

    /// The format in which it takes input that is already quantized: that of its `dispatch`, or else
    /// of its activations, unless their input scales are per expert. A block takes none.
    pub fn quantized_input(&self) -> Option<BlockFormat> {
        self.0.quantized_input().filter(|_| !self.is_block())
    }

    /// The same with these activations, unless it declares ones of that kind. A `dispatch` that is
    /// declared in the activations' format changes with them. NVFP4's input scales are per layer.
    /// A linear or a shared expert takes only 16 bits, or FP8 beside FP8 weights.
    pub fn with_activations(&self, activations: Activations) -> Result<Self, Error> {
        Ok(self.0.with_activations(activations, |_| false).into())
    }
}

/// A declaration that stands alone, with every name resolved, and parses back to an equal spec. Its
/// wording may change in any release.
impl fmt::Display for Spec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[doc(hidden)]
impl From<Definition> for Spec {
    fn from(definition: Definition) -> Self {
        Self(Arc::new(definition))
    }
}

#[doc(hidden)]
impl AsRef<Definition> for Spec {
    fn as_ref(&self) -> &Definition {
        &self.0
    }
}
