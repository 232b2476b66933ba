//! One use of a layer, as the host describes it.

use nibble_moe_codegen::DType;

use super::{
    Layer,
    job::{Job, Routing, Selection},
};
use crate::{Error, Result, Stream, Tensor, Workspace};

/// Which experts each token goes to.
#[derive(Debug, Clone, Copy)]
pub struct Route<'a>(Source<'a>);

#[derive(Debug, Clone, Copy)]
enum Source<'a> {
    TopK { ids: &'a Tensor, weights: &'a Tensor },
    Logits(&'a Tensor),
}

impl<'a> Route<'a> {
    /// The host's own choice: dense I32 ids and F32 weights, both `[tokens, top_k]`. The weights
    /// are used as given, and an id outside the layer's local experts adds nothing.
    pub fn top_k(ids: &'a Tensor, weights: &'a Tensor) -> Self {
        Self(Source::TopK { ids, weights })
    }

    /// The declared routing's choice, from F32, BF16 or F16 logits of `[tokens, experts]`.
    pub fn logits(logits: &'a Tensor) -> Self {
        Self(Source::Logits(logits))
    }
}

/// A layer and its inputs, from [`Layer::call`].
#[derive(Debug)]
#[must_use = "a call does nothing until it is launched or run"]
pub struct Call<'a> {
    layer: &'a Layer,
    x: &'a Tensor,
    route: Route<'a>,
    record: Option<(&'a Tensor, &'a Tensor)>,
    selection: Selection,
}

impl<'a> Call<'a> {
    pub(super) fn new(layer: &'a Layer, x: &'a Tensor, route: Route<'a>) -> Self {
        Self { layer, x, route, record: None, selection: Selection::ALL }
    }

    /// Also writes what routing from logits chose: dense I32 ids and F32 weights, both
    /// `[tokens, top_k]`.
    pub fn record_routing(self, ids: &'a mut Tensor, weights: &'a mut Tensor) -> Self {
        Self { record: Some((ids, weights)), ..self }
    }

    pub(crate) fn select(self, selection: Selection) -> Self {
        Self { selection, ..self }
    }

    /// Queues the layer on `stream`, writing BF16 `[tokens, hidden]` into `out`. It never compiles,
    /// allocates or waits, so a graph can capture it.
    ///
    /// Every tensor is on the layer's device. The rows of the input and of `out` are aligned to
    /// 16 bytes, and nothing that is written overlaps anything else.
    pub fn launch(
        self,
        out: &mut Tensor,
        workspace: &mut Workspace,
        stream: &Stream,
    ) -> Result<()> {
        let routing = match (self.route.0, self.record) {
            (Source::TopK { ids, weights }, None) => {
                Routing::TopK { ids: ids.clone(), weights: weights.clone() }
            }
            (Source::Logits(logits), record) => Routing::Logits {
                logits: logits.clone(),
                record: record.map(|(ids, weights)| (ids.clone(), weights.clone())),
            },
            (Source::TopK { .. }, Some(_)) => {
                return Err(Error::Usage(
                    "`record_routing` needs `Route::logits`; with `Route::top_k` the ids and \
                     weights are the ones given"
                        .into(),
                ));
            }
        };
        let (layer, input, output) = (self.layer.0.clone(), self.x.clone(), out.clone());
        let (workspace, selection) = (workspace.0.clone(), self.selection);
        Job { layer, input, routing, output, workspace, selection }.submit(stream)
    }

    /// Runs the layer after all queued work, with an output, workspace and stream of its own, and
    /// waits for the result. [`Self::launch`] is the fast way.
    pub fn run(self) -> Result<Tensor> {
        let device = self.layer.device();
        let mut out = Tensor::allocate(device, DType::Bf16, self.x.shape())?;
        let (mut workspace, stream) = (self.layer.workspace()?, device.stream()?);
        device.0.map_or(Ok(()), |context| context.enter()?.synchronize())?;
        self.launch(&mut out, &mut workspace, &stream)?;
        stream.synchronize().map(|()| out)
    }
}
