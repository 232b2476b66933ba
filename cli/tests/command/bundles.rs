//! `compile`, and loading its bundles. Cards are those of `mock_driver.cpp`, which have 40 SMs.

use std::{
    fs::{self, File},
    io::Write,
};

use nibble_moe::{Activations, Arch, Bundle, Bundler, Checkpoint, Shape, Weights};
use nibble_moe_runtime::{Compiler, setup::Gpu};

use crate::{
    Scratch, Test,
    run::relative_error,
    setup::{assert_says, install_mock},
    tests,
};

pub const TESTS: &[Test] = tests![
    a_block_runs_with_no_nvrtc_on_every_card_that_can,
    another_releases_bundle_is_rebuilt_with_its_tuning,
    another_releases_block_is_rebuilt_whole,
    a_macros_imports_and_the_activations_are_kept,
    a_checkpoints_block_serves_its_experts_and_must_match_its_text,
    every_rank_is_served,
    batch_invariance_is_kept_and_has_its_own_kernels,
    a_blocks_norms_are_bundled,
    a_shared_experts_own_activations_are_bundled_and_rebuilt,
    a_damaged_bundle_is_refused_even_on_the_cpu,
    mistakes_are_named_and_nothing_is_written,
    a_cache_that_cannot_be_written_is_reported_once,
];
pub const GPU_TESTS: &[Test] = tests![a_bundle_computes_with_no_nvrtc_and_no_cache];

const MODEL: &str = "modelopt_nvfp4_qwen3";
const BLOCK: &str = "model.layers.0.mlp";
const NO_NVRTC: &str = "NIBBLE_MOE_NVRTC=absent NIBBLE_MOE_CACHE=cache";
/// Made by release 0.0.1, as it says, for the matrix of `OLD_RUN` on sm_86, with a tuning file.
const OLD: &[u8] = include_bytes!("../../../tests/fixtures/v1.bundle");
const OLD_RUN: &str = "--linear model.layers.0.mlp.experts.0.gate_proj --declaration head.moe";

/// The status of `run` on a mock card, and all that it prints.
fn run(scratch: &Scratch, settings: &str, options: &str) -> (i32, String) {
    install_mock(scratch);
    let line =
        format!("LD_LIBRARY_PATH=. {settings} run {MODEL} --device cuda --output y {options}");
    let (status, stdout, stderr) = scratch.command(&line);
    (status.unwrap(), stdout + &stderr)
}

/// The largest grid of the tiled GEMMs, which alone have 384 threads.
fn largest_gemm_grid(said: &str) -> u32 {
    let grids = said.lines().filter_map(|line| line.strip_suffix(" blocks of 384"));
    grids.map(|line| line.rsplit(' ').next().unwrap().parse().unwrap()).max().unwrap()
}

fn a_block_runs_with_no_nvrtc_on_every_card_that_can(scratch: &Scratch) {
    scratch.link(MODEL);
    let said =
        scratch.succeeds(&format!("compile {MODEL} --arch sm_86:40 --max-tokens 16 --out b"));
    assert_says(&said, &["sm_86 with 40 SMs", "up to 16 tokens", "at 256,128,8,2"]);
    let on = |card: &str| run(scratch, &format!("{NO_NVRTC} MOCK_GPUS={card}"), "--bundle b");

    let (status, own) = on("86");
    assert!(status == 0 && !own.contains("the bundle") && largest_gemm_grid(&own) > 4, "{own}");
    // A later member of the family, with other SMs: the grids must be its own.
    let (status, other) = on("89 MOCK_SMS=4");
    assert_says(&other, &["mock 89 loads cubin 86", "sm_86 with 40 SMs", "`--arch sm_89:4`"]);
    assert_eq!((status, largest_gemm_grid(&other)), (0, 4), "{other}");

    let older_driver =
        format!("86 MOCK_CUDA={}", 1000 * Compiler::find().unwrap().version().0 - 920);
    for (card, reason) in [
        ("80", "it is for sm_86 with 40 SMs, and this GPU is sm_80"),
        ("87", "this GPU is sm_87, a Jetson"),
        ("120", "add `--arch sm_120:40`"),
        (&older_driver, "the driver runs CUDA"),
    ] {
        let (status, said) = on(card);
        assert!(status == 1 && said.contains(reason) && !said.contains("loads"), "{said}");
    }
    let half = "--bundle b --expert-parallel 1/2";
    let (_, said) = run(scratch, &format!("{NO_NVRTC} MOCK_GPUS=86"), half);
    assert_says(&said, &["not made for that", "(experts 4..8)", "but for `", "no usable NVRTC"]);
    assert!(!scratch.path("cache").exists());

    // With NVRTC, a bundle that does not serve costs only time.
    scratch.write("old", OLD);
    let (status, said) = run(scratch, "MOCK_GPUS=86", "--bundle old");
    assert!(status == 0 && said.contains("NVRTC compiles it instead"), "{said}");
}

