//! The CPU device against outside references, and the error bound against right and wrong outputs.

mod bound;
mod emulation;
mod hazards;
#[path = "../support/mod.rs"]
mod support;
mod vectors;

use half::bf16;
use nibble_moe::{Device, Layer, Route, Shape, Spec, Tensor};
use nibble_moe_runtime::verify::{Batch, Kind, synthetic_tensors};
use support::{Tensors, replace};

/// A layer on the CPU device, starting from seeded tensors.
#[derive(Clone)]
struct Model {
    spec: Spec,
    shape: Shape,
    tensors: Tensors,
}

impl Model {
    fn new(fields: &str, sizes: [usize; 4]) -> Self {
        let (spec, shape) = (support::spec(fields), support::shape(sizes));
        Self { tensors: synthetic_tensors(&spec, &shape, Kind::Varied, 1).unwrap(), spec, shape }
    }

    /// An NVFP4 layer of width 16 whose matrices each copy column 0 to row 0, times their scales.
    fn scalar(fields: &str, experts: usize) -> Self {
        let mut model = Self::new(fields, [16, 16, experts, 1]);
        for (name, tensor) in model.tensors.clone() {
            let count = tensor.shape().iter().product();
            match name.split_once('.').unwrap().1 {
                "weight" => {
                    let ones =
                        (0..count).map(|at| if at % (count / experts) == 0 { E2M1_ONE } else { 0 });
                    model.set(&name, &ones.collect::<Vec<_>>());
                }
                "scale" => model.set(&name, &vec![E4M3_ONE; count]),
                "global_scale" => model.set(&name, &vec![1.0f32; count]),
                _ => {}
            }
        }
        model
    }

    fn set<T: bytemuck::Pod>(&mut self, name: &str, values: &[T]) {
        replace(&mut self.tensors, name, values);
    }

    fn layer(&self) -> Layer {
        let builder = Layer::builder(self.spec.clone(), &self.shape).tensors(self.tensors.clone());
        builder.build(&Device::cpu()).unwrap()
    }

    fn forward(&self, batch: &Batch) -> Vec<bf16> {
        let slots = [batch.tokens, self.shape.top_k()];
        let x = Tensor::from_slice(&[batch.tokens, self.shape.hidden()], &batch.x).unwrap();
        let ids = Tensor::from_slice(&slots, &batch.ids).unwrap();
        let weights = Tensor::from_slice(&slots, &batch.weights).unwrap();
        self.layer().call(&x, Route::top_k(&ids, &weights)).run().unwrap().to_vec().unwrap()
    }

    /// Each expert's first output for a token of ones.
    fn first_outputs(&self) -> Vec<f32> {
        let (tokens, hidden) = (self.shape.experts(), self.shape.hidden());
        let (x, weights) = (vec![bf16::ONE; tokens * hidden], vec![1.0; tokens]);
        let batch =
            Batch { tokens, x, ids: (0..tokens as i32).collect(), weights, logits: Vec::new() };
        self.forward(&batch).iter().step_by(hidden).map(|value| value.to_f32()).collect()
    }

    /// Seeded tokens, with the ids and weights that the layer chooses for these logits.
    fn route(&self, logits: &[f32]) -> Batch {
        let (tokens, top_k) = (logits.len() / self.shape.experts(), self.shape.top_k());
        let batch = Batch::synthetic(&self.shape, Kind::Varied, tokens, 1);
        let x = Tensor::from_slice(&[tokens, self.shape.hidden()], &batch.x).unwrap();
        let scores = Tensor::from_slice(&[tokens, self.shape.experts()], logits).unwrap();
        let mut ids = Tensor::from_slice(&[tokens, top_k], &batch.ids).unwrap();
        let mut weights = Tensor::from_slice(&[tokens, top_k], &batch.weights).unwrap();
        self.layer()
            .call(&x, Route::logits(&scores))
            .record_routing(&mut ids, &mut weights)
            .run()
            .unwrap();
        Batch {
            ids: ids.to_vec().unwrap(),
            weights: weights.to_vec().unwrap(),
            logits: logits.to_vec(),
            ..batch
        }
    }
}

const E2M1_ONE: u8 = 2;
const E4M3_ONE: u8 = 0x38;

fn rounded(value: f32) -> f32 {
    bf16::from_f32(value).to_f32()
}
