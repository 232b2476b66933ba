//! Quantized activations: whole calls against the oracle, and the quantizers against the CPU device's.

use nibble_moe_codegen::{
    Arch, BlockFormat, DType, Kernel, QuantizerCall, ScaleAddresses, ScaleLayout, Shape, kernels_of,
};
use nibble_moe_kernel_checks::with_mistake;
use nibble_moe_runtime::{Device, Quantizer, Tensor};
use nibble_moe_tools::verify::{Kind, synthetic_tensors};

use crate::{
    MAIN_LOOPS, SEEDS,
    compile::{host_source, program},
    declared,
    layer::{Layer, Output, Route},
    layers::check,
    memory::{Access, Memory, POISON},
    sizes, spec,
    values::bytes_of,
    w4a8::W4A8,
};

pub const TILING: &str = "tiling: [
    Tile { batch: 1..=3, scheduler: PerSlot },
    Tile { batch: 4.., gemm: GateUp, tile_rows: 128, tile_tokens: 24 },
    Tile { batch: 4.., gemm: Down, tile_rows: 128, tile_tokens: 16 },
]";

/// The source of each kernel, with a mistake in those whose name has `kernel`.
pub fn mistaken(kernel: &str, right: &str, wrong: &str) -> impl Fn(&Kernel) -> String + Sync {
    move |candidate| {
        let text = host_source(candidate);
        if candidate.name.contains(kernel) { with_mistake(&text, right, wrong) } else { text }
    }
}

/// Checks both chains. The first token goes to no local expert, and holds NaN.
pub fn check_chains(layer: &mut Layer, archs: &[Arch]) {
    let tiled = archs.iter().map(|&arch| (arch, 45, "quantizing_sort"));
    for (arch, tokens, kernel) in [(archs[0], 3, "per_slot")].into_iter().chain(tiled) {
        layer.arch = arch;
        let mut batch = layer.batch(tokens);
        let top_k = batch.ids.len() / tokens;
        batch.ids[..top_k].fill(-1);
        batch.x[0] = half::bf16::NAN;
        check(layer, &batch, [Route::TopK; 3], kernel);
    }
}

#[test]
fn input_scales_per_expert_in_a_local_range() {
    let spec = spec(&format!(
        "weights: NvFp4 {{ global: Divisor }} as Bf16, down: {{ weights: MxInt4 }}, bias: true,
         epilogue: SwiGlu, routing: Llama4, activations: NvFp4 {{ input_scale: PerExpert }}, {TILING}"
    ));
    let shape = sizes([160, 96, 6, 3]).local_experts(1..5).build().unwrap();
    let mut layer = Layer::new(&spec, &shape, &[]);
    check_chains(&mut layer, &MAIN_LOOPS);
    layer.output = Output::Unsummed;
    check_chains(&mut layer, &MAIN_LOOPS[..1]);
}

#[test]
fn the_quantizing_sort_places_more_slots_than_its_blocks_have_threads() {
    let spec =
        spec(&format!("weights: NvFp4 as Bf16, epilogue: Relu2, activations: NvFp4, {TILING}"));
    let shape = sizes([32, 16, 32, 16]).local_experts(3..5).build().unwrap();
    let mut layer = Layer::new(&spec, &shape, &[]);
    let names = layer.check(&layer.batch(200), Route::TopK, SEEDS[0]).unwrap();
    assert_eq!(names[0], "nibble_quantizing_sort");
}

#[test]
fn wide_tiles_have_a_quantizer_of_their_own() {
    for (arch, mode, input) in [
        (Arch::Sm90a, "input_scale: PerExpert", None),
        (Arch::Sm120, "mma: BlockScaled", Some(ScaleLayout::Linear)),
    ] {
        let spec = spec(&format!(
            "weights: NvFp4 as Bf16, epilogue: SwiGlu, activations: NvFp4 {{ {mode} }},
             tiling: [Tile {{ tile_rows: 128, tile_tokens: 72 }}]"
        ));
        let shape = sizes([144, 80, 6, 2]).local_experts(1..4).build().unwrap();
        let mut layer = Layer::new(&spec, &shape, &[]);
        (layer.arch, layer.quantized_input) = (arch, input);
        let batch = layer.batch(45);
        check(&mut layer, &batch, [Route::TopK; 3], "quantize_input");
    }
}

