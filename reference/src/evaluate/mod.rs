//! A definition, evaluated on its tensors as they were handed in.

mod experts;
mod faults;
mod fp8_weights;
mod input_scales;
mod matrix;
mod norm;
pub(crate) mod number;
pub(crate) mod rounding;
pub(crate) mod router;
mod stored;

use std::sync::Arc;

use nibble_moe_spec::{Definition, Gemm, Kind, Projection, Shape, TensorSpec};
use rayon::prelude::*;

use crate::{
    Error, Result,
    host::{HostTensors, expert_count},
    threads,
};
use rounding::Rounding;
use router::Router;
use stored::Stored;

pub use experts::join;
pub use input_scales::encode_scales;
pub(crate) use matrix::dot_products;
pub use number::Number;
pub(crate) use stored::Expert;

/// A layer, a dense expert, a linear or a norm on the CPU. Its results depend on neither the thread count
/// nor the rest of the batch.
#[derive(Clone)]
pub struct CpuLayer {
    definition: Definition,
    shape: Shape,
    /// The weights that hold each local expert, and its index among them.
    experts: Vec<(Arc<Weights>, usize)>,
    router: Option<Router>,
    /// Of its norm, unless each expert has its own.
    norm_weights: Vec<f32>,
    /// By GEMM: the input's calibrated G for each local expert, or one for them all.
    encode_scales: [Vec<f32>; 2],
}

/// Experts that were handed in together.
struct Weights {
    gate: Option<Stored>,
    up: Stored,
    down: Option<Stored>,
    /// The values of each of the epilogue's `PerExpert` parameters.
    parameters: Vec<Vec<f32>>,
    /// A row for each expert, if each has its own.
    norm_weights: Vec<f32>,
}

/// What a call reads, with a dense row per token.
#[derive(Default, Clone, Copy)]
pub struct Inputs<'a> {
    pub x: &'a [f32],
    /// Whether `x` is already what the first product reads: codes times their blocks' scales.
    pub is_quantized: bool,
    /// Only routed experts read these and the weights.
    pub ids: &'a [i32],
    pub weights: &'a [f32],
    /// Each token's result is multiplied by the sigmoid of its logit.
    pub gate_logits: Option<&'a [f32]>,
    /// The output as it was before the call, to which the result is added.
    pub previous: Option<&'a [f32]>,
    /// Asks routed experts for `[T, k, H]`: each slot's result without its output weight, or zeros
    /// for another rank's.
    pub unsummed: bool,
}

impl CpuLayer {
    /// Takes the tensors that it needs, and checks their values unless they are borrowed. Nothing
    /// looks at those on a GPU either.
    pub fn new(definition: &Definition, shape: &Shape, tensors: &HostTensors) -> Result<Self> {
        let take = |needed: TensorSpec| {
            let (name, dtype, shape) = (needed.name(), needed.dtype(), needed.shape());
            let tensor = tensors.get(name).filter(|it| needed.accepts(it.dtype, &it.shape));
            let tensor = tensor.ok_or_else(|| {
                Error::tensor(format!("the layer needs a {dtype} {shape:?} tensor `{name}`"))
            })?;
            Ok((name.to_owned(), tensor.clone().by_expert(definition)))
        };
        let tensors = definition.tensors(shape)?.into_iter().map(take).collect::<Result<_>>()?;
        definition.check(shape).map_err(|error| Error::tensor(error.to_string()))?;
        threads::run(|| Self::of_needed(definition, shape, tensors)).map_err(Error::tensor)
    }

