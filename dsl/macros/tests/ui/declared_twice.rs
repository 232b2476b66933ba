include!("../../../../src/moe.rs");

moe! {
    pub layer Twice { weights: MxFp4 as Bf16, epilogue: SwiGlu }
    pub layer Twice { weights: NvFp4 as Bf16, epilogue: SwiGlu }
}

fn main() {
    Twice::spec();
}
