//! The calibrated scales of a layer's activations.

use nibble_moe_spec::{Definition, Gemm, GlobalScale, Quantization};

use crate::host::HostTensor;

/// The G that each value of a product's `input_scale` stands for, or why one cannot be used.
pub fn encode_scales(
    definition: &Definition,
    gemm: Gemm,
    tensor: &HostTensor,
) -> Result<Vec<f32>, String> {
    let (stored, allowed) = (tensor.floats(), Quantization::INPUT_SCALES);
    if let Some(expert) = stored.iter().position(|scale| !allowed.contains(scale)) {
        let per_expert = definition.has_input_scales_per_expert();
        return Err(format!(
            "`{}`{} is {:?}, but an input scale must be {:e} to {:e}; calibrate it, or use other \
             activations",
            definition.input_scale_name(gemm),
            if per_expert { format!(" of expert {expert}") } else { String::new() },
            stored[expert],
            allowed.start(),
            allowed.end()
        ));
    }
    Ok(match definition.input_scale_convention(gemm) {
        GlobalScale::Divisor => stored,
        GlobalScale::Multiplier => stored.into_iter().map(f32::recip).collect(),
    })
}
