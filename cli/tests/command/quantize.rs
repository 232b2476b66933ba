use std::{
    fs,
    io::{Read, Write},
    os::{
        fd::AsRawFd,
        unix::{fs::symlink, process::ExitStatusExt},
    },
    process::Command,
    thread,
    time::Duration,
};

use nibble_moe::{Checkpoint, DType, Tensor, WeightFormat};
use safetensors::{Dtype, SafeTensors, tensor::TensorView};

use crate::{Scratch, Test, binary, run::relative_error, tests};

pub const TESTS: &[Test] = tests![
    a_folder_computes_the_model_within_its_reported_error,
    a_declared_folder_holds_what_loading_would_round,
    the_search_lowers_the_error,
    quantized_sources_are_rounded_again_or_refused,
    files_are_carried_over_but_no_other_weights,
    a_folder_is_never_replaced,
    a_failure_leaves_nothing,
    an_interrupt_leaves_nothing,
    only_an_abandoned_draft_is_removed,
    the_output_never_hides_the_model,
    mistakes_in_the_format_are_named,
    version_1_opens_and_nothing_else_passes_for_it,
];

const FUSED: &str = "bf16_fused_qwen35";
const DECLARATION: &str = "format Mine {
    element: Table[-1, -0.7, -0.53, -0.39, -0.28, -0.18, -0.09, 0, 0.08, 0.16, 0.25, 0.34, 0.44, 0.56, 0.72, 1],
    scale: Bf16 per 32,
}";

impl Scratch {
    /// The errors that it reports for the one block, as fractions.
    fn quantize(&self, source: &str, format: &str, output: &str, more: &[&str]) -> [f32; 2] {
        self.write("mine.moe", DECLARATION);
        let mut command = Command::new(binary());
        command.args(["quantize", source, "--weights", format, "--output", output]);
        let done = command
            .args(["--declaration", "mine.moe"])
            .args(more)
            .current_dir(&self.0)
            .output()
            .unwrap();
        assert!(done.status.success() && done.stderr.is_empty(), "{format}: {done:?}");
        let said = String::from_utf8(done.stdout).unwrap();
        let errors = said.split(' ').filter_map(|word| word.strip_suffix('%')?.parse().ok());
        Vec::from_iter(errors.map(|percent: f32| percent / 100.0)).try_into().unwrap()
    }

