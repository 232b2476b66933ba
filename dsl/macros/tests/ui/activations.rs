include!("../../../../src/moe.rs");

moe! {
    layer A { weights: NvFp4 as Bf16, epilogue: SwiGlu, activations: Nvfp4 }
    layer B { weights: MxFp4 as Bf16, epilogue: SwiGlu, activations: MxFp8 { input_scale: PerLayer } }
    layer C { weights: NvFp4 as F16, epilogue: SwiGlu, dispatch: Bf16 }
    layer D { weights: NvFp4 as Bf16, epilogue: SwiGlu, activations: NvFp4 { input_scale: PerExpert }, dispatch: NvFp4 }
    layer E { weights: MxFp4 as Bf16, epilogue: SwiGlu, activations: NvFp4 { mma: BlockScaled } }
}

fn main() {}
