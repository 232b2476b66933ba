use nibble_moe_checkpoint::{Rank, Scope};
use safetensors::Dtype;
use serde_json::{Value, json};

use crate::model::*;

const INDEX: &str = "model.safetensors.index.json";
const WEIGHTS: &str = "quantization_config.config_groups.group_0.weights";

#[test]
fn values_that_cannot_be_right_are_named_as_the_file_names_them() {
    let (zero, one) = ("model.layers.0.mlp.experts", "model.layers.1.mlp.experts");
    let [nan, negative] = [f32::NAN, -0.5].map(f32::to_le_bytes);
    let cases: [(&str, String, &[u8], &str); 17] = [
        (
            QWEN,
            format!("{zero}.3.up_proj.weight_scale"),
            &[0x80, 0xb8],
            "negative in row 0, block 1",
        ),
        (KIMI, "model.layers.1.mlp.gate.e_score_correction_bias".into(), &nan, "NaN at element"),
        (
            GPT_OSS,
            "model.layers.0.mlp.router.weight".into(),
            &[0, 0, 0x80, 0x7f],
            "inf at element 1",
        ),
        (GPT_OSS, format!("{zero}.down_proj_bias"), &[0xc0, 0x7f], "NaN at element 0"),
        (QWEN, format!("{zero}.3.up_proj.weight_scale_2"), &negative, "is -0.5, but"),
        (GLM, format!("{one}.1.down_proj.weight_global_scale"), &negative, "not negative"),
        (QWEN, format!("{zero}.3.up_proj.weight_scale"), &[0, 0, 0xff], "row 0, block 2"),
        (QWEN, format!("{zero}.3.up_proj.weight_scale_2"), &nan, "NaN"),
        (GLM, format!("{one}.1.down_proj.weight_global_scale"), &[0; 4], "divisor"),
        (KIMI, format!("{one}.2.gate_proj.weight_scale"), &[0x80, 0xff], "infinite"),
        (KIMI, format!("{one}.2.gate_proj.weight_shape"), &[65], "[65, 256], but"),
        (FP8, "model.layers.1.mlp.shared_experts.up_proj.weight_scale_inv".into(), &nan, "NaN"),
        (GPT_OSS, format!("{zero}.down_proj_scales"), &[0xff], "NaN"),
        (AWQ, format!("{zero}.1.up_proj.scales"), &[0, 0, 1, 0x7c], "row 1, block 0"),
        (GPTQ, format!("{zero}.1.up_proj.g_idx"), &[4], "4 at 0, but there are 4 groups"),
        (GPTQ, format!("{zero}.1.up_proj.g_idx"), &[1], "`desc_act` is false"),
        (GPTQ, format!("{zero}.1.up_proj.qzeros"), &[0x78], "zero point of 9"),
    ];
    for (fixture, name, bytes, part) in cases {
        Model::copy(fixture).poke(&name, bytes).fails_with(&[&name, part]);
    }
}

#[test]
fn nothing_that_changes_the_result_is_dropped() {
    for (fixture, name, part) in [
        (KIMI, "model.layers.1.mlp.experts.7.down_proj.weight_g_idx", "I32 [8], but"),
        (QWEN, "model.layers.0.mlp.experts.7.up_proj.pre_quant_scale", "pre_quant_scale"),
        (QWEN, "model.layers.0.mlp.gate.e_score_correction_bias", "e_score_correction_bias"),
        (NEMOTRON, "backbone.layers.1.mixer.experts.0.gate_proj.weight", "gate_proj.weight"),
        (QWEN, "model.layers.0.mlp.shared_experts.up_proj.weight", "no such tensor"),
        (KIMI, "model.layers.1.mlp.shared_experts.up_proj.weight_scale", "beside it is"),
        (GPT_OSS, "model.layers.0.mlp.experts.down_proj_zeros", "down_proj_zeros"),
    ] {
        Model::copy(fixture).zeros(name, Dtype::I32, &[8]).fails_with(&[part]);
    }
    Model::copy(V4)
        .set("num_hash_layers", 2)
        .zeros("layers.1.ffn.gate.tid2eid", Dtype::I32, &[9, 6])
        .fails_with(&["`by_token_id` option"]);
    let rotation = json!({ "config_groups": { "u": { "apply": [{ "location": "input" }] } } });
    Model::copy(GLM)
        .set("quantization_config.transform_config", rotation)
        .fails_with(&["Hadamard"]);
    Model::copy(QWEN).set("hidden_act", "gelu").fails_with(&["`hidden_act`", "\"gelu\""]);
    Model::copy(KIMI).set("scoring_func", "softmax").fails_with(&["`scoring_func`"]);
    let parts = ["rotation` in", "Hadamard"];
    Model::copy(GPTQ).set("quantization_config.rotation", "hadamard").fails_with(&parts);
    Model::copy(GPTQ)
        .json("quantize_config.json", |root| root["rotation"] = "random".into())
        .fails_with(&parts);
}

