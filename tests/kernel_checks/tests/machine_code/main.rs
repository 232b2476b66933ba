//! Checks on what NVRTC makes of the shipped variants. They need NVRTC and nvdisasm, but no GPU.
//!
//! A load that moved ahead of the wait is noticed only if the source has none of its kind there. A
//! GEMM copies weights early, so a hoisted copy of its activations would pass.

mod bulk;
mod dependency;
mod limits;
mod listing;
mod mistakes;
#[path = "../../../support/random/mod.rs"]
mod random;
mod wgmma;

use std::{collections::BTreeSet, env};

use listing::Listing;
use nibble_moe_codegen::{
    Arch, BlockFormat, Facts, Kernel, Plan, QuantizerCall, Shape, Target, kernel_paths, kernels_of,
};
use nibble_moe_kernels_generated::{VARIANTS, Variant};
use nibble_moe_runtime::Compiler;
use rayon::prelude::*;

/// For a quicker run: a part of the name of the variants to check.
const ONLY_VARIANTS: &str = "NIBBLE_MOE_TEST_VARIANT";

const SLOW: &str = "slow";

/// If nvdisasm renamed these, the checks would find nothing.
const NAMES: [(&str, &str); 7] = [
    ("wgmma.mma_async", "GMMA"),
    ("griddepcontrol.wait", "ACQBULK"),
    ("cp.async.cg", "LDGSTS"),
    ("st.global", "STG"),
    ("cp.async.bulk.tensor.2d.shared", "UTMALDG"),
    ("cp.async.bulk.tensor.2d.global", "UTMASTG"),
    ("cp.reduce.async.bulk.tensor", "UTMAREDG"),
];

/// What is wrong with a kernel, a line for each thing.
fn faults(kernel: &Kernel, arch: Arch) -> Vec<String> {
    let compiled = match Compiler::find().unwrap().compile_cached(kernel, arch) {
        Ok(compiled) => compiled,
        Err(error) => return vec![error.to_string()],
    };
    let mut faults = Vec::new();
    let mut add = |kind: &str, lines: Vec<String>| {
        faults.extend(lines.iter().map(|line| format!("{kind}: {line}")));
    };
    add(SLOW, compiled.performance_faults().map(String::from).collect());
    add("cannot be launched", limits::exceeded(kernel, &compiled.log, Facts::of(arch)));
    // nvdisasm takes a second to start, and all that follows concerns Hopper or dependent launch.
    if !Facts::of(arch).has_pdl {
        return faults;
    }
    let listing = Listing::of_cubin(&compiled.cubin);
    for (in_ptx, in_sass) in NAMES {
        let is_listed = listing.instructions.iter().any(|line| line.operation().ends_with(in_sass));
        assert!(is_listed || !compiled.ptx.contains(in_ptx), "no {in_sass} in {}", kernel.name);
    }
    add("overwrites a wgmma's register", Vec::from_iter(wgmma::overwrites(&listing)));
    add("may lose half of its address", bulk::uniform_addresses(&listing));
    if kernel.runs_beside {
        let waits = listing.instructions.iter().any(|line| line.operation() == "ACQBULK");
        add("never waits", Vec::from_iter((!waits).then(|| kernel.name.clone())));
    } else if kernel.waits {
        add("writes before the wait", Vec::from_iter(dependency::early_writes(&listing)));
        add("may load before the wait", dependency::implicit_read_only_loads(&compiled.ptx));
        add("was moved ahead of the wait", dependency::hoisted_loads(&compiled.ptx, &listing));
    }
    faults
}

