//! Several ranks on one device, against one rank that holds every expert.

use std::{
    mem, thread,
    time::{Duration, Instant},
};

use fastrand::Rng;
use nibble_moe::{
    Activations, BlockFormat, DType, Device, ErrorKind, Exchange, ExchangeBuilder, Graph, Layer,
    Quantizer, Round, Route, ScaleLayout, Shape, Spec, Stream, Tensor, Workspace, bf16,
};
use nibble_moe_tools::verify::{Batch, Kind, synthetic_tensors};

use crate::support::{self, Tensors};

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

/// Each payload's name, and a layer that has it.
pub const PAYLOADS: [(&str, &str); 4] = [
    ("bf16", "weights: MxFp4 as Bf16, bias: true, routing: DeepSeekV3 { scale: 2.5 }"),
    ("mxfp8", "weights: NvFp4 as Bf16, dispatch: MxFp8"),
    ("nvfp4", "weights: NvFp4 as Bf16, activations: NvFp4, dispatch: NvFp4"),
    ("w4a8", "weights: MxFp4 as Bf16, activations: MxFp8, dispatch: MxFp8"),
];
/// H is no multiple of a warp's 256 values, and no count of ranks divides E.
pub const SIZES: [usize; 4] = [288, 64, 51, 6];
pub const MAX_TOKENS: usize = 16;

/// The pool has this many tokens of each kind, in this order.
const TOKENS_OF_A_KIND: usize = 24;
const SKEWED: usize = 1;
const WITH_UNKNOWN_IDS: usize = 2;
const POOL: usize = 3 * TOKENS_OF_A_KIND;
/// A rank's own sum, the sum over ranks and the single rank's sum are each rounded to BF16 once,
/// by at most 2^-8 of the terms' magnitudes. FP32's roundings fit the rest.
const ROUNDING: f32 = 3.02 / 256.0;
const PATIENCE: Duration = Duration::from_secs(5);

/// A layer, some tokens, and what one rank makes of them.
pub struct Reference {
    pub spec: Spec,
    pub shape: Shape,
    pub tensors: Tensors,
    pub device: Device,
    whole: Layer,
    pool: Batch,
    output: Vec<f32>,
    /// Of each element: the sum of its terms' magnitudes.
    magnitudes: Vec<f32>,
}

impl Reference {
    pub fn new(device: &Device, fields: &str, sizes: [usize; 4]) -> Outcome<Self> {
        let spec = support::spec(&format!("{fields}, epilogue: SwiGlu"));
        let (shape, [_, _, experts, top_k]) = (support::shape(sizes), sizes);
        let tensors = synthetic_tensors(&spec, &shape, Kind::Varied, 1)?;
        let mut pool = Batch::for_layer(&spec, &shape, Kind::Varied, POOL, 2);
        for (slot, id) in pool.ids.iter_mut().enumerate() {
            let (token, choice) = (slot / top_k, slot % top_k);
            match token / TOKENS_OF_A_KIND {
                SKEWED => *id = ((token + choice) % top_k) as i32,
                WITH_UNKNOWN_IDS if choice >= token % top_k => {
                    *id = [-1, experts as i32, i32::MAX][slot % 3];
                }
                _ => (),
            }
        }
        let whole = Layer::builder(spec.clone(), &shape).tensors(tensors.clone());
        let whole = whole.max_tokens(POOL).build(device)?;
        let (device, output, magnitudes) = (device.clone(), Vec::new(), Vec::new());
        Self { spec, shape, tensors, device, whole, pool, output, magnitudes }.evaluated()
    }

    /// With the ids and weights that the layer chooses from the pool's logits.
    pub fn routed_by_logits(mut self) -> Outcome<Self> {
        let Inputs { x, mut ids, mut weights, logits, .. } = Inputs::of(&self.pool, &self)?;
        self.whole.call(&x, Route::logits(&logits)).record_routing(&mut ids, &mut weights).run()?;
        (self.pool.ids, self.pool.weights) = (ids.to_vec()?, weights.to_vec()?);
        self.evaluated()
    }

