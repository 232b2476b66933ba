//! What surrounds the routed experts in a model's MoE module.

use std::collections::BTreeMap;

use crate::{Experts, Linear, Mlp, Norm, Shape, shape::MAX_EXPERTS, words};

/// `latent_up(experts(latent_down(x), router(x))) + gate · shared(x)`, with norms between them, where
/// each part's result is rounded to its output type. All parts have one precision.
#[derive(Debug, Clone, PartialEq)]
pub struct Block {
    /// They have a routing.
    pub experts: Experts,
    /// Whether `router.bias` is added to the logits.
    pub router_bias: bool,
    /// Experts that see every token.
    pub shared: Option<Shared>,
    /// The projections down and up. Both have a bias, or neither.
    pub latent: Option<[Linear; 2]>,
    /// By their roles. `SharedNorm` counts only with a shared expert, and `RouterNorm` rules out
    /// its gate.
    pub norms: BTreeMap<Role, Norm>,
    /// Experts whose result is their input. Their ids follow those of the shape's experts, and the
    /// rank that holds expert 0 adds them.
    pub identity_experts: usize,
    /// Experts whose result is zero. Their ids come last.
    pub zero_experts: usize,
}

/// A block's shared experts, which are one wide expert.
#[derive(Debug, Clone, PartialEq)]
pub struct Shared {
    pub mlp: Mlp,
    /// A factor of its result, after its norm.
    pub scale: f32,
    /// Whether its result is weighted by `sigmoid(x · shared_gate.weight)`.
    pub gated: bool,
}

impl Block {
    pub const MAX_CHOICES: usize = MAX_EXPERTS;
    /// `[choices, hidden]`, in BF16, F16 or F32.
    pub const ROUTER_WEIGHT: &str = "router.weight";
    /// `[choices]`, in BF16, F16 or F32.
    pub const ROUTER_BIAS: &str = "router.bias";
    /// `[1, hidden]`, in BF16, F16 or F32.
    pub const SHARED_GATE_WEIGHT: &str = "shared_gate.weight";

    pub fn is_gated(&self) -> bool {
        self.shared.as_ref().is_some_and(|shared| shared.gated)
    }

    /// How many experts the router chooses from, with weights or without.
    pub fn choices(&self, shape: &Shape) -> usize {
        shape.experts() + self.identity_experts + self.zero_experts
    }
}

words! {
    /// What a part does in its block. Parts run in this order.
    #[derive(PartialOrd, Ord)]
    pub enum Role {
        /// A norm of the input that only the router sees.
        RouterNorm = "router_norm",
        /// A linear of plain 16-bit weights with FP32 output. Its rows are the router's, then the
        /// shared gate's, then zeros. Its own tensors are derived from the host's, and are not those.
        Router = "router",
        /// A linear from `hidden` to `latent`.
        LatentDown = "latent_down",
        /// A norm of the routed experts' input.
        PreExpertsNorm = "pre_experts_norm",
        /// The routed layer, whose `hidden` is the block's `latent` if there are projections, and whose
        /// `experts` are all of the router's choices.
        Experts = "experts",
        /// A norm of the routed experts' sum.
        PostExpertsNorm = "post_experts_norm",
        /// A linear from `latent` to `hidden`.
        LatentUp = "latent_up",
        /// A dense layer whose `intermediate` is the block's `shared`.
        Shared = "shared",
        /// A norm of the shared expert's result, which then takes its gate and its scale.
        SharedNorm = "shared_norm",
        /// A norm of the whole sum.
        OutputNorm = "output_norm",
    }
}

impl Role {
    pub const ALL: [Self; 10] = Self::VARIANTS;

    /// Whether it is a norm's. A declaration's field for that is its [`Self::prefix`].
    pub fn is_norm(self) -> bool {
        self.prefix().ends_with("_norm")
    }

    /// What the names of the part's tensors start with, before a dot.
    pub fn prefix(self) -> &'static str {
        self.word()
    }
}
