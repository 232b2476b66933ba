//! One use of a module, as the host describes it.

use std::marker::PhantomData;

use nibble_moe_codegen::{DType, ScaleLayout, spec::Role};

use super::{
    Layer, Module, Route,
    faces::{MayBeBlock, MayBeLayer, MayRoute},
    job::{Job, Options},
};
use crate::{Result, stream::Stream, tensor::Tensor, workspace::Workspace};

/// A [`Module`] with its arguments, from its `call`. They are checked when it is launched.
#[derive(Debug)]
#[must_use = "a call does nothing until it is launched or run"]
pub struct Call<'a, T = Layer> {
    module: &'a Module,
    x: &'a Tensor,
    options: Options,
    of: PhantomData<&'a T>,
}

impl<'a> Call<'a, Module> {
    /// Says which experts each token goes to, in place of any earlier route or ids.
    pub fn route(self, route: Route<'a>) -> Self {
        self.routed(route)
    }

    /// For a module that borrows its weights: its spec's tensors, in their order.
    #[doc(hidden)]
    pub fn borrowing(mut self, tensors: Vec<Tensor>) -> Self {
        self.options.borrowed = tensors;
        self
    }
}

impl<'a, T: MayRoute> Call<'a, T> {
    /// Also writes what a block, or a layer with logits, chose: dense I32 ids and F32 weights, both
    /// `[tokens, top_k]`.
    pub fn record_routing(mut self, ids: &'a mut Tensor, weights: &'a mut Tensor) -> Self {
        self.options.recorded_choice = Some([ids.clone(), weights.clone()]);
        self
    }
}

/// A layer's arguments.
impl<'a, T: MayBeLayer> Call<'a, T> {
    /// Takes `x` as codes with these block scales, as a [`Quantizer`](crate::Quantizer) writes them,
    /// in the format of [`Spec::quantized_input`](nibble_moe_codegen::Spec::quantized_input). NVFP4
    /// must have been made with the layer's own first input scale. Rows may be padded beyond
    /// `hidden`; the padding is not read, and the output has none.
    ///
    /// In the activations' own format, the output has the same bits as from 16-bit input. With
    /// `dispatch: MxFp8` and other activations, it is decoded first. `PerExpert` input scales take
    /// none without a `dispatch`. The row of a token with no local expert may hold anything.
    pub fn input_scales(mut self, scales: &'a Tensor, layout: ScaleLayout) -> Self {
        self.options.input_scales = Some((scales.clone(), layout));
        self
    }

    /// Leaves each token's results unsummed, in a dense output of `[tokens, top_k, hidden]`. They
    /// are not yet weighted, unless the routing weights the input. Other ranks' slots are zeros.
    pub fn unsummed(mut self) -> Self {
        self.options.unsummed = true;
        self
    }
}

/// A block's arguments.
impl<'a, T: MayBeBlock> Call<'a, T> {
    /// Takes these dense I32 or I64 ids, `[tokens, top_k]`, in place of the router's choice. The router
    /// still gives their weights.
    pub fn ids(mut self, ids: &'a Tensor) -> Self {
        self.options.ids = Some(ids.clone());
        self
    }

    /// Also writes the router's logits, F32 `[tokens, logits]`, as
    /// [`Spec::logit_count`](nibble_moe_codegen::Spec::logit_count) counts them. It costs a copy.
    pub fn record_logits(self, logits: &'a mut Tensor) -> Self {
        self.recording(Role::Router, logits)
    }

    /// Also writes the routed experts' output, which is as the block's. Ahead of a latent projection
    /// or a norm it is in the input's type, and of the experts' width. It costs a copy.
    pub fn record_routed(self, routed: &'a mut Tensor) -> Self {
        self.recording(Role::Experts, routed)
    }

    /// Also writes what one of its parts gave.
    #[doc(hidden)]
    pub fn recording(mut self, role: Role, result: &Tensor) -> Self {
        self.options.recorded.push((role, result.clone()));
        self
    }
}

impl<'a, T> Call<'a, T> {
    pub(super) fn new(module: &'a Module, x: &'a Tensor, route: Route<'a>) -> Self {
        Self { module, x, options: Options::default(), of: PhantomData }.routed(route)
    }

    fn routed(self, Route { ids, weights, logits, names }: Route<'a>) -> Self {
        let [ids, weights, logits] = [ids, weights, logits].map(|it| it.cloned());
        Self { options: Options { ids, weights, logits, names, ..self.options }, ..self }
    }

    /// Stops once it has routed from the logits into these ids and weights.
    pub(crate) fn only_routing(mut self, choice: &[Tensor; 2]) -> Self {
        (self.options.only_routes, self.options.recorded_choice) = (true, Some(choice.clone()));
        self
    }

    /// The type and shape of the `out` that it needs. It refuses an `x` that is no matrix, or has
    /// too many tokens.
    pub fn output(&self) -> Result<(DType, Vec<usize>)> {
        let (tokens, (dtype, width)) = (self.module.0.tokens_of(self.x)?, self.module.0.output());
        Ok(match self.options.unsummed {
            true => (dtype, vec![tokens, self.module.shape().top_k(), width]),
            false => (dtype, vec![tokens, width]),
        })
    }

    /// Queues the call on `stream`, writing its result into `out`. It never compiles, allocates or
    /// waits, so a graph can capture it.
    ///
    /// The input has the declared precision, and so has `out` unless `output: F32` is declared.
    /// Their rows are aligned to 16 bytes, but for a linear's output whose width is no multiple of 8.
    /// Every tensor is on the stream's device, and nothing that
    /// is written overlaps anything else.
    ///
    /// A call with no tokens launches nothing. Three or more kernels are queued as one graph, which
    /// halves the host's time but does not overlap with its own kernels; they go one by one in a
    /// capture, in a green context, and on a change of stream.
    pub fn launch(
        self,
        out: &mut Tensor,
        workspace: &mut Workspace,
        stream: &Stream,
    ) -> Result<()> {
        let job = self.job(out, workspace);
        job.check(stream)?;
        if job.tokens() == 0 { Ok(()) } else { stream.submit(&job) }
    }

    /// The call with its buffers, not yet checked.
    pub(crate) fn job(self, out: &Tensor, workspace: &Workspace) -> Job {
        let (layer, input, output) = (self.module.0.clone(), self.x.clone(), out.clone());
        Job { layer, input, output, workspace: workspace.0.clone(), options: self.options }
    }

    /// Runs the call after all queued work, with an output, workspace and stream of its own, and
    /// waits for the result. [`Self::launch`] is the fast way.
    pub fn run(self) -> Result<Tensor> {
        let (device, (dtype, shape)) = (self.module.device(), self.output()?);
        let mut out = Tensor::allocate(device, dtype, &shape)?;
        let mut workspace = self.module.workspace_for(shape[0])?;
        device.run_alone(|stream| self.launch(&mut out, &mut workspace, stream)).map(|()| out)
    }
}
