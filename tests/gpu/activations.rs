//! Quantized and rotated activations, and the quantizers alone.

#[path = "../support/activations.rs"]
mod on_any_device;

use nibble_moe::{
    BlockFormat, DType, Device, Layer, Quantizer, Route, Shape, Spec, Tensor, Verifier, bf16,
};
use nibble_moe_tools::verify::{Batch, Kind, Oracle, synthetic_tensors};

use crate::{
    Outcome, Test,
    support::{Tensors, replace, shape, spec},
};

/// With 12 experts and top-4, it reaches the widest tiles.
const MAX_TOKENS: usize = 450;

/// With odd widths, MXFP8's last blocks are partial.
const LAYERS: [(&str, &str, [usize; 4]); 14] = [
    (
        "w8a8_ungated",
        "weights: Fp8Block as F16, epilogue: Relu2, activations: Fp8 { per: 128 }",
        [320, 448, 12, 4],
    ),
    (
        "w8a8",
        "weights: Fp8Block as Bf16, epilogue: SwiGlu, activations: Fp8 { per: 128 }",
        [2128, 336, 12, 4],
    ),
    (
        "fp8_rows",
        "weights: MxInt4 as F16, epilogue: Relu2, activations: Fp8 { per: Row }",
        [4128, 288, 12, 3],
    ),
    (
        "fp8_static",
        "weights: Fp8 as Bf16, epilogue: SwiGlu, activations: Fp8 { per: Layer }",
        [592, 256, 12, 3],
    ),
    (
        "w4a8",
        "weights: MxFp4 as Bf16, bias: true, epilogue: SwiGlu, activations: MxFp8",
        [2880, 352, 12, 4],
    ),
    (
        "w4a8_nvfp4",
        "weights: NvFp4 as Bf16, epilogue: Relu2, activations: Fp8 { per: Row }",
        [2688, 464, 12, 4],
    ),
    (
        "w4a8_int4",
        "weights: MxInt4 as Bf16, epilogue: SwiGlu, activations: Fp8 { per: Row }",
        [1056, 288, 12, 4],
    ),
    (
        "w8a8_mxfp8",
        "weights: MxFp8 as Bf16, epilogue: SwiGlu, activations: MxFp8",
        [1056, 288, 12, 4],
    ),
    (
        "rotated",
        "weights: MxInt4 { element: Uint3, scale: F16 per 128 } as F16, epilogue: SwiGlu,
         rotation: Hadamard { size: 32 }, down: { rotation: Hadamard { size: 128 } }",
        [512, 384, 12, 4],
    ),
    (
        "rotated_in_long_runs",
        "weights: MxInt4 { element: Int2 } as Bf16, epilogue: SwiGlu, rotation: Hadamard { size: 256 }",
        [512, 256, 12, 4],
    ),
    (
        "rotated_w4a8",
        "weights: NvFp4 as Bf16, epilogue: Relu2, activations: Fp8 { per: Row },
         rotation: Hadamard { size: 16 }",
        [528, 272, 12, 4],
    ),
    (
        "w4a8_f16",
        "weights: NvFp4 as F16, epilogue: Relu2, routing: Llama4, activations: MxFp8",
        [208, 80, 8, 1],
    ),
    (
        "w4a4",
        "weights: NvFp4 { global: Divisor } as Bf16, epilogue: SwiGlu, routing: Renormalize,
         output: F32, activations: NvFp4",
        [4112, 528, 12, 3],
    ),
    (
        "w4a4_per_expert",
        "weights: NvFp4 as Bf16, epilogue: SwiGlu, routing: Renormalize,
         activations: NvFp4 { input_scale: PerExpert }",
        [528, 272, 12, 3],
    ),
];

pub fn tests() -> Vec<Test> {
    use on_any_device::*;
    let mut tests = vec![
        Test::new("activations::vectors", quantizers_match_the_vectors),
        Test::new("activations::every_value", every_value_is_quantized_as_on_the_cpu),
        Test::new("activations::too_wide_for_fp8", scales_too_wide_for_fp8),
        Test::new("activations::orders", every_order_in_every_mode),
        Test::new("activations::replaced", replaced_experts_keep_or_bring_their_input_scales),
    ];
    tests.extend([BlockFormat::NvFp4, BlockFormat::MxFp8].map(|format| {
        let test = move |device: &Device| quantized_input_gives_the_same_bits(device, format);
        Test::new(format!("activations::quantized_input::{format:?}"), test)
    }));
    tests.extend(LAYERS.map(|(name, fields, sizes)| {
        Test::new(format!("activations::bound::{name}"), move |device| {
            verified(spec(fields), &shape(sizes), MAX_TOKENS, device)
        })
    }));
    tests.push(Test::new("activations::bound::block", |device| {
        let text = "layer Experts { weights: NvFp4 as Bf16, epilogue: Relu2, routing: DeepSeekV3 }
            pub block Tested {
                experts: Experts { activations: NvFp4 },
                shared: { weights: Fp8Block, epilogue: Relu2, activations: Fp8 },
                latent: { weights: Bf16 },
            }";
        let shape = shape([256, 96, 8, 2]).to_builder().latent(128).build()?;
        verified(nibble_moe::parse(text)?.layers()[0].clone(), &shape, 40, device)
    }));
    tests.extend(["128", "Row"].map(|per| {
        let text = format!(
            "pub linear Tested {{ weights: Fp8Block as Bf16, activations: Fp8 {{ per: {per} }} }}"
        );
        Test::new(format!("activations::bound::linear_per_{per}"), move |device| {
            let spec = nibble_moe::parse(&text)?.layers()[0].clone();
            verified(spec, &Shape::linear(592, 1352)?, 4500, device)
        })
    }));
    tests
}

