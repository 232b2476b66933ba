//! What surrounds the routed experts in a model's MoE module.

use super::Definition;

/// `latent_up(experts(latent_down(x), router(x))) + gate · shared(x)`, where each part's result is
/// rounded to its output type. All parts have the experts' precision, and the experts have a
/// routing.
#[derive(Debug, Clone, PartialEq)]
pub struct Block {
    /// Whether `router.bias` is added to the logits.
    pub router_bias: bool,
    /// Experts that see every token.
    pub shared: Option<Shared>,
    /// Both latent projections, as one definition of kind `Linear`.
    pub latent: Option<Definition>,
}

/// A block's shared experts, which are one wide expert.
#[derive(Debug, Clone, PartialEq)]
pub struct Shared {
    /// Of kind `Dense`.
    pub expert: Definition,
    /// Whether its result is weighted by `sigmoid(x · shared_gate.weight)`.
    pub gated: bool,
}
