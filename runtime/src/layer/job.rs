//! A call with all its buffers: checking it, and carrying it out on either device.

use std::sync::Arc;

use half::{bf16, f16};
use nibble_moe_codegen::{CallAddresses, DType, RouteAddresses, spec::Definition};

use super::{Engine, Prepared};
use crate::{
    Error, Result, Stream, Tensor,
    cuda::{Current, Queue},
};

/// Kernels move the rows of the input and the output in pieces of this many bytes.
const ROW_ALIGNMENT: usize = 16;

/// Holds a share of everything that it uses, so that a graph can keep it. Making one only counts
/// references.
#[derive(Clone)]
pub(crate) struct Job {
    pub(super) layer: Arc<Prepared>,
    pub(super) input: Tensor,
    pub(super) routing: Routing,
    pub(super) output: Tensor,
    pub(crate) workspace: Tensor,
    pub(super) selection: Selection,
}

#[derive(Clone)]
pub(super) enum Routing {
    TopK { ids: Tensor, weights: Tensor },
    Logits { logits: Tensor, record: Option<(Tensor, Tensor)> },
}

/// Which of a call's launches are queued, one bit for each position.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Selection(u64);

impl Selection {
    pub const ALL: Self = Self(u64::MAX);

    pub fn of(positions: &[usize]) -> Self {
        Self(positions.iter().fold(0, |bits, position| bits | 1 << position))
    }

    pub fn contains(self, position: usize) -> bool {
        self.0 >> position & 1 == 1
    }
}

/// One of a call's matrices, each of which has a row per token.
struct Operand<'a> {
    name: &'static str,
    tensor: &'a Tensor,
    dtypes: &'static [DType],
    columns: usize,
    spacing: Spacing,
    written: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Spacing {
    Dense,
    Strided,
    /// Strided, with every row aligned to `ROW_ALIGNMENT`.
    Aligned,
}

impl Job {
    /// Checks the job, then runs it, queues it, or adds it to the stream's capture.
    pub(super) fn submit(self, stream: &Stream) -> Result<()> {
        self.check(stream)?;
        if self.tokens() == 0 {
            return Ok(());
        }
        if let Some(captured) = &mut *stream.captured() {
            captured.push(self);
            return Ok(());
        }
        let Some(queue) = &stream.queue else { return self.evaluate() };
        let current = queue.context.enter()?;
        let _claim =
            self.workspace.gpu().map(|memory| memory.claim(&current, queue)).transpose()?;
        self.enqueue(&current, queue)
    }

    fn tokens(&self) -> usize {
        self.input.shape()[0]
    }

    fn operands(&self) -> [Option<Operand<'_>>; 5] {
        use {DType::*, Spacing::*};
        let shape = &self.layer.shape;
        let operand = |name, tensor, dtypes, columns, spacing, written| {
            Some(Operand { name, tensor, dtypes, columns, spacing, written })
        };
        let (logits, choice, recorded) = match &self.routing {
            Routing::TopK { ids, weights } => (None, Some((ids, weights)), false),
            Routing::Logits { logits, record } => {
                (Some(logits), record.as_ref().map(|(ids, weights)| (ids, weights)), true)
            }
        };
        let (experts, top_k) = (shape.experts(), shape.top_k());
        [
            operand("x", &self.input, &[Bf16], shape.hidden(), Aligned, false),
            logits.and_then(|it| operand("logits", it, &[F32, Bf16, F16], experts, Strided, false)),
            choice.and_then(|(ids, _)| operand("ids", ids, &[I32], top_k, Dense, recorded)),
            choice.and_then(|(_, it)| operand("weights", it, &[F32], top_k, Dense, recorded)),
            operand("out", &self.output, &[Bf16], shape.hidden(), Aligned, true),
        ]
    }

    fn check(&self, stream: &Stream) -> Result<()> {
        let Prepared { spec, shape, device, max_tokens, .. } = &*self.layer;
        if stream.device() != *device {
            return Err(Error::Usage(format!(
                "the stream is on {}, but the layer is on {device}; use a stream of that device",
                stream.device()
            )));
        }
        if matches!(self.routing, Routing::Logits { .. }) && Definition::of(spec).routing.is_none()
        {
            return Err(Error::Usage(format!(
                "`{}` declares no routing, so it cannot take logits; pass top-k ids and weights, \
                 or declare `routing`",
                spec.name()
            )));
        }
        let &[tokens, _] = self.input.shape() else {
            return Err(Error::Tensor(format!(
                "`x` is {}, but must be BF16 [tokens, {}]",
                self.input.describe(),
                shape.hidden()
            )));
        };
        if tokens > *max_tokens {
            return Err(Error::Usage(format!(
                "the call has {tokens} tokens, but the layer was built for at most {max_tokens}; \
                 raise `max_tokens` or split the batch"
            )));
        }

        let operands = self.operands();
        operands.iter().flatten().try_for_each(|operand| operand.check(tokens))?;
        let buffers = || {
            let matrices = operands.iter().flatten().map(|it| (it.name, it.tensor, it.written));
            matrices.chain([("workspace", &self.workspace, true)])
        };
        for (index, (name, tensor, written)) in buffers().enumerate() {
            if tensor.device() != *device {
                return Err(Error::Tensor(format!(
                    "`{name}` is on {}, but the layer is on {device}; move it there",
                    tensor.device()
                )));
            }
            let clash = buffers().take(index).find(|&(_, other, other_written)| {
                (written || other_written) && tensor.overlaps(other)
            });
            if let Some((other, ..)) = clash {
                return Err(Error::Tensor(format!(
                    "`{name}` overlaps `{other}`; give whatever is written memory of its own"
                )));
            }
        }
        let (held, needed) = (self.workspace.extent().bytes(), self.layer.workspace_bytes(tokens));
        if held < needed {
            return Err(Error::Tensor(format!(
                "the workspace has {held} bytes, but `{}` needs {needed} for {tokens} tokens; size \
                 a shared one for the largest `workspace_bytes`",
                spec.name()
            )));
        }
        Ok(())
    }

