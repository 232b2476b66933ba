//! Queuing a call's program on a GPU.

use std::sync::Arc;

use nibble_moe_codegen::{CallAddresses, DType, Plan, Program, Request, RouteAddresses, Strided};
use smallvec::SmallVec;

use super::Job;
use crate::{
    Result,
    cuda::{Chain, Context, Current, Function, Queue, Rows, Way, tensor_map},
    tensor::{Tensor, stride},
};

/// Fewer launches than this are cheap enough one by one, and then overlap with the host's kernels.
const LEAST_CHAINED_LAUNCHES: usize = 3;

/// A plan, loaded.
pub(crate) struct Kernels {
    pub plan: Plan,
    pub(super) context: &'static Context,
    pub(super) pdl: bool,
    /// By program. They are dropped before the functions that they launch.
    chains: Vec<Option<Chain>>,
    /// By kernel.
    pub(super) functions: Vec<Arc<Function>>,
}

impl Kernels {
    /// Takes a function for each of the plan's kernels.
    pub(super) fn new(
        context: &'static Context,
        plan: Plan,
        functions: Vec<Arc<Function>>,
        pdl: bool,
    ) -> Result<Self> {
        let (current, packed) = (context.enter()?, vec![0; plan.planner().parts.len()]);
        let chain = |program: &Program| {
            let nowhere = CallAddresses { tokens: 1, packed: &packed, ..Default::default() };
            let kernels = plan.launches(program, &nowhere).map(|it| {
                (&*functions[it.kernel], it.arguments, pdl && plan.starts_early(program, &it))
            });
            // SAFETY: the plan made the arguments, and says which kernels wait.
            let chain = unsafe { Chain::new(&current, kernels) };
            // Drivers before 12.3 cannot capture overlapping kernels.
            chain
                .inspect_err(|error| tracing::warn!(%error, "kernels will be launched one by one"))
                .ok()
        };
        let is_long = |program: &&Program| {
            program.kernels().count() >= LEAST_CHAINED_LAUNCHES && !program.request().in_turn
        };
        let chains = plan.programs().iter().map(|it| Some(it).filter(is_long).and_then(chain));
        Ok(Self { chains: chains.collect(), plan, context, pdl, functions })
    }
}

impl Job {
    fn addresses<'a>(&self, packed: &'a [u64], borrowed: &'a [(u64, DType)]) -> CallAddresses<'a> {
        let options = &self.options;
        let address = Tensor::address;
        let rows = |it: &Tensor| Strided { address: address(it), stride: stride(it) as u64 };
        CallAddresses {
            tokens: self.tokens() as u32,
            packed,
            borrowed,
            workspace: address(&self.workspace),
            input: rows(&self.input),
            input_scales: self.quantized_input().map(|rows| rows.scale_addresses()),
            output: rows(&self.output),
            route: RouteAddresses {
                logits: options.logits.as_ref().map(|it| (rows(it), it.dtype())),
                ids: options.ids.as_ref().map(address),
                ids_are_wide: options.ids.as_ref().is_some_and(|ids| ids.dtype() == DType::I64),
                weights: options.weights.as_ref().map(address),
                recorded: options.recorded_choice.as_ref().map(|it| it.each_ref().map(address)),
            },
            unsummed: options.unsummed,
        }
    }

    /// Queues a checked job's kernels. Our own memory waits for queued work before it is freed, and
    /// borrowed memory outlives it by the terms of `Tensor::from_raw`.
    pub(crate) fn enqueue(&self, current: &Current, queue: &Queue) -> Result<()> {
        let Kernels { plan, pdl, chains, functions, .. } = self.layer.kernels()?;
        let weights = self.layer.stages.iter().filter_map(|stage| stage.weights());
        let packed: SmallVec<[u64; 12]> = weights.map(|it| it.memory.address()).collect();
        let borrowed = self.options.borrowed.iter().map(|it| (it.address(), it.dtype()));
        let borrowed: SmallVec<[_; 8]> = borrowed.collect();
        let call = self.addresses(&packed, &borrowed);
        let request = Request {
            has_logits: call.route.logits.is_some(),
            has_codes: call.input_scales.is_some(),
            only_routes: self.options.only_routes,
            in_turn: !self.options.recorded.is_empty(),
        };
        let index = plan.program_for(call.tokens, request);
        let program = &plan.programs()[index];
        let mut launches: SmallVec<[_; 8]> = plan.launches(program, &call).collect();
        for launch in &mut launches {
            launch.arguments.encode_maps(|map| tensor_map::encode(current, map))?;
        }

        if let Some(chain) = &chains[index] {
            let launches =
                launches.iter().map(|it| (&*functions[it.kernel], it.blocks, &it.arguments));
            // SAFETY: the chain has this program's kernels, and the job was checked.
            if unsafe { chain.try_launch(current, queue, launches) }? {
                return Ok(());
            }
        }
        let mut parts = plan.parts_of(program).peekable();
        for launch in &launches {
            let start_early = *pdl && plan.starts_early(program, launch);
            let (function, arguments) = (&functions[launch.kernel], launch.arguments.as_bytes());
            // SAFETY: the plan made the arguments for this kernel, and the job was checked.
            unsafe { function.launch(current, queue, launch.blocks, arguments, start_early) }?;
            if let Some(part) = parts.next()
                && parts.peek().is_none_or(|next| next.role != part.role)
            {
                for recorded in self.records_of(part) {
                    let result = program.rows(part.wiring.output, &plan.planner().parts, &call);
                    record(current, queue, recorded, result)?;
                }
            }
        }
        Ok(())
    }
}

/// Copies out what a part of a checked job wrote, before a later one adds to that.
fn record(_: &Current, queue: &Queue, recorded: &Tensor, result: Strided) -> Result<()> {
    let (to, Strided { address, stride }) = (recorded.extent(), result);
    let from = Rows { address, pitch: stride as usize * recorded.dtype().size(), ..to };
    // SAFETY: the job was checked, so the tensor has the buffer's type and rows, is no wider, and
    // lies apart from it.
    unsafe { queue.copy(Way::Within, to, from) }
}