fn another_releases_bundle_is_rebuilt_with_its_tuning(scratch: &Scratch) {
    scratch.link(MODEL);
    scratch.write("b", OLD);
    scratch.write("head.moe", "pub linear Head { weights: NvFp4 as Bf16 }");
    assert_says(&scratch.succeeds("inspect b"), &["nibble-moe 0.0.1", "`Head`", "a tuning file"]);
    scratch.fails("inspect b --json", &["b is a bundle", "are for checkpoints"]);
    let on = |card: &str| {
        run(scratch, &format!("{NO_NVRTC} MOCK_GPUS={card}"), &format!("{OLD_RUN} --bundle b"))
    };
    assert_says(&on("86").1, &["another release (0.0.1;", "compile --from"]);

    scratch.succeeds("compile --from b --arch sm_80 --out b");
    // The tuning file asks for 4 warps, and 4 more load.
    let (status, said) = on("86");
    assert!(
        status == 0 && said.contains("blocks of 256") && !said.contains("the bundle"),
        "{said}"
    );
    // Kernels follow from what is declared, and not from its name.
    scratch.write("head.moe", "pub linear Renamed { weights: NvFp4 as Bf16 }");
    assert_eq!(on("86").0, 0);
    scratch.write("head.moe", "pub linear Head { weights: NvFp4 as Bf16, output: F32 }");
    assert_says(&on("86").1, &["another declaration of that name"]);
    scratch.write("head.moe", "pub linear Head { weights: NvFp4 as Bf16 }");
    // sm_80's code would run here too, but needs more shared memory.
    let (status, said) = on("89");
    assert!(status == 0 && said.contains("cubin 86") && !said.contains("cubin 80"), "{said}");
    assert_eq!(on("80").0, 0);

    scratch.succeeds("compile --from b --out again");
    assert!(fs::read(scratch.path("again")).unwrap() == fs::read(scratch.path("b")).unwrap());
}

fn another_releases_block_is_rebuilt_whole(scratch: &Scratch) {
    scratch.link("v1-block.bundle");
    let rebuilt = scratch.succeeds("compile --from v1-block.bundle --out b");
    for said in [scratch.succeeds("inspect v1-block.bundle"), rebuilt] {
        assert_says(
            &said,
            &[
                "`Whole` with mxfp8 activations and batch invariance at 128,32,8,2",
                "(shared 96) (latent 64) (experts 4..8)",
            ],
        );
    }
}

fn batch_invariance_is_kept_and_has_its_own_kernels(scratch: &Scratch) {
    scratch.link(MODEL);
    scratch.succeeds(&format!(
        "compile {MODEL} --arch sm_86:40 --max-tokens 16 --batch-invariant --out b"
    ));
    scratch.succeeds("compile --from b --out b");
    let on_card = |options| run(scratch, &format!("{NO_NVRTC} MOCK_GPUS=86"), options);
    let (status, said) = on_card("--bundle b --batch-invariant");
    assert_eq!(status, 0, "{said}");
    assert_says(&on_card("--bundle b").1, &["cannot serve", "and batch invariance at"]);
}

fn a_blocks_norms_are_bundled(scratch: &Scratch) {
    const NORM: &str = "Rms { epsilon: 1e-6, weight: None }";
    scratch.link(MODEL);
    let declaration = format!(
        "layer E {{ weights: NvFp4 as Bf16, epilogue: SwiGlu, routing: TopK, result_norm: {NORM} }}
         pub block Normed {{ experts: E, router_norm: {NORM}, output_norm: {NORM} }}"
    );
    scratch.write("normed.moe", &declaration);
    scratch
        .succeeds("compile normed.moe --shape 256,128,8,2 --arch sm_86:40 --max-tokens 16 --out b");
    let settings = format!("{NO_NVRTC} MOCK_GPUS=86");
    let (status, said) = run(scratch, &settings, "--declaration normed.moe --bundle b");
    assert!(status == 0 && !said.contains("the bundle"), "{said}");
}

