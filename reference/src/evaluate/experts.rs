//! The layer itself: gather, two products around the epilogue, and the weighted sum.

use nibble_moe_spec::{BinaryOp, DType, Gemm, Kind, UnaryOp};
use rayon::prelude::*;

use super::number::{Interpreter, Number};
use super::{CpuLayer, Inputs, norm};
use crate::rotation::rotate_in;

/// Experts evaluated side by side, which bounds the memory that their results take.
const EXPERTS_PER_WAVE: usize = 64;

/// An FP32 result as an output of this type: weighted by a gate and a scale, and added to what was
/// there.
pub fn join<N: Number>(
    result: N,
    gate_logit: Option<N>,
    scale: f32,
    previous: Option<N>,
    dtype: DType,
) -> N {
    let gate = gate_logit.map_or(1.0.into(), |logit| logit.unary(UnaryOp::Sigmoid));
    let gated = gate.binary(BinaryOp::Mul, scale.into()).binary(BinaryOp::Mul, result);
    let added = |previous| gated.either(gated.round_to(dtype)).binary(BinaryOp::Add, previous);
    previous.map_or(gated, added).round_to(dtype)
}

impl CpuLayer {
    /// The output in any arithmetic, rounded to its type.
    pub(crate) fn evaluate<N: Number>(&self, inputs: &Inputs, adders: N::Adders) -> Vec<N> {
        let (dtype, width) =
            (self.definition.output_dtype(), self.definition.output_width(&self.shape));
        let mut results = match self.definition.kind() {
            _ if inputs.x.is_empty() => Vec::new(),
            Kind::Routed => self.routed(inputs, adders),
            Kind::Dense | Kind::Linear => self.expert(0, inputs.x, &[], false, adders),
            Kind::Norm => self.normed(inputs.x),
        };
        let scale = self.definition.scale();
        results.par_chunks_mut(width).enumerate().for_each(|(token, row)| {
            let gate_logit = inputs.gate_logits.map(|all| all[token].into());
            for (index, value) in (token * width..).zip(row) {
                let previous = inputs.previous.map(|all| all[index].into());
                *value = join(*value, gate_logit, scale, previous, dtype);
            }
        });
        results
    }

    fn normed<N: Number>(&self, x: &[f32]) -> Vec<N> {
        let definition = &self.definition;
        let norm = &definition.norm().expect("it is a norm");
        let normed = |row: &[f32]| {
            let mut row = Vec::from_iter(row.iter().map(|&value| N::from(value)));
            norm::apply(norm, &self.norm_weights, &mut row);
            if norm.keeps_remainder {
                row.extend(norm::remainders(&row, definition.output_dtype()));
            }
            row
        };
        x.par_chunks(self.input_width()).flat_map_iter(normed).collect()
    }

