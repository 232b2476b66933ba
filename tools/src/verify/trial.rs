//! One call, made and checked.

use std::collections::BTreeMap;

use nibble_moe_codegen::{
    DType,
    spec::{Part, Role},
};
use nibble_moe_runtime::{Module, Result, Tensor, tensor::widen};

use super::block::BlockOracle;
use super::{Batch, Oracle};
use crate::calls::{Arguments, finish, poisoned, upload};

/// How wide the allowed ranges were, or what lay outside them.
pub(super) type Outcome = Result<f64, String>;

/// What a call is given besides its tokens.
#[derive(Clone, Copy, PartialEq, derive_more::Display)]
#[display(rename_all = "kebab-case")]
pub(super) enum Form {
    TopK,
    Logits,
    /// Nothing, since there is one matrix or one expert.
    Dense,
    Block,
    /// Ids and weights, for a block's routed experts alone.
    Experts,
}

/// For the ids and weights that a call chooses.
fn choice(module: &Module, tokens: usize) -> Result<(Tensor, Tensor)> {
    let slots = |dtype| poisoned(module.device(), dtype, &[tokens, module.shape().top_k()]);
    Ok((slots(DType::I32)?, slots(DType::F32)?))
}

pub(super) fn layer(
    module: &Module,
    oracle: &mut Oracle,
    mut batch: Batch,
    form: Form,
) -> Result<Outcome> {
    let (tokens, device) = (batch.tokens, module.device());
    let x = batch.input(module.spec().input_dtype());
    let mut arguments = Arguments::new(device, &x, &batch.ids, &batch.weights)?;
    let output = if form == Form::Logits {
        arguments.logits = Some(upload(device, tokens, &batch.logits)?);
        let (mut ids, mut weights) = choice(module, tokens)?;
        let call = arguments.call(module).record_routing(&mut ids, &mut weights);
        let output = finish(device, call, module.workspace_for(tokens)?)?;
        (batch.ids, batch.weights) = (ids.to_vec()?, weights.to_vec()?);
        if let Err(problem) = oracle.check_routing(&batch) {
            return Ok(Err(problem));
        }
        output
    } else {
        finish(device, arguments.call(module), module.workspace_for(tokens)?)?
    };
    let expected = oracle.expect(&batch);
    let outcome = expected.check_values(&widen(&output)?);
    Ok(outcome.map(|()| expected.tolerance()).map_err(|mismatch| mismatch.to_string()))
}

pub(super) fn block(module: &Module, oracle: &mut BlockOracle, batch: Batch) -> Result<Outcome> {
    let (tokens, device) = (batch.tokens, module.device());
    let x = batch.input(module.spec().input_dtype()).to(device)?;
    let choices = module.spec().logit_count(module.shape());
    let mut logits = poisoned(device, DType::F32, &[tokens, choices])?;
    let (mut ids, mut weights) = choice(module, tokens)?;
    let mut results = BTreeMap::new();
    for Part { role, definition, shape, .. } in module.parts() {
        if let Some(role) = role.filter(|&role| role != Role::Router) {
            let sizes = [tokens, definition.output_width(shape)];
            results.insert(role, poisoned(device, definition.output_dtype(), &sizes)?);
        }
    }

    let call = module.call(&x).record_logits(&mut logits).record_routing(&mut ids, &mut weights);
    let call = results.iter().fold(call, |call, (&role, result)| call.recording(role, result));
    let output = widen(&finish(device, call, module.workspace_for(tokens)?)?)?;
    // A call that records runs its parts in turn, and any other side by side.
    let overlapped = widen(&finish(device, module.call(&x), module.workspace_for(tokens)?)?)?;
    if let Some(index) =
        output.iter().zip(&overlapped).position(|(a, b)| a.to_bits() != b.to_bits())
    {
        let token = index / (output.len() / tokens);
        return Ok(Err(format!(
            "token {token} differs between its parts in turn and side by side"
        )));
    }
    let (logits, ids, weights) = (logits.to_vec()?, ids.to_vec()?, weights.to_vec()?);
    let results = results.iter().map(|(&role, result)| Ok((role, widen(result)?)));
    let results = results.collect::<Result<_>>()?;
    Ok(oracle.check(&Batch { logits, ids, weights, ..batch }, &results, &output))
}
