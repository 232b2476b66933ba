//! A variant that the compiler has never seen, and a snapshot of the kernels that it gives.

use nibble_moe::{Result, Shape};

nibble_moe::moe! {
    format Int4G64 { element: Int4Offset8, scale: Bf16 per 64 }

    epilogue SoftCapGlu(gate, up; cap = 30.0) {
        let g = cap * tanh(gate / cap);
        g * sigmoid(g) * up
    }

    /// INT4 experts whose gate saturates smoothly.
    pub layer SoftCapped {
        weights: Int4G64 as Bf16,
        gate_up: GateFirst,
        epilogue: SoftCapGlu { cap: 2.0 },
        routing: Renormalize,
    }
}

/// Sizes are not declared: they arrive with the weights.
pub fn shape() -> Result<Shape> {
    Shape::builder().hidden(256).intermediate(128).experts(8).top_k(2).build()
}

/// Needs no GPU and no NVRTC. After an intended change, `make snapshots` rewrites the snapshot.
#[test]
fn kernels() -> Result<()> {
    insta::assert_snapshot!(SoftCapped::spec().emit(&shape()?, nibble_moe::Arch::Sm90a)?.cuda());
    Ok(())
}