    fn evaluated(mut self) -> Outcome<Self> {
        let Inputs { x, ids, weights, .. } = Inputs::of(&self.pool, &self)?;
        // With 16-bit activations it is only the payload that rounds the input.
        let payload =
            self.spec.quantized_input().filter(|_| self.spec.activations() == Activations::Bf16);
        let quantize = |format: BlockFormat| Quantizer::new(format, &self.device)?.run(&x);
        let (quantized, route) = (payload.map(quantize).transpose()?, Route::top_k(&ids, &weights));
        let call = || match &quantized {
            Some((codes, scales)) => {
                self.whole.call(codes, route).input_scales(scales, ScaleLayout::Linear)
            }
            None => self.whole.call(&x, route),
        };
        let (output, by_slot) = (floats(&call().run()?)?, floats(&call().unsummed().run()?)?);
        let (hidden, top_k) = (self.shape.hidden(), self.shape.top_k());
        self.magnitudes = vec![0.0; output.len()];
        for (at, result) in by_slot.into_iter().enumerate() {
            let (slot, column) = (at / hidden, at % hidden);
            self.magnitudes[slot / top_k * hidden + column] +=
                (result * self.pool.weights[slot]).abs();
        }
        self.output = output;
        Ok(self)
    }

    pub fn exchange(&self, ranks: usize) -> ExchangeBuilder {
        let builder = Exchange::builder(self.spec.clone(), &self.shape, ranks);
        builder.max_tokens(MAX_TOKENS).timeout(PATIENCE)
    }

    /// The layer that holds these experts.
    pub fn layer(&self, experts: &[usize], max_tokens: usize) -> Outcome<Layer> {
        let is_run = experts[experts.len() - 1] + 1 - experts[0] == experts.len();
        let first = if is_run { experts[0] } else { 0 };
        let shape = self.shape.to_builder().local_experts(first..first + experts.len()).build()?;
        let mut tensors = self.tensors.clone();
        for wanted in self.spec.tensors(&shape)? {
            let whole = &self.tensors[wanted.name()];
            if wanted.shape().first().is_some_and(|&rows| rows < whole.shape()[0]) {
                let part = Tensor::zeros(&Device::cpu(), whole.dtype(), wanted.shape())?;
                for (index, &id) in experts.iter().enumerate() {
                    part.rows(index..index + 1)?.copy_from(&whole.rows(id..id + 1)?)?;
                }
                tensors.insert(wanted.name().into(), part);
            }
        }
        let builder = Layer::builder(self.spec.clone(), &shape).tensors(tensors);
        Ok(builder.max_tokens(max_tokens).build(&self.device)?)
    }

    pub fn ranks(&self, builder: &ExchangeBuilder, count: usize) -> Outcome<Ranks<'_>> {
        let exchanges = builder.build(&vec![self.device.clone(); count])?;
        let layers = thread::scope(|scope| {
            let build = |exchange: &Exchange| {
                let layer = self.layer(exchange.held_experts(), count * exchange.max_tokens());
                layer.map_err(|error| error.to_string())
            };
            let builds = Vec::from_iter(exchanges.iter().map(|it| scope.spawn(move || build(it))));
            builds.into_iter().map(|it| it.join().unwrap()).collect::<Result<Vec<_>, _>>()
        })?;
        let streams: Vec<_> = (0..count).map(|_| self.device.stream()).collect::<Result<_, _>>()?;
        let mut all = Vec::new();
        for ((exchange, layer), stream) in exchanges.into_iter().zip(layers).zip(streams) {
            let room = self.pool.resized(exchange.max_tokens());
            let out =
                Tensor::zeros(&self.device, DType::Bf16, &[room.tokens, self.shape.hidden()])?;
            let (inputs, workspace) = (Inputs::of(&room, self)?, layer.workspace()?);
            all.push(Rank { exchange, layer, stream, workspace, inputs, out, tokens: Vec::new() });
        }
        Ok(Ranks { reference: self, all, from_logits: false, rng: Rng::with_seed(3) })
    }
}

struct Inputs {
    x: Tensor,
    ids: Tensor,
    wide_ids: Tensor,
    weights: Tensor,
    logits: Tensor,
}

impl Inputs {
    fn of(batch: &Batch, Reference { shape, device, .. }: &Reference) -> Outcome<Self> {
        let slots = [batch.tokens, shape.top_k()];
        let wide_ids = Vec::from_iter(batch.ids.iter().map(|&id| i64::from(id)));
        Ok(Self {
            wide_ids: Tensor::from_slice(&slots, &wide_ids)?.to(device)?,
            x: batch.input(DType::Bf16).to(device)?,
            ids: Tensor::from_slice(&slots, &batch.ids)?.to(device)?,
            weights: Tensor::from_slice(&slots, &batch.weights)?.to(device)?,
            logits: Tensor::from_slice(&[batch.tokens, shape.experts()], &batch.logits)?
                .to(device)?,
        })
    }