fn assert_no_faults(arch: Arch) {
    let (mut kernels, mut seen) = (Vec::new(), BTreeSet::new());
    let wanted = env::var(ONLY_VARIANTS).unwrap_or_default();
    for variant in VARIANTS.iter().filter(|variant| variant.folder.contains(&wanted)) {
        let emitted = variant.spec().emit(&variant.shape(), arch);
        let emitted = emitted.unwrap_or_else(|error| panic!("{}: {error}", variant.folder));
        for (path, kernel) in kernel_paths(&emitted).zip(kernels_of(&emitted)) {
            if seen.insert((kernel.source.clone(), kernel.layer_header.clone())) {
                kernels.push((format!("{}/{path}", variant.folder), kernel.clone()));
            }
        }
    }
    assert!(!kernels.is_empty(), "no variant has `{wanted}` in its name");
    let check = |(path, kernel): &(String, Kernel)| {
        Vec::from_iter(faults(kernel, arch).iter().map(|fault| format!("{path}: {fault}")))
    };
    let found: Vec<_> = kernels.par_iter().with_max_len(1).flat_map(check).collect();
    assert!(found.is_empty(), "{}", found.join("\n"));
    println!("checked {} kernels", kernels.len());
}

/// The shipped variants have neither these quantizers nor input scales per expert.
#[test]
fn quantizers_have_no_faults() {
    let text = "pub layer Tested {
        weights: NvFp4 as F16, epilogue: SwiGlu, dispatch: MxFp8,
        activations: NvFp4 { input_scale: PerExpert },
    }";
    let spec = nibble_moe_dsl::parse(text).unwrap().layers()[0].clone();
    let (shape, target) = (VARIANTS[0].shape(), Target::reference(Arch::Sm90a));
    let mut kernels = Plan::new(&spec, &shape, target, 5, &[]).unwrap().kernels().to_vec();
    kernels.retain(|kernel| !kernel.name.contains("down") || kernel.name.contains("per_slot"));
    let formats = [BlockFormat::NvFp4, BlockFormat::MxFp8, BlockFormat::MxFp4];
    kernels.extend(formats.map(QuantizerCall::kernel));
    let found: Vec<_> = kernels.par_iter().flat_map(|kernel| faults(kernel, target.arch)).collect();
    assert!(found.is_empty(), "{}", found.join("\n"));
}

/// No shipped variant rounds its weights to FP8, has them in MXFP8, or multiplies a linear's codes.
#[test]
fn other_fp8_kernels_have_no_faults() {
    let experts = Shape::builder().hidden(2688).intermediate(1856).experts(128).top_k(6);
    let (experts, linear) = (experts.build().unwrap(), Shape::linear(7168, 1536).unwrap());
    for (fields, is_routed, arch) in [
        ("NvFp4 as Bf16, activations: Fp8 { per: Row }, epilogue: Relu2", true, Arch::Sm90a),
        ("MxFp8 as Bf16, activations: MxFp8, epilogue: SwiGlu", true, Arch::Sm89),
        ("Fp8Block as Bf16, activations: Fp8 { per: 128 }", false, Arch::Sm90a),
    ] {
        let (kind, shape) = if is_routed { ("layer", &experts) } else { ("linear", &linear) };
        let text = format!("pub {kind} Tested {{ weights: {fields} }}");
        let emitted = nibble_moe_dsl::parse(&text).unwrap().layers()[0].emit(shape, arch).unwrap();
        let kernels =
            Vec::from_iter(kernels_of(&emitted).iter().filter(|it| it.name.contains("fp8")));
        assert!(kernels.iter().any(|it| it.source.contains("TILE_TOKENS")), "{fields}");
        let found: Vec<_> = kernels.par_iter().flat_map(|kernel| faults(kernel, arch)).collect();
        assert!(found.is_empty(), "{fields}: {}", found.join("\n"));
    }
}