fn a_shared_experts_own_activations_are_bundled_and_rebuilt(scratch: &Scratch) {
    scratch.write(
        "a.moe",
        "layer E { weights: NvFp4 as Bf16, epilogue: SwiGlu, routing: TopK }
         pub block B {
             experts: E,
             shared: { weights: Fp8 as Bf16, epilogue: SwiGlu, activations: Fp8 { per: Row } },
         }",
    );
    let compile = "compile a.moe --shape 128,64,4,2 --shared 64 --arch sm_86:40 --max-tokens 1";
    scratch.succeeds(&format!("{compile} --out declared"));
    scratch.succeeds(&format!("{compile} --activations bf16 --out plain"));
    scratch.succeeds("compile --from declared --out rebuilt");
    scratch.succeeds("compile --from plain --out plain-rebuilt");
    let bytes = |name| fs::read(scratch.path(name)).unwrap();
    assert!(bytes("declared") != bytes("plain"));
    assert!(bytes("declared") == bytes("rebuilt"));
    assert!(bytes("plain") == bytes("plain-rebuilt"));
}

mod shared {
    nibble_moe::moe! { pub format Mine { element: Int4, scale: Bf16 per 64 } }
}

nibble_moe::moe! {
    use shared::Mine;

    layer Small { weights: Mine as Bf16, epilogue: Relu2 }
}

fn a_macros_imports_and_the_activations_are_kept(_: &Scratch) {
    let shape = Shape::builder().hidden(64).intermediate(64).experts(2).top_k(1).build().unwrap();
    let spec = Small::spec().with_activations(Activations::MxFp8).unwrap();
    let bundle =
        Bundler::new().item(spec, &shape).arch(Arch::Sm80).max_tokens(1).compile().unwrap();
    assert_says(&bundle.to_string(), &["`Small` with mxfp8 activations at 64,64,2,1"]);
    let embedded = Bundle::from_bytes(bundle.as_bytes().to_vec()).unwrap();
    let rebuilt = Bundler::from_bundle(&embedded).unwrap().compile().unwrap();
    assert!(rebuilt.as_bytes() == bundle.as_bytes());
}

fn a_checkpoints_block_serves_its_experts_and_must_match_its_text(scratch: &Scratch) {
    scratch.link(MODEL);
    let checkpoint = Checkpoint::open(scratch.path(MODEL)).unwrap();
    let count = |parts: &[fn(&Checkpoint, &str) -> nibble_moe::Result<Weights>]| {
        let weights = parts.iter().map(|part| part(&checkpoint, BLOCK).unwrap());
        let bundler = weights.fold(Bundler::new(), |all, it| all.item(it.spec(), it.shape()));
        let listing = bundler.card(Arch::Sm86, 40).max_tokens(1).compile().unwrap().to_string();
        listing.split(' ').next().unwrap().parse::<u32>().unwrap()
    };
    assert_eq!(
        count(&[Checkpoint::block]),
        count(&[Checkpoint::block, Checkpoint::routed_experts])
    );

    // The checkpoint gives this layer a router, which the bundle must remember.
    let layer = "pub layer L { weights: NvFp4 as Bf16, epilogue: SwiGlu, routing: Renormalize }";
    let layer = nibble_moe::parse(layer).unwrap().layers()[0].clone();
    let weights = checkpoint.declaration(layer).block(BLOCK).unwrap();
    let bundler = Bundler::new().item(weights.spec(), weights.shape()).arch(Arch::Sm80);
    let bundle = bundler.max_tokens(1).compile().unwrap();
    let rebuilt = Bundler::from_bundle(&bundle).unwrap().compile().unwrap();
    assert_eq!(rebuilt.to_string(), bundle.to_string());
}

fn every_rank_is_served(scratch: &Scratch) {
    scratch.link(MODEL);
    let tokens = vec![0; 2 * 256];
    scratch.save("x", "hidden_states", safetensors::Dtype::BF16, &[1, 256], &tokens);
    let ranks = "--tensor-ranks 2 --expert-ranks 2 --activations nvfp4";
    scratch.succeeds(&format!("compile {MODEL} {ranks} --arch sm_86:40 --max-tokens 1 --out b"));
    for (tensor, expert) in [(0, 1), (1, 0)] {
        let rank = format!("--tensor-parallel {tensor}/2 --expert-parallel {expert}/2");
        let settings = format!("{NO_NVRTC} MOCK_GPUS=86");
        let (status, said) =
            run(scratch, &settings, &format!("--bundle b --input x --activations nvfp4 {rank}"));
        assert!(status == 0 && !said.contains("the bundle"), "{said}");
    }
    scratch.link("mxfp4_gpt_oss");
    let uncalibrated = "compile mxfp4_gpt_oss --activations nvfp4 --arch sm_86 --out b";
    scratch.fails(uncalibrated, &["nvfp4 activations need a calibrated"]);
}

