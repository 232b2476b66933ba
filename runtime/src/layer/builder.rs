//! Collecting and checking what a layer is built from.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc};

use nibble_moe_codegen::{MAX_TOKENS, Shape, Spec};

use super::{Engine, GpuLayer, Layer, Prepared};
use crate::{
    Device, Error, Result, Tensor,
    cpu::{CpuLayer, HostTensor},
    tuning::{Gpu, Tuned, TuningFile},
};

pub(crate) const DEFAULT_MAX_TOKENS: usize = 8192;
/// More faults than this are counted, as when a whole checkpoint is passed by mistake.
const FAULTS_SHOWN: usize = 12;

/// Collects the weights and options of a [`Layer`].
#[derive(Debug, Clone)]
#[must_use]
pub struct LayerBuilder {
    spec: Spec,
    shape: Shape,
    tensors: Vec<(String, Tensor)>,
    max_tokens: usize,
    pdl: bool,
    tuning: Option<PathBuf>,
}

impl LayerBuilder {
    pub(super) fn new(spec: Spec, shape: Shape) -> Self {
        Self {
            spec,
            shape,
            tensors: Vec::new(),
            max_tokens: DEFAULT_MAX_TOKENS,
            pdl: true,
            tuning: None,
        }
    }

    /// Adds tensors under the names that [`Spec::tensors`] lists, on the host or the layer's device.
    /// Later changes to them do not reach the layer.
    pub fn tensors(
        mut self,
        tensors: impl IntoIterator<Item = (impl Into<String>, Tensor)>,
    ) -> Self {
        self.tensors.extend(tensors.into_iter().map(|(name, tensor)| (name.into(), tensor)));
        self
    }

    /// The most tokens that one call may have; 8192 if left out. It sizes the workspace.
    pub fn max_tokens(self, max_tokens: usize) -> Self {
        Self { max_tokens, ..self }
    }

    /// Whether kernels overlap by programmatic dependent launch; on if left out. It changes no
    /// result.
    pub fn pdl(self, pdl: bool) -> Self {
        Self { pdl, ..self }
    }

    /// Takes schedules from a file that a [`Tuner`](crate::Tuner) wrote. Declared tiles beat it.
    ///
    /// A file that cannot be read fails the build, on the CPU too. Where it has no schedule that
    /// applies to this layer and GPU, the heuristic chooses, and a warning goes to `tracing`.
    pub fn tuning(self, file: impl Into<PathBuf>) -> Self {
        Self { tuning: Some(file.into()), ..self }
    }

    /// Checks the tensors, compiles what no cache holds and packs the weights. It waits for work
    /// that is queued on the device.
    pub fn build(self, device: &Device) -> Result<Layer> {
        let Self { spec, shape, tensors, max_tokens, pdl, tuning } = self;
        if !(1..=MAX_TOKENS).contains(&max_tokens) {
            return Err(Error::Shape(format!(
                "`max_tokens` is {max_tokens}, but must be 1 to {MAX_TOKENS}"
            )));
        }
        let tensors = checked(&spec, &shape, tensors, device)?;
        let tuning = tuning.as_deref().map(TuningFile::open).transpose()?;
        let engine = match device.0 {
            Some(context) => {
                let gpu = Gpu::of(context)?;
                let tuned =
                    tuning.map_or_else(Tuned::default, |file| file.tuned(gpu, &spec, &shape));
                let layer =
                    GpuLayer::new(context, &spec, &shape, &tensors, max_tokens, pdl, tuned)?;
                Engine::Gpu(Box::new(layer))
            }
            None => Engine::Cpu(Box::new(on_cpu(&spec, &shape, tensors)?)),
        };
        Ok(Layer(Arc::new(Prepared { spec, shape, device: device.clone(), max_tokens, engine })))
    }
}

fn on_cpu(spec: &Spec, shape: &Shape, tensors: BTreeMap<String, Tensor>) -> Result<CpuLayer> {
    let tensors = tensors.into_iter().map(|(name, tensor)| {
        let (dtype, shape) = (tensor.dtype(), tensor.shape().to_vec());
        Ok((name, HostTensor { dtype, shape, pieces: tensor.pieces()? }))
    });
    let tensors = tensors.collect::<Result<_>>()?;
    CpuLayer::new(spec, shape, tensors).map_err(Error::Tensor)
}

/// Exactly the tensors that the layer needs, or every way in which they are not.
fn checked(
    spec: &Spec,
    shape: &Shape,
    given: Vec<(String, Tensor)>,
    device: &Device,
) -> Result<BTreeMap<String, Tensor>> {
    let needed = spec.tensors(shape)?;
    let mut faults = Vec::new();
    let mut tensors = BTreeMap::new();
    for (name, tensor) in given {
        if tensors.insert(name.clone(), tensor).is_some() {
            faults.push(format!("`{name}` is given twice"));
        }
    }
    for need in &needed {
        let (name, wanted) = (need.name(), format!("{} {:?}", need.dtype(), need.shape()));
        faults.extend(match tensors.get(name) {
            None => Some(format!("`{name}` is missing, and must be {wanted}")),
            Some(tensor) if !need.accepts(tensor.dtype(), tensor.shape()) => {
                Some(format!("`{name}` is {}, but must be {wanted}", tensor.describe()))
            }
            Some(tensor) if tensor.device().is_cuda() && tensor.device() != *device => Some(format!(
                "`{name}` is on {}, but the layer is for {device}; move it there or to the host",
                tensor.device()
            )),
            Some(_) => None,
        });
    }
    let names: Vec<_> = needed.iter().map(|need| need.name()).collect();
    let unexpected = tensors.keys().filter(|name| !names.contains(&name.as_str()));
    faults.extend(unexpected.map(|name| format!("`{name}` is unexpected")));
    if faults.is_empty() {
        return Ok(tensors);
    }
    if faults.len() > FAULTS_SHOWN {
        let hidden = faults.drain(FAULTS_SHOWN..).count();
        faults.push(format!("and {hidden} more"));
    }
    Err(Error::Tensor(format!(
        "the tensors do not suit `{}`, which takes {}:\n  {}",
        spec.name(),
        names.join(", "),
        faults.join("\n  ")
    )))
}
