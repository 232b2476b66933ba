include!("../../../../src/moe.rs");

moe! {
    linear Unsaid { weights: NvFp4 }
    linear Output { weights: NvFp4 as Bf16, output: F16 }
    layer Down { weights: NvFp4 as Bf16, epilogue: SwiGlu, down: { weights: Fp8 as F16 } }
}

fn main() {}