    fn routed<N: Number>(&self, inputs: &Inputs, adders: N::Adders) -> Vec<N> {
        let &Inputs { x, is_quantized, ids, weights, unsummed, .. } = inputs;
        let (hidden, top_k) = (self.shape.hidden(), self.shape.top_k());
        let on_input = self.definition.weights_its_input();
        let token = |slot: usize| &x[slot / top_k * hidden..][..hidden];
        let mut totals = vec![N::Total::default(); x.len()];
        let mut by_slot = vec![N::from(0.0); if unsummed { x.len() * top_k } else { 0 }];
        for wave in self.slots_by_expert(ids).chunks(EXPERTS_PER_WAVE) {
            let results = wave.par_iter().map(|(expert, slots)| {
                let rows = Vec::from_iter(slots.iter().map(|&slot| token(slot))).concat();
                let factors: Vec<f32> =
                    slots.iter().filter(|_| on_input).map(|&slot| weights[slot]).collect();
                self.expert::<N>(*expert, &rows, &factors, is_quantized, adders)
            });
            for ((_, slots), results) in wave.iter().zip(results.collect::<Vec<_>>()) {
                for (&slot, row) in slots.iter().zip(results.chunks_exact(hidden)) {
                    if unsummed {
                        by_slot[slot * hidden..][..hidden].copy_from_slice(row);
                        continue;
                    }
                    let weight = N::from(if on_input { 1.0 } else { weights[slot] });
                    for (value, total) in row.iter().zip(&mut totals[slot / top_k * hidden..]) {
                        value.binary(BinaryOp::Mul, weight).add_to(total);
                    }
                }
            }
        }
        let is_identity =
            |id| usize::try_from(id).is_ok_and(|id| self.definition.identity_ids().contains(&id));
        for slot in (0..ids.len()).filter(|&slot| is_identity(ids[slot])) {
            for (&value, total) in token(slot).iter().zip(&mut totals[slot / top_k * hidden..]) {
                N::from(value).binary(BinaryOp::Mul, weights[slot].into()).add_to(total);
            }
        }
        if unsummed { by_slot } else { totals.into_iter().map(N::from_total).collect() }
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

    /// Rotates and quantizes rows of 16-bit values, as far as a local expert's product reads them so.
    fn convert<N: Number>(
        &self,
        gemm: Gemm,
        expert: usize,
        rows: &mut [N],
        width: usize,
        adders: N::Adders,
    ) {
        if let Some(size) = self.definition.rotation(gemm) {
            rows.par_chunks_mut(width).for_each(|row| {
                let both = |a: N, b| (a.binary(BinaryOp::Add, b), a.binary(BinaryOp::Sub, b));
                rotate_in(row, size, both, |it, factor| it.binary(BinaryOp::Mul, factor.into()));
                row.iter_mut().for_each(|it| *it = it.round_to(self.definition.precision.dtype()));
            });
        }
        let Some(rounding) = self.rounding(gemm, expert) else { return };
        let dtype =
            if N::reads_codes(adders) { DType::F32 } else { self.definition.precision.dtype() };
        rows.par_chunks_mut(width).for_each(|row| {
            let blocks = row.chunks_mut(rounding.format.extent(width));
            blocks.for_each(|block| N::quantize(block, rounding));
            row.iter_mut().for_each(|value| *value = value.round_to(dtype));
        });
    }

    /// `factors` weight each token's input, unless there are none.
    fn expert<N: Number>(
        &self,
        expert: usize,
        x: &[f32],
        factors: &[f32],
        is_quantized: bool,
        adders: N::Adders,
    ) -> Vec<N> {
        let (definition, intermediate) = (&self.definition, self.shape.intermediate());
        let (local, weights, expert) = (expert, &self.experts[expert].0, self.experts[expert].1);
        let [first, second] = [Gemm::GateUp, Gemm::Down].map(|gemm| {
            self.rounding(gemm, local)
                .filter(|_| definition.has_input_scales())
                .map(|it| it.encode_scale)
        });
        let mut x: Vec<N> = x.iter().map(|&value| value.into()).collect();
        if !is_quantized {
            self.convert(Gemm::GateUp, local, &mut x, self.shape.hidden(), adders);
        }
        let x = N::operand(&x, self.shape.hidden(), definition.precision, adders);
        let (gate, mut h) = rayon::join(
            || weights.gate.as_ref().map(|gate| gate.expert(expert).apply::<N>(&x, first, factors)),
            || weights.up.expert(expert).apply::<N>(&x, first, factors),
        );
        let Some(down) = &weights.down else { return h };

        h.par_chunks_mut(intermediate).enumerate().for_each(|(token, row)| {
            let mut epilogue = Interpreter::new(&definition.epilogue().function);
            for (column, value) in row.iter_mut().enumerate() {
                let gate = gate.as_ref().map(|gate| gate[token * intermediate + column]);
                let parameters = weights.parameters.iter().map(|values| N::from(values[expert]));
                *value = epilogue.call(gate.into_iter().chain([*value]).chain(parameters));
                *value = value.round_to(definition.precision.dtype());
            }
        });

        self.convert(Gemm::Down, local, &mut h, intermediate, adders);

        let h = N::operand(&h, intermediate, definition.precision, adders);
        let mut results = down.expert(expert).apply::<N>(&h, second, &[]);
        // A kernel may keep an expert's result in the output's type until the slots are summed.
        let dtype = definition.output_dtype();
        results.par_iter_mut().for_each(|value| *value = value.either(value.round_to(dtype)));
        if let Some(norm) = &definition.norm() {
            let width = self.shape.hidden();
            let stored =
                weights.norm_weights.chunks(width).nth(expert).unwrap_or(&self.norm_weights);
            results.par_chunks_mut(width).for_each(|row| norm::apply(norm, stored, row));
        }
        results
    }
}
