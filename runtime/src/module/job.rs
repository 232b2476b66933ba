//! A call with all its buffers.

use std::sync::Arc;

use nibble_moe_codegen::{
    ScaleLayout,
    spec::{Definition, Part, Role},
};
use nibble_moe_reference::threads;

use super::{Names, Prepared};
use crate::{
    Result,
    cuda::{Current, Queue},
    quantizer::QuantizedRows,
    tensor::{Accesses, Tensor},
    work::{Work, hold_weights},
};

/// Holds a share of everything that it uses, so that a graph can keep it. Making one only counts
/// references.
#[derive(Clone)]
pub(crate) struct Job {
    pub(super) layer: Arc<Prepared>,
    pub(super) input: Tensor,
    pub(super) output: Tensor,
    pub(super) workspace: Tensor,
    pub(super) options: Options,
}

/// What only some calls have. A routed layer's has logits, or else ids and weights.
#[derive(Debug, Clone, Default)]
pub(super) struct Options {
    /// With these the input is codes.
    pub input_scales: Option<(Tensor, ScaleLayout)>,
    pub ids: Option<Tensor>,
    pub weights: Option<Tensor>,
    pub logits: Option<Tensor>,
    /// Ids and weights.
    pub recorded_choice: Option<[Tensor; 2]>,
    /// Copies of what a block's parts leave where they write. The router's has no gate and no padding.
    pub recorded: Vec<(Role, Tensor)>,
    pub unsummed: bool,
    /// The weights of a module that has none of its own.
    pub borrowed: Vec<Tensor>,
    pub names: &'static Names,
    /// Whether it ends once it has routed from the logits.
    pub only_routes: bool,
}

impl Job {
    /// The input, if it is quantized and the layer takes it so.
    pub(super) fn quantized_input(&self) -> Option<QuantizedRows<'_>> {
        let (scales, layout) = self.options.input_scales.as_ref()?;
        let format = Definition::of(&self.layer.spec).quantized_input()?;
        Some(QuantizedRows { format, layout: *layout, codes: &self.input, scales })
    }

    /// Where a part's result is to be copied.
    pub(super) fn records_of(&self, part: &Part) -> impl Iterator<Item = &Tensor> {
        let own = self.options.recorded.iter().filter(|(role, _)| part.role == Some(*role));
        own.map(|(_, tensor)| tensor)
    }

    pub(super) fn tokens(&self) -> usize {
        self.input.shape()[0]
    }
}

impl Work for Job {
    fn run(&self) -> Result<()> {
        let _weights = hold_weights(None);
        threads::run(|| self.evaluate_in_batches())
    }

    fn queue(&self, current: &Current, queue: &Queue) -> Result<()> {
        self.enqueue(current, queue)
    }

    fn accesses(&self) -> Accesses<'_> {
        let Options { ids, weights, logits, recorded_choice, recorded, .. } = &self.options;
        let scales = self.options.input_scales.as_ref().map(|(scales, _)| scales);
        let read = [ids, weights, logits].into_iter().flatten().chain(scales).chain([&self.input]);
        let read = read.chain(&self.options.borrowed);
        let written = (recorded.iter().map(|(_, tensor)| tensor))
            .chain(recorded_choice.iter().flatten())
            .chain([&self.output, &self.workspace]);
        read.map(|it| (it, false)).chain(written.map(|it| (it, true))).collect()
    }
}
