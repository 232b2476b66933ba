//! What follows from a definition's quantized or rotated activations.

use crate::{
    Activations, BlockFormat, Body, Definition, Format, Gemm, GlobalScale, Kind, Quantization,
    Role, Shared,
};

impl Definition {
    pub fn is_block_scaled(&self) -> bool {
        self.activations().is_some_and(|it| it.block_scaled)
    }

    /// The size of the rotation of a product's input, if it has both.
    pub fn rotation(&self, gemm: Gemm) -> Option<usize> {
        self.gemms().contains(&gemm).then(|| self.matrix(gemm).rotation)?
    }

    /// The format in which the layer takes input that is already quantized, if there is one.
    pub fn quantized_input(&self) -> Option<BlockFormat> {
        let is_as_given = self.is_routed() && self.rotation(Gemm::GateUp).is_none();
        let own = self.activations().filter(|it| is_as_given && !it.per_expert);
        self.dispatch().or(own.and_then(|it| it.format.blocks()))
    }

    pub fn has_input_scales(&self) -> bool {
        self.activations().is_some_and(|it| it.format.is_calibrated())
    }

    /// Whether its `input_scale` tensors have an expert axis.
    pub fn has_input_scales_per_expert(&self) -> bool {
        self.activations().is_some_and(|it| it.per_expert)
    }

    /// The name of a product's input scale. Gate and up share theirs, as they share their input.
    pub fn input_scale_name(&self, gemm: Gemm) -> &'static str {
        match gemm {
            _ if self.kind() == Kind::Linear => "input_scale",
            Gemm::GateUp if self.epilogue().gated => "gate_up.input_scale",
            Gemm::GateUp => "up.input_scale",
            Gemm::Down => "down.input_scale",
        }
    }

    /// NVFP4's input scale is stored as its matrix's global scale is.
    pub fn input_scale_convention(&self, gemm: Gemm) -> GlobalScale {
        let is_nvfp4 = self.activation_mode() == Activations::NvFp4;
        self.matrix(gemm).format.global.filter(|_| is_nvfp4).unwrap_or(GlobalScale::Multiplier)
    }

    pub fn activation_mode(&self) -> Activations {
        self.activations().map_or(Activations::Bf16, |it| it.format.mode())
    }

    /// The same with these activations, unless it declares ones of that kind. A linear or a shared
    /// expert takes only 16 bits, or FP8 beside FP8 weights. A linear's role is that of the experts.
    pub fn with_activations(
        &self,
        activations: Activations,
        has_input_scales: impl Fn(Role) -> bool,
    ) -> Self {
        let wanted = |role, own: Option<Quantization>, weights: Format| {
            let is_routed = role == Role::Experts && self.is_routed();
            let applies = is_routed || activations.reaches_dense(weights);
            match applies && own.is_none_or(|it| it.format.mode() != activations) {
                true => activations.format(weights, has_input_scales(role)).map(Quantization::of),
                false => own,
            }
        };
        let mut changed = self.clone();
        if let Some(Shared { mlp, .. }) =
            changed.block_mut().and_then(|block| block.shared.as_mut())
        {
            mlp.activations = wanted(Role::Shared, mlp.activations, mlp.gate_up.format);
        }
        let weights = self.matrix(Gemm::GateUp).format;
        changed.with_quantization(wanted(Role::Experts, self.activations(), weights))
    }

    /// A `dispatch` that is in the format of its activations changes with them.
    fn with_quantization(mut self, new: Option<Quantization>) -> Self {
        let blocks = |it: Option<Quantization>| it?.format.blocks();
        if let Some(experts) = self.experts_mut()
            && experts.dispatch.is_some()
            && experts.dispatch == blocks(experts.mlp.activations)
        {
            experts.dispatch = blocks(new);
        }
        if let Body::Linear(linear) = &mut self.body {
            linear.activations = new;
        } else if let Some(mlp) = self.mlp_mut() {
            mlp.activations = new;
        }
        self
    }
}