    /// Queues a checked job's kernels.
    pub(crate) fn enqueue(&self, current: &Current, queue: &Queue) -> Result<()> {
        let Engine::Gpu(gpu) = &self.layer.engine else {
            unreachable!("the devices were compared")
        };
        let address = |tensor: &Tensor| tensor.extent().address;
        let route = match &self.routing {
            Routing::TopK { ids, weights } => {
                RouteAddresses::TopK { ids: address(ids), weights: address(weights) }
            }
            Routing::Logits { logits, record } => RouteAddresses::Logits {
                logits: address(logits),
                dtype: logits.dtype(),
                stride: stride(logits) as u64,
                record: record.as_ref().map(|(ids, weights)| (address(ids), address(weights))),
            },
        };
        let addresses = CallAddresses {
            tokens: self.tokens() as u32,
            packed: address(&gpu.weights.memory),
            workspace: address(&self.workspace),
            input: address(&self.input),
            input_stride: stride(&self.input) as u64,
            output: address(&self.output),
            output_stride: stride(&self.output) as u64,
            route,
        };
        // SAFETY: the job was checked. Our own memory waits for queued work before it is freed,
        // and borrowed memory outlives it by the terms of `Tensor::from_raw`.
        unsafe { gpu.enqueue(current, queue, &addresses, self.selection) }
    }

    /// Runs a checked job on the CPU.
    pub(crate) fn evaluate(&self) -> Result<()> {
        let Engine::Cpu(cpu) = &self.layer.engine else {
            unreachable!("the devices were compared")
        };
        let (ids, weights) = match &self.routing {
            Routing::TopK { ids, weights } => (ids.to_vec()?, weights.to_vec()?),
            Routing::Logits { logits, record } => {
                let (ids, weights) = cpu.route(&widened(logits)?);
                if let Some(record) = record {
                    record.0.write_host(bytemuck::cast_slice(&ids));
                    record.1.write_host(bytemuck::cast_slice(&weights));
                }
                (ids, weights)
            }
        };
        let output = cpu.forward(&self.input.to_vec()?, &ids, &weights);
        self.output.write_host(bytemuck::cast_slice(&output));
        Ok(())
    }
}

impl Operand<'_> {
    fn check(&self, tokens: usize) -> Result<()> {
        let &Self { name, tensor, dtypes, columns, spacing, .. } = self;
        if !dtypes.contains(&tensor.dtype()) || tensor.shape() != [tokens, columns] {
            let dtypes: Vec<_> = dtypes.iter().map(DType::to_string).collect();
            return Err(Error::Tensor(format!(
                "`{name}` is {}, but must be {} [{tokens}, {columns}]",
                tensor.describe(),
                dtypes.join(" or ")
            )));
        }
        let (stride, size) = (stride(tensor), tensor.dtype().size());
        let alignment = if spacing == Spacing::Aligned { ROW_ALIGNMENT } else { size };
        if spacing == Spacing::Dense && stride != columns {
            return Err(Error::Tensor(format!(
                "`{name}` has a row stride of {stride}, but must be dense; pass a contiguous copy"
            )));
        }
        if !(stride * size).is_multiple_of(alignment) {
            return Err(Error::Tensor(format!(
                "`{name}` has a row stride of {stride}, but it must be a multiple of {}; pass a \
                 contiguous copy",
                alignment / size
            )));
        }
        if stride as u64 > CallAddresses::MAX_STRIDE {
            return Err(Error::Tensor(format!(
                "`{name}` has a row stride of {stride}, but the limit is {}; pass a contiguous copy",
                CallAddresses::MAX_STRIDE
            )));
        }
        if tokens as u64 * stride as u64 > CallAddresses::MAX_SPAN {
            return Err(Error::Tensor(format!(
                "`{name}` has {tokens} rows with a stride of {stride}, but may span at most {} \
                 elements; pass a contiguous copy or fewer tokens",
                CallAddresses::MAX_SPAN
            )));
        }
        if !tensor.is_aligned(alignment as u64) {
            return Err(Error::Tensor(format!(
                "`{name}` does not start at a multiple of {alignment} bytes; pass a fresh copy"
            )));
        }
        Ok(())
    }
}

/// A matrix's row stride, which means nothing until it has a second row.
fn stride(matrix: &Tensor) -> usize {
    if matrix.shape()[0] > 1 { matrix.row_stride() } else { matrix.shape()[1] }
}

fn widened(logits: &Tensor) -> Result<Vec<f32>> {
    Ok(match logits.dtype() {
        DType::Bf16 => logits.to_vec()?.into_iter().map(bf16::to_f32).collect(),
        DType::F16 => logits.to_vec()?.into_iter().map(f16::to_f32).collect(),
        _ => logits.to_vec()?,
    })
}
