//! The CPU device, evaluated on intervals.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use bytemuck::cast_slice;
use half::slice::HalfFloatSliceExt;
use nibble_moe_codegen::{
    Arch, Facts, MainLoop, Operands, Shape, Spec,
    spec::{Definition, Projection},
};
use nibble_moe_reference::{
    bound::{self, Adders, Fp8Loop, Interval},
    evaluate::{CpuLayer, Inputs},
    threads,
};
use nibble_moe_runtime::{Device, Error, Result, Tensor, tensor::all_to_host};
use rayon::prelude::*;
use sha2::{Digest, Sha256};

use super::{
    Batch, Expected,
    batch::{row, rows},
};

/// A digest of all that a token's output depends on.
type Key = [u8; 32];

/// Says what a layer's kernels may compute.
pub struct Oracle {
    layer: CpuLayer,
    definition: Definition,
    adders: Adders,
    exact: bool,
    /// The output row of each token seen so far.
    known: HashMap<Key, Arc<[Interval]>>,
}

impl Oracle {
    /// Shares the host tensors' memory.
    pub fn new(spec: &Spec, shape: &Shape, tensors: &BTreeMap<String, Tensor>) -> Result<Self> {
        let definition = Definition::of(spec);
        let layer = CpuLayer::new(definition, shape, &all_to_host(tensors)?)?;
        let adders = adders(definition, Arch::Sm90a, Facts::of(Arch::Sm90a).compute_capability);
        Ok(Self {
            layer,
            definition: definition.clone(),
            adders,
            exact: false,
            known: HashMap::new(),
        })
    }

    /// Allows the roundings of this GPU's tensor cores, in place of Hopper's.
    #[must_use]
    pub fn on(mut self, device: &Device) -> Self {
        if let Some((card, target)) = device.compute_capability().zip(device.target()) {
            self.adders = adders(&self.definition, target.arch, card);
        }
        Self { known: HashMap::new(), ..self }
    }

    /// Allows only the CPU device's own output, for data on which no rounding matters.
    #[must_use]
    pub fn exact(self) -> Self {
        Self { exact: true, known: HashMap::new(), ..self }
    }

    /// The outputs allowed for a batch's ids and weights. Only tokens that are new cost work, and
    /// each call dequantizes the experts that they use, so start with the largest batch.
    pub fn expect(&mut self, batch: &Batch) -> Expected {
        self.expect_with(batch, Inputs::default())
    }

    /// The same for a call with other options. Their tokens, ids and weights are the batch's.
    pub fn expect_with(&mut self, batch: &Batch, options: Inputs) -> Expected {
        let x = batch.x.to_f32_vec();
        self.expect_inputs(&Inputs { x: &x, ids: &batch.ids, weights: &batch.weights, ..options })
    }

    pub(super) fn expect_inputs(&mut self, inputs: &Inputs) -> Expected {
        let tokens = inputs.x.len() / self.layer.input_width();
        let (gate_logits, previous) =
            (inputs.gate_logits.unwrap_or_default(), inputs.previous.unwrap_or_default());
        let key = |token| {
            let floats = [inputs.x, inputs.weights, gate_logits, previous];
            let mut key = Sha256::new_with_prefix(cast_slice(row(inputs.ids, tokens, token)));
            key.update([inputs.unsummed, inputs.is_quantized].map(u8::from));
            for values in floats {
                key.update((values.len() / tokens).to_le_bytes());
                key.update(cast_slice(row(values, tokens, token)));
            }
            key.finalize().into()
        };
        let keys: Vec<Key> = threads::run(|| (0..tokens).into_par_iter().map(key).collect());

        let mut seen = HashSet::new();
        let is_new =
            |&token: &usize| !self.known.contains_key(&keys[token]) && seen.insert(&keys[token]);
        let new: Vec<usize> = (0..tokens).filter(is_new).collect();
        let [x, weights, gate_logits, previous] =
            [inputs.x, inputs.weights, gate_logits, previous].map(|all| rows(all, tokens, &new));
        let inputs = Inputs {
            x: &x,
            is_quantized: inputs.is_quantized,
            ids: &rows(inputs.ids, tokens, &new),
            weights: &weights,
            gate_logits: inputs.gate_logits.and(Some(&gate_logits)),
            previous: inputs.previous.and(Some(&previous)),
            unsummed: inputs.unsummed,
        };
        let ranges: Vec<Interval> = if self.exact {
            threads::run(|| self.layer.run(&inputs)).into_iter().map(Interval::from).collect()
        } else {
            bound::ranges(&self.layer, &inputs, self.adders)
        };
        for (index, &token) in new.iter().enumerate() {
            self.known.insert(keys[token], row(&ranges, new.len(), index).into());
        }
        Expected { rows: keys.iter().map(|key| self.known[key].clone()).collect() }
    }

    /// Checks that a batch's ids and weights are ones that its logits may give.
    pub fn check_routing(&self, batch: &Batch) -> Result<(), String> {
        let failure = |token| {
            let [logits, weights] =
                [&batch.logits, &batch.weights].map(|all| row(all, batch.tokens, token));
            let ids = row(&batch.ids, batch.tokens, token);
            let problem = (bound::check_choice(&self.layer, logits, ids).err())
                .or_else(|| bound::check_weights(&self.layer, logits, ids, weights).err())?;
            let (right_ids, right_weights) = self.layer.route(logits);
            Some(format!(
                "token {token} is routed wrongly: {problem}\n  got {ids:?} with {weights:?}\n  \
                 the CPU device has {right_ids:?} with {right_weights:?}"
            ))
        };
        threads::run(|| (0..batch.tokens).into_par_iter().find_map_first(failure))
            .map_or(Ok(()), Err)
    }

    /// Checks that a batch's weights are ones that its logits may give to ids that the host chose.
    pub fn check_weights(&self, batch: &Batch) -> Result<(), String> {
        (0..batch.tokens).try_for_each(|token| {
            let [logits, weights] =
                [&batch.logits, &batch.weights].map(|all| row(all, batch.tokens, token));
            let ids = row(&batch.ids, batch.tokens, token);
            bound::check_weights(&self.layer, logits, ids, weights)
                .map_err(|it| format!("token {token}: {it}"))
        })
    }
}

/// Those of an architecture's main loop and of its fallback, on the card that really runs them.
fn adders(definition: &Definition, arch: Arch, card: (u32, u32)) -> Adders {
    let best = MainLoop::best(Operands::of(definition), Facts::of(arch));
    let fp8 = definition.activations().filter(|_| best.operands.is_fp8()).map(|it| Fp8Loop {
        adder: (best.adder)(card),
        format: it.format,
        promotes_sums: best.operands == Operands::Fp8Codes,
    });
    Adders { wide: (best.fallback.unwrap_or(best).adder)(card), fp8 }
}

/// One expert's matrix as `[rows, columns]` FP32 values: each element times the FP32 product of its
/// scale and the global scale, or their quotient, with no rounding to the layer's precision.
pub fn dequantized(
    spec: &Spec,
    shape: &Shape,
    tensors: &BTreeMap<String, Tensor>,
    projection: Projection,
    local_expert: usize,
) -> Result<Vec<f32>> {
    let layer = CpuLayer::new(spec.as_ref(), shape, &all_to_host(tensors)?)?;
    layer.unrounded(projection, local_expert).ok_or_else(|| {
        Error::usage(format!("`{}` has no {projection:?} of expert {local_expert}", spec.name()))
    })
}