    fn of_needed(
        definition: &Definition,
        shape: &Shape,
        tensors: HostTensors,
    ) -> Result<Self, String> {
        let (routed, count) = (definition.is_routed(), expert_count(definition, shape));
        let matrix = |projection| {
            let stored = Stored::new(definition, projection, shape, &tensors);
            let checked = (0..if definition.borrows_weights() { 0 } else { count }).into_par_iter();
            checked.find_map_first(|expert| stored.fault(expert, routed)).map_or(Ok(stored), Err)
        };
        let optional = |it| definition.projections().contains(&it).then(|| matrix(it)).transpose();
        let parameter = |name| tensors[&format!("epilogue.{name}")].floats();
        let norm_weights = |per_expert| {
            let name = definition.norm_weight_name();
            let name = name.filter(|name| definition.is_shared_by_experts(name) != per_expert);
            name.map_or_else(Vec::new, |name| tensors[name].floats())
        };
        let mut experts = Vec::new();
        if definition.kind() != Kind::Norm {
            let weights = Arc::new(Weights {
                gate: optional(Projection::Gate)?,
                up: matrix(Projection::Up)?,
                down: optional(Projection::Down)?,
                parameters: definition.epilogue().per_expert.iter().map(parameter).collect(),
                norm_weights: norm_weights(true),
            });
            experts.extend((0..count).map(|index| (weights.clone(), index)));
        }
        let scales = |gemm| match tensors.get(definition.input_scale_name(gemm)) {
            Some(tensor) => encode_scales(definition, gemm, tensor),
            None => Ok(vec![1.0]),
        };
        Ok(Self {
            encode_scales: [scales(Gemm::GateUp)?, scales(Gemm::Down)?],
            definition: definition.clone(),
            shape: shape.clone(),
            experts,
            router: definition.routing().map(|it| Router::new(it, shape.top_k(), &tensors)),
            norm_weights: norm_weights(false),
        })
    }

    /// With another layer's experts in place of its own, from a local index on.
    pub fn with_experts(&self, first_local: usize, new: Self) -> Self {
        let mut layer = self.clone();
        layer.experts[first_local..][..new.experts.len()].clone_from_slice(&new.experts);
        if self.definition.has_input_scales_per_expert() {
            for (own, new) in layer.encode_scales.iter_mut().zip(&new.encode_scales) {
                own[first_local..][..new.len()].copy_from_slice(new);
            }
        }
        layer
    }

    /// How a local expert's product has its input quantized, if it has.
    pub fn rounding(&self, gemm: Gemm, expert: usize) -> Option<Rounding> {
        let activations = self.definition.activations()?;
        let index = if activations.per_expert { expert } else { 0 };
        Some(Rounding {
            format: activations.format,
            precision: self.definition.precision,
            encode_scale: self.encode_scales[gemm as usize][index],
        })
    }

    /// The values in a token.
    pub fn input_width(&self) -> usize {
        self.shape.hidden()
    }

    pub(crate) fn router(&self) -> &Router {
        self.router.as_ref().expect("only a layer with routing is given logits")
    }

    /// Turns `[T, E]` logits into `[T, k]` ids and weights. The layer must have routing.
    pub fn route(&self, logits: &[f32]) -> (Vec<i32>, Vec<f32>) {
        let router = self.router();
        logits.par_chunks(self.shape.experts()).flat_map_iter(|row| router.route(row)).unzip()
    }

    /// The `[T, k]` weights of ids that the host chose. The layer must have routing.
    pub fn weigh(&self, logits: &[f32], ids: &[i32]) -> Vec<f32> {
        let router = self.router();
        let tokens =
            logits.par_chunks(self.shape.experts()).zip(ids.par_chunks(self.shape.top_k()));
        tokens.flat_map_iter(|(logits, ids)| router.weigh::<f32>(logits, ids)).collect()
    }

    /// The output, rounded to its type.
    pub fn run(&self, inputs: &Inputs) -> Vec<f32> {
        self.evaluate(inputs, ())
    }

    /// One of a local expert's matrices in FP32, if there is such a one.
    pub fn unrounded(&self, projection: Projection, expert: usize) -> Option<Vec<f32>> {
        let (weights, index) = self.experts.get(expert)?;
        let matrix = match projection {
            Projection::Gate => weights.gate.as_ref()?,
            Projection::Up => &weights.up,
            Projection::Down => weights.down.as_ref()?,
        };
        Some(matrix.expert(*index).unrounded())
    }
}