fn verified(spec: Spec, shape: &Shape, max_tokens: usize, device: &Device) -> Outcome {
    let verification = Verifier::new(spec, shape).max_tokens(max_tokens).run(device)?;
    println!("{verification}");
    if verification.passed() { Ok(()) } else { Err("an element is out of its bound".into()) }
}

/// Such weights take the 16-bit path from the start, and cannot replace others that are in FP8.
fn scales_too_wide_for_fp8(device: &Device) -> Outcome {
    let spec = spec("weights: MxFp4 as Bf16, epilogue: SwiGlu, activations: MxFp8");
    let shape = shape([256, 128, 4, 2]);
    let fitting = synthetic_tensors(&spec, &shape, Kind::Varied, 1)?;
    let (mut wide, mut scales) = (fitting.clone(), fitting["down.scale"].to_vec::<u8>()?);
    scales.iter_mut().step_by(2).for_each(|scale| *scale -= 20);
    replace(&mut wide, "down.scale", &scales);

    let batch = Batch::for_layer(&spec, &shape, Kind::Varied, 20, 1);
    let x = batch.input(DType::Bf16).to(device)?;
    let ids = Tensor::from_slice(&[20, 2], &batch.ids)?.to(device)?;
    let weights = Tensor::from_slice(&[20, 2], &batch.weights)?.to(device)?;
    let check = |layer: &Layer, tensors| -> Outcome {
        let output = layer.call(&x, Route::top_k(&ids, &weights)).run()?.to_vec::<bf16>()?;
        let output = Vec::from_iter(output.into_iter().map(bf16::to_f32));
        let expected = Oracle::new(&spec, &shape, tensors)?.on(device).expect(&batch);
        Ok(expected.check_values(&output).map_err(|mismatch| mismatch.to_string())?)
    };
    let build = |tensors: &Tensors| {
        Layer::builder(spec.clone(), &shape).tensors(tensors.clone()).max_tokens(20).build(device)
    };
    let (in_fp8, in_16_bits) = (build(&fitting)?, build(&wide)?);
    let warns = |layer: &Layer| !layer.warnings().is_empty();
    assert!(!warns(&in_fp8));
    check(&in_16_bits, &wide)?;
    if let Some(tiled) = in_16_bits.schedules(20)?.first() {
        check(&in_16_bits.with_schedule(20..=20, tiled)?, &wide)?;
    }
    in_16_bits.replace_weights(fitting.clone())?;
    check(&in_16_bits, &fitting)?;
    match in_fp8.replace_weights(wide.clone()) {
        Ok(()) => check(&in_fp8, &wide),
        Err(error) if error.to_string().contains("FP8 cannot hold") => {
            assert!(warns(&in_16_bits));
            check(&in_fp8, &fitting)
        }
        Err(error) => Err(error.into()),
    }
}

/// Each 16-bit pattern is the largest of some block, beside values that are up to 2^15 smaller.
fn every_value_is_quantized_as_on_the_cpu(device: &Device) -> Outcome {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut bits = Vec::new();
    for largest in 0..=u16::MAX {
        let mut lesser =
            || (largest & 0x7fff).saturating_sub(rng.u16(..15 << 7)) | rng.u16(..) & 0x8000;
        bits.extend((0..32).map(|at| if at == largest % 32 { largest } else { lesser() }));
    }
    for dtype in [DType::Bf16, DType::F16] {
        let bytes = bytemuck::pod_collect_to_vec::<u16, u8>(&bits);
        let x = Tensor::from_bytes(dtype, &[1024, bits.len() / 1024], bytes)?;
        for format in [BlockFormat::NvFp4, BlockFormat::MxFp8, BlockFormat::MxFp4] {
            let on = |device: &Device| -> Outcome<[Vec<u8>; 2]> {
                let mut quantizer = Quantizer::new(format, device)?;
                if format == BlockFormat::NvFp4 {
                    quantizer = quantizer.encode_scale(37.3);
                }
                let (codes, scales) = quantizer.run(&x.to(device)?)?;
                Ok([scales.to_vec()?, codes.to_vec()?])
            };
            let pairs = on(device)?.into_iter().zip(on(&Device::cpu())?);
            for (name, (got, want)) in ["scales", "codes"].into_iter().zip(pairs) {
                if let Some(at) = (0..want.len()).find(|&at| got[at] != want[at]) {
                    let (got, want, largest) = (got[at], want[at], at / (want.len() >> 16));
                    return Err(format!(
                        "{dtype} to {format:?}: beside {largest:#x}, {name} have {got:#x}, not {want:#x}"
                    )
                    .into());
                }
            }
        }
    }
    Ok(())
}
