use safetensors::Dtype;
use serde_json::{Value, json};

use crate::model::*;

const INDEX: &str = "model.safetensors.index.json";
const WEIGHTS: &str = "quantization_config.config_groups.group_0.weights";

#[test]
fn formats_that_cannot_be_run() {
    Model::copy("ct_int4_asym_deepseek_v3").fails_with(&["experts.0.gate_proj", "zero points"]);
    Model::copy("fp8_block_deepseek_v3").fails_with(&["F8_E4M3", "FP8 experts are not supported"]);
    Model::copy("gptq_int4_qwen3").fails_with(&["\"gptq\", which is not supported"]);
    Model::copy("awq_int4_qwen3").fails_with(&["\"awq\", which is not supported"]);
    Model::copy("bf16_fused_qwen35").fails_with(&["gate_up_proj` is BF16", "not supported"]);
    Model::copy(KIMI).set(&format!("{WEIGHTS}.num_bits"), 8).fails_with(&["`num_bits` 8"]);
    Model::copy(KIMI)
        .zeros("model.layers.1.mlp.experts.0.gate_proj.weight_scale", Dtype::F16, &[64, 8])
        .fails_with(&["F16 scales"]);

    let model = Model::copy("ct_nvfp4a16_mtp_qwen35");
    let message = model.open().unwrap().experts("mtp.layers.0.mlp").unwrap_err().to_string();
    assert!(message.contains("gate_proj.weight` is BF16 [32, 128]: unquantized"), "{message}");
}

#[test]
fn nothing_that_changes_the_result_is_dropped() {
    for (fixture, name, part) in [
        (KIMI, "model.layers.1.mlp.experts.7.down_proj.weight_g_idx", "reordered groups"),
        (QWEN, "model.layers.0.mlp.experts.7.up_proj.pre_quant_scale", "pre_quant_scale"),
        (QWEN, "model.layers.0.mlp.gate.e_score_correction_bias", "e_score_correction_bias"),
        (NEMOTRON, "backbone.layers.1.mixer.experts.0.gate_proj.weight", "gate_proj.weight"),
        (V4, "layers.1.ffn.gate.tid2eid", "by token id"),
    ] {
        Model::copy(fixture).zeros(name, Dtype::I32, &[8]).fails_with(&[part]);
    }
    let rotation = json!({ "config_groups": { "u": { "apply": [{ "location": "input" }] } } });
    Model::copy(GLM)
        .set("quantization_config.transform_config", rotation)
        .fails_with(&["Hadamard"]);
    Model::copy(QWEN).set("hidden_act", "gelu").fails_with(&["`hidden_act`", "\"gelu\""]);
    Model::copy(KIMI).set("scoring_func", "softmax").fails_with(&["`scoring_func`"]);
}

#[test]
fn damaged_files() {
    let pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 457328\n";
    let weights =
        |edit: &dyn Fn(Vec<u8>) -> Vec<u8>| Model::copy(QWEN).bytes("model.safetensors", edit);
    for length in [0, 100, 457_327] {
        weights(&|all| all[..length].into()).fails_with(&["model.safetensors", "truncated"]);
    }
    weights(&|_| pointer.into()).fails_with(&["model.safetensors", "git lfs pull"]);
    weights(&|_| b"GGUF\x03\0\0\0".into()).fails_with(&["not a safetensors file"]);
    Model::copy(QWEN).without("model.safetensors").fails_with(&["neither", "GGUF"]);
    Model::copy(QWEN).without("config.json").fails_with(&["config.json"]);
    Model::copy(QWEN).text("config.json", |c| c[..200].into()).fails_with(&["not valid JSON"]);
    Model::copy(QWEN).text("config.json", |_| "[".repeat(1 << 20)).fails_with(&["nesting"]);
}

#[test]
fn damaged_shard_indices() {
    let shard = "model-00002-of-00003.safetensors";
    Model::copy(SHARDED).without(shard).fails_with(&[shard, "is missing"]);
    Model::copy(SHARDED)
        .text(INDEX, |index| index.replace(shard, "model-00001-of-00003.safetensors"))
        .fails_with(&["00003.safetensors has no tensor `model."]);
    let other = Model::copy(SHARDED);
    for outside in [format!("../{shard}"), other.path(shard).display().to_string()] {
        Model::copy(SHARDED)
            .text(INDEX, |index| index.replace(shard, &outside))
            .fails_with(&[&outside, "inside the model's folder"]);
    }
}

