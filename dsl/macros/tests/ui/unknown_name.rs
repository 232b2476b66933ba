include!("../../../../src/moe.rs");

moe! {
    pub layer Typo { weights: NVFP4 as Bf16, epilogue: SwiGul, routing: Linear }
}

fn main() {
    // The type is still there, so this is not a second error.
    Typo::spec().name();
}
