nibble_moe::moe! {
    format Int4G128 { element: Int4Offset8, scale: F16 per 128 }
    format MyNvFp4  { element: E2m1, scale: E4m3 per 16, global: Divisor }
    format Nf4 {
        element: Table[-1.0, -0.6962, -0.5251, -0.3949, -0.2844, -0.1848, -0.0911, 0.0,
                       0.0796, 0.1609, 0.2461, 0.3379, 0.4407, 0.5626, 0.7230, 1.0],
        scale: Bf16 per 64,
    }

    layout Tiled8x4(row, col, cols) pad [8, 4] { row / 8 * 8 * cols + col / 4 * 32 + row % 8 * 4 + col % 4 }

    epilogue SoftCapGlu(gate, up; cap = 30.0) {
        let g = cap * tanh(gate / cap);
        g * sigmoid(g) * up
    }

    routing MyRouter { score: |logit| sqrt(softplus(logit)), selection_bias: true, normalize: true, scale: 1.5 }
    routing Grouped  { score: Softmax, groups: { count: 8, keep: 4, best: 1 }, apply_weights: Output }

    pub layer Mine {
        weights: Nf4 as Bf16,
        scales: Tiled8x4,
        epilogue: SoftCapGlu { cap: 20.0 },
        routing: MyRouter,
        down: { weights: Int4G128, scales: Linear },    // where the second matrix differs from the first
    }
}