fn a_damaged_bundle_is_refused_even_on_the_cpu(scratch: &Scratch) {
    scratch.link(MODEL);
    let refused = |name: &str, reason| {
        let line = format!("run {MODEL} --device cpu --output y --bundle {name}");
        scratch.fails(&line, &[&format!("cannot read the bundle {name}: "), reason]);
    };
    let changed = |place: usize, byte| [&OLD[..place], &[byte], &OLD[place + 1..]].concat();
    for (contents, reason) in [
        (Vec::new(), "not a bundle"),
        (b"version https://git-lfs.github.com/spec/v1\n".into(), "git lfs pull"),
        (OLD[..20].into(), "cut off after 20 bytes"),
        (OLD[..OLD.len() - 1].into(), "cut off"),
        ([OLD, b"\n"].concat(), "checksum"),
        (changed(100, 0), "checksum"),
        (changed(8, 2), "format version 2"),
        (changed(15, 0x7f), "the limit is 256 MiB"),
    ] {
        scratch.write("b", contents);
        refused("b", reason);
    }
    // Sparse, and far too large to read.
    let mut huge = File::create(scratch.path("huge")).unwrap();
    huge.write_all(OLD).and_then(|()| huge.set_len(1 << 40)).unwrap();
    refused("huge", "checksum");
    refused("absent", "No such file");
}

fn mistakes_are_named_and_nothing_is_written(scratch: &Scratch) {
    scratch.write("a.moe", "pub layer Small { weights: MxFp4 as Bf16, epilogue: Relu2 }");
    for (options, reason) in [
        ("--arch sm_80 --out b", "needs --shape"),
        ("--shape 64,64,2,1 --arch sm_70 --out b", "unknown architecture"),
        ("--shape 64,64,2,1 --arch sm_80:0 --out b", "0 SMs, but must have 1 to"),
        ("--shape 64,64,2,1 --arch sm_80 --max-tokens 0 --out b", "`max_tokens` is 0"),
        ("--shape 64,64,2,1 --arch sm_80 --expert-ranks 3 --out b", "split over 3 ranks"),
        ("--shape 64,64,2,1 --arch sm_80 --out b NIBBLE_MOE_NVRTC=absent", "no usable NVRTC"),
        ("--shape 64,64,2,1 --arch sm_80 --out a.moe", "a.moe, which is not a bundle"),
    ] {
        scratch.fails(&format!("compile a.moe {options}"), &[reason]);
    }
    assert_eq!(scratch.list(""), ["a.moe"]);
}

fn a_cache_that_cannot_be_written_is_reported_once(scratch: &Scratch) {
    scratch.write("a.moe", "pub layer Small { weights: MxFp4 as Bf16, epilogue: Relu2 }");
    let options = "--shape 64,64,2,1 --arch sm_80:40 --max-tokens 1 --out b";
    let (status, _, said) =
        scratch.command(&format!("NIBBLE_MOE_CACHE=a.moe/cache compile a.moe {options}"));
    assert!(status == Some(0) && said.matches("cannot be written").count() == 1, "{said}");
}

fn a_bundle_computes_with_no_nvrtc_and_no_cache(scratch: &Scratch) {
    let (model, target) = ("ct_int4_kimi_k2", Gpu::open(0).unwrap().target().unwrap());
    scratch.link(model);
    let all = format!("{model}/expected.safetensors");
    let x = scratch.tensor(&all, "hidden_states");
    scratch.save("one", "hidden_states", x.dtype, &[1, x.shape[1]], &x.data[..2 * x.shape[1]]);
    let compile = format!("compile {model} --max-tokens {} --arch {}", x.shape[0], target.arch);
    scratch.succeeds(&format!("{compile}:{} --out own", target.sm_count));
    scratch.succeeds(&format!("{compile}:3 --out other"));

    for input in ["one", &all] {
        let output = |options: &str| {
            scratch.succeeds(&format!(
                "run {model} --device cuda --input {input} --output y {options}"
            ));
            let output = scratch.tensor("y", "output");
            fs::remove_file(scratch.path("y")).unwrap();
            output
        };
        let (compiled, own) = (output(""), output(&format!("--bundle own {NO_NVRTC}")));
        assert!(own.data == compiled.data, "{input}: {}", relative_error(&own, &compiled));
        // Another card's schedules add in another order, which can move each rounding to BF16.
        let error = relative_error(&output(&format!("--bundle other {NO_NVRTC}")), &compiled);
        assert!(error < 2f32.powi(-7), "{input}: {error}");
    }
    assert!(!scratch.path("cache").exists());
}