    fn each(&self) -> [&Tensor; 5] {
        [&self.x, &self.ids, &self.wide_ids, &self.weights, &self.logits]
    }
}

pub struct Rank {
    pub exchange: Exchange,
    pub layer: Layer,
    pub stream: Stream,
    pub workspace: Workspace,
    inputs: Inputs,
    out: Tensor,
    /// Where its present tokens are in the pool.
    tokens: Vec<usize>,
}

pub type Step = fn(&Round, &Stream) -> nibble_moe::Result<()>;
pub const WHOLE_ROUND: Step = |round, stream| round.launch(stream);
pub const STEPS: [Step; 3] = [
    |round, stream| round.dispatch(stream),
    |round, stream| round.compute(stream),
    |round, stream| round.combine(stream),
];

impl Rank {
    pub fn launch(
        &mut self,
        step: Step,
        tokens_per_rank: usize,
        from_logits: bool,
    ) -> nibble_moe::Result<()> {
        let rows = |tensor: &Tensor| tensor.rows(0..self.tokens.len()).unwrap();
        let [x, ids, wide_ids, weights, logits] = self.inputs.each().map(rows);
        let (ids, mut out) =
            (if self.exchange.rank() == 1 { wide_ids } else { ids }, rows(&self.out));
        let route = if from_logits { Route::logits(&logits) } else { Route::top_k(&ids, &weights) };
        let round = self.exchange.round(&self.layer, &x, route, &mut out, &mut self.workspace);
        step(&round.tokens_per_rank(tokens_per_rank), &self.stream)
    }

    fn capture(&mut self) -> nibble_moe::Result<Graph> {
        let rows = |tensor: &Tensor| tensor.rows(0..self.tokens.len()).unwrap();
        let ([x, ids, _, weights, _], mut out) = (self.inputs.each().map(rows), rows(&self.out));
        let route = Route::top_k(&ids, &weights);
        let round = self.exchange.round(&self.layer, &x, route, &mut out, &mut self.workspace);
        self.stream.capture(|stream| round.launch(stream))
    }

    pub fn output(&self) -> Outcome<Vec<f32>> {
        self.stream.synchronize()?;
        floats(&self.out.rows(0..self.tokens.len())?)
    }

    /// That it has stopped, for a reason with these words, and has only NaN to show.
    pub fn expect_failure(&self, words: &str) -> Outcome {
        let (output, rank) = (self.output()?, self.exchange.rank());
        match self.exchange.status() {
            Err(error)
                if error.kind() == ErrorKind::Exchange && error.to_string().contains(words) => {}
            other => {
                return Err(format!("rank {rank} should say `{words}`, but has {other:?}").into());
            }
        }
        let is_spoiled = !output.is_empty() && output.iter().all(|value| value.is_nan());
        if is_spoiled { Ok(()) } else { Err(format!("rank {rank} failed, yet has output").into()) }
    }
}

pub struct Ranks<'a> {
    reference: &'a Reference,
    pub all: Vec<Rank>,
    pub from_logits: bool,
    rng: Rng,
}

