include!("../../../../src/moe.rs");

moe! {
    pub layer Trt { weights: MxInt4 as Bf16, storage: TrtLlmGen, epilogue: SwiGlu, output: F32 }
    pub linear LmHead { weights: NvFp4 as Bf16 }
}

fn main() {
    LmHead::spec();
}