#[test]
fn a_setting_that_the_family_lacks_is_refused_unless_it_changes_nothing() {
    for (fixture, key, neutral, other) in [
        (GLM, "swiglu_limit", json!(0), json!(10)),
        (QWEN, "swiglu_limit", json!(1e300), json!(10)),
        (KIMI, "swiglu_alpha", json!(1), json!(1.702)),
        (FP8, "swiglu_beta", json!(0), json!(1)),
        (GPT_OSS, "swiglu_beta", json!(1), json!(0)),
        (V4, "swiglu_limits", json!([0, null]), json!([0, 7])),
        (QWEN, "routed_scaling_factor", json!(1), json!(2.5)),
        (GPT_OSS, "routed_scaling_factor", json!(null), json!(2.5)),
        (FUSED, "scoring_func", json!("softmax"), json!("sigmoid")),
        (QWEN, "n_group", json!(1), json!(2)),
    ] {
        Model::copy(fixture).set(key, neutral).reads_like(fixture);
        Model::copy(fixture).set(key, other).fails_with(&[key, "supported for this family"]);
    }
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
    weights(&|_| b"GGUF\x03\0\0\0".into()).fails_with(&["model.safetensors", "is a GGUF file"]);
    weights(&|_| b"PK\x03\x04archive/data.pkl".into()).fails_with(&["pickle"]);
    weights(&|_| b"<!DOCTYPE html>".into()).fails_with(&["not a safetensors file"]);
    weights(&|all| [all, vec![0]].concat()).fails_with(&["457329 bytes, but describes 457328"]);
    for (file, part) in [("m.gguf", "m.gguf is GGUF"), ("m.bin", "m.bin is a pickle")] {
        let model = Model::copy(QWEN).without("model.safetensors");
        std::fs::write(model.path(file), "").unwrap();
        model.fails_with(&["neither", part]);
    }
    Model::copy(QWEN).without("config.json").fails_with(&["config.json"]);
    Model::copy(QWEN).text("config.json", |c| c[..200].into()).fails_with(&["not valid JSON"]);
    Model::copy(QWEN)
        .text("config.json", |_| "{\n\n\"a".into())
        .fails_with(&["not valid JSON", "line 3"]);
    Model::copy(QWEN).text("config.json", |_| "[".repeat(1 << 20)).fails_with(&["nesting"]);
}

#[test]
fn damaged_shard_indices() {
    let shard = "model-00002-of-00003.safetensors";
    Model::copy(SHARDED).without(shard).fails_with(&[shard, "is missing"]);
    Model::copy(SHARDED)
        .text(INDEX, |index| index.replace(shard, "model-00001-of-00003.safetensors"))
        .fails_with(&["00003.safetensors has no tensor `model."]);
    Model::copy(SHARDED)
        .text(INDEX, |_| "{}".into())
        .fails_with(&["`weight_map` in", "is not set, but must be an object"]);
    Model::copy(SHARDED)
        .json(INDEX, |index| index["weight_map"]["a"] = 1.into())
        .fails_with(&["`weight_map.a` in", "is 1, but must be a string"]);
    let other = Model::copy(SHARDED);
    for outside in [format!("../{shard}"), other.path(shard).display().to_string()] {
        Model::copy(SHARDED)
            .text(INDEX, |index| index.replace(shard, &outside))
            .fails_with(&[&outside, "inside the model's folder"]);
    }
}

