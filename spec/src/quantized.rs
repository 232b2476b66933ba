//! What follows from a definition's quantized activations.

use crate::{
    ActivationFormat, Activations, BlockFormat, BlockScale, Body, Definition, Element, Format,
    Fp8Span, Gemm, GlobalScale, Kind, Precision, Quantization, Role, ScaleType, Shared,
};

impl Definition {
    pub fn is_block_scaled(&self) -> bool {
        self.activations().is_some_and(|it| it.block_scaled)
    }

    /// The format in which the layer takes input that is already quantized, if there is one.
    pub fn quantized_input(&self) -> Option<BlockFormat> {
        let own = self.activations().filter(|it| self.is_routed() && !it.per_expert);
        self.dispatch().or(own.and_then(|it| it.format.blocks()))
    }

    /// Whether Hopper multiplies it in FP8, provided that each row's scales lie close together.
    pub fn may_use_fp8(&self) -> bool {
        let is_mxfp4 = |format: Format| {
            format.element == Element::E2m1
                && format.block_columns().is_some_and(|columns| columns % 32 == 0)
                && format.scale.is_some_and(|it| it.of_type == ScaleType::Ue8m0 && !it.act_order)
        };
        self.activations().is_some_and(|it| it.format == ActivationFormat::MXFP8)
            && self.is_routed()
            && self.precision == Precision::Bf16
            && self.gemms().iter().all(|&gemm| is_mxfp4(self.matrix(gemm).format))
    }

    /// Whether a card with FP8 multiplies its codes as they are, and scales each sum of 128 products.
    pub fn may_multiply_fp8_codes(&self) -> bool {
        let suits = |format: Format| {
            let spans_groups =
                |it: BlockScale| it.per.extent(Fp8Span::GROUP)[1].is_multiple_of(Fp8Span::GROUP);
            format.element == Element::E4m3
                && !format.has_group_index()
                && format.scale.is_none_or(spans_groups)
        };
        self.activation_mode() == Activations::Fp8
            && self.is_routed()
            && self.gemms().iter().all(|&gemm| suits(self.matrix(gemm).format))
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