/// Rows end in half a block.
#[test]
fn mxfp8_in_f16_from_plain_and_from_quantized_input() {
    let fields = format!("weights: NvFp4 as F16, epilogue: Relu2, activations: MxFp8, {TILING}");
    let mut layer = Layer::new(&spec(&fields), &sizes([4112, 48, 2, 2]).build().unwrap(), &[]);
    for input in [None, Some(ScaleLayout::Swizzled8x4)] {
        layer.quantized_input = input;
        check_chains(&mut layer, &MAIN_LOOPS[..1]);
    }
}

/// Rows end within a group, and the codes that arrive are of another format.
#[test]
fn fp8_with_each_span_of_scales() {
    for (fields, input) in [
        ("Fp8Block as Bf16, activations: Fp8 { per: 128 }", None),
        (
            "MxInt4 as F16, activations: Fp8 { per: Row }, dispatch: MxFp8",
            Some(ScaleLayout::Linear),
        ),
        ("Fp8 as Bf16, activations: Fp8 { per: Layer }", None),
    ] {
        let spec = spec(&format!("weights: {fields}, epilogue: SwiGlu, bias: true, {TILING}"));
        let shape = sizes([288, 160, 5, 3]).local_experts(1..5).build().unwrap();
        let mut layer = Layer::new(&spec, &shape, &[]);
        check_chains(&mut layer, &MAIN_LOOPS);
        layer.quantized_input = input;
        for (tokens, kernel) in
            [(3, "per_slot"), (9, "quantizing_sort")].into_iter().filter(|_| input.is_some())
        {
            // The oracle sees the values before MXFP8, which leaves these as they are.
            let mut batch = layer.batch(tokens);
            batch.x.iter_mut().for_each(|it| *it = half::bf16::from_bits(it.to_bits() & 0xFFF0));
            check(&mut layer, &batch, [Route::TopK; 3], kernel);
        }
    }
}

#[test]
fn a_linear_quantizes_its_input() {
    for activations in ["Fp8 { per: Row }", "NvFp4"] {
        let text = format!(
            "pub linear Tested {{ weights: Fp8 as Bf16, bias: true, activations: {activations}, {} }}",
            TILING.replace("Tile { batch: 4.., gemm: Down, tile_rows: 128, tile_tokens: 16 },", "")
        );
        let mut layer = Layer::new(&declared(&text), &Shape::linear(272, 72).unwrap(), &[]);
        for (tokens, kernel) in [(3, "_t4"), (30, "quantize_input")] {
            let batch = layer.batch(tokens);
            check(&mut layer, &batch, [Route::None; 3], kernel);
        }
    }
}

/// A team is then a whole block, and loads a row in several rounds.
#[test]
fn the_sort_quantizes_the_longest_rows() {
    for (fields, kernel) in
        [("weights: NvFp4 as Bf16, activations: MxFp8", "sort"), (W4A8, "sort_fp8")]
    {
        let spec = spec(&format!("{fields}, epilogue: Relu2, {TILING}"));
        let mut layer = Layer::new(&spec, &sizes([65568, 32, 1, 1]).build().unwrap(), &[]);
        let names = layer.check(&layer.batch(4), Route::TopK, SEEDS[0]).unwrap();
        assert_eq!(names[0], format!("nibble_quantizing_{kernel}"));
    }
}

#[test]
fn nvfp4_input_in_every_layout() {
    let mut layer = small("activations: NvFp4");
    for layout in [ScaleLayout::Linear, ScaleLayout::Swizzled128x4, ScaleLayout::Swizzled8x4] {
        layer.quantized_input = Some(layout);
        check_chains(&mut layer, &MAIN_LOOPS[..1]);
    }
}

