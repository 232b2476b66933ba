//! The CPU device, evaluated on intervals.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use half::bf16;
use nibble_moe_codegen::{Shape, Spec, TensorSpec};
use rayon::prelude::*;

use super::interval::Interval;
use super::{Batch, Expected, routing};
use crate::cpu::{CpuLayer, HostTensor};
use crate::{Error, Result, Tensor};

/// Says what a layer's kernels may compute.
pub struct Oracle {
    layer: CpuLayer,
    shape: Shape,
    exact: bool,
    /// The output row of each token seen so far, by the bytes of its input, ids and weights.
    known: HashMap<Vec<u8>, Arc<[Interval]>>,
}

impl Oracle {
    /// Shares the host tensors' memory.
    pub fn new(spec: &Spec, shape: &Shape, tensors: &BTreeMap<String, Tensor>) -> Result<Self> {
        let on_host = |needed: TensorSpec| {
            let (name, dtype, shape) = (needed.name(), needed.dtype(), needed.shape());
            let tensor = tensors.get(name).filter(|t| needed.accepts(t.dtype(), t.shape()));
            let tensor = tensor.ok_or_else(|| {
                Error::Tensor(format!("the layer needs a {dtype} {shape:?} tensor `{name}`"))
            })?;
            let shape = tensor.shape().to_vec();
            Ok((name.to_owned(), HostTensor { dtype, shape, pieces: tensor.pieces()? }))
        };
        let tensors = spec.tensors(shape)?.into_iter().map(on_host).collect::<Result<_>>()?;
        let layer = CpuLayer::new(spec, shape, tensors).map_err(Error::Tensor)?;
        Ok(Self { layer, shape: shape.clone(), exact: false, known: HashMap::new() })
    }

    /// Allows only the CPU device's own output, for data on which no rounding matters.
    #[must_use]
    pub fn exact(self) -> Self {
        Self { exact: true, known: HashMap::new(), ..self }
    }

    /// The outputs allowed for a batch's ids and weights. Only tokens that are new cost work, and
    /// each call dequantizes the experts that they use, so start with the largest batch.
    pub fn expect(&mut self, batch: &Batch) -> Expected {
        let inputs = |token| {
            (
                batch.row(&batch.x, token),
                batch.row(&batch.ids, token),
                batch.row(&batch.weights, token),
            )
        };
        let key = |(x, ids, weights): (&[bf16], &[i32], &[f32])| {
            use bytemuck::cast_slice;
            [cast_slice::<_, u8>(x), cast_slice(ids), cast_slice(weights)].concat()
        };
        let keys: Vec<Vec<u8>> = (0..batch.tokens).map(inputs).map(key).collect();

        let mut seen = HashSet::new();
        let is_new =
            |&token: &usize| !self.known.contains_key(&keys[token]) && seen.insert(&keys[token]);
        let new: Vec<usize> = (0..batch.tokens).filter(is_new).collect();
        let Batch { x, ids, weights, .. } = &batch.select(&new);
        let ranges: Vec<Interval> = if self.exact {
            self.layer.evaluate::<f32>(x, ids, weights).into_iter().map(Interval::from).collect()
        } else {
            self.layer.evaluate(x, ids, weights)
        };
        for (&token, row) in new.iter().zip(ranges.chunks_exact(self.shape.hidden())) {
            self.known.insert(keys[token].clone(), row.into());
        }
        Expected { rows: keys.iter().map(|key| self.known[key].clone()).collect() }
    }

    /// Checks that a batch's ids and weights are ones that its logits may give.
    pub fn check_routing(&self, batch: &Batch) -> Result<(), String> {
        let router = self.layer.router().ok_or("the layer has no routing")?;
        let failure = (0..batch.tokens).into_par_iter().find_map_first(|token| {
            let (logits, ids) = (batch.row(&batch.logits, token), batch.row(&batch.ids, token));
            let weights = batch.row(&batch.weights, token);
            let problem = routing::check_token(router, logits, ids, weights).err()?;
            let (right_ids, right_weights) = self.layer.route(logits);
            Some(format!(
                "token {token} is routed wrongly: {problem}\n  got {ids:?} with {weights:?}\n  \
                 the CPU device has {right_ids:?} with {right_weights:?}"
            ))
        });
        failure.map_or(Ok(()), Err)
    }
}
