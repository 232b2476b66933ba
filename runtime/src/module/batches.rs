//! Cutting a call on the CPU into batches that the host has memory for. No token's result depends
//! on the others.

use std::ops::Range;

use super::{Job, Stage, job::Options};
use crate::{
    Result,
    sizes::DEFAULT_MAX_TOKENS,
    tensor::{Tensor, ensure_room},
};

/// The most rows that one tile of swizzled scales covers.
const LEAST_TOKENS: usize = 128;
/// A value has copies in FP32 and FP64 on its way through an expert, some of which grow by doubling.
const BYTES_PER_VALUE: usize = 40;
/// Each thread dequantizes some rows of a matrix at a time, into FP64 with their slack.
const BYTES_PER_COLUMN: usize = 2 << 10;

impl Job {
    pub(super) fn evaluate_in_batches(&self) -> Result<()> {
        let tokens = self.tokens();
        // Each batch dequantizes its experts again, so they are as large as memory allows.
        let mut size = tokens.min(DEFAULT_MAX_TOKENS);
        while let Err(error) = ensure_room(self.working_bytes(size)) {
            if size <= LEAST_TOKENS {
                return Err(error);
            }
            size = (size / 2).next_multiple_of(LEAST_TOKENS);
        }
        let mut batches = (0..tokens).step_by(size).map(|first| first..tokens.min(first + size));
        batches.try_for_each(|batch| self.part(batch)?.evaluate())
    }

    /// No less than evaluating so many tokens holds at once.
    fn working_bytes(&self, tokens: usize) -> usize {
        let of_stage = |stage: &Stage| {
            let (hidden, intermediate) = (stage.shape.hidden(), stage.shape.intermediate());
            let rows = tokens * if stage.is_routed() { stage.shape.top_k() + 1 } else { 1 };
            let columns =
                if stage.definition.gemms().len() == 1 { hidden } else { hidden.max(intermediate) };
            rows * (hidden + intermediate) * BYTES_PER_VALUE
                + rayon::current_num_threads() * columns * BYTES_PER_COLUMN
        };
        self.layer.stages.iter().map(of_stage).sum()
    }

    fn part(&self, tokens: Range<usize>) -> Result<Self> {
        let rows = |tensor: &Tensor| tensor.rows(tokens.clone());
        let optional = |tensor: &Option<Tensor>| tensor.as_ref().map(rows).transpose();
        let options = &self.options;
        let input_scales = options.input_scales.as_ref().map(|(scales, layout)| {
            let padded = |tokens| layout.shape(tokens, 1)[0];
            // Swizzled scales may be flat.
            let per_row = scales.shape()[0] / padded(self.tokens());
            scales
                .rows(tokens.start * per_row..padded(tokens.end) * per_row)
                .map(|it| (it, *layout))
        });
        let recorded_choice = (options.recorded_choice.as_ref())
            .map(|[ids, weights]| -> Result<_> { Ok([rows(ids)?, rows(weights)?]) });
        let recorded = options.recorded.iter().map(|(role, tensor)| Ok((*role, rows(tensor)?)));
        let options = Options {
            input_scales: input_scales.transpose()?,
            ids: optional(&options.ids)?,
            weights: optional(&options.weights)?,
            logits: optional(&options.logits)?,
            recorded_choice: recorded_choice.transpose()?,
            recorded: recorded.collect::<Result<_>>()?,
            borrowed: options.borrowed.clone(),
            ..*options
        };
        let (input, output) = (rows(&self.input)?, rows(&self.output)?);
        Ok(Self { input, output, options, ..self.clone() })
    }
}
