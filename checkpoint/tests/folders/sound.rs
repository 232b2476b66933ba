use std::{
    fs,
    os::unix::fs::symlink,
    sync::{Arc, Mutex},
};

use nibble_moe_checkpoint::{Options, Rank, Scope};
use nibble_moe_spec::Activations;
use safetensors::Dtype;
use serde_json::{Value, json};

use crate::model::*;

#[track_caller]
fn declares(model: Model, text: &str) {
    let declaration = model.declaration();
    assert!(declaration.contains(text), "`{text}` is not in: {declaration}");
}

#[test]
fn configs_as_editors_and_python_write_them() {
    let extra = r#"{"limit": [0.0, Infinity], "x": NaN, "max": 1000000000000000019884624838656,"#;
    Model::copy(KIMI)
        .set("n_routed_experts", 8.0)
        .set("n_group", Value::Null)
        .set("text_config", Value::Null)
        .text("config.json", |text| format!("\u{feff}{extra}\r\n\t{}", &text[1..]))
        .reads_like(KIMI);
}

#[test]
fn json_files_may_be_utf_16() {
    let encoded = |unit: fn(u16) -> [u8; 2]| {
        move |bytes| {
            let text = format!("\u{feff}{}", String::from_utf8(bytes).unwrap());
            text.encode_utf16().flat_map(unit).collect()
        }
    };
    Model::copy(SHARDED)
        .bytes("config.json", encoded(u16::to_le_bytes))
        .bytes("model.safetensors.index.json", encoded(u16::to_be_bytes))
        .reads_like(SHARDED);
}

