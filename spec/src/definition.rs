//! The one statement of what a layer computes, and what can be asked of any kind of it.

use std::{collections::BTreeMap, ops::Range};

use crate::{
    ApplyWeights, Block, BlockFormat, DType, Epilogue, Experts, GateUpOrder, Gemm, Linear, Matrix,
    Mlp, Norm, Options, Pdl, Precision, Quantization, Routing, Shape, Tile,
};

/// A declared layer, linear or block, or a block's part, with every name resolved. The parser
/// upholds the rules that the fields state. Asked about matrices, a block answers for its routed
/// experts.
#[derive(Debug, Clone, PartialEq)]
pub struct Definition {
    pub body: Body,
    /// The type after `as`.
    pub precision: Precision,
    /// Whether the output, and each expert's result on the way to it, is FP32.
    pub f32_output: bool,
    pub options: Options,
}

/// What a definition computes. `Dense` and `Norm` occur only as a block's parts, where `scale`
/// multiplies their result as the gate does.
#[derive(Debug, Clone, PartialEq)]
#[allow(clippy::large_enum_variant, reason = "definitions are few, and shared")]
pub enum Body {
    /// Many experts, of which each token has k.
    Routed {
        experts: Experts,
        /// The ids whose result is their input, as a block gives them. None of them is local.
        identity_ids: Range<usize>,
    },
    /// One expert that sees every token. Its tensors have no expert axis.
    Dense { mlp: Mlp, scale: f32 },
    /// One matrix, from `hidden` values to `intermediate`. Its tensors have no expert axis.
    Linear(Linear),
    /// A norm of rows of `hidden` values, which gives `intermediate` values.
    Norm { norm: Norm, scale: f32 },
    /// Routed experts, and what surrounds them.
    Block(Box<Block>),
}

impl From<Experts> for Body {
    fn from(experts: Experts) -> Self {
        Self::Routed { experts, identity_ids: 0..0 }
    }
}

/// A [`Body`] without its contents. A block is `Routed`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Routed,
    Dense,
    Linear,
    Norm,
}

impl Definition {
    /// Looks inside the handle that users hold.
    pub fn of(spec: &impl AsRef<Self>) -> &Self {
        spec.as_ref()
    }

    pub fn kind(&self) -> Kind {
        match self.body {
            Body::Routed { .. } | Body::Block(_) => Kind::Routed,
            Body::Dense { .. } => Kind::Dense,
            Body::Linear(_) => Kind::Linear,
            Body::Norm { .. } => Kind::Norm,
        }
    }