#[test]
fn missing_and_misshapen_tensors() {
    let without = |fixture, part: &'static str| {
        Model::copy(fixture).tensors(|all| all.retain(|name, _| !name.contains(part)))
    };
    without(QWEN, "experts.5.").fails_with(&["expert 5 of 8 is missing"]);
    without(QWEN, "3.up_proj.weight_scale_2").fails_with(&["3.up_proj.weight_scale_2`"]);
    without(GLM, "weight_global_scale").fails_with(&["weight_global_scale`"]);
    without(GLM, "correction_bias").fails_with(&["e_score_correction_bias`"]);
    without(GPT_OSS, "router.bias").fails_with(&["router.bias`"]);
    without(GPT_OSS, "down_proj_bias").fails_with(&["down_proj_bias`"]);
    without(QWEN, "experts").fails_with(&["no MoE block"]);

    let module = "model.layers.0.mlp.experts.2.down_proj";
    let with =
        |suffix, dtype, shape| Model::copy(QWEN).zeros(&format!("{module}.{suffix}"), dtype, shape);
    with("weight_scale", Dtype::BF16, &[256, 8]).fails_with(&[
        module,
        "is BF16",
        "F8_E4M3 [256, 8]",
    ]);
    with("weight", Dtype::U8, &[64, 256]).fails_with(&[module, "[64, 256]", "[256, 64]"]);
    with("weight_scale_2", Dtype::F32, &[2]).fails_with(&[module, "F32 [2]"]);
    with("bias", Dtype::BF16, &[256]).fails_with(&["has no bias"]);
}

#[test]
fn a_config_that_contradicts_its_tensors() {
    let cases: [(&str, &str, Value, &str); 13] = [
        (QWEN, "num_experts", 4.into(), "counts 4 experts"),
        (QWEN, "num_local_experts", 4.into(), "`num_local_experts`"),
        (QWEN, "hidden_size", 512.into(), "[128, 256]"),
        (QWEN, "quantization_config.quant_algo", "FP8".into(), "\"FP8\""),
        (QWEN, "quantization_config.group_size", 32.into(), "group_size"),
        (QWEN, "quantization_config.ignore", json!(["*.mlp"]), "calls it unquantized"),
        (GLM, "quantization_config.ignore", json!(["re:.*experts"]), "calls it unquantized"),
        (GLM, "quantization_config", Value::Null, "tensors of compressed-tensors"),
        (KIMI, &format!("{WEIGHTS}.group_size"), 128.into(), "in groups of 128"),
        (KIMI, &format!("{WEIGHTS}.symmetric"), false.into(), "asymmetric"),
        (KIMI, &format!("{WEIGHTS}.actorder"), "group".into(), "`actorder`"),
        (GPT_OSS, "quantization_config.quant_method", "fp8".into(), "tensors of gpt-oss"),
        (V4, "expert_dtype", Value::Null, "expert_dtype"),
    ];
    for (fixture, key, value, part) in cases {
        Model::copy(fixture).set(key, value).fails_with(&[part]);
    }
    let other_spelling =
        json!({ "language_model.model.layers.0.mlp.experts": { "quant_algo": "FP8" } });
    Model::copy(SHARDED)
        .set("quantization_config.quantized_layers", other_spelling)
        .fails_with(&["\"FP8\""]);
}

#[test]
fn wrong_settings() {
    let cases: [(&str, Value, &str); 8] = [
        ("model_type", "llama4".into(), "\"llama4\", but the known families are qwen3_moe"),
        ("quantization_config.quant_method", "hqq".into(), "\"hqq\", which is not supported"),
        ("num_experts_per_tok", 2.5.into(), "is 2.5, but must be a positive whole number"),
        ("num_experts_per_tok", 9.into(), "`top_k` is 9"),
        ("n_routed_experts", 1e18.into(), "must be 1 to 1024"),
        ("moe_intermediate_size", Value::Null, "no `moe_intermediate_size`"),
        ("routed_scaling_factor", "2.5".into(), "must be a number"),
        ("n_group", 3.into(), "do not divide into 3"),
    ];
    for (key, value, part) in cases {
        Model::copy(KIMI).set(key, value).fails_with(&[part]);
    }
}

#[test]
fn an_unknown_block_lists_the_known_ones() {
    let model = Model::copy(KIMI);
    let message = model.open().unwrap().experts("model.layers.0.mlp").unwrap_err().to_string();
    assert!(message.ends_with("use one of:\n  model.layers.1.mlp"), "{message}");
}