impl Ranks<'_> {
    /// Gives each rank so many new tokens. Skewed ones all want the first experts.
    pub fn load(&mut self, count: impl Fn(usize) -> usize, skewed: bool) -> Outcome {
        let first = SKEWED * TOKENS_OF_A_KIND;
        let part = if skewed { first..first + TOKENS_OF_A_KIND } else { 0..POOL };
        for (index, rank) in self.all.iter_mut().enumerate() {
            rank.tokens = (0..count(index)).map(|_| self.rng.usize(part.clone())).collect();
            if !rank.tokens.is_empty() {
                let new = Inputs::of(&self.reference.pool.select(&rank.tokens), self.reference)?;
                for (held, new) in rank.inputs.each().into_iter().zip(new.each()) {
                    held.rows(0..rank.tokens.len())?.copy_from(new)?;
                }
            }
        }
        Ok(())
    }

    fn renew_exchanges(&mut self) -> Outcome {
        let devices = vec![self.reference.device.clone(); self.all.len()];
        let exchanges = self.reference.exchange(devices.len()).build(&devices)?;
        self.all.iter_mut().zip(exchanges).for_each(|(rank, new)| rank.exchange = new);
        Ok(())
    }

    /// One thread launches each step for all ranks, so no rank can wait for a launch.
    pub fn step_by_step(&mut self, tokens_per_rank: usize) -> Outcome {
        for step in STEPS {
            self.all
                .iter_mut()
                .try_for_each(|it| it.launch(step, tokens_per_rank, self.from_logits))?;
        }
        Ok(())
    }

    /// Each rank has a thread, and launches so many rounds as fast as it can, with no wait for a GPU.
    pub fn side_by_side(&mut self, tokens_per_rank: usize, rounds: usize) -> Outcome {
        let from_logits = self.from_logits;
        // The bound changes, so one round's rows lie where another sender's did before.
        let bound =
            |round: usize| (tokens_per_rank + round % 3).min(MAX_TOKENS.max(tokens_per_rank));
        in_threads(&mut self.all, |rank| {
            (0..rounds).try_for_each(|round| rank.launch(WHOLE_ROUND, bound(round), from_logits))
        })
    }

    /// Every element on every rank, against the single rank's.
    pub fn check(&self, what: &str) -> Outcome {
        let Reference { shape, output, magnitudes, pool, .. } = self.reference;
        let (hidden, top_k) = (shape.hidden(), shape.top_k());
        for (index, rank) in self.all.iter().enumerate() {
            let got = rank.output()?;
            rank.exchange.status().map_err(|error| format!("{what}: {error}"))?;
            let source = |at: usize| rank.tokens[at / hidden] * hidden + at % hidden;
            let is_right = |&at: &usize| {
                (got[at] - output[source(at)]).abs() <= ROUNDING * magnitudes[source(at)]
            };
            let wrong = Vec::from_iter((0..got.len()).filter(|at| !is_right(at)));
            if let Some(&at) = wrong.first() {
                let (token, from) = (at / hidden, source(at));
                return Err(format!(
                    "{what}: rank {index} has {} of {} values wrong. The first is column {} of token \
                     {token}, with the experts {:?}: {} for {}, whose terms come to {}",
                    wrong.len(), got.len(), at % hidden,
                    &pool.ids[rank.tokens[token] * top_k..][..top_k],
                    got[at], output[from], magnitudes[from],
                ).into());
            }
        }
        Ok(())
    }
}

fn in_threads<T: Send>(
    items: &mut [T],
    work: impl Fn(&mut T) -> nibble_moe::Result<()> + Sync,
) -> Outcome {
    Ok(thread::scope(|scope| {
        let threads = Vec::from_iter(items.iter_mut().map(|item| scope.spawn(|| work(item))));
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })?)
}

fn floats(tensor: &Tensor) -> Outcome<Vec<f32>> {
    Ok(tensor.to_vec::<bf16>()?.into_iter().map(bf16::to_f32).collect())
}

/// Full, skewed and empty ranks, launched in every way. Each round leaves stale rows for the next.
pub fn equal_one_rank(device: &Device, fields: &str, count: usize, replays: usize) -> Outcome {
    let reference = Reference::new(device, fields, SIZES)?;
    let mut ranks = reference.ranks(&reference.exchange(count), count)?;
    ranks.load(|_| MAX_TOKENS, false)?;
    ranks.step_by_step(MAX_TOKENS)?;
    ranks.check("full ranks, step by step")?;
    let outputs = |ranks: &Ranks| ranks.all.iter().map(Rank::output).collect::<Outcome<Vec<_>>>();
    let first = outputs(&ranks)?;
    ranks.side_by_side(MAX_TOKENS, 1)?;
    ranks.check("full ranks, side by side")?;
    if outputs(&ranks)? != first {
        return Err("the same round gave other bits".into());
    }

    let uneven = |rank| [7, 0, 9, 1, 0][rank % 5];
    let full: &dyn Fn(usize) -> usize = &|_| 9;
    let cases = [
        ("all tokens for rank 0", full, true),
        ("uneven and empty ranks", &uneven, false),
        ("no tokens at all", &|_| 0, false),
        ("tokens on the last rank alone", &|rank| 3 * usize::from(rank == count - 1), false),
    ];
    for (what, tokens, skewed) in cases.into_iter().cycle().take((replays / 4).max(cases.len())) {
        ranks.load(tokens, skewed)?;
        ranks.side_by_side(9, 4)?;
        ranks.check(what)?;
    }

    ranks.load(uneven, false)?;
    let graphs: Vec<_> = ranks.all.iter_mut().map(Rank::capture).collect::<Result<_, _>>()?;
    for replay in 0..replays {
        ranks.load(uneven, replay % 5 == 4)?;
        let mut pairs = Vec::from_iter(graphs.iter().zip(&ranks.all));
        pairs.rotate_left(replay % count);
        in_threads(&mut pairs, |(graph, rank)| graph.launch(&rank.stream))?;
        ranks.check(&format!("replay {replay}"))?;
    }
    Ok(())
}

