//! A checkpoint's tensor views as the runtime's tensors.

use std::path::Path;

use nibble_moe_checkpoint::{Data, Router, TensorView};

use crate::{DType, Error, Result, Shape, Spec, Tensor};

/// A Hugging Face model folder with quantized experts.
///
/// Its files are mapped, not copied. They must not be rewritten in place while the checkpoint, its
/// tensors or a CPU layer built from them exist.
///
/// ```
/// use nibble_moe::{Checkpoint, Device, Layer};
///
/// let checkpoint = Checkpoint::open("tests/fixtures/mxfp4_gpt_oss")?;
/// let experts = checkpoint.routed_experts("model.layers.0.mlp")?;
/// let layer = Layer::builder(experts.spec(), experts.shape())
///     .tensors(experts.tensors())
///     .build(&Device::cpu())?;
/// # Ok::<(), nibble_moe::Error>(())
/// ```
#[derive(Debug)]
pub struct Checkpoint(nibble_moe_checkpoint::Checkpoint);

impl Checkpoint {
    /// Reads the configuration and the tensors' names.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        nibble_moe_checkpoint::Checkpoint::open(folder.as_ref()).map(Self)
    }

    /// The tensor prefix of each MoE block, in layer order. There is at least one.
    pub fn blocks(&self) -> &[String] {
        self.0.blocks()
    }

    /// The routed experts of one block. Only the shards that hold them need to be present.
    pub fn routed_experts(&self, block: &str) -> Result<RoutedExperts> {
        let experts = self.0.experts(block)?;
        Ok(RoutedExperts {
            tensors: experts.tensors.into_iter().map(tensor).collect::<Result<_>>()?,
            declaration: experts.declaration,
            spec: experts.spec,
            shape: experts.shape,
            router: experts.router,
        })
    }
}

fn tensor(TensorView { name, dtype, shape, data }: TensorView) -> Result<(String, Tensor)> {
    let tensor = match data {
        Data::Whole(bytes) => Tensor::from_bytes(dtype, &shape, bytes)?,
        Data::PerExpert(pieces) => {
            let pieces = pieces.into_iter().map(|one| Tensor::from_bytes(dtype, &shape[1..], one));
            Tensor::stack(pieces.collect::<Result<Vec<_>>>()?)?
        }
    };
    Ok((name, tensor))
}

/// What a [`Layer`](crate::Layer) is built from, as one block of a [`Checkpoint`] holds it.
#[derive(Debug, Clone)]
pub struct RoutedExperts {
    declaration: String,
    spec: Spec,
    shape: Shape,
    tensors: Vec<(String, Tensor)>,
    router: Router,
}

impl RoutedExperts {
    /// The declaration that was inferred, as `.moe` text.
    pub fn declaration(&self) -> &str {
        &self.declaration
    }

    /// What that declaration means.
    pub fn spec(&self) -> Spec {
        self.spec.clone()
    }

    /// The experts' sizes.
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// The tensors that the spec lists, by name, in host memory.
    pub fn tensors(&self) -> impl Iterator<Item = (String, Tensor)> {
        self.tensors.iter().cloned()
    }

    /// Applies the router's matrix on the CPU: BF16 `[tokens, hidden]` to a host tensor of F32
    /// `[tokens, experts]`.
    pub fn router_logits(&self, hidden_states: &Tensor) -> Result<Tensor> {
        let (dtype, shape) = (hidden_states.dtype(), hidden_states.shape());
        let hidden = self.router.hidden();
        match *shape {
            [tokens, width] if (dtype, width) == (DType::Bf16, hidden) => {
                let logits = self.router.logits(&hidden_states.to_vec()?);
                Tensor::from_slice(&[tokens, self.shape.experts()], &logits)
            }
            _ => Err(Error::Tensor(format!(
                "`hidden_states` is {dtype} {shape:?}, but the router needs BF16 [tokens, {hidden}]"
            ))),
        }
    }
}
