nibble_moe::moe! {
    pub layer GlmW4A4 {
        weights: NvFp4 { global: Divisor } as Bf16,
        activations: NvFp4 { input_scale: PerLayer },   // or PerExpert; left out, activations stay 16-bit
        dispatch: NvFp4,                                // what crosses between ranks; Bf16 if left out
        epilogue: SwiGlu,
        routing: DeepSeekV3 { scale: 2.5, groups: { count: 8, keep: 4, best: 2 } },
        output: F32,
        pdl: { load_early: [weights], trigger: AfterWait },
    }
}