    /// How far a folder's routed experts and its whole block are from the fixture's.
    fn distance(&self, folder: &str, fixture: &str) -> [f32; 2] {
        let input = format!("{fixture}/expected.safetensors");
        self.succeeds(&format!("run {folder} --input {input} --output y --device cpu"));
        ["routed_output", "output"]
            .map(|it| relative_error(&self.tensor("y", it), &self.tensor(&input, it)))
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// A copy of a folder's model, as `model`.
    fn copy_model(&self, from: &str) {
        fs::create_dir(self.path("model")).unwrap();
        for file in ["config.json", "model.safetensors"] {
            self.write(&format!("model/{file}"), fs::read(format!("{from}/{file}")).unwrap());
        }
    }

    fn put_tensor(&self, name: &str, dtype: Dtype, shape: &[usize], data: &[u8]) {
        let bytes = fs::read(self.path("model/model.safetensors")).unwrap();
        let mut tensors = SafeTensors::deserialize(&bytes).unwrap().tensors();
        tensors.retain(|tensor| tensor.0 != name);
        tensors.push((name.into(), TensorView::new(dtype, shape.into(), data).unwrap()));
        self.write("model/model.safetensors", safetensors::serialize(tensors, None).unwrap());
    }
}

fn fixture(name: &str) -> String {
    format!("../tests/fixtures/{name}")
}

fn a_folder_computes_the_model_within_its_reported_error(scratch: &Scratch) {
    scratch.link(FUSED);
    let (standard, ours) = (Some("compressed-tensors"), Some("nibble_moe"));
    let formats = [
        ("NvFp4", standard, 0.09),
        ("MxFp4", standard, 0.12),
        ("MxInt4", standard, 0.09),
        ("MxInt4 { element: Uint4, scale: F16 per Row }", standard, 0.11),
        ("MxInt4 { element: Int8 }", standard, 0.006),
        ("Fp8", standard, 0.028),
        ("Fp8Block", standard, 0.028),
        ("MxFp8", standard, 0.028),
        ("Mine", ours, 0.09),
        ("MxInt4 { element: Uint3 }", ours, 0.18),
        ("MxInt4 { element: Uint2, scale: F16 per 32, offset: F16 }", ours, 0.34),
        ("MxFp4 { element: E3m2 }", ours, 0.056),
        ("Fp8 { element: Int4 }", ours, 0.2),
        ("NvFp4 { element: Uint4, global: Divisor }", ours, 0.08),
        ("Fp8Block { element: E5m2, scale: Ue8m0 per [16, 32] }", ours, 0.056),
        ("MxInt4 { act_order: true }", ours, 0.09),
        ("F16 { global: Multiplier }", ours, 0.0),
        ("Bf16", None, 0.0),
    ];
    for (index, (format, method, most)) in formats.into_iter().enumerate() {
        let output = format!("nested/{index}");
        let [first, down] = scratch.quantize(FUSED, format, &output, &[]);
        assert!(
            first.max(down) <= most && first.min(down) >= most / 2.0,
            "{format}: {first}, {down}"
        );
        let config: serde_json::Value =
            scratch.read(&format!("{output}/config.json")).parse().unwrap();
        assert_eq!(config["quantization_config"]["quant_method"].as_str(), method, "{format}");
        // Three matrices add their errors, and the activations are rounded.
        let [routed, _] = scratch.distance(&output, FUSED);
        assert!(routed > first && routed < 2.2 * first + 0.005, "{format} is off by {routed}");
    }
}

fn a_declared_folder_holds_what_loading_would_round(scratch: &Scratch) {
    let bytes = |tensor: &Tensor| match tensor.dtype() {
        DType::U8 => tensor.to_vec::<u8>().unwrap(),
        DType::Bf16 => bytemuck::pod_collect_to_vec(&tensor.to_vec::<half::bf16>().unwrap()),
        _ => bytemuck::pod_collect_to_vec(&tensor.to_vec::<f32>().unwrap()),
    };
    // The second has interleaved rows and biases, and is quantized already.
    for (source, format) in
        [(FUSED, "Mine { scale: Bf16 per 16, global: Divisor }"), ("mxfp4_gpt_oss", "Mine")]
    {
        scratch.link(source);
        let output = format!("{source}.out");
        scratch.quantize(source, format, &output, &[]);
        let format: WeightFormat = nibble_moe::parse(DECLARATION).unwrap().format(format).unwrap();
        let written = Checkpoint::open(scratch.path(&output)).unwrap();
        let rounding = Checkpoint::open(fixture(source)).unwrap().quantize(format);
        let [written, rounded] = [written, rounding].map(|checkpoint| {
            let part = checkpoint.tensor_parallel(1, 2).expert_parallel(1, 2);
            let weights = part.routed_experts(&part.choose_block(None).unwrap()).unwrap();
            (weights.spec(), Vec::from_iter(weights.tensors().map(|it| (it.0, bytes(&it.1)))))
        });
        assert!(written == rounded, "{source}");
    }
}

fn the_search_lowers_the_error(scratch: &Scratch) {
    scratch.link(FUSED);
    let formats = [
        ("MxInt4", 0.92),
        ("NvFp4", 0.9),
        ("MxFp4", 0.99),
        ("Mine", 0.92),
        ("MxInt4 { element: Uint4 }", 0.97),
    ];
    for (index, (format, most)) in formats.into_iter().enumerate() {
        let searched = scratch.quantize(FUSED, format, &format!("a{index}"), &[]);
        let plain = scratch.quantize(FUSED, format, &format!("b{index}"), &["--no-search"]);
        assert!(
            (0..2).all(|it| searched[it] < most * plain[it]),
            "{format}: {searched:?}, {plain:?}"
        );
    }
}

fn quantized_sources_are_rounded_again_or_refused(scratch: &Scratch) {
    // The first has an FP8 shared expert, and the second a file of settings.
    for source in
        ["fp8_block_deepseek_v3", "modelopt_nvfp4_qwen3", "mxfp4_gpt_oss", "mxfp4_deepseek_v4"]
    {
        scratch.link(source);
        let output = format!("{source}.out");
        scratch.quantize(source, "MxInt4 { element: Int8 }", &output, &[]);
        assert_eq!(scratch.list(&output), ["config.json", "model.safetensors"]);
        let errors = scratch.distance(&output, source);
        assert!(errors.iter().all(|&error| error < 0.02), "{source} is off by {errors:?}");
    }
    let shared = "model.layers.1.mlp.shared_experts.up_proj.weight";
    assert_eq!(
        scratch.tensor("fp8_block_deepseek_v3.out/model.safetensors", shared).dtype,
        Dtype::BF16
    );
    assert_eq!(scratch.quantize("mxfp4_gpt_oss", "MxFp4", "same", &[]), [0.0; 2]);

    scratch.copy_model(&fixture("ct_mxfp4_qwen3"));
    scratch.put_tensor(
        "model.layers.0.self_attn.q_proj.weight_packed",
        Dtype::U8,
        &[1, 16],
        &[0; 16],
    );
    scratch.fails(
        "quantize model --weights NvFp4 --output out",
        &["q_proj.weight_packed", "16-bit or FP8 release"],
    );

    scratch.put_tensor("model.layers.0.self_attn.o_proj.weight", Dtype::BF16, &[1, 8], &[0; 16]);
    let mut config: serde_json::Value = scratch.read("model/config.json").parse().unwrap();
    let step = serde_json::json!({ "location": "input", "targets": ["re:.*o_proj$"] });
    config["quantization_config"]["transform_config"] =
        serde_json::json!({ "config_groups": { "u": { "type": "hadamard", "apply": [step] } } });
    scratch.write("model/config.json", config.to_string());
    scratch.succeeds("inspect model");
    scratch.fails("quantize model --weights NvFp4 --output out", &["o_proj`", "rotations"]);
    config["quantization_config"]["moe_sparsity_config"] = serde_json::json!({ "method": "prune" });
    scratch.write("model/config.json", config.to_string());
    scratch.fails("quantize model --weights NvFp4 --output out", &["which experts are pruned"]);
}

fn files_are_carried_over_but_no_other_weights(scratch: &Scratch) {
    scratch.copy_model(&fixture(FUSED));
    let odd =
        r#"{ "limit": [0.0, Infinity], "id": 9007199254740993, "rate": 1e-07, "name": "é\"","#;
    scratch.write("model/config.json", scratch.read("model/config.json").replacen('{', odd, 1));
    for folder in ["blobs", "model/.git", "model/original", "model/templates"] {
        fs::create_dir(scratch.path(folder)).unwrap();
    }
    let kept = ["model/voices.pt", "model/templates/tools.jinja", "blobs/1234"];
    let others = [
        "pytorch_model.bin",
        "model.safetensors.index.json",
        "original/model.pth",
        "original/params.json",
        ".git/HEAD",
    ];
    kept.iter().chain(&["secret"]).for_each(|name| scratch.write(name, name));
    others.iter().for_each(|name| scratch.write(&format!("model/{name}"), name));
    for (link, target) in
        [("tokenizer.json", "../blobs/1234"), ("notes", "../secret"), ("gone", "../nothing")]
    {
        symlink(target, scratch.path(&format!("model/{link}"))).unwrap();
    }

    let said = scratch.succeeds("quantize model --weights NvFp4 --output model/out");
    let expected = ["config.json", "model.safetensors", "templates", "tokenizer.json", "voices.pt"];
    assert_eq!(scratch.list("model/out"), expected);
    assert!(!scratch.path("model/out/tokenizer.json").is_symlink());
    assert_eq!(scratch.read("model/out/tokenizer.json"), "blobs/1234");
    assert_eq!(scratch.list("model/out/templates"), ["tools.jinja"]);
    for name in ["gone", "notes", "original", "pytorch_model.bin"] {
        assert!(said.contains(&format!("left out {name} (")), "{said}");
    }
    let config: String = scratch.read("model/out/config.json").split_whitespace().collect();
    for kept in [
        r#""limit":[0.0,Infinity],"#,
        r#""id":9007199254740993,"#,
        r#""rate":1e-7,"#,
        r#""name":"é\"","#,
        r#""hidden_size":64,"#,
        r#""rope_theta":10000000.0"#,
    ] {
        assert!(config.contains(kept), "{config}");
    }
    let mode = |folder| fs::metadata(scratch.path(folder)).unwrap().permissions();
    assert_eq!(mode("model/out"), mode("model"));
}

fn a_folder_is_never_replaced(scratch: &Scratch) {
    scratch.copy_model(&fixture(FUSED));
    fs::create_dir(scratch.path("empty")).unwrap();
    scratch.write("file", "kept");
    symlink("nowhere", scratch.path("link")).unwrap();
    for output in ["model", "empty", "empty/", "file", "link", "link/", ".", "/"] {
        scratch.fails(
            &format!("quantize model --weights NvFp4 --output {output}"),
            &["never replaced"],
        );
    }
    assert_eq!(scratch.list("."), ["empty", "file", "link", "model"]);
    assert!(scratch.list("empty").is_empty() && scratch.read("file") == "kept");
}

fn a_failure_leaves_nothing(scratch: &Scratch) {
    scratch.copy_model(&fixture(FUSED));
    // A limit on the size of files fails a write as a full disk does.
    let line = "ulimit -f 32; exec \"$0\" quantize model --weights NvFp4 --output out";
    let done = Command::new("sh")
        .args(["-c", line])
        .arg(binary())
        .current_dir(&scratch.0)
        .output()
        .unwrap();
    assert_eq!(done.status.code(), Some(1), "{done:?}");
    assert!(String::from_utf8_lossy(&done.stderr).contains("cannot write out: "), "{done:?}");

    let name = "model.language_model.layers.0.mlp.experts.gate_up_proj";
    let mut weights = scratch.tensor("model/model.safetensors", name).data.to_vec();
    weights[2 * ((3 * 64 + 37) * 64 + 9)..][..2].copy_from_slice(&half::bf16::NAN.to_le_bytes());
    scratch.put_tensor(name, Dtype::BF16, &[4, 64, 64], &weights);
    let parts = ["the up half of", "gate_up_proj[3]` is NaN at row 5, column 9"];
    scratch.fails("quantize model --weights NvFp4 --output out", &parts);
    assert_eq!(scratch.list("."), ["model"]);
}

fn an_interrupt_leaves_nothing(scratch: &Scratch) {
    scratch.copy_model(&fixture(FUSED));
    // The command waits at its first line, since the pipe is full.
    let (mut reader, mut writer) = std::io::pipe().unwrap();
    // SAFETY: it only asks for the size of an open pipe.
    let room = unsafe { libc::fcntl(writer.as_raw_fd(), libc::F_GETPIPE_SZ) };
    writer.write_all(&vec![0; room as usize]).unwrap();
    let arguments = ["quantize", "model", "--weights", "NvFp4", "--output", "out"];
    let mut child = Command::new(binary())
        .args(arguments)
        .current_dir(&scratch.0)
        .stdout(writer)
        .spawn()
        .unwrap();
    while scratch.list(".").len() == 1 {
        assert_eq!(child.try_wait().unwrap(), None);
        thread::sleep(Duration::from_millis(10));
    }
    // Not SIGINT, which a shell has its background jobs ignore.
    // SAFETY: the child has not been waited for, so the id is still its own.
    unsafe { libc::kill(child.id() as i32, libc::SIGTERM) };
    reader.read_to_end(&mut Vec::new()).unwrap();
    assert_eq!(child.wait().unwrap().signal(), Some(libc::SIGTERM));
    assert_eq!(scratch.list("."), ["model"]);
}

fn only_an_abandoned_draft_is_removed(scratch: &Scratch) {
    scratch.copy_model(&fixture(FUSED));
    let [abandoned, live] = ["a", "b"].map(|it| format!(".nibble-moe-unfinished-{it}"));
    for draft in [&abandoned, &live] {
        fs::create_dir(scratch.path(draft)).unwrap();
        scratch.write(&format!("{draft}/shard"), "half");
    }
    let lock = fs::File::open(scratch.path(&live)).unwrap();
    lock.lock().unwrap();
    scratch.succeeds("quantize model --weights NvFp4 --output out");
    assert_eq!(scratch.list("."), [&live, "model", "out"]);
}

fn the_output_never_hides_the_model(scratch: &Scratch) {
    scratch.copy_model(&fixture(FUSED));
    let cached = scratch.path("hub/models--me--tiny");
    ["refs", "snapshots"].iter().for_each(|it| fs::create_dir_all(cached.join(it)).unwrap());
    fs::write(cached.join("refs/main"), "c").unwrap();
    symlink(scratch.path("model"), cached.join("snapshots/c")).unwrap();
    for output in ["me/tiny", "me/tiny/fp4", "model/hf_quant_config.json"] {
        let mut command = Command::new(binary());
        command.args(["quantize", "me/tiny", "--weights", "NvFp4", "--output", output]);
        command.env("HF_HUB_CACHE", scratch.path("hub")).current_dir(&scratch.0);
        let said = String::from_utf8(command.output().unwrap().stderr).unwrap();
        assert!(said.contains("would replace or hide") && !scratch.path(output).exists(), "{said}");
    }
}

fn mistakes_in_the_format_are_named(scratch: &Scratch) {
    scratch.link(FUSED);
    scratch.write("wide.moe", "format Wide { element: Int4, scale: Bf16 per 64 }");
    scratch.write("mine.moe", "use \"wide.moe\";");
    let line = format!("quantize {FUSED} --output out --declaration mine.moe --weights");
    scratch.fails(&format!("{line} Wide"), &["down_proj` has 32 columns", "64 weights"]);
    scratch.fails(&format!("{line} Other"), &["`Other`", "NvFp4", "Wide"]);
    scratch.fails(&format!("{line} NvFp4,bias:true"), &["expected a format alone"]);
    assert_eq!(scratch.list("."), [FUSED, "mine.moe", "wide.moe"]);
}

fn version_1_opens_and_nothing_else_passes_for_it(scratch: &Scratch) {
    for name in ["quantized-v1", "quantized-v1-zero-points"] {
        let sample = fs::canonicalize(format!("../tests/surface/samples/{name}")).unwrap();
        symlink(sample, scratch.path(name)).unwrap();
        assert!(scratch.distance(name, name)[1] < 0.01, "{name}");
    }

    scratch.copy_model("../tests/surface/samples/quantized-v1");
    let config = scratch.read("model/config.json");
    let long = format!("{} format Weights", " ".repeat(1024));
    for (old, new, part) in [
        ("\"version\": 1", "\"version\": 2", "upgrade nibble-moe"),
        ("\"version\": 1", "\"version\": 1, \"rotation\": 32", "`quantization_config.rotation`"),
        ("format Weights", "format Other", "must declare `format Weights`"),
        ("format Weights", "use \\\"mine.moe\\\"; format Weights", "a string cannot `use` a file"),
        ("format Weights", &long, "at most 1024 bytes"),
        ("per 16", "per 32", "weight_scale` is F8_E4M3 [32, 2]"),
        (", global: Multiplier", "", "weight_global_scale` is not supported"),
    ] {
        scratch.write("model/config.json", config.replace(old, new));
        scratch.fails("inspect model", &[part]);
    }
}
