//! One round, as the host describes it and as a stream gets it.

use std::sync::Arc;

use nibble_moe_codegen::{
    BlockFormat, DType, ScaleLayout, Shape, Spec, exchange::Phase, spec::Definition,
};

use super::{Engine, Rank};
use crate::{
    Error, Result,
    cuda::{Current, Queue},
    lock,
    module::{EncodeScale, Job, Module, Route},
    stream::Stream,
    tensor::{Accesses, Tensor},
    turns::Turn,
    work::Work,
    workspace::Workspace,
};

/// One rank's part in dispatch, its experts and combine, from [`Exchange::round`](super::Exchange::round).
///
/// No launch compiles, allocates or makes the host wait for a GPU, so a graph can capture them. On
/// the CPU a launch returns when it is done. Where ranks of one process share a GPU, a step's launch
/// waits until the others' threads have launched the step before. If it stops waiting, as when one
/// thread launches all ranks, then until they have, whatever would wait for the whole GPU is an error.
#[derive(Debug)]
#[must_use = "a round does nothing until it is launched"]
pub struct Round<'a> {
    pub(super) rank: &'a Arc<Rank>,
    pub(super) layer: &'a Module,
    pub(super) x: &'a Tensor,
    pub(super) route: Route<'a>,
    pub(super) out: &'a Tensor,
    pub(super) workspace: &'a Workspace,
    pub(super) tokens_per_rank: usize,
}

/// A round that has been checked.
pub(super) struct Checked {
    pub(super) rank: Arc<Rank>,
    layer: Module,
    pub(super) x: Tensor,
    /// Ids and weights.
    pub(super) choice: [Tensor; 2],
    pub(super) out: Tensor,
    pub(super) tokens_per_rank: usize,
    /// The exchange's options and the layer's number, which all ranks must have alike.
    pub(super) setup: u32,
    /// Writes `choice`, from logits.
    router: Option<Job>,
    /// From this rank's records to its results.
    pub(super) experts: Job,
}

#[derive(Clone, Copy)]
enum Step {
    Dispatch,
    Compute,
    Combine,
}

