//! One rank's end of dispatch and combine, for `nibble_moe.distributed`.

use std::{ops::Range, time::Duration};

use nibble_moe::{ExchangeBuilder, Round, Stream};
use nibble_moe_runtime::staged;
use pyo3::{exceptions::PyValueError, prelude::*};

use super::{
    Module,
    run::{Batch, Four, Optional, route},
};
use crate::exception;

type Step = fn(&Round, &Stream) -> nibble_moe::Result<()>;

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Options {
    ranks: usize,
    rank_of_expert: Option<Vec<usize>>,
    max_tokens: usize,
    timeout: f64,
}

#[pyclass(frozen, module = "nibble_moe._native")]
pub(crate) struct Exchange(nibble_moe::Exchange);

fn builder(layer: &nibble_moe::Module, options: Options) -> PyResult<ExchangeBuilder> {
    let Options { ranks, rank_of_expert, max_tokens, timeout } = options;
    let timeout = Duration::try_from_secs_f64(timeout).ok().filter(|it| !it.is_zero());
    let timeout = timeout
        .ok_or_else(|| PyValueError::new_err("`timeout` must be a positive number of seconds"))?;
    let builder = nibble_moe::Exchange::builder(layer.spec().clone(), layer.shape(), ranks);
    let builder = builder.max_tokens(max_tokens).timeout(timeout);
    Ok(rank_of_expert.into_iter().fold(builder, ExchangeBuilder::rank_of_expert))
}

#[pymethods]
impl Exchange {
    #[staticmethod]
    fn window_bytes(module: &Module, options: Options) -> PyResult<usize> {
        builder(&module.built, options)?.window_bytes().map_err(exception)
    }

    /// `addresses` are every rank's window or, if it is staged, its own window and outbox. `memory`
    /// keeps them valid.
    #[new]
    fn new(
        module: &Module,
        options: Options,
        rank: usize,
        is_staged: bool,
        addresses: Vec<u64>,
        memory: Bound<PyAny>,
    ) -> PyResult<Self> {
        let (builder, device) = (builder(&module.built, options)?, module.built.device());
        // SAFETY: `nibble_moe.distributed` allocated `window_bytes` for each, has compared the ranks'
        // options, and lets none start before all are attached.
        let exchange = memory.py().detach(|| unsafe {
            match addresses[..] {
                [window, outbox] if is_staged => {
                    staged::attach(&builder, device, rank, window, outbox)
                }
                _ => builder.attach(device, rank, &addresses),
            }
        });
        let exchange = exchange.map_err(exception)?;
        staged::keep_windows(&exchange, memory.unbind());
        Ok(Self(exchange))
    }

    #[getter]
    fn held_experts(&self) -> Vec<usize> {
        self.0.held_experts().to_vec()
    }

    fn bring(&self, module: &Module, name: Option<&str>) {
        staged::bring(&self.0, &module.built, name);
    }

    fn check(&self) -> PyResult<()> {
        self.0.status().map_err(exception)
    }

    /// Queues a round on torch's current stream. If it is staged, `staging.transfer(start, end,
    /// to_window)` queues the all-to-all of those bytes, and `staging.read(start, end)` gives the
    /// window's, or none during a capture.
    fn run<'py>(
        &self,
        module: &Module,
        x: &Bound<'py, PyAny>,
        others: Four<'py>,
        tokens_per_rank: usize,
        staging: Optional<'py>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let [ids, weights, logits, out] = &others;
        let (py, Module { built: layer, place, .. }) = (x.py(), module);
        // SAFETY: every tensor that is borrowed here is held until the launches on torch's stream.
        let batch = unsafe { Batch::new(place, x) }?;
        let (x, routing) = (&batch.x, batch.routing([ids, weights, logits])?);
        let (out, mut target) =
            batch.output(py, out, layer.call(x).output().map_err(exception)?)?;
        let received = self.0.ranks().saturating_mul(tokens_per_rank.max(1));
        let (_scratch, mut workspace) = batch.workspace(py, layer.workspace_bytes_for(received))?;

        let stream = place.stream(py)?;
        let round = self.0.round(layer, x, route(&routing), &mut target, &mut workspace);
        let round = round.tokens_per_rank(tokens_per_rank);
        let launch = |step: Step| py.detach(|| step(&round, &stream)).map_err(exception);
        let Some(staging) = staging else {
            return launch(|round, stream| round.launch(stream)).map(|()| out);
        };
        let [mailboxes, records, results] = &staged::spans(&self.0, tokens_per_rank);
        let transfer = |span: &Range<usize>, to_window| {
            staging.call_method1("transfer", (span.start, span.end, to_window))
        };
        launch(|round, stream| round.dispatch(stream))?;
        transfer(mailboxes, true)?;
        // Collectives of unequal sizes abort the process under gloo, and may hang under NCCL.
        let arrived = staging.call_method1("read", (mailboxes.start, mailboxes.end))?;
        let sizes_agree = staged::spans_agree(arrived.extract()?);
        if sizes_agree {
            transfer(records, true)?;
        }
        launch(|round, stream| round.compute(stream))?;
        transfer(mailboxes, true)?;
        if sizes_agree {
            transfer(results, false)?;
        }
        launch(|round, stream| round.combine(stream)).map(|()| out)
    }
}
