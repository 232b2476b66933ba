//! What every tool does to call a module.

use nibble_moe_codegen::DType;
use nibble_moe_reference::host::HostTensor;
use nibble_moe_runtime::{
    Call, Device, Element, Module, Result, Route, Tensor, Workspace, tensor::from_host,
};

/// Whether its calls bring their routing.
pub(crate) fn takes_route(module: &Module) -> bool {
    module.parts().next().is_some_and(|part| part.definition.is_routed())
}

/// What a call is given, on a module's device.
#[derive(Clone)]
pub(crate) struct Arguments {
    pub x: Tensor,
    pub ids: Tensor,
    pub weights: Tensor,
    /// If present, these are routed from.
    pub logits: Option<Tensor>,
}

impl Arguments {
    pub fn new(device: &Device, x: &Tensor, ids: &[i32], weights: &[f32]) -> Result<Self> {
        let tokens = x.shape()[0];
        let (ids, weights) = (upload(device, tokens, ids)?, upload(device, tokens, weights)?);
        Ok(Self { x: x.to(device)?, ids, weights, logits: None })
    }

    /// With their routing, if the module takes any.
    pub fn call<'a>(&'a self, module: &'a Module) -> Call<'a, Module> {
        match (module.call(&self.x), &self.logits) {
            (call, _) if !takes_route(module) => call,
            (call, Some(logits)) => call.route(Route::logits(logits)),
            (call, None) => call.route(Route::top_k(&self.ids, &self.weights)),
        }
    }
}

/// A matrix with a row for each token.
pub(crate) fn upload<T: Element>(device: &Device, tokens: usize, values: &[T]) -> Result<Tensor> {
    Tensor::from_slice(&[tokens, values.len() / tokens], values)?.to(device)
}

/// Tokens on the host, in a module's precision.
pub(crate) fn input(module: &Module, values: &[f32]) -> Result<Tensor> {
    let (dtype, width) = (module.spec().input_dtype(), module.shape().hidden());
    from_host(&HostTensor::of_floats(dtype, &[values.len() / width, width], values))
}

/// NaN in every float type, so that an element that is never written cannot pass.
pub(crate) fn poisoned(device: &Device, dtype: DType, shape: &[usize]) -> Result<Tensor> {
    Tensor::filled(device, dtype, shape, u8::MAX)
}

/// Runs a call into a poisoned output, and waits for that.
pub(crate) fn finish(
    device: &Device,
    call: Call<Module>,
    mut workspace: Workspace,
) -> Result<Tensor> {
    let ((dtype, shape), stream) = (call.output()?, device.stream()?);
    let mut output = poisoned(device, dtype, &shape)?;
    call.launch(&mut output, &mut workspace, &stream)?;
    stream.synchronize().map(|()| output)
}