/// FlashInfer's call, on Kimi-K2's experts. Its cast takes more registers than any packed one of 4 bits.
#[test]
fn borrowed_weights_have_no_faults() {
    let text = "pub layer Tested {
        weights: MxInt4 as Bf16, storage: TrtLlmGen, routing: DeepSeekV3,
        epilogue: ClampedSwiGlu { alpha: PerExpert, beta: PerExpert, limit: PerExpert },
    }";
    let spec = nibble_moe_dsl::parse(text).unwrap().layers()[0].borrowing_weights().unwrap();
    let shape = Shape::builder().hidden(7168).intermediate(256).experts(384).top_k(8);
    let shape = shape.build().unwrap();
    for arch in [Arch::Sm80, Arch::Sm90a, Arch::Sm120] {
        let plan = Plan::new(&spec, &shape, Target::reference(arch), 8192, &[]).unwrap();
        let named = |it: &Kernel| {
            Vec::from_iter(faults(it, arch).iter().map(|fault| format!("{}: {fault}", it.name)))
        };
        let found: Vec<_> = plan.kernels().par_iter().flat_map(named).collect();
        assert!(found.is_empty(), "{arch}: {}", found.join("\n"));
    }
}

/// No shipped variant has 16-bit weights, which need the most registers.
#[test]
fn a_blocks_router_has_no_faults() {
    let declared =
        nibble_moe_dsl::parse(include_str!("../../../../examples/demo/gpt_oss.moe")).unwrap();
    let (block, shape) = (&declared.layers()[0], VARIANTS[0].shape());
    for arch in [Arch::Sm80, Arch::Sm90a, Arch::Sm120] {
        let emitted = block.emit(&shape, arch).unwrap();
        let paths = kernel_paths(&emitted).zip(kernels_of(&emitted));
        let kernels = Vec::from_iter(paths.filter(|(path, _)| path.starts_with("router/")));
        assert!(!kernels.is_empty());
        let found: Vec<_> = kernels.par_iter().flat_map(|(_, it)| faults(it, arch)).collect();
        assert!(found.is_empty(), "{arch}: {}", found.join("\n"));
    }
}

/// At these sizes the default tiles have clusters of several sizes, half an SM, and buffered output.
#[test]
fn shared_experts_have_no_faults() {
    let sizes = Shape::builder().hidden(4096).intermediate(1408).experts(8).top_k(2);
    for (weights, arch) in [
        ("Bf16", Arch::Sm90a),
        ("NvFp4", Arch::Sm90a),
        ("Fp8Block", Arch::Sm90a),
        ("NvFp4", Arch::Sm120),
    ] {
        let text = format!(
            "layer E {{ weights: NvFp4 as Bf16, epilogue: SwiGlu, routing: Renormalize }}
             pub block B {{ experts: E, shared: {{ weights: {weights}, epilogue: SwiGlu }} }}"
        );
        let block = nibble_moe_dsl::parse(&text).unwrap().layers()[0].clone();
        let emitted = block.emit(&sizes.clone().build().unwrap(), arch).unwrap();
        let mut kernels = Vec::from_iter(kernel_paths(&emitted).zip(kernels_of(&emitted)));
        kernels.retain(|(path, _)| path.starts_with("shared/") && !path.contains("per_slot"));
        assert!(kernels.iter().any(|(path, _)| path.contains("_cluster")));
        let named = |(path, kernel): &(String, &Kernel)| {
            Vec::from_iter(faults(kernel, arch).iter().map(|fault| format!("{path}: {fault}")))
        };
        let found: Vec<_> = kernels.par_iter().flat_map(named).collect();
        assert!(found.is_empty(), "{weights} on {arch}: {}", found.join("\n"));
    }
}

