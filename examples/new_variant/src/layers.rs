//! Layers made of the new parts.

nibble_moe::moe! {
    use super::parts::{Lloyd4, MishGlu, Panels, SoftSign};

    /// The model's experts, in four bits.
    pub layer Experts {
        weights: Lloyd4 as Bf16,
        scales: Panels,
        gate_up: GateFirst,
        epilogue: MishGlu { limit: 4.0 },
        routing: SoftSign,
    }
}

nibble_moe::moe! {
    use super::parts::{MishGlu, SoftSign};

    /// The same experts as they were trained, to measure what rounding costs.
    pub layer Unrounded {
        weights: Bf16 as Bf16,
        epilogue: MishGlu { limit: 4.0 },
        routing: SoftSign,
    }
}
