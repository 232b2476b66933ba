//! What surrounds the routed experts in a model's MoE module, and the parts that it runs as.

use super::{
    Definition, Element, Format, GlobalScale, Layout, Matrix, Precision, Spec, Storage, TensorSpec,
    sizes::OUTPUT_GRANULE,
};
use crate::{Error, ErrorKind, Shape};

/// `latent_up(experts(latent_down(x), router(x))) + gate · shared(x)`, where each part's result is
/// rounded to its output type. All parts have the experts' precision, and the experts have a
/// routing.
#[derive(Debug, Clone, PartialEq)]
pub struct Block {
    /// Whether `router.bias` is added to the logits.
    pub router_bias: bool,
    /// Experts that see every token.
    pub shared: Option<Shared>,
    /// The projections down and up, of kind `Linear`.
    pub latent: Option<[Definition; 2]>,
}

/// A block's shared experts, which are one wide expert.
#[derive(Debug, Clone, PartialEq)]
pub struct Shared {
    /// Of kind `Dense`.
    pub expert: Definition,
    /// Whether its result is weighted by `sigmoid(x · shared_gate.weight)`.
    pub gated: bool,
}

impl Block {
    /// `[experts, hidden]`, in BF16, F16 or F32.
    pub const ROUTER_WEIGHT: &str = "router.weight";
    /// `[experts]`, in BF16, F16 or F32.
    pub const ROUTER_BIAS: &str = "router.bias";
    /// `[1, hidden]`, in BF16, F16 or F32.
    pub const SHARED_GATE_WEIGHT: &str = "shared_gate.weight";

    /// Whether the shared expert has a gate.
    pub fn is_gated(&self) -> bool {
        self.shared.as_ref().is_some_and(|shared| shared.gated)
    }
}

/// What a part does in its block. Parts run in this order.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    /// A linear of plain 16-bit weights with FP32 output. Its rows are the router's, then the
    /// shared gate's, then zeros. Its own tensors are derived from the host's, and are not those.
    Router,
    /// A linear from `hidden` to `latent`.
    LatentDown,
    /// The routed layer, whose `hidden` is the block's `latent` if there are projections.
    Experts,
    /// A linear from `latent` to `hidden`.
    LatentUp,
    /// A dense layer whose `intermediate` is the block's `shared`.
    Shared,
}

impl Role {
    /// What the names of the part's tensors start with, before a dot.
    pub fn prefix(self) -> &'static str {
        match self {
            Self::Router => "router",
            Self::LatentDown => "latent_down",
            Self::Experts => "experts",
            Self::LatentUp => "latent_up",
            Self::Shared => "shared",
        }
    }
}

/// A layer or a linear, alone or within a block.
#[derive(Debug, Clone, PartialEq)]
#[allow(missing_docs)]
pub struct Part {
    /// `None` if it is alone.
    pub role: Option<Role>,
    /// Not a block. Only the router, and the parts that write the block's output, may have FP32
    /// output.
    pub spec: Spec,
    pub shape: Shape,
}

impl Part {
    /// What the names of its tensors start with, dot included.
    pub fn prefix(&self) -> String {
        self.role.map_or(String::new(), |role| format!("{}.", role.prefix()))
    }

    /// Says which part an error of its own is about.
    pub fn blame(&self, error: Error) -> Error {
        let Some(role) = self.role else { return error };
        let sizes = match role {
            Role::Shared => ", whose `intermediate` is the shape's `shared`",
            Role::LatentUp => ", whose `hidden` is the shape's `latent`",
            _ => "",
        };
        let (prefix, kind) = (role.prefix(), error.kind());
        let sizes = match kind {
            ErrorKind::Shape => sizes,
            ErrorKind::Layout | ErrorKind::Tensor | ErrorKind::Tiling => "",
            _ => return error,
        };
        Error::new(kind, format!("in the block's `{prefix}`{sizes}: {error}"))
    }
}

impl Definition {
    /// A block's parts, in the order that they run. Anything else is its own only part.
    pub fn parts(&self, shape: &Shape) -> Result<Vec<Part>, Error> {
        let Some(block) = &self.block else {
            return Ok(vec![Part {
                role: None,
                spec: self.clone().into_spec(),
                shape: shape.clone(),
            }]);
        };
        let mut parts = Vec::new();
        let mut add = |role, definition: &Self, f32_output, shape| {
            let own = Self {
                f32_output,
                may_accumulate: matches!(role, Role::Router | Role::Shared),
                batch_invariant: self.batch_invariant,
                block: None,
                ..definition.clone()
            };
            parts.push(Part { role: Some(role), spec: own.into_spec(), shape });
        };
        let hidden = shape.hidden();
        let width = if block.latent.is_some() { shape.latent() } else { hidden };
        let rows = shape.experts() + usize::from(block.is_gated());
        let logits = Shape::linear(hidden, rows.next_multiple_of(OUTPUT_GRANULE))?;
        add(Role::Router, &self.router(block), true, logits);
        if let Some([down, _]) = &block.latent {
            add(Role::LatentDown, down, false, Shape::linear(hidden, width)?);
        }
        let experts = shape.to_builder().hidden(width).latent(width).shared(shape.intermediate());
        add(Role::Experts, self, self.f32_output && block.latent.is_none(), experts.build()?);
        if let Some([_, up]) = &block.latent {
            add(Role::LatentUp, up, self.f32_output, Shape::linear(width, hidden)?);
        }
        if let Some(Shared { expert, .. }) = &block.shared {
            add(Role::Shared, expert, self.f32_output, Shape::linear(hidden, shape.shared())?);
        }
        Ok(parts)
    }

    fn router(&self, block: &Block) -> Self {
        let element = match self.precision {
            Precision::Bf16 => Element::Bf16,
            Precision::F16 => Element::F16,
        };
        let format = Format { element, scale: None, global: Some(GlobalScale::Multiplier) };
        let matrix = Matrix { format, scales: Layout::linear(), storage: Storage::default() };
        let linear = Self::linear(&self.name, matrix, self.precision);
        Self { bias: block.router_bias, pdl: self.pdl, ..linear }
    }

    /// Applies a check to each of a block's parts.
    pub(super) fn check_parts(
        &self,
        shape: &Shape,
        check: fn(&Self, &Shape) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.parts(shape)?.iter().try_for_each(|part| {
            check(Self::of(&part.spec), &part.shape).map_err(|error| part.blame(error))
        })
    }

    pub(super) fn block_tensors(
        &self,
        block: &Block,
        shape: &Shape,
    ) -> Result<Vec<TensorSpec>, Error> {
        let float = |name, shape: &[usize]| TensorSpec::any_float(name, self.precision, shape);
        let mut tensors = vec![float(Block::ROUTER_WEIGHT, &[shape.experts(), shape.hidden()])];
        if block.router_bias {
            tensors.push(float(Block::ROUTER_BIAS, &[shape.experts()]));
        }
        for part in self.parts(shape)?.iter().filter(|part| part.role != Some(Role::Router)) {
            let own = Self::of(&part.spec).tensors(&part.shape);
            tensors.extend(own.into_iter().map(|tensor| tensor.under(&part.prefix())));
        }
        if block.is_gated() {
            tensors.push(float(Block::SHARED_GATE_WEIGHT, &[1, shape.hidden()]));
        }
        Ok(tensors)
    }
}
