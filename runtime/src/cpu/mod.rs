//! The CPU device. It evaluates a `Spec` on the tensors as they were handed in, and shares no code
//! with packing or emitting, because it is the oracle that kernels are compared with.

pub(crate) mod decode;
mod experts;
mod host;
pub(crate) mod matrix;
pub(crate) mod number;
pub(crate) mod router;

use std::collections::BTreeMap;

use half::bf16;
use nibble_moe_codegen::spec::{Definition, Projection};
use nibble_moe_codegen::{Shape, Spec};
use rayon::prelude::*;

pub(crate) use host::HostTensor;
use matrix::Matrix;
use router::Router;

/// A layer on the CPU. Its results depend on neither the thread count nor the rest of the batch.
pub(crate) struct CpuLayer {
    spec: Spec,
    shape: Shape,
    gate: Option<Matrix>,
    up: Matrix,
    down: Matrix,
    /// The values of each of the epilogue's `PerExpert` parameters.
    parameters: Vec<Vec<f32>>,
    router: Option<Router>,
}

impl CpuLayer {
    /// Takes tensors whose names, types and shapes are checked, and checks their scales.
    pub(crate) fn new(
        spec: &Spec,
        shape: &Shape,
        tensors: BTreeMap<String, HostTensor>,
    ) -> Result<Self, String> {
        let definition = Definition::of(spec);
        definition.check(shape).map_err(|error| error.to_string())?;
        let matrix = |projection| Matrix::new(definition, projection, shape, &tensors);
        let parameter = |name| tensors[&format!("epilogue.{name}")].floats();
        Ok(Self {
            spec: spec.clone(),
            shape: shape.clone(),
            gate: definition.epilogue.gated.then(|| matrix(Projection::Gate)).transpose()?,
            up: matrix(Projection::Up)?,
            down: matrix(Projection::Down)?,
            parameters: definition.epilogue.per_expert.iter().map(parameter).collect(),
            router: definition.routing.clone().map(|routing| Router {
                routing,
                bias: tensors.get("routing.bias").map(HostTensor::floats),
                top_k: shape.top_k(),
            }),
        })
    }

    /// The router, if the layer declares one.
    pub(crate) fn router(&self) -> Option<&Router> {
        self.router.as_ref()
    }

    /// Turns `[T, E]` logits into `[T, k]` ids and weights. The layer must have routing.
    pub(crate) fn route(&self, logits: &[f32]) -> (Vec<i32>, Vec<f32>) {
        let router = self.router().expect("only a layer with routing is given logits");
        logits.par_chunks(self.shape.experts()).flat_map_iter(|row| router.route(row)).unzip()
    }

    /// The `[T, H]` output for a `[T, H]` input and `[T, k]` ids and weights.
    pub(crate) fn forward(&self, x: &[bf16], ids: &[i32], weights: &[f32]) -> Vec<bf16> {
        self.evaluate::<f32>(x, ids, weights).into_iter().map(bf16::from_f32).collect()
    }
}
