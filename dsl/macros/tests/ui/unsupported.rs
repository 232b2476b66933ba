include!("../../../../src/moe.rs");

moe! {
    pub layer W4A4 {
        weights: NvFp4 as Bf16,
        activations: NvFp4 { input_scale: PerLayer },
        dispatch: NvFp4,
        epilogue: SwiGlu,
    }
}

fn main() {
    W4A4::spec();
}