/// The router with the shared expert's first GEMM, and top-k with its second.
#[test]
fn pairs_have_no_faults() {
    let text = "layer E { weights: MxInt4 as Bf16, epilogue: SwiGlu, routing: DeepSeekV3 }
                pub block B { experts: E, shared: { weights: Bf16, epilogue: SwiGlu } }";
    let block = nibble_moe_dsl::parse(text).unwrap().layers()[0].clone();
    let sizes = Shape::builder().hidden(7168).intermediate(256).experts(384).top_k(8);
    let shape = sizes.build().unwrap();
    for arch in [Arch::Sm80, Arch::Sm90a, Arch::Sm120] {
        let plan = Plan::new(&block, &shape, Target::reference(arch), 4, &[]).unwrap();
        let pairs = Vec::from_iter(plan.kernels().iter().filter(|it| it.name.contains("_with_")));
        assert!(!pairs.is_empty(), "{arch}");
        let found: Vec<_> = pairs.par_iter().flat_map(|it| faults(it, arch)).collect();
        assert!(found.is_empty(), "{arch}: {}", found.join("\n"));
    }
}

/// No shipped variant has a norm, identity experts, a routing's tensors or a ragged output.
#[test]
fn the_rarer_parts_of_blocks_have_no_faults() {
    let text = "
        routing R(gain = PerExpert) {
            logits: |l| gain * l, score: SparseMixer { jitter: 0.01 }, per_expert_scale: true,
        }
        layer E { weights: NvFp4 as Bf16, epilogue: SwiGlu, routing: R,
                  tiling: [Tile { batch: 1, scheduler: PerSlot }] }
        pub block Identity { experts: E, identity_experts: 256 }
        pub block Normed {
            experts: E { output: F32, result_norm: Rms { epsilon: 1e-6, per_expert: true } },
            shared: { weights: Bf16, epilogue: Relu2 },
            router_norm: Rms { epsilon: 1e-6 },
            shared_norm: Rms { epsilon: 1e-6, apply_weight: Input },
        }
        pub linear Ragged { weights: NvFp4 as Bf16 }";
    let declared = nibble_moe_dsl::parse(text).unwrap();
    let sizes = Shape::builder().hidden(6144).intermediate(1024).experts(512).top_k(12);
    let (routed, head) = (sizes.build().unwrap(), Shape::linear(1024, 49_155).unwrap());
    let changed: [(&Shape, &[&str]); 3] = [
        (&routed, &["nibble_top_k", "nibble_sum", "nibble_down_per_slot"]),
        (
            &routed,
            &["nibble_normed_sum", "nibble_normed_sum_per_slot", "router_norm/", "shared_norm/"],
        ),
        (&head, &["nibble_linear"]),
    ];
    for arch in [Arch::Sm90a, Arch::Sm120] {
        for (spec, (shape, starts)) in declared.layers().iter().zip(changed) {
            let emitted = spec.emit(shape, arch).unwrap();
            let mut kernels = Vec::from_iter(kernel_paths(&emitted).zip(kernels_of(&emitted)));
            kernels.retain(|(path, _)| starts.iter().any(|start| path.starts_with(start)));
            for start in starts {
                assert!(kernels.iter().any(|(path, _)| path.starts_with(start)), "no {start}");
            }
            let named = |(path, kernel): &(String, &Kernel)| {
                Vec::from_iter(faults(kernel, arch).iter().map(|fault| format!("{path}: {fault}")))
            };
            let found: Vec<_> = kernels.par_iter().flat_map(named).collect();
            assert!(found.is_empty(), "{arch}: {}", found.join("\n"));
        }
    }
}

#[test]
fn matrices_of_one_slab_have_no_faults() {
    let text = "pub layer Small { weights: MxFp4 as Bf16, epilogue: Relu2 }";
    let shape = Shape::builder().hidden(64).intermediate(64).experts(8).top_k(2).build().unwrap();
    let emitted =
        nibble_moe_dsl::parse(text).unwrap().layers()[0].emit(&shape, Arch::Sm90a).unwrap();
    let kernels = Vec::from_iter(kernels_of(&emitted));
    let found: Vec<_> = kernels.par_iter().flat_map(|it| faults(it, Arch::Sm90a)).collect();
    assert!(found.is_empty(), "{}", found.join("\n"));
}