#[test]
fn a_payload_that_is_not_the_activations_format_is_decoded_first() {
    for activations in ["Bf16", "NvFp4 { input_scale: PerExpert }"] {
        let mut layer = small(&format!("activations: {activations}, dispatch: MxFp8"));
        let given = Some(ScaleLayout::Linear);
        for (tokens, input) in [(3, None), (3, given), (45, None), (45, given)] {
            layer.quantized_input = input;
            let mut batch = layer.batch(tokens);
            // Three bits of mantissa, so that MXFP8 holds the values that the oracle is given.
            batch.x.iter_mut().for_each(|it| {
                *it = half::bf16::from_f32((it.to_f32() * 2.0).round().clamp(-15.0, 15.0) / 2.0)
            });
            let names = layer.check(&batch, Route::TopK, 1).unwrap();
            // A kernel that quantizes also decodes.
            let converts = names.iter().any(|name| name.contains("quantize_input"));
            assert_eq!(converts, input.is_some() && activations == "Bf16", "{names:?}");
        }
    }
}

/// Short last units, an uneven split of K, both precisions, and both ways for the input to come.
#[test]
fn w4a4_on_the_block_scaled_mma() {
    for (precision, input_scale, tile, input) in [
        ("Bf16", "PerExpert", "tile_rows: 256, tile_tokens: 24", None),
        (
            "F16",
            "PerLayer",
            "tile_rows: 64, tile_tokens: 16, split_k: 2",
            Some(ScaleLayout::Linear),
        ),
    ] {
        let spec = spec(&format!(
            "weights: NvFp4 as {precision}, bias: true, epilogue: SwiGlu,
             activations: NvFp4 {{ input_scale: {input_scale}, mma: BlockScaled }},
             tiling: [Tile {{ batch: 1..=3, scheduler: PerSlot }}, Tile {{ batch: 4.., {tile} }}]"
        ));
        let shape = sizes([272, 176, 4, 2]).build().unwrap();
        let emitted = spec.emit(&shape, Arch::Sm121).unwrap();
        let mut tiled = kernels_of(&emitted).iter().filter(|it| it.source.contains("TILE_TOKENS"));
        assert!(tiled.clone().count() >= 2 && tiled.all(|it| it.needs_exact_arch));

        // Every scale of a weight occurs in the first matrix, the negative ones too.
        let mut tensors = synthetic_tensors(&spec, &shape, Kind::Varied, 1).unwrap();
        let scales = tensors.get_mut("up.scale").unwrap();
        let finite = (0..=u8::MAX).filter(|code| code & 0x7f != 0x7f).cycle();
        let bytes: Vec<u8> = finite.take(scales.shape().iter().product()).collect();
        *scales = Tensor::from_bytes(scales.dtype(), scales.shape(), bytes).unwrap();
        let mut layer = Layer::of_tensors(&spec, &shape, &[], &tensors);
        layer.quantized_input = input;
        check_chains(&mut layer, &[Arch::Sm121]);
    }
}

fn small(fields: &str) -> Layer {
    let spec = spec(&format!("weights: NvFp4 as Bf16, epilogue: SwiGlu, {fields}, {TILING}"));
    Layer::new(&spec, &sizes([144, 80, 4, 2]).build().unwrap(), &[])
}

