nibble_moe::moe! {
    layer KimiExperts {
        weights: MxInt4 { element: Int4Offset8 } as Bf16,   // as released: a nibble holds its value + 8
        epilogue: SwiGlu,
        routing: DeepSeekV3 { scale: 2.827 },
    }

    pub block Kimi {
        experts: KimiExperts,
        router: { bias: false },
        shared: { weights: Bf16, epilogue: SwiGlu },    // `gate: Sigmoid` weights it, as Qwen3.5 does
    }                                                   // `latent: { weights: Bf16 }` adds Nemotron's projections
}
