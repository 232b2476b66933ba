//! Logits to ids and weights, by the rules of [`Routing`].

use nibble_moe_codegen::spec::{BinaryOp, Groups, Routing, Score, UnaryOp};

use super::number::{Interpreter, Number};

const NORMALIZE_EPSILON: f32 = 1e-20;

/// Each method takes one token.
#[derive(Clone)]
pub(crate) struct Router {
    pub(crate) routing: Routing,
    pub(super) bias: Option<Vec<f32>>,
    pub(super) top_k: usize,
}

impl Router {
    /// The id and the weight of each slot.
    pub(super) fn route(&self, logits: &[f32]) -> impl Iterator<Item = (i32, f32)> + use<> {
        let scores = self.scores::<f32>(logits);
        let keys = self.keys(logits, &scores);
        let mut chosen = ranking(&keys);
        if let Some(groups) = self.routing.groups {
            let kept = &ranking(&group_keys(groups, &keys))[..groups.keep];
            chosen.retain(|expert| kept.contains(&(expert / (keys.len() / groups.count))));
        }
        chosen.truncate(self.top_k);
        let weights = self.weights(&scores, &chosen);
        chosen.into_iter().map(|expert| expert as i32).zip(weights)
    }

    /// The weights of ids that the host chose. One that names no expert scores 0.
    pub(crate) fn weigh<N: Number>(&self, logits: &[f32], ids: &[i32]) -> Vec<N> {
        let mut scores = self.scores(logits);
        scores.push(0.0.into());
        let position = |&id| usize::try_from(id).unwrap_or(usize::MAX).min(logits.len());
        self.weights(&scores, &ids.iter().map(position).collect::<Vec<_>>())
    }

    pub(crate) fn scores<N: Number>(&self, logits: &[f32]) -> Vec<N> {
        let values = logits.iter().map(|&logit| N::from(logit));
        match &self.routing.score {
            Score::Function(function) => {
                let mut score = Interpreter::new(function);
                values.map(|logit| score.call([logit])).collect()
            }
            Score::Softmax => {
                let largest = N::from(logits.iter().copied().fold(f32::NEG_INFINITY, f32::max));
                let power = |logit: N| logit.binary(BinaryOp::Sub, largest).unary(UnaryOp::Exp);
                let powers: Vec<N> = values.map(power).collect();
                let sum = N::sum(powers.iter().copied());
                powers.into_iter().map(|power| power.binary(BinaryOp::Div, sum)).collect()
            }
        }
    }

    /// What the experts are ranked by.
    pub(crate) fn keys<N: Number>(&self, logits: &[f32], scores: &[N]) -> Vec<N> {
        match (&self.bias, &self.routing.score, self.routing.groups) {
            (Some(bias), ..) => {
                let biased = |(score, &bias): (&N, &f32)| score.binary(BinaryOp::Add, bias.into());
                scores.iter().zip(bias).map(biased).collect()
            }
            (None, Score::Softmax, None) => logits.iter().map(|&logit| logit.into()).collect(),
            (None, ..) => scores.to_vec(),
        }
    }

    pub(crate) fn weights<N: Number>(&self, scores: &[N], chosen: &[usize]) -> Vec<N> {
        let scores = chosen.iter().map(|&expert| scores[expert]);
        let sum = N::sum(scores.clone()).binary(BinaryOp::Add, NORMALIZE_EPSILON.into());
        scores
            .map(
                |score| {
                    if self.routing.normalize { score.binary(BinaryOp::Div, sum) } else { score }
                },
            )
            .map(|weight| weight.binary(BinaryOp::Mul, self.routing.scale.into()))
            .collect()
    }
}

/// What the groups are ranked by. It never falls when an expert's key rises.
pub(crate) fn group_keys(groups: Groups, keys: &[f32]) -> Vec<f32> {
    let sum_of_best = |group: &[f32]| {
        ranking(group)[..groups.best].iter().map(|&expert| rank_value(group[expert])).sum()
    };
    keys.chunks_exact(keys.len() / groups.count).map(sum_of_best).collect()
}

/// The positions of the keys, best first. The sort is stable, so the lower one wins a tie.
fn ranking(keys: &[f32]) -> Vec<usize> {
    let mut order: Vec<usize> = (0..keys.len()).collect();
    order.sort_by(|&a, &b| rank_value(keys[b]).total_cmp(&rank_value(keys[a])));
    order
}

/// Adding zero turns −0 into 0, so that the two tie.
fn rank_value(key: f32) -> f32 {
    if key.is_nan() { f32::NEG_INFINITY } else { key + 0.0 }
}
