//! How a token's logits become expert ids and weights.

use super::Function;
use crate::{Error, Shape};

/// Experts are ranked by score plus selection bias, in FP32. NaN ranks as −∞, and the lower id
/// wins a tie. A softmax with no bias and no groups ranks by the logits, which cannot underflow
/// into ties. Slots are filled best rank first.
#[derive(Debug, Clone, PartialEq)]
pub struct Routing {
    /// An expert's score, which is also its weight before normalising.
    pub score: Score,
    /// Whether `routing.bias` is added for ranking. It never enters the weights.
    pub selection_bias: bool,
    /// Restricts the choice to the best groups of experts.
    pub groups: Option<Groups>,
    /// Whether the chosen scores are divided by their sum plus 1e-20.
    pub normalize: bool,
    /// The last factor of every weight.
    pub scale: f32,
    /// What the weights multiply, also where the host brings them.
    pub apply_weights: ApplyWeights,
}

/// What a slot's weight multiplies.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ApplyWeights {
    /// The expert's result, bias included.
    Output,
    /// The expert's input. It is applied to the first product's FP32 sums, ahead of the bias.
    Input,
}

/// The score of an expert.
#[derive(Debug, Clone, PartialEq)]
pub enum Score {
    /// The softmax over all experts.
    Softmax,
    /// A function of the expert's own logit.
    Function(Function),
}

/// Runs of consecutive experts. All three numbers are at least 1.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Groups {
    /// How many groups there are, at most [`Groups::MAX_COUNT`].
    pub count: usize,
    /// How many are kept, at most `count`. The lower group wins a tie.
    pub keep: usize,
    /// A group ranks by the sum of this many of its best experts, added best first.
    pub best: usize,
}

impl Groups {
    /// A warp ranks the groups, one to a lane.
    pub const MAX_COUNT: usize = 32;

    /// What keeps them from serving a shape, and the way out in a declaration.
    pub fn misfit(self, shape: &Shape) -> Option<(String, &'static str)> {
        let (Self { count, keep, best }, experts, top_k) = (self, shape.experts(), shape.top_k());
        let size = experts / count;
        if experts % count != 0 {
            Some((
                format!("{experts} experts do not divide into {count} equal groups"),
                "change `count`",
            ))
        } else if best > size {
            Some((format!("`best` is {best}, but a group has only {size} experts"), "lower `best`"))
        } else if keep * size < top_k {
            Some((
                format!("keeping {keep} of the groups of {size} experts cannot fill top-{top_k}"),
                "raise `keep`",
            ))
        } else {
            None
        }
    }
}

impl Routing {
    pub(super) fn check_sizes(&self, shape: &Shape) -> Result<(), Error> {
        let Some((problem, way_out)) = self.groups.and_then(|groups| groups.misfit(shape)) else {
            return Ok(());
        };
        Err(Error::shape(format!(
            "the routing's groups do not suit this shape: {problem}; {way_out}"
        )))
    }
}
