//! `tune` and `bench`, and the tuning files that other subcommands take.

use serde_json::Value;

use crate::{
    Scratch, Test,
    setup::{assert_says, mocked},
    tests,
};

pub const TESTS: &[Test] = tests![
    mistakes_are_named_before_a_gpu_is_needed,
    run_reads_a_tuning_file,
    verify_reaches_a_blocks_tuned_router
];
pub const GPU_TESTS: &[Test] = tests![
    a_tuned_file_is_used_and_verified,
    a_ranks_tuned_block_serves_its_run,
    bench_times_a_checkpoint,
    bench_reports_padding
];

const LAYER: &str = "pub layer First { weights: MxFp4 as Bf16, epilogue: Relu2 }";
const DECLARED: &str = "a.moe --shape 128,64,4,2";

fn mistakes_are_named_before_a_gpu_is_needed(scratch: &Scratch) {
    scratch.write("a.moe", LAYER);
    scratch.link("mxfp4_gpt_oss");
    let cases: [(&str, &[&str]); 16] = [
        ("a.moe", &["a.moe", "needs --shape"]),
        ("absent", &["cannot read absent"]),
        ("mxfp4_gpt_oss --shape 128,64,4,2", &["takes no --shape"]),
        ("mxfp4_gpt_oss --block model.layers.9.mlp", &["model.layers.9.mlp"]),
        ("a.moe --shape 128,64,4,2 --block model", &["--block", "--shape"]),
        ("a.moe --shape 128,64,4,2 --tensor-parallel 0/2", &["--tensor-parallel", "--shape"]),
        ("mxfp4_gpt_oss --block model.layers.0.mlp --expert-parallel 2/2", &["rank 2 of 2"]),
        ("mxfp4_gpt_oss --block model.layers.0.mlp --activations nvfp4", &["input"]),
        ("mxfp4_gpt_oss --linear absent", &["absent"]),
        ("a.moe --shape 128,64,4,2 --activations mxfp8 --batch-invariant", &["no GPU"]),
        ("a.moe --shape 128,48,4,2", &["multiple of 32"]),
        ("a.moe --shape 128,64,4,2 --local-experts 5", &["`local_experts`"]),
        ("a.moe --shape 128,64,4,2 --tokens 8,0", &["--tokens", "1..=32768"]),
        ("a.moe --shape 128,64,4,2 --tokens many", &["--tokens", "many"]),
        ("a.moe --shape 128,64,4,2 --tokens 1,8", &["no GPU"]),
        ("mxfp4_gpt_oss --block model.layers.0.mlp", &["no GPU"]),
    ];
    for (arguments, parts) in cases {
        for command in ["tune --output tuning.toml", "bench"] {
            scratch.fails(&format!("CUDA_VISIBLE_DEVICES= {command} {arguments}"), parts);
        }
    }
    scratch.fails(&format!("bench {DECLARED} --logits"), &["`First` declares no routing"]);
    scratch.fails(&format!("tune {DECLARED}"), &["--output"]);
    assert_eq!(scratch.list("."), ["a.moe", "mxfp4_gpt_oss"]);
}

fn run_reads_a_tuning_file(scratch: &Scratch) {
    scratch.link("mxfp4_gpt_oss");
    scratch.link("tuning-v1.toml");
    scratch.write("newer.toml", "version = 2");
    let run = "run mxfp4_gpt_oss --block model.layers.0.mlp --device cpu --output out --tuning";
    scratch.fails(&format!("{run} newer.toml"), &["newer.toml", "version 2", "upgrade"]);
    scratch.fails(&format!("{run} absent.toml"), &["cannot read the tuning file absent.toml"]);
    scratch.succeeds(&format!("{run} tuning-v1.toml"));
}

