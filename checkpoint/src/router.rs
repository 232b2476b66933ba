//! The router's matrix, applied on the host.

use half::bf16;
use nibble_moe_codegen::DType;

use crate::{Checkpoint, Data, Error, Result, TensorView};

/// The matrix that turns hidden states into logits.
#[derive(Debug, Clone)]
pub struct Router {
    hidden: usize,
    weight: Vec<f32>,
    bias: Vec<f32>,
}

impl Router {
    /// Also returns `routing.bias`, if the family has a selection bias.
    pub(crate) fn read(
        checkpoint: &Checkpoint,
        block: &str,
        experts: usize,
    ) -> Result<(Self, Option<TensorView>)> {
        let family = checkpoint.family;
        let module = checkpoint.folder.module(format!("{block}.{}", family.router));
        if module.has("tid2eid") {
            return Err(Error::Unsupported(format!(
                "`{block}` chooses experts by token id (`{}.tid2eid`), which is not supported; \
                 use a later block",
                module.name
            )));
        }
        let hidden = checkpoint.config.get("hidden_size").count()?;
        let weight = module.tensor("weight")?.floats(&[experts, hidden])?;
        let logit_bias = family.logit_bias.then_some("bias");
        let known = [Some("weight"), logit_bias, family.selection_bias()];
        module.allow_only(&known.into_iter().flatten().collect::<Vec<_>>())?;

        let per_expert = |suffix| module.tensor(suffix)?.floats(&[experts]);
        let bias = logit_bias.map_or_else(|| Ok(vec![0.0; experts]), per_expert)?;
        let selection_bias = family.selection_bias().map(per_expert).transpose()?;
        let selection_bias = selection_bias.map(|values| TensorView {
            name: "routing.bias".into(),
            dtype: DType::F32,
            shape: vec![experts],
            data: Data::Whole(values.iter().flat_map(|value| value.to_le_bytes()).collect()),
        });
        Ok((Self { hidden, weight, bias }, selection_bias))
    }

    /// The width of a hidden state. In a latent block the experts are narrower.
    pub fn hidden(&self) -> usize {
        self.hidden
    }

    /// The logits `[tokens, experts]` of dense hidden states `[tokens, hidden]`.
    pub fn logits(&self, hidden_states: &[bf16]) -> Vec<f32> {
        let mut logits = Vec::new();
        for token in hidden_states.chunks_exact(self.hidden) {
            let token: Vec<_> = token.iter().map(|value| value.to_f64()).collect();
            let rows = self.weight.chunks_exact(self.hidden).zip(&self.bias);
            logits.extend(rows.map(|(row, &bias)| {
                let products = row.iter().zip(&token).map(|(&w, x)| f64::from(w) * x);
                (products.sum::<f64>() + f64::from(bias)) as f32
            }));
        }
        logits
    }
}