#[test]
fn an_index_cannot_hide_a_tensor() {
    let indexed_without = |model: Model, omitted: &str| {
        let mut map = json!({});
        let model = model.tensors(|all| {
            let listed = all.keys().filter(|name| !name.contains(omitted));
            listed.for_each(|name| map[name] = "a.safetensors".into());
        });
        std::fs::rename(model.path("model.safetensors"), model.path("a.safetensors")).unwrap();
        std::fs::write(model.path(INDEX), json!({ "weight_map": map }).to_string()).unwrap();
        model
    };
    indexed_without(Model::copy(GPT_OSS), "proj_bias")
        .fails_with(&["a.safetensors holds `model.layers.0.mlp.experts.down_proj_bias`", INDEX]);
    indexed_without(Model::copy(GPTQ), "g_idx").fails_with(&["g_idx`", "does not list it"]);

    let model = Model::copy(QWEN).zeros("lm_head.weight", Dtype::BF16, &[8, 16]).zeros(
        "lm_head.bias",
        Dtype::BF16,
        &[8],
    );
    let model = indexed_without(model, "lm_head.bias");
    model.reads_like(QWEN);
    let error = model.open().unwrap().load("lm_head", Scope::Linear, &model.1).unwrap_err();
    assert!(error.to_string().contains("holds `lm_head.bias`"), "{error}");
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
    without(GPT_OSS, "down_proj_bias").fails_with(&["down_proj` has no bias"]);
    without(GPT_OSS, "proj_bias").fails_with(&["gate_up_proj` has no bias", "\"gpt_oss\""]);
    without(QWEN, "experts").fails_with(&[
        "no MoE block",
        "`nibble-moe run --name",
        "mlp.gate.weight",
    ]);
    without(KIMI, "shared_experts").fails_with(&["shared expert is missing"]);
    without(FUSED, "shared_expert_gate").fails_with(&["shared_expert_gate.weight`"]);
    without(FP8, "2.up_proj.weight_scale_inv").fails_with(&["2.up_proj.weight_scale_inv`"]);
    without(AWQ, "1.up_proj.qweight").fails_with(&["1.up_proj` has no weights", "qzeros"]);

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
    let cases: [(&str, &str, Value, &str); 26] = [
        (KIMI, &format!("{WEIGHTS}.actorder"), true.into(), "`actorder`"),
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
        (KIMI, &format!("{WEIGHTS}.num_bits"), 8.into(), "8-bit"),
        (KIMI, "n_shared_experts", 2.into(), "[128, 256]"),
        (KIMI, "n_shared_experts", 0.into(), "no such tensor"),
        (FP8, "quantization_config.weight_block_size", json!([64, 64]), "[2, 4]"),
        (FP8, "quantization_config", Value::Null, "tensors of FP8"),
        (AWQ, "quantization_config.quant_method", "gptq".into(), "qweight` is I32 [128, 8]"),
        (AWQ, "quantization_config.zero_point", false.into(), "`zero_point`"),
        (KIMI, &format!("{WEIGHTS}.type"), "float".into(), "`type` \"float\""),
        (GLM, &format!("{WEIGHTS}.type"), "int".into(), "`type` \"int\""),
        (FP8, "quantization_config.fmt", "e5m2".into(), "but `quantization_config.fmt`"),
        (FP8, "expert_dtype", "fp4".into(), "but `expert_dtype`"),
        (V4, "quantization_config.quant_algo", "NVFP4".into(), "as in MXFP4, but"),
        (V4, "expert_dtype", Value::Null, "expert_dtype"),
    ];
    for (fixture, key, value, part) in cases {
        Model::copy(fixture).set(key, value).fails_with(&[part]);
    }
    Model::copy(GPTQ)
        .without("quantize_config.json")
        .set("quantization_config.group_size", 64)
        .fails_with(&["scales` is F16 [4, 64]"]);
    for (module, found) in [("experts", "as in MXFP4"), ("shared_experts", "as in FP8")] {
        let layers = json!({ format!("layers.1.ffn.{module}"): { "quant_algo": "NVFP4" } });
        Model::copy(V4)
            .set("quantization_config.quant_algo", "MIXED_PRECISION")
            .set("quantization_config.quantized_layers", layers)
            .fails_with(&[found, "quantized_layers", "\"NVFP4\""]);
    }
    let other_spelling =
        json!({ "language_model.model.layers.0.mlp.experts": { "quant_algo": "FP8" } });
    Model::copy(SHARDED)
        .set("quantization_config.quantized_layers", other_spelling)
        .fails_with(&["\"FP8\""]);
}

