//! Setting up ranks, over windows of our own or the host's.

use std::{
    sync::{Arc, Mutex, OnceLock},
    time::Duration,
};

use itertools::Itertools;
use nibble_moe_codegen::{
    DType, Shape, Spec,
    exchange::{ExchangePlan, Placement},
};

use super::{Addresses, CpuRank, Engine, Exchange, GpuRank, Numbers, Rank, staged::keep_windows};
use crate::{
    Error, Result,
    device::Device,
    tensor::{Tensor, zeroed},
    turns::Seat,
};

const DEFAULT_MAX_TOKENS: usize = 256;
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
const WINDOW_ALIGNMENT: u64 = 64;

/// Collects the options of an [`Exchange`].
#[derive(Debug, Clone)]
#[must_use]
pub struct ExchangeBuilder {
    spec: Spec,
    shape: Shape,
    ranks: usize,
    rank_of_expert: Option<Vec<usize>>,
    max_tokens: usize,
    timeout: Duration,
}

/// Memory that is only ever used through its address.
struct Window {
    address: u64,
    _memory: Box<dyn Send + Sync>,
}

impl Exchange {
    /// Starts one for 2 to 64 ranks, from the declaration of a `layer` and its sizes. The shape's
    /// local experts are ignored. Every rank must give the same.
    pub fn builder(spec: Spec, shape: &Shape, ranks: usize) -> ExchangeBuilder {
        let (shape, max_tokens, timeout) = (shape.clone(), DEFAULT_MAX_TOKENS, DEFAULT_TIMEOUT);
        ExchangeBuilder { spec, shape, ranks, rank_of_expert: None, max_tokens, timeout }
    }
}

impl ExchangeBuilder {
    /// The rank of each expert; every rank needs at least one. If left out, ranks hold equal runs
    /// of consecutive experts, and the first ranks take one each of any that are over.
    pub fn rank_of_expert(self, ranks: impl IntoIterator<Item = usize>) -> Self {
        Self { rank_of_expert: Some(ranks.into_iter().collect()), ..self }
    }

    /// The most tokens that one rank may bring to a round, up to 65,536; 256 if left out. It sizes
    /// the windows.
    pub fn max_tokens(self, max_tokens: usize) -> Self {
        Self { max_tokens, ..self }
    }

    /// How long a rank waits for the others, each time that it does; a minute if left out.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// The size of each rank's window: the memory that the other ranks write and read.
    pub fn window_bytes(&self) -> Result<usize> {
        Ok(self.plan()?.layout.bytes)
    }

    /// Sets up all ranks in this process, one on each of these devices. Ranks may share a GPU or
    /// the CPU, and different GPUs must have peer access. It may compile, and waits for queued work.
    pub fn build(&self, devices: &[Device]) -> Result<Vec<Exchange>> {
        let plan = self.plan()?;
        self.check_count("devices", devices.len())?;
        if devices.iter().any(|device| device.is_cuda() != devices[0].is_cuda()) {
            return Err(Error::usage("the ranks must be all on GPUs or all on the CPU".into()));
        }
        let contexts = || devices.iter().filter_map(|device| device.0);
        for context in contexts() {
            let current = context.enter()?;
            contexts().try_for_each(|peer| current.reach(peer))?;
        }
        let windows = devices.iter().map(|device| Window::new(device, plan.layout.bytes));
        let windows: Arc<[Window]> = windows.collect::<Result<_>>()?;
        let targets = Vec::from_iter(windows.iter().map(|window| window.address));
        // Scattered experts count from 0 on every rank, so ranks on one device may have like layers.
        let is_scattered =
            |&rank: &usize| plan.placement.experts_of(rank).windows(2).any(|it| it[0] + 1 < it[1]);
        let (mut seats, mut has_twins) = (Vec::from_iter(devices.iter().map(|_| None)), false);
        let by_device = (0..self.ranks).into_group_map_by(|&rank| devices[rank].ordinal());
        for (gpu, ranks) in by_device.into_iter().filter(|(_, ranks)| ranks.len() > 1) {
            has_twins |= ranks.iter().any(is_scattered);
            if gpu.is_some() {
                let table = Seat::at_one_table(ranks.len(), self.timeout);
                ranks.into_iter().zip(table).for_each(|(rank, seat)| seats[rank] = Some(seat));
            }
        }
        let exchange = |(rank, (device, seat))| {
            let addresses =
                Addresses { window: targets[rank], targets: targets.clone(), is_staged: false };
            // SAFETY: the windows are new and within reach, each rank keeps all of them, and none
            // can start a round before this returns.
            let exchange = unsafe { self.start(device, rank, addresses, seat, has_twins) };
            exchange.inspect(|exchange| keep_windows(exchange, windows.clone()))
        };
        devices.iter().zip(seats).enumerate().map(exchange).collect()
    }

