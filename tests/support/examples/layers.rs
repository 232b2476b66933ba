nibble_moe::moe! {
    /// Signed 4-bit weights with one BF16 scale per 32, stored as FlashInfer's callers store them.
    pub layer TrtMxInt4 {
        weights: MxInt4 as Bf16,    // `as` names the type of the input, the matrix product and the output
        storage: TrtLlmGen,         // row order, blocking and scale layout in one; RowMajor if left out
        epilogue: SwiGlu,
        routing: DeepSeekV3 { scale: 2.827 },
    }

    pub layer Nemotron {
        weights: NvFp4 as Bf16,
        scales: Swizzled128x4,      // how the host's scale tensors are laid out; Linear if left out
        epilogue: Relu2,            // one argument, so there is no gate matrix
    }                               // no routing: the host brings top-k ids and weights

    pub layer GptOss {
        weights: MxFp4 as Bf16,
        gate_up: InterleavedGateFirst,  // or GateFirst, UpFirst, InterleavedUpFirst; two tensors if left out
        bias: true,
        epilogue: ClampedSwiGlu { alpha: 1.702, beta: 1.0, limit: PerExpert },
        routing: Renormalize,
        tiling: [                   // optional: the scheduler chooses whatever is left out
            Tile { arch: sm_90a, batch: 1..=64, tile_rows: 128, tile_tokens: 8, tile_k: 256, stages: 6 },
            Tile { arch: sm_90a, batch: 65.., gemm: Down, tile_rows: 128, tile_tokens: 128, scheduler: Persistent },
        ],
    }

    pub linear LmHead { weights: NvFp4 as Bf16 }
}