/// A thread for each rank queues whole rounds, eagerly and as a graph, and one of them starts late.
pub fn queue_whole_rounds(device: &Device, count: usize, repeats: usize) -> Outcome {
    let reference = Reference::new(device, PAYLOADS[0].1, SIZES)?;
    let mut ranks = reference.ranks(&reference.exchange(count), count)?;
    ranks.load(|_| 9, false)?;
    let graphs: Vec<_> = ranks.all.iter_mut().map(Rank::capture).collect::<Result<_, _>>()?;
    for repeat in 0..repeats {
        ranks.load(|_| 9, repeat % 5 == 4)?;
        in_threads(&mut ranks.all, |rank| {
            let index = rank.exchange.rank();
            thread::sleep(Duration::from_millis(3 * u64::from(index == repeat % count)));
            (0..4).try_for_each(|_| match repeat % 2 {
                0 => rank.launch(WHOLE_ROUND, 9, false),
                _ => graphs[index].launch(&rank.stream),
            })
        })?;
        ranks.check(&format!("repeat {repeat}"))?;
    }
    Ok(())
}

/// A rank goes on to its next layer after a refusal, in its first pass over them or in a later one.
pub fn stop_on_a_skipped_layer(device: &Device) -> Outcome {
    let reference = Reference::new(device, PAYLOADS[0].1, SIZES)?;
    for passes in [0, 2] {
        let mut ranks = reference.ranks(&reference.exchange(2), 2)?;
        ranks.load(|_| 5, false)?;
        let next = |rank: &Rank| reference.layer(rank.exchange.held_experts(), 2 * MAX_TOKENS);
        let mut others = [next(&ranks.all[0])?, next(&ranks.all[1])?];
        for _ in 0..2 * passes {
            ranks.step_by_step(5)?;
            ranks.check("both ranks in the same layer")?;
            ranks.all.iter_mut().zip(&mut others).for_each(|it| mem::swap(&mut it.0.layer, it.1));
        }
        ranks.all[0].launch(WHOLE_ROUND, 4, false).expect_err("it has 5 tokens");
        mem::swap(&mut ranks.all[0].layer, &mut others[0]);
        ranks.step_by_step(5)?;
        ranks.all[0].expect_failure("differs from rank 1 in the round's layer")?;
        ranks.all[1].expect_failure("differs from rank 0 in the round's layer")?;
    }
    Ok(())
}

/// A rank's very first call is refused or never made, and it goes on to its next layer. A new exchange
/// then works with the same layers, and with one that only this rank has rebuilt.
pub fn stop_on_a_skipped_first_call(device: &Device) -> Outcome {
    let reference = Reference::new(device, PAYLOADS[0].1, SIZES)?;
    let build = |rank: &Rank| reference.layer(rank.exchange.held_experts(), 10);
    for is_refused in [true, false] {
        let mut ranks = reference.ranks(&reference.exchange(2), 2)?;
        ranks.load(|_| 5, false)?;
        for rank in &mut ranks.all {
            rank.layer = build(rank)?;
        }
        let mut next = [build(&ranks.all[0])?, build(&ranks.all[1])?];
        for _ in 0..2 {
            if is_refused {
                ranks.all[0].launch(WHOLE_ROUND, 6, false).expect_err("the layer has 10 rows");
            }
            mem::swap(&mut ranks.all[0].layer, &mut next[0]);
            ranks.step_by_step(5)?;
            ranks.all[0].expect_failure("differs from rank 1 in the round's layer")?;
            ranks.all[1].expect_failure("differs from rank 0 in the round's layer")?;
            mem::swap(&mut ranks.all[0].layer, &mut next[0]);
            ranks.renew_exchanges()?;
        }
        for what in ["the same layers", "a rebuilt layer"] {
            for _ in 0..2 {
                ranks.step_by_step(5)?;
                ranks.check(what)?;
                ranks.all.iter_mut().zip(&mut next).for_each(|it| mem::swap(&mut it.0.layer, it.1));
            }
            ranks.all[0].layer = build(&ranks.all[0])?;
            ranks.renew_exchanges()?;
        }
    }
    Ok(())
}

