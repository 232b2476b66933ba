//! Gives each step of some programs its kernel and its grid.

use super::{Planner, Use};
use crate::{
    emit::{self, ByTeams, CallEmitter, Emitter, SORT_THREADS, SUM_THREADS, Source},
    kernel::Kernel,
    program::{self, Grid, Op, Program, Step},
    schedule::Schedule,
    spec::{Gemm, Part, Role},
};

/// The kernels, and what each is for.
pub(super) fn kernels(planner: &Planner, programs: &mut [Program]) -> (Vec<Kernel>, Vec<Use>) {
    let Planner { parts, target, .. } = planner;
    programs.iter_mut().for_each(|program| program.pair_steps(*target));
    let layers = Vec::from_iter(parts.iter().map(|it| Emitter::new(&it.definition, &it.shape)));
    let (mut kernels, mut uses, mut rows) = (Vec::new(), Vec::new(), Vec::new());
    for (firsts, runs_beside) in assign_kernels(parts, programs) {
        let gates = Vec::from_iter(firsts.iter().map(|first| {
            let steps = served_as(first, programs).filter(|(program, _)| !program.request.in_turn);
            program::gates(&Vec::from_iter(steps), parts[first.part].definition.pdl())
        }));
        let emitters =
            Vec::from_iter(firsts.iter().zip(&gates).map(|(first, gates)| CallEmitter {
                layer: &layers[first.part],
                target: *target,
                gates,
                runs_beside,
                may_accumulate: parts[first.part].role == Some(Role::Router)
                    || served_as(first, programs).any(|(it, index)| it.steps[index].accumulates()),
                takes_input_rows: first.op.takes_input_rows(),
            }));
        let emitted = match firsts[..] {
            [_, Step { pair: Some(pair), .. }] => {
                let halves = [0, 1].map(|half| short_step(&emitters[half], firsts[half].op));
                let names =
                    [0, 1].map(|half| parts[firsts[half].part].role.map_or("", Role::prefix));
                ByTeams { kernel: emit::pair(halves, names, pair), rows_per_block: 1 }
            }
            _ => emit(&emitters[0], firsts[0].op),
        };
        kernels.push(emitted.kernel);
        rows.push(emitted.rows_per_block);
        let gates = if target.facts().has_pdl { gates.concat() } else { Vec::new() };
        uses.push(Use { steps: firsts, gates });
    }
    for step in programs.iter_mut().flat_map(|program| &mut program.steps) {
        step.grid = grid(step, &layers[step.part], rows[step.kernel], planner.sm_count);
    }
    (kernels, uses)
}

/// For each kernel, the first steps that launch it and whether they run beside another. Steps that
/// run one op for parts of one role share a kernel, so a router has the same kernels however many
/// terms it turns out to need.
fn assign_kernels(parts: &[Part], programs: &mut [Program]) -> Vec<(Vec<Step>, bool)> {
    let job = |step: &Step| (parts[step.part].role, step.op);
    let mut kernels: Vec<(Vec<Step>, bool)> = Vec::new();
    for band in programs.chunk_by_mut(|a, b| a.tokens == b.tokens) {
        // Pairs come first, since half of one also serves a lone step of the same token counts.
        let mut halves = Vec::new();
        for (program, count) in itertools::iproduct!(0..band.len(), [2, 1]) {
            let (program, mut start) = (&mut band[program], 0);
            for length in Vec::from_iter(program.launches().map(<[_]>::len)) {
                let (is_beside, in_turn) = (program.runs_beside(start), program.request.in_turn);
                let steps = &mut program.steps[start..][..length];
                start += length;
                if length != count {
                    continue;
                }
                let in_pair = halves.iter().find(|it: &&Step| job(it) == job(&steps[0]));
                if let (Some(half), 1, false) = (in_pair, length, is_beside) {
                    (steps[0].kernel, steps[0].half) = (half.kernel, half.half);
                    continue;
                }
                // Calls that run in turn heed no gates, so any kernel of an op serves them.
                let serves = |(firsts, beside): &(Vec<Step>, bool)| {
                    firsts.iter().map(job).eq(steps.iter().map(job))
                        && (*beside == is_beside || in_turn)
                };
                let kernel = kernels.iter().position(serves).unwrap_or(kernels.len());
                for (half, step) in steps.iter_mut().enumerate() {
                    (step.kernel, step.half) = (kernel, half);
                }
                if kernel == kernels.len() {
                    kernels.push((steps.to_vec(), is_beside));
                }
                if length == 2 {
                    halves.extend_from_slice(steps);
                }
            }
        }
    }
    kernels
}

