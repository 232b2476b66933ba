//! Dispatch and combine between expert-parallel ranks. `exchange/protocol.cuh` describes the protocol.

mod builder;
mod cpu;
mod gpu;
mod numbers;
mod report;
mod round;
pub mod staged;

use std::{
    sync::{Arc, Mutex, OnceLock},
    time::Duration,
};

use nibble_moe_codegen::exchange::ExchangePlan;

use self::{cpu::CpuRank, gpu::GpuRank, numbers::Numbers};
use crate::{
    Result,
    device::Device,
    module::{Module, Route},
    tensor::Tensor,
    turns::Seat,
    workspace::Workspace,
};

pub use builder::ExchangeBuilder;
pub use round::Round;

/// One rank's end of dispatch and combine: it sends its tokens to the ranks that hold their experts,
/// runs its own experts on what arrives, and adds up what comes back.
///
/// Layers with the same sizes, types and `dispatch` may share it, one round at a time. Every rank
/// must build its layers in the same order, and first bring them in the same order, which is how the
/// ranks tell them apart.
///
/// A refused call counts as bringing its layer; `replace_weights` and `with_schedule` make no new
/// one. The result differs from one rank's by the rounding of each rank's sum, which are added in
/// FP32 by rising rank.
#[derive(Debug)]
pub struct Exchange(Arc<Rank>);

#[derive(derive_more::Debug)]
#[debug("rank {rank} of {} on {device}", plan.placement.ranks())]
struct Rank {
    plan: ExchangePlan,
    rank: usize,
    device: Device,
    experts: Vec<usize>,
    timeout: Duration,
    addresses: Addresses,
    /// Ids and weights: of this rank's tokens if it routes them, and of the rows that it receives.
    chosen: [Tensor; 2],
    received: [Tensor; 2],
    engine: Engine,
    layers: Mutex<Numbers>,
    /// If other ranks of this process share its GPU.
    seat: Option<Seat>,
    /// What keeps every rank's window. It is dropped last, once this rank's work is done.
    windows: OnceLock<Box<dyn Send + Sync>>,
}

struct Addresses {
    window: u64,
    /// Where each rank's part is written and read: its window, or if staged, this rank's outbox.
    targets: Vec<u64>,
    is_staged: bool,
}

enum Engine {
    Cpu(CpuRank),
    Gpu(GpuRank),
}

impl Exchange {
    /// Describes a round, in which every rank must take part, with or without tokens. The arguments
    /// are those of a layer's call, with this rank's tokens and the ids of all ranks' experts.
    ///
    /// The layer holds [`Self::held_experts`], and serves `ranks × tokens_per_rank` tokens.
    pub fn round<'a>(
        &'a self,
        layer: &'a Module,
        x: &'a Tensor,
        route: Route<'a>,
        out: &'a mut Tensor,
        workspace: &'a mut Workspace,
    ) -> Round<'a> {
        Round { rank: &self.0, layer, x, route, out, workspace, tokens_per_rank: self.max_tokens() }
    }

    /// Whether all is well so far. It never waits, so poll it, or ask once the stream has finished.
    ///
    /// It fails if a rank timed out or has failed, if a round's steps were out of order, or if
    /// ranks differ in the layer, `tokens_per_rank`, the options or NVFP4's input scale.
    ///
    /// After an error the exchange is over for all ranks: nothing waits or is sent any more, and
    /// outputs are NaN. Build a new one.
    pub fn status(&self) -> Result<()> {
        self.0.status()
    }

    /// The ids of the experts that this rank holds, in the order that its layer has them. If they
    /// are consecutive they are its `local_experts`; if not, those count them from 0.
    pub fn held_experts(&self) -> &[usize] {
        &self.0.experts
    }

    /// This rank's number.
    pub fn rank(&self) -> usize {
        self.0.rank
    }

    /// How many ranks there are.
    pub fn ranks(&self) -> usize {
        self.0.plan.placement.ranks()
    }

    /// The most tokens that one rank may bring to a round.
    pub fn max_tokens(&self) -> usize {
        self.0.plan.max_tokens
    }
}

impl Rank {
    fn status(&self) -> Result<()> {
        let report = match &self.engine {
            Engine::Cpu(cpu) => &cpu.report,
            Engine::Gpu(gpu) => gpu.report.get(),
        };
        // It will launch no more rounds.
        report
            .status(self.rank, self.timeout)
            .inspect_err(|_| self.seat.iter().for_each(Seat::leave))
    }
}