    /// Sets up one rank over the host's memory. `windows` has the address of every rank's window,
    /// this one's included, as `device` sees it. They need no initial contents. It may compile, and
    /// waits for queued work.
    ///
    /// Windows are aligned to 64 bytes. Where such ranks share a GPU, the host must queue each step
    /// on all of them before the next, also when it replays graphs.
    ///
    /// # Safety
    /// - Each window has [`Self::window_bytes`] that `device` can read and write, and its own rank's
    ///   is that device's memory. Nothing else uses them.
    /// - Every rank is attached to the same windows, with the same release and options.
    /// - No rank starts a round before all have returned from this call.
    /// - A window stays valid until every rank has finished its last round.
    pub unsafe fn attach(&self, device: &Device, rank: usize, windows: &[u64]) -> Result<Exchange> {
        self.check_count("windows", windows.len())?;
        let window = windows.get(rank).copied().unwrap_or_default();
        let addresses = Addresses { window, targets: windows.to_vec(), is_staged: false };
        // SAFETY: by the caller's terms.
        unsafe { self.start(device, rank, addresses, None, false) }
    }

    pub(super) fn plan(&self) -> Result<ExchangePlan> {
        let table = self.rank_of_expert.as_deref();
        let placement = Placement::new(self.shape.experts(), self.ranks, table)?;
        ExchangePlan::new(&self.spec, &self.shape, placement, self.max_tokens)
    }

    fn check_count(&self, what: &str, count: usize) -> Result<()> {
        if count == self.ranks {
            return Ok(());
        }
        let ranks = self.ranks;
        Err(Error::usage(format!("there are {count} {what} for {ranks} ranks; pass one for each")))
    }

    /// # Safety
    /// As for [`Self::attach`].
    pub(super) unsafe fn start(
        &self,
        device: &Device,
        rank: usize,
        addresses: Addresses,
        seat: Option<Seat>,
        has_twins: bool,
    ) -> Result<Exchange> {
        let (plan, ranks) = (self.plan()?, self.ranks);
        if rank >= ranks {
            return Err(Error::usage(format!("`rank` is {rank}, but must be below {ranks}")));
        }
        if let Some(bad) = [&addresses.window]
            .into_iter()
            .chain(&addresses.targets)
            .find(|&&it| it == 0 || !it.is_multiple_of(WINDOW_ALIGNMENT))
        {
            return Err(Error::tensor(format!(
                "a window is at {bad:#x}, but must be memory that is aligned to {WINDOW_ALIGNMENT} bytes"
            )));
        }
        let mailboxes = [plan.layout.records_at];
        let outbox = addresses.is_staged.then_some(addresses.targets[0]);
        for address in outbox.into_iter().chain([addresses.window]) {
            // SAFETY: by the caller's terms it is this device's, and no rank has started.
            unsafe { Tensor::from_raw(device, address, DType::U8, &mailboxes, 0) }?
                .copy_from(&Tensor::zeros(&Device::cpu(), DType::U8, &mailboxes)?)?;
        }

        let choices = |tokens| -> Result<_> {
            let allocate = |dtype| Tensor::allocate(device, dtype, &[tokens, self.shape.top_k()]);
            Ok([allocate(DType::I32)?, allocate(DType::F32)?])
        };
        let engine = match device.0 {
            Some(context) => Engine::Gpu(GpuRank::new(context, &plan, &addresses.targets)?),
            None => Engine::Cpu(CpuRank::default()),
        };
        Ok(Exchange(Arc::new(Rank {
            rank,
            device: device.clone(),
            experts: plan.placement.experts_of(rank),
            timeout: self.timeout,
            addresses,
            chosen: choices(self.max_tokens)?,
            received: choices(ranks * self.max_tokens)?,
            engine,
            plan,
            layers: Mutex::new(Numbers::new(has_twins)),
            seat,
            windows: OnceLock::new(),
        })))
    }
}

impl Window {
    fn new(device: &Device, bytes: usize) -> Result<Self> {
        if device.is_cuda() {
            let memory = Tensor::allocate(device, DType::U8, &[bytes])?;
            return Ok(Self { address: memory.address(), _memory: Box::new(memory) });
        }
        let mut memory = zeroed::<u8>(bytes + WINDOW_ALIGNMENT as usize)?;
        let address = (memory.as_mut_ptr() as u64).next_multiple_of(WINDOW_ALIGNMENT);
        Ok(Self { address, _memory: Box::new(memory) })
    }
}
