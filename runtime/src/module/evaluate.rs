//! Carrying out a call on the CPU.

use std::collections::BTreeMap;

use nibble_moe_codegen::spec::Buffer;
use nibble_moe_reference::{
    evaluate::{CpuLayer, Inputs, Number},
    host::narrow,
};

use super::{Job, prepared::Engine};
use crate::{
    Result, lock,
    tensor::{Tensor, expert_ids, widen},
};

impl Job {
    /// Runs a checked job.
    pub(crate) fn evaluate(&self) -> Result<()> {
        let quantized = self.quantized_input();
        let input = match quantized {
            Some(rows) => {
                let (decoded, dtype) =
                    (rows.decode(self.layer.shape.hidden())?, self.layer.spec.input_dtype());
                decoded.into_iter().map(|value| value.round_to(dtype)).collect()
            }
            None => widen(&self.input)?,
        };
        let mut buffers = BTreeMap::from([(Buffer::Input, input)]);
        for stage in &self.layer.stages {
            let wiring = stage.wiring;
            let cpu = &match &stage.engine {
                Engine::Cpu(cpu) => lock(cpu).clone(),
                Engine::Borrowing => self.on_borrowed(stage)?,
                Engine::Gpu(_) => unreachable!("the devices were compared"),
            };
            let logit_rows = || {
                let logits = &buffers[&Buffer::LOGITS];
                logits.chunks(logits.len() / self.tokens())
            };
            let (ids, weights) = match &self.options.logits {
                _ if !stage.is_routed() => Default::default(),
                _ if stage.role.is_some() => {
                    let logits = logit_rows().flat_map(|row| &row[..stage.shape.experts()]);
                    self.choose(cpu, &Vec::from_iter(logits.copied()))?
                }
                Some(logits) => self.choose(cpu, &widen(logits)?)?,
                None => self.given_choice()?,
            };
            if self.options.only_routes {
                return Ok(());
            }
            let gate_logits =
                wiring.gate.map(|column| Vec::from_iter(logit_rows().map(|row| row[column])));
            let formats = quantized.zip(stage.definition.activations());
            let output = cpu.run(&Inputs {
                x: &buffers[&wiring.input],
                is_quantized: formats
                    .is_some_and(|(given, own)| own.format.blocks() == Some(given.format)),
                ids: &ids,
                weights: &weights,
                gate_logits: gate_logits.as_deref(),
                previous: wiring.accumulates.then(|| &buffers[&wiring.output][..]),
                unsummed: self.options.unsummed,
            });
            for recorded in self.records_of(stage) {
                let rows =
                    output.chunks(stage.output().1).flat_map(|row| &row[..recorded.shape()[1]]);
                write(recorded, &Vec::from_iter(rows.copied()));
            }
            buffers.insert(wiring.output, output);
        }
        write(&self.output, &buffers[&Buffer::Output]);
        Ok(())
    }

    fn given_choice(&self) -> Result<(Vec<i32>, Vec<f32>)> {
        let given = self.options.ids.as_ref().zip(self.options.weights.as_ref());
        let (ids, weights) = given.expect("a route without logits has ids and weights");
        let shift = if self.layer.stages[0].definition.packs_route() { 16 } else { 0 };
        let weights = weights.to_vec()?.into_iter().map(f32::to_bits);
        let weights = weights.map(|word| f32::from_bits(word << shift)).collect();
        Ok((expert_ids(ids)?.into_iter().map(|word| word >> shift).collect(), weights))
    }

    /// Routes from dense logits, and records what is asked for.
    fn choose(&self, cpu: &CpuLayer, logits: &[f32]) -> Result<(Vec<i32>, Vec<f32>)> {
        let (ids, weights) = match self.options.ids.as_ref().map(expert_ids).transpose()? {
            Some(ids) => {
                let weights = cpu.weigh(logits, &ids);
                (ids, weights)
            }
            None => cpu.route(logits),
        };
        if let Some([recorded_ids, recorded_weights]) = &self.options.recorded_choice {
            recorded_ids.write_host(bytemuck::cast_slice(&ids));
            write(recorded_weights, &weights);
        }
        Ok((ids, weights))
    }
}

fn write(tensor: &Tensor, values: &[f32]) {
    tensor.write_host(&narrow(tensor.dtype(), values));
}