#[test]
fn unquantized_experts_that_the_config_calls_quantized_are_named_with_both_types() {
    Model::copy(FUSED)
        .set("quantization_config.quant_algo", "NVFP4")
        .fails_with(&["experts.gate_up_proj[0]` is BF16 [64, 64] and no tensor", "\"NVFP4\""]);
    for (named, tensor) in [
        ("experts.gate_up_proj", "experts.gate_up_proj[0]"),
        ("experts.0.gate_proj", "experts.gate_up_proj[0]"),
        ("shared_expert.down_proj", "shared_expert.down_proj.weight"),
    ] {
        let (module, found) =
            (format!("model.language_model.layers.0.mlp.{named}"), format!("{tensor}` is BF16"));
        Model::copy(FUSED)
            .set("quantization_config.quant_algo", "MIXED_PRECISION")
            .set(
                "quantization_config.quantized_layers",
                json!({ &module: { "quant_algo": "NVFP4" } }),
            )
            .fails_with(&[&found, "\"NVFP4\""]);
        Model::copy(FUSED)
            .quantization_of(GLM)
            .set("quantization_config.config_groups.group_0.targets", json!([module]))
            .fails_with(&[&found, "4-bit `nvfp4-pack-quantized`"]);
    }
}

#[test]
fn a_config_that_contradicts_a_token_table_or_a_bias() {
    let table = "layers.1.ffn.gate.tid2eid";
    Model::copy(V4).set("num_hash_layers", 2).fails_with(&["`num_hash_layers`", table]);
    Model::copy(V4)
        .set("mlp_layer_types", json!(["moe", "hash_moe"]))
        .fails_with(&["`mlp_layer_types.1`", table]);
    Model::copy(V4).zeros(table, Dtype::I32, &[9, 6]).fails_with(&["`num_hash_layers`", table]);

    Model::copy(NEMOTRON).set("mlp_bias", true).fails_with(&["up_proj` has no bias", "`mlp_bias`"]);
    Model::copy(NEMOTRON)
        .with_biases("experts.")
        .fails_with(&["up_proj.bias` is BF16", "`mlp_bias`"]);
}

#[test]
fn routing_settings_that_are_null_are_not_guessed() {
    Model::copy(FP8)
        .set("norm_topk_prob", Value::Null)
        .fails_with(&["`norm_topk_prob`", "true or"]);
    Model::copy(FP8).set("n_group", Value::Null).fails_with(&["`n_group`", "1 for none"]);
    Model::copy(FP8).set("topk_group", Value::Null).fails_with(&["`topk_group`", "not set"]);
}

#[test]
fn impossible_groups_are_named_as_the_config_names_them() {
    for (count, keep, part) in [(2, 3, "is only 2"), (3, 1, "divide"), (4, 1, "cannot fill")] {
        let model = Model::copy(KIMI).set("n_group", count).set("topk_group", keep);
        let [count, keep] = [count, keep].map(|it| format!("config.json is {it}"));
        model.fails_with(&["`n_group` in", &count, "`topk_group` in", &keep, part]);
    }
}

/// transformers masks every expert where no group is kept, and fails on the others.
#[test]
fn no_family_with_groups_takes_impossible_ones_for_none() {
    for family in ["kimi_k2", "deepseek_v3", "deepseek_v2", "mistral4", "mistral_large4"] {
        let model = |count: i32, keep: i32| {
            let model = Model::copy(KIMI).set("model_type", family);
            let model = match family {
                "kimi_k2" | "deepseek_v3" => model,
                _ => model
                    .set("topk_method", "group_limited_greedy")
                    .set("scoring_func", "softmax")
                    .set("norm_topk_prob", family != "deepseek_v2"),
            };
            model.set("n_group", count).set("topk_group", keep)
        };
        for (count, keep, part) in [
            (1, 0, "`keep` is 0, but must be 1"),
            (2, 0, "`keep` is 0, but must be 1"),
            (0, 1, "`count` is 0, but must be 1"),
            (0, 0, "`count` is 0, but must be 1"),
            (1, 2, "`keep` is 2, but `count` is only 1"),
            (-1, -1, "expected a whole number"),
        ] {
            let keep_is = format!("config.json is {keep}");
            model(count, keep).fails_with(&[part, "`n_group` in", "`topk_group` in", &keep_is]);
        }
    }
    let ungrouped = Model::copy(KIMI).set("n_group", Value::Null);
    ungrouped.set("topk_group", 0).fails_with(&["`topk_group` in", "`keep` is 0"]);
}

