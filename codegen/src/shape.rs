//! The sizes of a layer, which arrive with its weights.

use std::ops::Range;

use crate::Error;

const MAX_WIDTH: usize = 1 << 17;
const MAX_EXPERTS: usize = 1024;
const MAX_TOP_K: usize = 32;

/// The sizes that kernels are specialised for. The token count is not one of them.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Shape {
    hidden: usize,
    intermediate: usize,
    experts: usize,
    top_k: usize,
    local_experts: Range<usize>,
}

impl Shape {
    /// Starts a shape. Every size but the local range is required.
    pub fn builder() -> ShapeBuilder {
        ShapeBuilder::default()
    }

    /// The width of the input and the output, H.
    pub fn hidden(&self) -> usize {
        self.hidden
    }

    /// The width between an expert's two matrices, I.
    pub fn intermediate(&self) -> usize {
        self.intermediate
    }

    /// The number of experts that routing chooses from, over all ranks.
    pub fn experts(&self) -> usize {
        self.experts
    }

    /// The number of experts per token.
    pub fn top_k(&self) -> usize {
        self.top_k
    }

    /// The ids of the experts whose weights this rank holds.
    pub fn local_experts(&self) -> Range<usize> {
        self.local_experts.clone()
    }
}

/// Collects the sizes of a [`Shape`].
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct ShapeBuilder {
    hidden: Option<usize>,
    intermediate: Option<usize>,
    experts: Option<usize>,
    top_k: Option<usize>,
    local_experts: Option<Range<usize>>,
}

impl ShapeBuilder {
    /// The width of the input and the output, at most 131,072.
    pub fn hidden(self, hidden: usize) -> Self {
        Self { hidden: Some(hidden), ..self }
    }

    /// The width between an expert's two matrices, at most 131,072.
    pub fn intermediate(self, intermediate: usize) -> Self {
        Self { intermediate: Some(intermediate), ..self }
    }

    /// The number of experts over all ranks, at most 1024.
    pub fn experts(self, experts: usize) -> Self {
        Self { experts: Some(experts), ..self }
    }

    /// The number of experts per token, at most 32.
    pub fn top_k(self, top_k: usize) -> Self {
        Self { top_k: Some(top_k), ..self }
    }

    /// The experts that this rank holds; all of them if left out. Other ids add nothing.
    pub fn local_experts(self, ids: Range<usize>) -> Self {
        Self { local_experts: Some(ids), ..self }
    }

    /// Checks the sizes against their limits.
    pub fn build(self) -> Result<Shape, Error> {
        let hidden = within("hidden", self.hidden, MAX_WIDTH)?;
        let intermediate = within("intermediate", self.intermediate, MAX_WIDTH)?;
        let experts = within("experts", self.experts, MAX_EXPERTS)?;
        let top_k = within("top_k", self.top_k, MAX_TOP_K.min(experts))?;
        let local_experts = self.local_experts.unwrap_or(0..experts);
        if local_experts.is_empty() || local_experts.end > experts {
            return Err(Error::Shape(format!(
                "`local_experts` is {local_experts:?}, but must be a non-empty part of 0..{experts}"
            )));
        }
        Ok(Shape { hidden, intermediate, experts, top_k, local_experts })
    }
}

fn within(name: &str, size: Option<usize>, limit: usize) -> Result<usize, Error> {
    match size {
        Some(size) if (1..=limit).contains(&size) => Ok(size),
        Some(size) => Err(Error::Shape(format!("`{name}` is {size}, but must be 1 to {limit}"))),
        None => Err(Error::Shape(format!("the shape has no `{name}`; set it with `.{name}(…)`"))),
    }
}
