include!("../../../../src/moe.rs");

moe! {
    format Short { element: Table[-1.0, 0.0, 1.0], scale: Bf16 per 64 }
    format NoScales { element: Uint4 }
    format Scaled { element: Bf16, scale: F32 per Row }
    format Reordered { element: E4m3, scale: F32 per [128, 128], act_order: true }
}

fn main() {}