/// Whatever a declaration's tiles do to its speed, its machine code must be right.
#[test]
fn random_declarations_have_no_faults_but_of_speed() {
    let check = |seed| {
        let (case, target) = (random::Case::new(seed, Arch::Sm90a), Target::reference(Arch::Sm90a));
        let plan = Plan::new(&case.spec, &case.shape, target, case.max_tokens, &[]).unwrap();
        let command = case.command("-p nibble-moe-kernel-checks --test machine_code random");
        let first_fault = |kernel: &Kernel| {
            let fault = faults(kernel, target.arch).into_iter().find(|it| !it.starts_with(SLOW))?;
            Some(format!("{case}{command}\n{}: {fault}", kernel.name))
        };
        plan.kernels().iter().filter(|kernel| kernel.source.contains("wgmma")).find_map(first_fault)
    };
    let found: Vec<_> = random::seeds(8).into_par_iter().filter_map(check).collect();
    assert!(found.is_empty(), "{}", found.join("\n\n"));
}

#[test]
fn dispatch_and_combine_have_no_faults() {
    let cases = [
        ("NvFp4 as Bf16", [7168, 256, 8], 8, Arch::Sm90a),
        ("NvFp4 as F16, dispatch: MxFp8, output: F32", [2880, 128, 32], 64, Arch::Sm80),
        ("NvFp4 as Bf16, dispatch: NvFp4, activations: NvFp4", [2688, 128, 6], 2, Arch::Sm120),
    ];
    for (fields, [hidden, experts, top_k], ranks, arch) in cases {
        let text = format!("pub layer Tested {{ weights: {fields}, epilogue: SwiGlu }}");
        let spec = nibble_moe_dsl::parse(&text).unwrap().layers()[0].clone();
        let sizes = Shape::builder().hidden(hidden).intermediate(256).experts(experts).top_k(top_k);
        let emitted = spec.emit_for_ranks(&sizes.build().unwrap(), arch, ranks).unwrap();
        let paths = kernel_paths(&emitted).zip(kernels_of(&emitted));
        let kernels = Vec::from_iter(paths.filter(|(path, _)| path.starts_with("dispatch/")));
        assert_eq!(kernels.len(), 5);
        for (path, kernel) in kernels {
            assert_eq!(faults(kernel, arch), [""; 0], "{path} for {fields}");
        }
    }
}

macro_rules! a_test_for_each {
    ($($test:ident: $arch:ident),*) => {
        mod shipped_variants_have_no_faults {
            use super::*;

            $(#[test]
            fn $test() {
                assert_no_faults(Arch::$arch);
            })*

            #[test]
            fn no_architecture_is_left_out() {
                assert_eq!(Arch::ALL, [$(Arch::$arch),*]);
            }
        }
    };
}

a_test_for_each!(
    sm_80: Sm80, sm_86: Sm86, sm_89: Sm89, sm_90a: Sm90a,
    sm_100: Sm100, sm_103: Sm103, sm_120: Sm120, sm_121: Sm121
);

/// Emitting is for the reference card, which does not get these.
#[test]
fn the_tiles_for_fast_memory_have_no_faults() {
    let target = Target { has_fast_memory: true, ..Target::reference(Arch::Sm90a) };
    let plan = |variant: &Variant| Plan::new(&variant.spec(), &variant.shape(), target, 1024, &[]);
    let mut kernels =
        Vec::from_iter(VARIANTS.iter().flat_map(|it| plan(it).unwrap().kernels().to_vec()));
    let tiles = ["256x32x256", "384x64x128"];
    kernels.retain(|kernel| tiles.iter().any(|tile| kernel.name.contains(tile)));
    assert!(tiles.iter().all(|tile| kernels.iter().any(|kernel| kernel.name.contains(tile))));
    let found: Vec<_> = kernels.par_iter().flat_map(|kernel| faults(kernel, target.arch)).collect();
    assert!(found.is_empty(), "{}", found.join("\n"));
}
