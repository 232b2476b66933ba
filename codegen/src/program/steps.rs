//! Which kernels a part runs under a schedule, in order.
//!
//! Activations are rotated and quantized inside other kernels where that is faster. The per-slot GEMMs do it
//! themselves. A tiled GEMM would round a token again for each expert and tile of rows, so the sort
//! or a kernel of its own does. The first GEMM quantizes its results too, unless that needs
//! more of a row than a tile has.

use super::{Op, Request, Scheduled};
use crate::{schedule::Schedule, spec::Gemm};

pub(super) fn ops(scheduled: &Scheduled, request: Request) -> Vec<Op> {
    let Scheduled { problem, schedule, own_sorts, .. } = *scheduled;
    let mut ops = Vec::from_iter((problem.is_routed && request.has_logits).then_some(Op::TopK));
    if request.only_routes {
        return ops;
    }
    let [converts, converts_second] = [Gemm::GateUp, Gemm::Down].map(|it| problem.converts(it));
    match schedule {
        Schedule::ByRows => ops.push(Op::Norm),
        Schedule::PerSlot(slots) => {
            ops.extend(
                (request.has_codes && !converts).then_some(Op::QuantizeInput { to_fp8: false }),
            );
            ops.extend(
                slots
                    .iter()
                    .map(|(gemm, slot)| Op::SlotGemm(gemm, slot.on_input_rows(gemm, problem))),
            );
            ops.extend(problem.norms.then_some(Op::NormedSum { from_panels: false }));
        }
        Schedule::Tiled(tiles) => {
            let to_fp8 = tiles.first.main_loop.operands.is_fp8();
            let sorts = problem.is_routed && own_sorts.is_none();
            if converts && sorts && tiles.first.is_quantized_in_sort() {
                ops.push(Op::QuantizingSort { to_fp8 });
            } else {
                ops.extend((converts || request.has_codes).then_some(Op::QuantizeInput { to_fp8 }));
                let passes_on_fp8_scales = tiles.first.has_row_scales(problem);
                ops.extend(sorts.then_some(Op::Sort { passes_on_fp8_scales }));
            }
            let quantizes_between = converts_second && !tiles.first.converts_results(problem);
            for (gemm, &tiled) in tiles.iter() {
                let is_between = gemm == Gemm::Down && quantizes_between;
                ops.extend(is_between.then_some(Op::QuantizeIntermediate { to_fp8 }));
                ops.push(Op::TiledGemm(gemm, tiled, own_sorts.map(|it| *it.get(gemm))));
            }
            let sum = if problem.norms { Op::NormedSum { from_panels: true } } else { Op::Sum };
            ops.extend(problem.is_routed.then_some(sum));
        }
    }
    ops
}