impl Round<'_> {
    /// A bound on every rank's token count in this round, which all ranks must give alike; the
    /// exchange's `max_tokens` if left out. The layer is scheduled for `ranks` times as many rows,
    /// so a tight bound is faster.
    pub fn tokens_per_rank(self, tokens: usize) -> Self {
        Self { tokens_per_rank: tokens.max(1), ..self }
    }

    /// Queues [`Self::dispatch`], [`Self::compute`] and [`Self::combine`]. If it refuses, it has
    /// queued nothing and the other ranks still wait: repeat the round with the same layer, with no
    /// tokens if need be. Going on to another layer instead stops the exchange.
    pub fn launch(&self, stream: &Stream) -> Result<()> {
        self.rank.status()?;
        self.submit(&[Step::Dispatch, Step::Compute, Step::Combine], stream)
    }

    /// Queues the first step, which sends the tokens and waits for no rank. It refuses once
    /// [`Exchange::status`](super::Exchange::status) is an error.
    pub fn dispatch(&self, stream: &Stream) -> Result<()> {
        self.rank.status()?;
        self.submit(&[Step::Dispatch], stream)
    }

    /// Queues the second step, which waits for every rank's dispatch and runs the layer.
    pub fn compute(&self, stream: &Stream) -> Result<()> {
        self.submit(&[Step::Compute], stream)
    }

    /// Queues the last step, which waits for every rank's compute and writes the output.
    pub fn combine(&self, stream: &Stream) -> Result<()> {
        self.submit(&[Step::Combine], stream)
    }

    fn submit(&self, steps: &[Step], stream: &Stream) -> Result<()> {
        let round = Arc::new(self.check(stream)?);
        steps.iter().try_for_each(|&step| stream.submit(&(step, round.clone())))
    }

    fn check(&self, stream: &Stream) -> Result<Checked> {
        let &Self { rank, layer, x, route, out, workspace, tokens_per_rank } = self;
        rank.check_layer(layer)?;
        // The layer is this rank's, so it counts even if this round is refused.
        let setup = rank.plan.setup.wrapping_add(lock(&rank.layers).of(layer, None));
        let (max_tokens, ranks) = (rank.plan.max_tokens, rank.plan.placement.ranks());
        let tokens = x.shape().first().copied().unwrap_or_default();
        let refuse = |problem| Err(Error::usage(problem));
        let rows = ranks.saturating_mul(tokens_per_rank);
        if tokens_per_rank <= max_tokens && rows > layer.max_tokens() {
            return refuse(format!(
                "all ranks together may send {rows} tokens, but the layer was built for at most \
                 {}; raise its `max_tokens`, or lower `tokens_per_rank`",
                layer.max_tokens()
            ));
        }
        if tokens.max(tokens_per_rank) > max_tokens {
            return refuse(format!(
                "the round has {tokens} tokens here and a `tokens_per_rank` of {tokens_per_rank}, \
                 but the exchange was built for at most {max_tokens}; raise its `max_tokens`"
            ));
        }
        if tokens > tokens_per_rank {
            return refuse(format!(
                "`x` has {tokens} tokens, but `tokens_per_rank` is {tokens_per_rank}; pass the \
                 largest count of any rank"
            ));
        }

        // The rank's own tensors are checked as those of a call on one GPU.
        let (call, given) = (layer.call(x).route(route), route.given_choice());
        let [ids, weights] = rank.chosen.each_ref().map(|it| it.rows(0..tokens));
        let choice = given.map_or([ids?, weights?], |given| given.map(Tensor::clone));
        let call = if given.is_some() { call } else { call.only_routing(&choice) };
        let own = call.job(out, workspace);
        own.check(stream)?;
        let experts = self.experts_job(rows)?;
        experts.check(stream)?;
        Ok(Checked {
            rank: rank.clone(),
            layer: layer.clone(),
            x: x.clone(),
            choice,
            out: out.clone(),
            tokens_per_rank,
            setup,
            router: (given.is_none() && tokens > 0).then_some(own),
            experts,
        })
    }

    /// The layer reads the records where they arrive, and writes where the other ranks read.
    fn experts_job(&self, rows: usize) -> Result<Job> {
        let Rank { plan, device, addresses, received, .. } = &**self.rank;
        let (layout, wire) = (&plan.layout, Wire::of(&plan.spec, &plan.shape));
        let view = |at: usize, dtype: DType, bytes: usize, pitch: usize| {
            let (address, shape) = (addresses.window + at as u64, [rows, bytes / dtype.size()]);
            // SAFETY: the rows lie in the window, which `Checked` keeps or the host's terms do.
            // Other ranks leave them alone until this one replies, unless one has failed. Then the
            // CPU runs no layer, and a GPU's uses no row.
            unsafe { Tensor::from_raw(device, address, dtype, &shape, pitch / dtype.size()) }
        };
        let field =
            |at, dtype, bytes| view(layout.records_at + at, dtype, bytes, layout.record_bytes);
        let x = field(0, wire.payload.map_or(wire.input, |_| DType::U8), layout.value_bytes)?;
        let scales = field(layout.scales_at, DType::U8, layout.scale_bytes)?;
        let results =
            view(layout.results_at, wire.output, layout.result_bytes, layout.result_bytes)?;
        let (ids, weights) = (received[0].rows(0..rows)?, received[1].rows(0..rows)?);
        let mut call = self.layer.call(&x).route(Route::top_k(&ids, &weights));
        if wire.payload.is_some() {
            call = call.input_scales(&scales, ScaleLayout::Linear);
        }
        Ok(call.job(&results, self.workspace))
    }
}