    /// What it was declared as.
    pub fn keyword(&self) -> &'static str {
        match self.body {
            Body::Routed { .. } | Body::Dense { .. } => "layer",
            Body::Linear(_) => "linear",
            Body::Norm { .. } => "norm",
            Body::Block(_) => "block",
        }
    }

    pub fn block(&self) -> Option<&Block> {
        if let Body::Block(block) = &self.body { Some(block) } else { None }
    }

    pub fn block_mut(&mut self) -> Option<&mut Block> {
        if let Body::Block(block) = &mut self.body { Some(block) } else { None }
    }

    /// Its routed experts, alone or in a block.
    pub fn experts(&self) -> Option<&Experts> {
        match &self.body {
            Body::Routed { experts, .. } => Some(experts),
            _ => self.block().map(|block| &block.experts),
        }
    }

    pub(crate) fn experts_mut(&mut self) -> Option<&mut Experts> {
        match &mut self.body {
            Body::Routed { experts, .. } => Some(experts),
            Body::Block(block) => Some(&mut block.experts),
            _ => None,
        }
    }

    /// What each routed expert computes, or the dense one.
    pub fn mlp(&self) -> Option<&Mlp> {
        match &self.body {
            Body::Dense { mlp, .. } => Some(mlp),
            _ => self.experts().map(|experts| &experts.mlp),
        }
    }

    pub(crate) fn mlp_mut(&mut self) -> Option<&mut Mlp> {
        match self.body {
            Body::Dense { ref mut mlp, .. } => Some(mlp),
            _ => self.experts_mut().map(|experts| &mut experts.mlp),
        }
    }

    pub fn is_routed(&self) -> bool {
        self.experts().is_some()
    }

    /// The products that it computes, in order.
    pub fn gemms(&self) -> &'static [Gemm] {
        match self.body {
            Body::Norm { .. } => &[],
            Body::Linear(_) => &[Gemm::GateUp],
            _ => &[Gemm::GateUp, Gemm::Down],
        }
    }

    /// The storage of the matrix that one of its [`Self::gemms`] reads.
    pub fn matrix(&self, gemm: Gemm) -> &Matrix {
        match &self.body {
            Body::Linear(linear) => &linear.matrix,
            _ => self.mlp().expect("a norm has no GEMM").matrix(gemm),
        }
    }

    pub fn has_bias(&self) -> bool {
        match &self.body {
            Body::Linear(linear) => linear.bias,
            _ => self.mlp().is_some_and(|mlp| mlp.bias),
        }
    }

    /// What follows the first product: in a linear, the identity.
    pub fn epilogue(&self) -> &Epilogue {
        self.mlp().map_or(Epilogue::identity(), |mlp| &mlp.epilogue)
    }

    pub fn order(&self) -> GateUpOrder {
        self.mlp().map_or(GateUpOrder::Separate, |mlp| mlp.order)
    }

    pub fn routing(&self) -> Option<&Routing> {
        self.experts()?.routing.as_ref()
    }

    /// Whether a slot's routing weight multiplies the expert's input, and not its result.
    pub fn weights_its_input(&self) -> bool {
        self.routing().is_some_and(|routing| routing.apply_weights == ApplyWeights::Input)
    }

    pub fn activations(&self) -> Option<Quantization> {
        match &self.body {
            Body::Linear(linear) => linear.activations,
            _ => self.mlp()?.activations,
        }
    }

    pub fn dispatch(&self) -> Option<BlockFormat> {
        self.experts()?.dispatch
    }

    /// The norm that it is, or that of each routed expert's result.
    pub fn norm(&self) -> Option<Norm> {
        match self.body {
            Body::Norm { norm, .. } => Some(norm),
            _ => self.experts()?.result_norm,
        }
    }

    pub fn scale(&self) -> f32 {
        match self.body {
            Body::Dense { scale, .. } | Body::Norm { scale, .. } => scale,
            _ => 1.0,
        }
    }

    pub fn identity_ids(&self) -> Range<usize> {
        match &self.body {
            Body::Routed { identity_ids, .. } => identity_ids.clone(),
            _ => 0..0,
        }
    }

    pub fn output_dtype(&self) -> DType {
        if self.f32_output { DType::F32 } else { self.precision.dtype() }
    }

    /// The width of its output at this shape. That of its input is always `hidden`.
    pub fn output_width(&self, shape: &Shape) -> usize {
        if self.mlp().is_some() { shape.hidden() } else { shape.intermediate() }
    }

    /// The number of a token's logits at this shape.
    pub fn logit_count(&self, shape: &Shape) -> usize {
        self.block().map_or(shape.experts(), |block| block.choices(shape))
    }

    pub fn with_order(mut self, order: GateUpOrder) -> Self {
        if let Some(mlp) = self.mlp_mut() {
            mlp.order = order;
        }
        self
    }

    pub fn with_matrices(mut self, change: impl Fn(&Matrix) -> Matrix) -> Self {
        if let Body::Linear(linear) = &mut self.body {
            linear.matrix = change(&linear.matrix);
        } else if let Some(mlp) = self.mlp_mut() {
            (mlp.gate_up, mlp.down) = (change(&mlp.gate_up), change(&mlp.down));
        }
        self
    }

    /// A layer as a block with just a router. Anything else stays as it is.
    pub fn into_block(self) -> Self {
        let Body::Routed { experts, .. } = self.body else { return self };
        let block = Block {
            experts,
            router_bias: false,
            shared: None,
            latent: None,
            norms: BTreeMap::new(),
            identity_experts: 0,
            zero_experts: 0,
        };
        Self { body: Body::Block(Box::new(block)), ..self }
    }

    /// A block's routed experts alone. Anything else stays as it is.
    pub fn without_block(self) -> Self {
        let Body::Block(block) = self.body else { return self };
        Self { body: block.experts.into(), ..self }
    }

    pub fn name(&self) -> &str {
        &self.options.name
    }

    pub fn tiling(&self) -> &[Tile] {
        &self.options.tiling
    }

    pub fn pdl(&self) -> Pdl {
        self.options.pdl
    }

    pub fn is_batch_invariant(&self) -> bool {
        self.options.batch_invariant
    }

    pub fn borrows_weights(&self) -> bool {
        self.options.borrows_weights
    }

    /// Whether a given route is one tensor of I32 words, as the hosts that lend their weights have
    /// it. It stands for the ids, which are the high halves, and for the BF16 weights in the low.
    pub fn packs_route(&self) -> bool {
        self.borrows_weights() && self.routing().is_none()
    }

    pub fn with_tiling(mut self, tiling: Vec<Tile>) -> Self {
        self.options.tiling = tiling;
        self
    }
}

impl AsRef<Self> for Definition {
    fn as_ref(&self) -> &Self {
        self
    }
}