#[test]
fn mistakes_in_the_quantizers_are_caught() {
    let mut layer = small("activations: NvFp4 { mma: BlockScaled }");
    let hopper = MAIN_LOOPS[0];
    let barrier = "sync_team();\n#pragma unroll 1";
    let swizzle = "(chunk % ROW_CHUNKS / 2 + chunk % 2 * 2, in_tile)";
    for (arch, tokens, kernel, right, wrong) in [
        (hopper, 3, "down", "expert, !C::IS_FIRST)", "expert, 0)"),
        (hopper, 3, "gate_up", "wait_for_copies<C::STAGES>();", ""),
        (hopper, 45, "quantizing_sort", "flip < LANES", "flip < 2 * LANES"),
        (hopper, 45, "quantizing_sort", "C::before_quantizing();", ""),
        (hopper, 45, "gate_up", "tile.expert(), 1)", "tile.expert(), 0)"),
        (hopper, 45, "gate_up", barrier, "\n#pragma unroll 1"),
        (Arch::Sm80, 45, "gate_up", barrier, "\n#pragma unroll 1"),
        (Arch::Sm121, 45, "quantize_panels", "tile.expert(), 1)", "tile.expert(), 0)"),
        (Arch::Sm121, 45, "quantize_panels", "(chunk % ROW_CHUNKS, in_tile)", swizzle),
        (Arch::Sm121, 45, "quantize_panels", "C::before_quantizing();", ""),
    ] {
        let source = mistaken(kernel, right, wrong);
        layer.arch = arch;
        layer.check(&layer.batch(tokens), Route::TopK, SEEDS[0]).unwrap();
        let outcome = layer.check_sources(&layer.batch(tokens), Route::TopK, SEEDS[0], &source);
        assert!(outcome.is_err_and(|report| report.contains("wrong output")), "{arch}: {wrong}");
    }
}

/// Blocks of every size, with NaN and infinity among them, in rows that are padded.
#[test]
fn the_quantizers_write_the_cpu_devices_bytes() {
    let (tokens, width, padded) = (131, 1040, 1104);
    let mut rng = fastrand::Rng::with_seed(1);
    let mut bits = Vec::new();
    while bits.len() < tokens * width {
        let largest = rng.u16(..0x8000);
        bits.extend(
            (0..32).map(|_| largest.saturating_sub(rng.u16(..9 << 7)) | rng.u16(..) & 0x8000),
        );
    }
    let input = bytemuck::pod_collect_to_vec::<u16, u8>(&bits[..tokens * width]);
    let (cpu, encode_scale) = (Device::cpu(), 37.3);
    let layouts = [ScaleLayout::Linear, ScaleLayout::Swizzled128x4, ScaleLayout::Swizzled8x4];
    for format in [BlockFormat::NvFp4, BlockFormat::MxFp8, BlockFormat::MxFp4] {
        for (layout, dtype) in layouts.into_iter().zip([DType::Bf16, DType::F16, DType::Bf16]) {
            let mut quantizer = Quantizer::new(format, &cpu).unwrap().scale_layout(layout);
            if format == BlockFormat::NvFp4 {
                quantizer = quantizer.encode_scale(encode_scale);
            }
            let shapes =
                [[tokens, format.code_bytes(padded)], layout.shape(tokens, format.scales(padded))];
            let [mut codes, mut scales] =
                shapes.map(|it| Tensor::zeros(&cpu, DType::U8, &it).unwrap());
            let x = Tensor::from_bytes(dtype, &[tokens, width], input.clone()).unwrap();
            quantizer.launch(&x, &mut codes, &mut scales, &cpu.stream().unwrap()).unwrap();

            let mut memory = Memory::default();
            let mut add = |[rows, columns]: [usize; 2], alignment| {
                memory.add(&vec![POISON; rows * columns], alignment, Access::Write)
            };
            let call = QuantizerCall {
                format,
                encode_scale,
                tokens: tokens as u32,
                codes: add(shapes[0], 8),
                code_stride: shapes[0][1] as u64,
                code_width: padded as u32,
                scales: ScaleAddresses {
                    address: add(shapes[1], 1),
                    stride: shapes[1][1] as u64,
                    layout,
                },
                input: memory.add(&input, 16, Access::Read),
                input_stride: width as u64,
                input_width: width as u32,
                is_f16: dtype == DType::F16,
            };
            let kernel = QuantizerCall::kernel(format);
            memory.launch(&program(&host_source(&kernel)), &kernel, &call.launch(), 1).unwrap();
            assert!(memory.read(call.scales.address) == bytes_of(&scales), "{format:?} {layout:?}");
            assert!(memory.read(call.codes) == bytes_of(&codes), "{format:?} {layout:?}");
        }
    }
}