fn verify_reaches_a_blocks_tuned_router(scratch: &Scratch) {
    let block = "layer Experts { weights: MxFp4 as Bf16, epilogue: Relu2, routing: TopK }
        pub block Whole { experts: Experts }";
    scratch.write("a.moe", block);
    let entry = "version = 1
        [[layer]]
        gpu = { name = 'Mock', arch = 'sm_86', sm_count = 40 }
        shape = { hidden = 128, intermediate = 8, experts = 1, local_experts = 1, top_k = 1 }
        weights = { kind = 'linear', gate_up = 'element: Bf16', down = 'element: Bf16', gated = false }
        bucket = [{ tokens = 20, gate_up = 'tile_tokens: 24' }]";
    scratch.write("t.toml", entry);
    let line = "MOCK_GPUS=86 verify a.moe --shape 128,64,8,2 --local-experts 3 --max-tokens 16";
    let said = mocked(scratch, &format!("{line} --tuning t.toml"));
    assert_says(&said, &[" 14  ", "128,64,8,2 with 3 local experts"]);
    assert!(!mocked(scratch, line).contains(" 14  "));
}

fn a_ranks_tuned_block_serves_its_run(scratch: &Scratch) {
    scratch.link("mxfp4_gpt_oss");
    let part = "mxfp4_gpt_oss --block model.layers.0.mlp --expert-parallel 1/2";
    let (status, _, said) = scratch.command(&format!("tune {part} --tokens 1 --output t.toml"));
    assert!(status == Some(0) && said.contains("100% "), "{said}");
    let (status, _, said) = scratch.command(&format!("run {part} --tuning t.toml --output out"));
    assert!(status == Some(0) && !said.contains("warning"), "{said}");
}

fn bench(scratch: &Scratch, arguments: &str) -> Value {
    let printed = scratch.succeeds(&format!("bench --json {arguments}"));
    serde_json::from_str::<Value>(&printed).unwrap()["layers"][0].take()
}

fn a_tuned_file_is_used_and_verified(scratch: &Scratch) {
    scratch.write("a.moe", LAYER);
    let said = scratch.succeeds(&format!("tune {DECLARED} --tokens 1 --output t.toml"));
    assert!(said.contains("First at") && said.contains("wrote t.toml"), "{said}");
    let written = std::fs::read_to_string(scratch.path("t.toml")).unwrap();
    let tile = "'tile_tokens: 24'";
    let bucket = format!("[[layer.bucket]]\ntokens = 40\ngate_up = {tile}\ndown = {tile}\n");
    scratch.write("t.toml", written + &bucket);

    let layer = bench(scratch, &format!("{DECLARED} --tokens 40 --tuning t.toml"));
    assert!(layer["cells"][0]["schedule"].as_str().unwrap().contains("x24x"), "{layer}");
    let said = scratch.succeeds(&format!("verify {DECLARED} --tuning t.toml"));
    assert!(said.contains(" 27  top-k"), "the bucket's first count is not tried: {said}");
}

fn bench_times_a_checkpoint(scratch: &Scratch) {
    scratch.link("mxfp4_gpt_oss");
    let arguments = "mxfp4_gpt_oss --block model.layers.0.mlp --tokens 1,300 --logits";
    let layer = bench(scratch, arguments);
    let number = |value: &Value| value.as_f64().unwrap_or_else(|| panic!("{layer}"));
    assert!(
        number(&layer["memory"]["packed_bytes"]) >= number(&layer["memory"]["tensor_bytes"]) / 2.0
    );
    let cells = layer["cells"].as_array().unwrap();
    assert_eq!(cells.len(), 2);
    for cell in cells {
        let kernels = cell["kernels"].as_array().unwrap();
        let total: f64 = kernels.iter().map(|kernel| number(&kernel["us"])).sum();
        assert!((total / number(&cell["us"]) - 1.0).abs() < 1e-9, "{cell}");
        assert!((0.0..1.0).contains(&number(&cell["share_of_floor"])), "{cell}");
        assert!(number(&cell["host_us"]) > 0.0 && cell["routing_us"].is_number(), "{cell}");
    }
    let table = scratch.succeeds(&format!("bench {arguments}"));
    assert!(table.contains("T=300") && table.contains("nibble_down"), "{table}");
}

/// Kernels hold 176 channels as 192.
fn bench_reports_padding(scratch: &Scratch) {
    scratch.write("a.moe", "pub layer Odd { weights: NvFp4 as Bf16, epilogue: SwiGlu }");
    let memory = &bench(scratch, "a.moe --shape 1024,176,4,2 --tokens 1")["memory"];
    let [packed, tensors] = ["packed_bytes", "tensor_bytes"].map(|it| memory[it].as_f64().unwrap());
    assert!((1.09..1.1).contains(&(packed / tensors)), "{memory}");
}
