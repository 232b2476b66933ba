include!("../../../../src/moe.rs");

moe! {
    pub layer Missing { weights: NvFp4 as Bf16, epilogue: ClampedSwiGlu }
    pub layer Repeated { weights: NvFp4 as Bf16, epilogue: SwiGlu, bias: true, bias: false }
    pub layer Misspelt { weigths: NvFp4 as Bf16, epilogue: SwiGlu }
}

fn main() {}