#[test]
fn gptqs_two_files_must_agree() {
    for (key, value) in [
        ("bits", json!(8)),
        ("group_size", json!(128)),
        ("sym", json!(false)),
        ("desc_act", json!(true)),
    ] {
        Model::copy(GPTQ)
            .json("quantize_config.json", |root| root[key] = value)
            .fails_with(&[&format!("`quantization_config.{key}` in"), "quantize_config.json is"]);
    }
}

#[test]
fn wrong_settings() {
    let cases: [(&str, Value, &str); 8] = [
        ("model_type", "novel".into(), "\"novel\", but no family is declared for that"),
        ("quantization_config.quant_method", "hqq".into(), "\"hqq\", which is not supported"),
        ("num_experts_per_tok", 2.5.into(), "is 2.5, but must be a positive whole number"),
        ("num_experts_per_tok", 9.into(), "`top_k` is 9"),
        ("n_routed_experts", 1e18.into(), "must be 1 to 1024"),
        ("moe_intermediate_size", Value::Null, "is not set, but must be a positive whole"),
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
    let message = model
        .open()
        .unwrap()
        .load("model.layers.0.mlp", Scope::Block, &model.1)
        .unwrap_err()
        .to_string();
    assert!(message.ends_with("use one of:\n  model.layers.1.mlp"), "{message}");
}

#[test]
fn an_unknown_family_is_told_what_was_found() {
    Model::copy(V4).set("model_type", "novel").fails_with(&[
        "\n  experts.0.w1.weight: I8 [128, 64]\n  experts.0.w2.scale",
        "\n  gate.bias: F32 [8]",
        "\n  scoring_func: \"sqrtsoftplus\"",
        "`nibble-moe run --declaration",
        "`family Mine { like: DeepSeekV3, model_types: \"novel\" }`",
    ]);
}

#[test]
fn a_declaration_cannot_misdescribe_or_drop_tensors() {
    for (fixture, from, to, part) in [
        (
            GLM,
            "global: Divisor } as",
            "global: Multiplier } as",
            "`weights: NvFp4 { global: Divisor }`",
        ),
        (GLM, "as Bf16,", "as Bf16, scales: Swizzled8x4,", "no other `scales`"),
        (GPT_OSS, "InterleavedGateFirst", "GateFirst", "gate_up: InterleavedGateFirst"),
        (GPT_OSS, "{ bias: true }", "{ bias: false }", "router.bias` is BF16 [8]"),
        (GPT_OSS, "limit: 7", "limit: PerExpert", "epilogue.limit"),
        (FUSED, "gate: Sigmoid,", "", "shared_expert_gate.weight"),
        (KIMI, "normalize: true", "selection_bias: false", "e_score_correction_bias"),
        (KIMI, "weights: Bf16,", "weights: F16,", "shared_experts"),
    ] {
        let model = Model::copy(fixture);
        let text = model.declaration();
        assert!(text.contains(from), "{text}");
        model.declared(&text.replace(from, to)).fails_with(&[part]);
    }
    let name = vec![("gates".into(), "w1".into())];
    Model::copy(QWEN).options(|options| options.names = name).fails_with(&["`gates`", "roles"]);
}

#[test]
fn ranks_that_do_not_exist_or_would_hold_nothing() {
    let tensor =
        |index, count| Model::copy(KIMI).options(|it| it.shard.tensor = Rank { index, count });
    tensor(2, 2).fails_with(&["no tensor-parallel rank 2 of 2"]);
    tensor(0, 0).fails_with(&["rank 0 of 0"]);
    tensor(0, usize::MAX).fails_with(&["down_proj` are split in whole blocks of 32", "at most 2"]);
    let nine = Rank { index: 0, count: 9 };
    Model::copy(KIMI).options(|it| it.shard.expert = nine).fails_with(&["8 experts", "9 ranks"]);
}
