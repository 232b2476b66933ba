use std::{fs, os::unix::fs::symlink};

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
    assert_eq!(model.open().unwrap().blocks(), blocks);
    let experts = model.first_block().unwrap();
    let nibble_moe_checkpoint::Data::PerExpert(pieces) = &experts.tensors[0].data else { panic!() };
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
}

#[test]
fn the_clamp_follows_the_config() {
    declares(Model::copy(V4).set("swiglu_limit", 3), "alpha: 1.0, beta: 0.0, limit: 3.0 }");
    let unlimited = Model::copy(GPT_OSS).text("config.json", |c| c.replace("7.0", "Infinity"));
    declares(unlimited, "limit: 3.4028235e38");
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
    assert!(model.declaration().contains("per 256 } as Bf16"));
    declares(model, "down: { weights: MxInt4 { element: Int4Offset8, scale: Bf16 per 64 } }");
}

#[test]
fn separate_experts_may_have_biases() {
    let mut model = Model::copy(NEMOTRON);
    for expert in 0..8 {
        for (projection, rows) in [("up", 80), ("down", 192)] {
            let name = format!("backbone.layers.1.mixer.experts.{expert}.{projection}_proj.bias");
            model = model.zeros(&name, Dtype::BF16, &[rows]);
        }
    }
    declares(model, "bias: true");
}

#[test]
fn latent_experts_are_narrower_than_the_router() {
    let model = Model::copy(NEMOTRON).set("hidden_size", 512).set("moe_latent_size", 192);
    let model = model.zeros("backbone.layers.1.mixer.gate.weight", Dtype::F32, &[8, 512]);
    model.reads_like(NEMOTRON);
    assert_eq!(model.first_block().unwrap().router.hidden(), 512);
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
    declares(model, "weights: NvFp4 as Bf16");
}