#[test]
fn an_index_may_be_in_any_order_and_its_last_word_counts() {
    let rewrite = |text: String| {
        let index: Value = serde_json::from_str(&text).unwrap();
        let map = index["weight_map"].as_object().unwrap();
        let stale = map.keys().map(|name| format!(r#""{name}": "old.safetensors""#));
        let reversed = map.iter().rev().map(|(name, file)| format!(r#""{name}": {file}"#));
        let entries = Vec::from_iter(stale.chain(reversed)).join(",");
        format!(r#"{{"weight_map": {{}}, "weight_map": {{{entries}}}}}"#)
    };
    Model::copy(SHARDED).text("model.safetensors.index.json", rewrite).reads_like(SHARDED);
}

#[test]
fn the_config_may_name_the_file_of_the_weights() {
    for (fixture, usual) in [(KIMI, "model.safetensors"), (SHARDED, "model.safetensors.index.json")]
    {
        let named = usual.replace("model", "tuned");
        let model = Model::copy(fixture).set("transformers_weights", named.as_str());
        model.fails_with(&[&named]);
        fs::rename(model.path(usual), model.path(&named)).unwrap();
        fs::copy(Model::copy(QWEN).path("model.safetensors"), model.path("model.safetensors"))
            .unwrap();
        model.reads_like(fixture);
    }
    let outside = Model::copy(KIMI).set("transformers_weights", "../model.safetensors");
    outside.fails_with(&["`transformers_weights`", "inside the model's folder"]);
}

#[test]
fn an_empty_section_hides_no_other() {
    Model::copy(SHARDED)
        .without("hf_quant_config.json")
        .set("text_config.quantization_config", json!({}))
        .reads_like(SHARDED);
    Model::copy(GPTQ).set("quantization_config", json!({})).reads_like(GPTQ);
}

#[test]
fn modelopt_needs_only_one_of_its_two_configs() {
    Model::copy(QWEN).without("hf_quant_config.json").reads_like(QWEN);
    Model::copy(QWEN).set("quantization_config", Value::Null).reads_like(QWEN);
    Model::copy(SHARDED)
        .without("hf_quant_config.json")
        .set("quantization_config.quantized_layers", Value::Null)
        .reads_like(SHARDED);
}

#[test]
fn an_exclusion_is_not_a_substring() {
    let near_misses = json!(["mlp.gate", "*.mlp.gate", "model.layers.0.mlp.expert", "mtp*"]);
    Model::copy(QWEN).set("quantization_config.ignore", near_misses).reads_like(QWEN);
    let near_misses = json!(["re:experts.*", "re:(?!.*experts).*", "re:.*gate$"]);
    Model::copy(GLM).set("quantization_config.ignore", near_misses).reads_like(GLM);
}

/// Nothing in these models is quantized, so experts that no exclusion covered would be an error.
#[test]
fn an_exclusion_covers_experts_under_any_of_their_names() {
    let modelopt = |entry: &str| json!({ "quant_algo": "NVFP4", "ignore": [entry, "*.shared*"] });
    for entry in [
        "*.mlp.experts*",
        "model.language_model.layers.0.mlp",
        "language_model.model.layers.0.mlp.experts",
        "language_model.*",
        "model.layers.0.mlp.experts",
        "*.experts.*.*_proj",
        "*.experts.gate_proj",
        "model.language_model.layers.0.mlp.experts.0.gate_proj",
    ] {
        println!("{entry}");
        Model::copy(FUSED).set("quantization_config", modelopt(entry)).reads_like(FUSED);
    }
    for entry in ["*.layers.1.*", "*.experts.0.down_proj", "*.mlp.gate"] {
        let model = Model::copy(FUSED).set("quantization_config", modelopt(entry));
        model.fails_with(&["experts.gate_up_proj[0]` is BF16", "\"NVFP4\""]);
    }
    for entry in [r"re:language_model\.model\..*", r"re:.*experts\.\d+\.(gate|up|down)_proj$"] {
        let ignore = json!([entry, r"re:.*shared_expert\.(gate_up|down)_proj$"]);
        let model = Model::copy(FUSED).quantization_of(GLM);
        model.set("quantization_config.ignore", ignore).reads_like(FUSED);
    }
}

#[test]
fn a_global_scale_has_either_shape() {
    let reshape = |shape: &'static [usize]| {
        move |tensors: &mut Tensors| {
            let scalars = tensors.values_mut().filter(|tensor| tensor.2.len() == 4);
            scalars.for_each(|tensor| tensor.1 = shape.into());
        }
    };
    Model::copy(QWEN).tensors(reshape(&[1])).reads_like(QWEN);
    Model::copy(GLM).tensors(reshape(&[])).reads_like(GLM);
}

#[test]
fn a_global_multiplier_may_be_zero() {
    let model =
        Model::copy(QWEN).poke("model.layers.0.mlp.experts.0.up_proj.weight_scale_2", &[0; 4]);
    assert_eq!(model.contents()["experts.up.global_scale"].concat()[..4], [0; 4]);
}

#[test]
fn a_vision_language_model_nests_its_config_and_names() {
    Model::copy(KIMI)
        .json("config.json", |c| *c = json!({ "model_type": "kimi_k25", "text_config": c }))
        .tensors(|all| {
            *all = all.iter().map(|(k, v)| (format!("language_model.{k}"), v.clone())).collect();
        })
        .reads_like(KIMI);
}

#[test]
fn blocks_and_experts_are_in_numeric_order() {
    let model = Model::copy(QWEN).set("num_experts", 12).tensors(|all| {
        for (name, tensor) in all.clone() {
            for (old, new) in (0..4).map(|e| (format!(".{e}."), format!(".{}.", e + 8))) {
                if name.contains(&format!("experts{old}")) {
                    let name = name.replace(&format!("experts{old}"), &format!("experts{new}"));
                    all.insert(name, tensor.clone());
                }
            }
        }
        for layer in ["layers.10", "layers.2"] {
            let (_, tensor) = all.first_key_value().unwrap();
            all.insert(format!("model.{layer}.mlp.experts.0.up_proj.weight"), tensor.clone());
        }
    });
    let model = model.zeros("model.layers.0.mlp.gate.weight", Dtype::F16, &[12, 256]);
    let blocks = ["model.layers.0.mlp", "model.layers.2.mlp", "model.layers.10.mlp"];
    assert_eq!(model.open().unwrap().blocks(&model.1).unwrap(), blocks);
    let pieces = &model.contents()["experts.gate.weight"];
    assert!(pieces[8..] == pieces[..4] && pieces[1] != pieces[2]);
}

#[test]
fn only_the_shards_of_the_block_are_needed_and_they_may_be_links() {
    let (elsewhere, shard) = (Model::copy(SHARDED), "model-00002-of-00003.safetensors");
    let model = Model::copy(SHARDED).without(shard).json("model.safetensors.index.json", |index| {
        index["weight_map"]["lm_head.weight"] = "not-downloaded.safetensors".into();
    });
    symlink(fs::canonicalize(elsewhere.path(shard)).unwrap(), model.path(shard)).unwrap();
    model.reads_like(SHARDED);
}

#[test]
fn routing_follows_the_config() {
    let grouped = Model::copy(KIMI).set("model_type", "deepseek_v3").set("n_group", 4);
    declares(
        grouped.set("topk_group", 2).set("norm_topk_prob", false),
        "DeepSeekV3 { scale: 2.827, normalize: false, groups: { count: 4, keep: 2, best: 2 } }",
    );
    declares(Model::copy(GLM).set("model_type", "glm4_moe"), "scale: 2.5, normalize: true }");
    declares(Model::copy(QWEN).set("norm_topk_prob", Value::Null), "routing: SoftmaxTopK");
    Model::copy(V4).set("norm_topk_prob", false).reads_like(V4);
}

#[test]
fn groups_that_are_left_out_are_those_of_the_models_config_class() {
    let gate = "model.layers.1.mlp.gate";
    let model = Model::copy(KIMI)
        .set("model_type", "deepseek_v3")
        .set("n_routed_experts", 16)
        .json("config.json", |root| {
            root.as_object_mut().unwrap().retain(|key, _| !key.ends_with("_group"))
        })
        .zeros(&format!("{gate}.weight"), Dtype::BF16, &[16, 256])
        .zeros(&format!("{gate}.e_score_correction_bias"), Dtype::F32, &[16])
        .options(|options| options.shard.expert = Rank { index: 0, count: 2 });
    declares(model, "groups: { count: 8, keep: 4, best: 2 }");
}

#[test]
fn a_multi_token_prediction_block_is_no_hash_layer() {
    Model::copy(V4).renamed("layers.1", "mtp.0").reads_like(V4);
}

#[test]
fn deepseek_v4_as_transformers_saves_it() {
    Model::copy(V4)
        .set("expert_dtype", Value::Null)
        .set("quantization_config.expert_dtype", "fp4")
        .renamed(".w1.", ".gate_proj.")
        .renamed(".w3.", ".up_proj.")
        .renamed(".w2.", ".down_proj.")
        .renamed("gate.bias", "gate.e_score_correction_bias")
        .reads_like(V4);
}

#[test]
fn the_clamp_follows_the_config() {
    declares(Model::copy(GPT_OSS).set("swiglu_alpha", 1.5), "alpha: 1.5,");
    declares(Model::copy(V4).set("swiglu_limit", 3), "alpha: 1, beta: 0, limit: 3 }");
    let unlimited = Model::copy(GPT_OSS).text("config.json", |c| c.replace("7.0", "Infinity"));
    declares(unlimited, "limit: Infinity");
}

#[test]
fn int4_with_one_scale_per_row() {
    let model = Model::copy(KIMI)
        .set("quantization_config.config_groups.group_0.weights.group_size", Value::Null)
        .tensors(|all| {
            for (_, (_, shape, data)) in all.iter_mut().filter(|t| t.0.ends_with("weight_scale")) {
                shape[1] = 1;
                data.truncate(2 * shape[0]);
            }
        });
    declares(model, "MxInt4 { element: Int4Offset8, scale: Bf16 per Row } as Bf16");
}

#[test]
fn separate_experts_may_have_biases() {
    for (part, count) in [("experts.", 2), ("shared_experts.", 1)] {
        let model = Model::copy(NEMOTRON).set("mlp_bias", true).with_biases(part);
        assert_eq!(model.declaration().matches("bias: true").count(), count);
    }
}

#[test]
fn deepseek_v4_as_nvidia_releases_it() {
    let quantization = json!({
        "quant_method": "fp8",
        "quant_algo": "MIXED_PRECISION",
        "quantized_layers": { "layers.1.ffn.experts": { "quant_algo": "NVFP4", "group_size": 16 } },
    });
    let model = Model::copy(V4).set("quantization_config", quantization).tensors(|all| {
        let names = all.keys().filter(|name| name.contains(".experts."));
        let modules: Vec<_> =
            names.filter_map(|n| n.strip_suffix(".scale")).map(String::from).collect();
        for module in modules {
            all.remove(&format!("{module}.scale"));
            all.get_mut(&format!("{module}.weight")).unwrap().0 = Dtype::U8;
            all.insert(
                format!("{module}.weight_scale"),
                (Dtype::F8_E4M3, vec![128, 8], vec![0; 1024]),
            );
            all.insert(format!("{module}.weight_scale_2"), (Dtype::F32, vec![], vec![0; 4]));
        }
    });
    assert!(model.declaration().contains("weights: Fp8Block { scale: Ue8m0 per [128, 128] },"));
    declares(model, "weights: NvFp4 as Bf16");
}

#[test]
fn gptq_settings_may_be_in_either_file() {
    Model::copy(GPTQ).without("quantize_config.json").reads_like(GPTQ);
    Model::copy(GPTQ).set("quantization_config", Value::Null).reads_like(GPTQ);
    let rules = json!({ "-:.*attn.*": {}, "+:.*experts.*": { "group_size": 32, "bits": 4 } });
    let model = Model::copy(GPTQ).set("quantization_config.dynamic", rules);
    model
        .without("quantize_config.json")
        .set("quantization_config.group_size", 128)
        .set("quantization_config.bits", 8)
        .reads_like(GPTQ);
    Model::copy(AWQ).set("quantization_config.version", "GEMM").reads_like(AWQ);
}

#[test]
fn symmetric_awq_still_has_its_zero_points() {
    let model = Model::copy(AWQ).set("quantization_config.zero_point", false).tensors(|all| {
        all.iter_mut().filter(|it| it.0.ends_with("qzeros")).for_each(|it| it.1.2.fill(0x88));
    });
    declares(model, "element: Int4Offset8");
}

#[test]
fn precision_is_the_models_and_not_its_scales() {
    declares(Model::copy(GPTQ), "scale: F16 per 32 } as F16");
    declares(Model::copy(GPTQ).set("torch_dtype", Value::Null), "as F16");
    declares(Model::copy(GPTQ).set("torch_dtype", "bfloat16"), "scale: F16 per 32 } as Bf16");
}

#[test]
fn the_shared_width_may_be_left_to_the_tensors() {
    Model::copy(KIMI).set("n_shared_experts", Value::Null).reads_like(KIMI);
    Model::copy(NEMOTRON)
        .set("moe_shared_expert_intermediate_size", Value::Null)
        .reads_like(NEMOTRON);
    let none = Model::copy(KIMI).set("n_shared_experts", 0);
    let none = none.tensors(|all| all.retain(|name, _| !name.contains("shared")));
    assert!(!none.declaration().contains("shared"));
}

#[test]
fn a_block_that_no_exclusion_names_may_be_unquantized_among_quantized_ones() {
    let model = Model::copy("ct_nvfp4a16_mtp_qwen35");
    declares(model.renamed("mtp.layers.0", "a.layers.0"), "weights: Bf16 as Bf16");
}

#[test]
fn an_unknown_family_takes_a_declaration_names_and_sizes() {
    let known = Model::copy(KIMI);
    let names =
        [("experts", "mlps"), ("gate", "a"), ("up", "b"), ("down", "c"), ("shared", "common")];
    let names = names.into_iter().chain([("router", "switch"), ("selection_bias", "shift")]);
    let mut model =
        Model::copy(KIMI).set("model_type", "novel").set("num_experts_per_tok", Value::Null);
    for (from, to) in [
        ("shared_experts", "common"),
        ("experts", "mlps"),
        ("gate_proj", "a"),
        ("up_proj", "b"),
        ("down_proj", "c"),
        ("gate.e_score_correction_bias", "shift"),
        ("gate", "switch"),
    ] {
        model = model.renamed(from, to);
    }
    let model = model.declared(&known.declaration()).options(|options| {
        options.names = names.map(|(role, name)| (role.into(), name.into())).collect();
        options.sizes = Some(known.first_block().unwrap().description.shape);
    });
    model.reads_like(KIMI);

    let fused = Model::copy(FUSED).declaration();
    let model =
        Model::copy(FUSED).set("model_type", "novel").set("text_config.model_type", "novel");
    let names = vec![("shared".into(), "shared_expert".into())];
    model.declared(&fused).options(|options| options.names = names).reads_like(FUSED);
}

#[test]
fn an_expert_parallel_rank_needs_only_the_shards_of_its_experts() {
    let model = Model::copy(SHARDED).json("model.safetensors.index.json", |index| {
        for (name, file) in index["weight_map"].as_object_mut().unwrap() {
            if name.contains(".experts.7.") {
                *file = "elsewhere.safetensors".into();
            }
        }
    });
    let rank = |index| move |it: &mut Options| it.shard.expert = Rank { index, count: 3 };
    let model = model.options(rank(1));
    assert_eq!(model.first_block().unwrap().description.shape.local_experts(), 3..6);
    model.options(rank(2)).fails_with(&["elsewhere.safetensors is missing"]);
}

#[test]
fn progress_counts_each_byte_once() {
    let reports = Arc::new(Mutex::new(Vec::new()));
    let kept = reports.clone();
    let report = move |done, total| kept.lock().unwrap().push((done, total));
    let model = Model::copy(AWQ).options(|options| options.progress = Some(Arc::new(report)));
    let tensors = model.first_block().unwrap().tensors;
    let read = || tensors.iter().flat_map(|it| (0..it.pieces).map(|at| (it.read)(at).len() as u64));
    let total = read().chain(read()).sum::<u64>() / 2;
    let (pieces, reports) = (read().count(), reports.lock().unwrap());
    assert!(reports.is_sorted() && reports.len() == 1 + pieces);
    assert_eq!((reports[0], reports[reports.len() - 1]), ((0, total), (total, total)));
}

#[test]
fn latent_projections_may_differ_in_format() {
    let module = |name| format!("backbone.layers.1.mixer.{name}_latent_proj");
    let model = Model::copy(NEMOTRON)
        .set("moe_latent_size", 192)
        .zeros(&format!("{}.weight", module("fc1")), Dtype::BF16, &[192, 192])
        .zeros(&format!("{}.weight", module("fc2")), Dtype::U8, &[192, 96])
        .zeros(&format!("{}.weight_scale", module("fc2")), Dtype::F8_E4M3, &[192, 12])
        .zeros(&format!("{}.weight_scale_2", module("fc2")), Dtype::F32, &[]);
    let (inferred, text) = (model.first_block().unwrap().description.spec, model.declaration());
    assert!(text.contains("latent: { weights: Bf16, up: { weights: NvFp4 } }"), "{text}");
    let model = model.declared(&text);
    assert_eq!(model.first_block().unwrap().description.spec, inferred);
    model
        .declared(&text.replace(", up: { weights: NvFp4 }", ""))
        .fails_with(&[&module("fc2"), "`weights: NvFp4`"]);
}

#[test]
fn fp8_activations_reach_dense_matrices_whether_they_are_inferred_or_declared() {
    let (block, shared) = ("model.layers.1.mlp", "model.layers.1.mlp.shared_experts.up_proj");
    for (fixture, mode, name, scope, fields) in [
        (FP8, Activations::Fp8, block, Scope::Block, 2),
        (FP8, Activations::Fp8, shared, Scope::Linear, 1),
        (FP8, Activations::MxFp8, block, Scope::Block, 1),
        (FP8, Activations::MxFp8, shared, Scope::Linear, 0),
        (KIMI, Activations::Fp8, block, Scope::Block, 1),
        (KIMI, Activations::Fp8, shared, Scope::Linear, 0),
    ] {
        let describe =
            |model: Model| model.open().unwrap().describe(name, scope, &model.1).unwrap();
        let asked = || Model::copy(fixture).options(|it| it.activations = Some(mode));
        let (plain, inferred) = (describe(Model::copy(fixture)), describe(asked()));
        let text = inferred.declaration.unwrap();
        assert_eq!(text.matches("activations:").count(), fields, "{text}");
        assert_eq!(nibble_moe_dsl::parse(&text).unwrap().layers()[0], inferred.spec);
        assert_eq!(describe(asked().declared(&plain.declaration.unwrap())).spec, inferred.spec);
    }
}