/// Each step that runs the same code as this one, as its program and its index there.
fn served_as<'a>(
    first: &'a Step,
    programs: &'a [Program],
) -> impl Iterator<Item = (&'a Program, usize)> {
    let steps = programs.iter().flat_map(|it| (0..it.steps.len()).map(move |index| (it, index)));
    steps.filter(|&(it, index)| {
        (it.steps[index].kernel, it.steps[index].half) == (first.kernel, first.half)
    })
}

/// The steps that can be half of a pair.
fn short_step(emitter: &CallEmitter, op: Op) -> Source {
    match op {
        Op::SlotGemm(gemm, slot) => emitter.slot_gemm(gemm, &slot),
        _ => emitter.top_k(),
    }
}

fn emit(emitter: &CallEmitter, op: Op) -> ByTeams {
    let kernel = match op {
        Op::QuantizeInput { to_fp8 } => return emitter.quantize_input(to_fp8),
        Op::QuantizingSort { to_fp8 } => return emitter.quantizing_sort(to_fp8),
        Op::QuantizeIntermediate { to_fp8: true } => return emitter.fp8_intermediate(),
        Op::QuantizeIntermediate { to_fp8: false } => return emitter.quantize_panels(),
        Op::TopK | Op::SlotGemm(..) => short_step(emitter, op).kernel,
        Op::Sort { passes_on_fp8_scales } => emitter.sort(passes_on_fp8_scales),
        Op::TiledGemm(gemm, tiled, own_sort) => emitter.tiled_gemm(gemm, &tiled, own_sort),
        Op::Sum => emitter.sum(),
        Op::NormedSum { from_panels } => emitter.normed_sum(from_panels),
        Op::Norm => emitter.norm(),
    };
    ByTeams { kernel, rows_per_block: 1 }
}

fn grid(
    step: &Step,
    Emitter { problem, .. }: &Emitter,
    rows_per_block: u32,
    sm_count: u32,
) -> Grid {
    match (step.op, step.schedule) {
        (Op::QuantizeInput { .. }, _) => Grid::InputRows { rows_per_block },
        (Op::QuantizeIntermediate { .. }, _) if !problem.is_routed => {
            Grid::InputRows { rows_per_block }
        }
        (Op::Sort { .. }, _) => Grid::Sort { threads: SORT_THREADS, most: sm_count },
        (Op::QuantizingSort { .. }, _) => {
            Grid::SortAndInputRows { threads: SORT_THREADS, most: sm_count, rows_per_block }
        }
        (Op::QuantizeIntermediate { .. }, Schedule::Tiled(tiles)) => {
            let tile_tokens = tiles.first.tile_tokens;
            Grid::Tiles { tile_tokens, row_tiles: tile_tokens / rows_per_block, most: u32::MAX }
        }
        (Op::TiledGemm(gemm, tiled, _), _) if !problem.is_routed => {
            Grid::DenseTiles { gemm, tiled, sm_count }
        }
        (Op::TiledGemm(gemm, tiled, _), _) => Grid::Tiles {
            tile_tokens: tiled.tile_tokens,
            row_tiles: problem.matrix(gemm).row_tiles(tiled.tile_rows),
            most: if tiled.persistent {
                tiled.resident_blocks(problem, gemm, sm_count)
            } else {
                u32::MAX
            },
        },
        (Op::SlotGemm(_, slot), _) if slot.tokens > 1 => Grid::Fixed(slot.blocks_per_token),
        (Op::SlotGemm(Gemm::GateUp, slot), _) => {
            Grid::PerToken(slot.blocks_per_token * problem.input_rows.max(1))
        }
        (Op::SlotGemm(_, slot), _) => Grid::PerToken(slot.blocks_per_token),
        (Op::Sum, _) => Grid::PerToken((problem.hidden / 8).div_ceil(SUM_THREADS)),
        _ => Grid::PerToken(1),
    }
}