/// Experts that are dealt out in turn, with tokens that the layers route themselves.
pub fn follow_a_table(device: &Device, sizes: [usize; 4], count: usize, tokens: usize) -> Outcome {
    let reference = Reference::new(device, PAYLOADS[0].1, sizes)?.routed_by_logits()?;
    let table = (0..sizes[2]).map(|expert| count - 1 - expert % count);
    let builder = reference.exchange(count).rank_of_expert(table).max_tokens(tokens);
    let mut ranks = reference.ranks(&builder, count)?;
    for from_logits in [false, true] {
        ranks.from_logits = from_logits;
        ranks.load(|rank| tokens - rank % 3, false)?;
        ranks.step_by_step(tokens)?;
        ranks.check(if from_logits { "from logits" } else { "from ids" })?;
    }
    Ok(())
}

/// The last rank stays away from a round, from the first step or from the second.
pub fn time_out(device: &Device) -> Outcome {
    let (reference, timeout) =
        (Reference::new(device, PAYLOADS[0].1, SIZES)?, Duration::from_millis(300));
    for steps_taken in [0, 1] {
        let mut ranks = reference.ranks(&reference.exchange(2).timeout(timeout), 2)?;
        ranks.load(|_| 5, false)?;
        let [present, absent] = &mut ranks.all[..] else { unreachable!() };
        STEPS[..steps_taken].iter().try_for_each(|&step| absent.launch(step, 5, false))?;
        absent.stream.synchronize()?;
        let start = Instant::now();
        present.launch(WHOLE_ROUND, 5, false)?;
        while present.exchange.status().is_ok() && start.elapsed() < PATIENCE {
            thread::sleep(Duration::from_millis(1));
        }
        if !(timeout.mul_f32(0.9)..PATIENCE).contains(&start.elapsed()) {
            return Err(
                format!("a timeout of {timeout:?} showed after {:?}", start.elapsed()).into()
            );
        }
        present.expect_failure("timed out after 300ms, waiting for rank 1")?;
        if present.launch(WHOLE_ROUND, 5, false).map_err(|error| error.kind())
            != Err(ErrorKind::Exchange)
        {
            return Err("a round was launched after the timeout".into());
        }
        STEPS[steps_taken..].iter().try_for_each(|&step| absent.launch(step, 5, false))?;
        absent.expect_failure("rank 0 had stopped")?;
    }
    Ok(())
}

/// Mistakes that only show between ranks or between launches.
pub fn stop_on_mistakes(device: &Device) -> Outcome {
    let reference = Reference::new(device, PAYLOADS[2].1, SIZES)?;
    let pair = || {
        let mut ranks = reference.ranks(&reference.exchange(2), 2)?;
        ranks.load(|_| 5, false).map(|()| ranks)
    };
    let mut ranks = pair()?;
    for step in STEPS {
        ranks
            .all
            .iter_mut()
            .zip([5, 6])
            .try_for_each(|(rank, bound)| rank.launch(step, bound, false))?;
    }
    ranks.all[0].expect_failure("differs from rank 1")?;
    ranks.all[1].expect_failure("differs from rank 0")?;

    ranks = pair()?;
    for step in [STEPS[1], STEPS[2]] {
        ranks.all[0].launch(step, 5, false)?;
    }
    ranks.all[0].expect_failure("in that order")?;

    ranks = pair()?;
    let mut rescaled = Reference::new(device, PAYLOADS[2].1, SIZES)?;
    support::replace(&mut rescaled.tensors, "gate_up.input_scale", &[0.123f32]);
    ranks.all[1].layer = rescaled.layer(ranks.all[1].exchange.held_experts(), 2 * MAX_TOKENS)?;
    ranks.step_by_step(5)?;
    ranks.all[0].expect_failure("differs from rank 1")
}
