include!("../../../../src/moe.rs");

moe! {
    layer Order { weights: MxInt4 as Bf16, storage: TrtLlmGen, gate_up: GateFirst, epilogue: SwiGlu }
    linear Scales { weights: MxInt4 as Bf16, storage: TrtLlmGen, scales: Swizzled8x4 }
    linear Tiles { weights: Fp8Block as Bf16, storage: TrtLlmGen }
}

fn main() {}