impl Rank {
    pub(super) fn check_layer(&self, layer: &Module) -> Result<()> {
        let Self { plan, device, experts, rank, .. } = self;
        let refuse = |problem| Err(Error::usage(format!("`{}` {problem}", layer.spec().name())));
        if !layer.0.takes_route() {
            return refuse("is no layer, and only routed experts take part in a round".into());
        }
        let [own, wanted] =
            [Wire::of(layer.spec(), layer.shape()), Wire::of(&plan.spec, &plan.shape)];
        if own != wanted {
            return refuse(format!(
                "has {own}, but the exchange was built for {wanted}; build one for this layer"
            ));
        }
        if layer.device() != device {
            return refuse(format!("is on {}, but the exchange is on {device}", layer.device()));
        }
        let (local, span) =
            (layer.shape().local_experts(), experts[0]..experts[experts.len() - 1] + 1);
        if span.len() == experts.len() && local != span {
            return refuse(format!("holds the experts {local:?}, but rank {rank} has {span:?}"));
        }
        // If any range would do, a checkpoint's consecutive shards would pass for the table's.
        if span.len() != experts.len() && local != (0..experts.len()) {
            return refuse(format!(
                "holds the experts {local:?}, but rank {rank} has {experts:?}; build it from their \
                 weights, with `local_experts` 0..{}",
                experts.len()
            ));
        }
        Ok(())
    }
}

/// What a layer and an exchange must have in common.
#[derive(PartialEq, derive_more::Display)]
#[display(
    "{top_k} of {experts} experts, {hidden} values of {input}{} and {output} output",
    payload.map(|it| format!(" dispatched as {it:?}")).unwrap_or_default()
)]
struct Wire {
    hidden: usize,
    experts: usize,
    top_k: usize,
    input: DType,
    payload: Option<BlockFormat>,
    output: DType,
}

impl Wire {
    fn of(spec: &Spec, shape: &Shape) -> Self {
        let definition = Definition::of(spec);
        Self {
            hidden: shape.hidden(),
            experts: shape.experts(),
            top_k: shape.top_k(),
            input: definition.precision.dtype(),
            payload: definition.dispatch(),
            output: definition.output_dtype(),
        }
    }
}

impl Checked {
    pub(super) fn tokens(&self) -> usize {
        self.x.shape()[0]
    }

    pub(super) fn first_local_expert(&self) -> usize {
        self.layer.shape().local_experts().start
    }

    /// The layer's own, as it is when this is asked, if the payload has one.
    pub(super) fn encode_scale(&self) -> Option<EncodeScale> {
        let is_nvfp4 = self.rank.plan.layout.payload == Some(BlockFormat::NvFp4);
        self.layer.0.encode_scale().filter(|_| is_nvfp4)
    }
}

impl Work for (Step, Arc<Checked>) {
    fn run(&self) -> Result<()> {
        let (step, round) = self;
        let Engine::Cpu(cpu) = &round.rank.engine else {
            unreachable!("the devices were compared")
        };
        match step {
            Step::Dispatch => {
                round.router.iter().try_for_each(Job::run)?;
                cpu.dispatch(round)
            }
            Step::Compute => cpu.compute(round),
            Step::Combine => cpu.combine(round),
        }
    }

    fn queue(&self, current: &Current, queue: &Queue) -> Result<()> {
        let (step, round) = self;
        let Engine::Gpu(gpu) = &round.rank.engine else {
            unreachable!("the devices were compared")
        };
        let launch = |phase| gpu.launch(current, queue, round, phase);
        match step {
            Step::Dispatch => {
                round.router.iter().try_for_each(|router| router.queue(current, queue))?;
                launch(Phase::Dispatch)
            }
            Step::Compute => {
                launch(Phase::Receive)?;
                round.experts.queue(current, queue)?;
                launch(Phase::Reply)
            }
            Step::Combine => launch(Phase::Combine),
        }
    }

    fn accesses(&self) -> Accesses<'_> {
        let (step, round) = self;
        let mut accesses = match step {
            Step::Dispatch => {
                let routing = round.router.iter().flat_map(Job::accesses);
                routing.chain(round.choice.iter().chain([&round.x]).map(|it| (it, false))).collect()
            }
            Step::Compute => round.experts.accesses(),
            Step::Combine => Accesses::from_slice(&[(&round.out, true)]),
        };
        if let Engine::Gpu(gpu) = &round.rank.engine {
            accesses.push((&gpu.state, true));
        }
        accesses
    }

    fn turn(&self) -> Option<Turn<'_>> {
        let (step, round) = self;
        let awaits_ranks = !matches!(step, Step::Dispatch);
        round.rank.seat.as_ref().map(|seat| Turn { seat, awaits_ranks })
    }
}
