//! The one statement of what a layer computes.

mod expr;
mod format;
mod layout;
mod routing;
mod tensors;
mod tiling;

use std::sync::Arc;

pub use expr::{BinaryOp, Comparison, Condition, Expr, Function, UnaryOp};
pub use format::{Element, Format, GlobalScale, ScaleType};
pub use layout::{IndexExpr, IndexOp, Layout};
pub use routing::{Groups, Routing, Score};
pub use tensors::{Projection, Source, TensorSpec};
pub use tiling::{Gemm, Knobs, Scheduler, Tile};

use crate::{Error, Shape};

/// A declared layer: its formats, layouts, epilogue, routing and tiling, but not its sizes.
#[derive(Debug, Clone, PartialEq)]
pub struct Spec(Arc<Definition>);

impl Spec {
    /// The name that the layer was declared with.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The tensors that a layer of this shape is built from.
    pub fn tensors(&self, shape: &Shape) -> Result<Vec<TensorSpec>, Error> {
        self.0.check_sizes(shape)?;
        Ok(self.0.tensors(shape))
    }
}

/// The contents of a [`Spec`], with every name resolved. The parser upholds the rules that the
/// fields state.
#[derive(Debug, Clone, PartialEq)]
pub struct Definition {
    /// A Rust identifier.
    pub name: String,
    /// How the gate and up matrices are stored.
    pub gate_up: Matrix,
    /// How the down matrix is stored.
    pub down: Matrix,
    /// `Separate` unless the epilogue is gated.
    pub order: GateUpOrder,
    /// Whether each matrix has a bias per row.
    pub bias: bool,
    /// What lies between the two matrices.
    pub epilogue: Epilogue,
    /// How logits become ids and weights; without it the host brings them.
    pub routing: Option<Routing>,
    /// Tiles that do not overlap.
    pub tiling: Vec<Tile>,
}

impl Definition {
    /// Looks inside a spec. Not a method of `Spec`, which would make the fields public API.
    pub fn of(spec: &Spec) -> &Self {
        &spec.0
    }

    /// Seals a definition.
    pub fn into_spec(self) -> Spec {
        Spec(Arc::new(self))
    }

    /// The storage of the matrix that a GEMM reads.
    pub fn matrix(&self, gemm: Gemm) -> &Matrix {
        match gemm {
            Gemm::GateUp => &self.gate_up,
            Gemm::Down => &self.down,
        }
    }

    /// Checks that the sizes hold whole scale blocks and suit the router.
    pub fn check_sizes(&self, shape: &Shape) -> Result<(), Error> {
        for (name, size, block) in [
            ("hidden", shape.hidden(), self.gate_up.format.block),
            ("intermediate", shape.intermediate(), self.down.format.block),
        ] {
            if size % block != 0 {
                return Err(Error::Shape(format!(
                    "`{name}` is {size}, but `{}` has one scale per {block} weights; \
                     use a multiple of {block}",
                    self.name
                )));
            }
        }
        self.routing.as_ref().map_or(Ok(()), |routing| routing.check_sizes(shape))
    }

    /// [`Self::check_sizes`], and that the layouts hold at these sizes, which visits every scale.
    pub fn check(&self, shape: &Shape) -> Result<(), Error> {
        self.check_sizes(shape)?;
        [Projection::Up, Projection::Down].into_iter().try_for_each(|projection| {
            let source = self.source(projection, shape);
            let matrix = self.matrix(projection.gemm());
            matrix.scales.check(source.tensor_rows, source.columns / matrix.format.block)
        })
    }
}

/// How one matrix is stored by the host.
#[derive(Debug, Clone, PartialEq)]
pub struct Matrix {
    /// Its elements and scales.
    pub format: Format,
    /// Where each scale lies.
    pub scales: Layout,
}

/// How the rows of the gate and up matrices are arranged.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum GateUpOrder {
    /// Two tensors.
    Separate,
    /// All gate rows, then all up rows.
    GateFirst,
    /// All up rows, then all gate rows.
    UpFirst,
    /// Gate 0, up 0, gate 1, up 1, …
    InterleavedGateFirst,
    /// Up 0, gate 0, up 1, gate 1, …
    InterleavedUpFirst,
}

/// The activation between the two matrices.
#[derive(Debug, Clone, PartialEq)]
pub struct Epilogue {
    /// Whether there is a gate matrix.
    pub gated: bool,
    /// The names of the `PerExpert` parameters. Constant ones are already in the function.
    pub per_expert: Vec<String>,
    /// Its inputs are the gate (if gated), the up value, then the per-expert parameters.
    pub function: Function,
}
