//! The layer itself: gather, two products around the epilogue, and the weighted sum.

use half::bf16;
use nibble_moe_codegen::spec::{BinaryOp, Definition};
use rayon::prelude::*;

use super::CpuLayer;
use super::number::{Interpreter, Number};

/// Experts evaluated side by side, which bounds the memory that their results take.
const EXPERTS_PER_WAVE: usize = 64;

impl CpuLayer {
    /// The `[T, H]` output in any arithmetic, rounded to BF16.
    pub(crate) fn evaluate<N: Number>(&self, x: &[bf16], ids: &[i32], weights: &[f32]) -> Vec<N> {
        let (hidden, top_k) = (self.shape.hidden(), self.shape.top_k());
        let mut totals = vec![N::Total::default(); x.len()];
        for wave in self.slots_by_expert(ids).chunks(EXPERTS_PER_WAVE) {
            let results = wave.par_iter().map(|(expert, slots)| {
                let rows = slots.iter().flat_map(|slot| &x[slot / top_k * hidden..][..hidden]);
                self.expert(*expert, rows.map(|value| N::from(value.to_f32())).collect())
            });
            for ((_, slots), results) in wave.iter().zip(results.collect::<Vec<_>>()) {
                for (&slot, row) in slots.iter().zip(results.chunks_exact(hidden)) {
                    for (value, total) in row.iter().zip(&mut totals[slot / top_k * hidden..]) {
                        value.binary(BinaryOp::Mul, weights[slot].into()).add_to(total);
                    }
                }
            }
        }
        totals.into_iter().map(|total| N::from_total(total).round_to_bf16()).collect()
    }

    /// The local index of each expert that has work, with the positions in `ids` that name it.
    fn slots_by_expert(&self, ids: &[i32]) -> Vec<(usize, Vec<usize>)> {
        let local = self.shape.local_experts();
        let mut slots = vec![Vec::new(); local.len()];
        for (slot, &id) in ids.iter().enumerate() {
            if let Some(id) = usize::try_from(id).ok().filter(|id| local.contains(id)) {
                slots[id - local.start].push(slot);
            }
        }
        slots.into_iter().enumerate().filter(|(_, slots)| !slots.is_empty()).collect()
    }

    fn expert<N: Number>(&self, expert: usize, x: Vec<N>) -> Vec<N> {
        let (hidden, intermediate) = (self.shape.hidden(), self.shape.intermediate());
        let x = N::operand(&x, hidden);
        let (gate, mut h) = rayon::join(
            || self.gate.as_ref().map(|gate| gate.apply::<N>(expert, &x)),
            || self.up.apply::<N>(expert, &x),
        );

        h.par_chunks_mut(intermediate).enumerate().for_each(|(token, row)| {
            let mut epilogue = Interpreter::new(&Definition::of(&self.spec).epilogue.function);
            for (column, value) in row.iter_mut().enumerate() {
                let gate = gate.as_ref().map(|gate| gate[token * intermediate + column]);
                let parameters = self.parameters.iter().map(|values| N::from(values[expert]));
                *value = epilogue.call(gate.into_iter().chain([*value]).chain(parameters));
                *value = value.round_to_bf16();
            }
        });

        let mut results = self.down.apply::<N>(expert, &N::operand(&h, intermediate));
        // A kernel may keep an expert's result in BF16 until the slots are summed.
        results.par_iter_mut().for_each(|value| *value = value.either(value.round_to_bf16()));
        results
    }
}
