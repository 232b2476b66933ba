//! `inspect`, and models in a Hugging Face cache.

use std::{fmt::Write, fs, os::unix::fs::symlink, time::Instant};

use serde_json::{Value, json};

use crate::{Scratch, Test, tests};

pub const TESTS: &[Test] = tests![
    lists_blocks_as_text_and_as_json,
    a_printed_declaration_can_be_edited_run_and_emitted,
    an_unquantized_shared_expert_that_nothing_excludes_gets_a_warning,
    a_cached_model_is_found_by_its_name,
    a_large_model_is_read_from_its_headers,
];

fn lists_blocks_as_text_and_as_json(scratch: &Scratch) {
    scratch.link("ct_nvfp4a16_mtp_qwen35");
    let said = scratch.succeeds("inspect ct_nvfp4a16_mtp_qwen35");
    for part in
        ["2 MoE blocks", "mtp.layers.0.mlp", "NvFp4 { global: Divisor }", "RenormalizeNaive"]
    {
        assert!(said.contains(part), "no `{part}` in:\n{said}");
    }
    let said = scratch.succeeds("inspect ct_nvfp4a16_mtp_qwen35 --json");
    let report: Value = serde_json::from_str(&said).unwrap();
    let [first, mtp] = &report["blocks"].as_array().unwrap()[..] else { panic!("{report:#}") };
    assert_eq!((&mtp["hidden"], &mtp["formats"]["experts"]["down"]), (&json!(128), &json!("Bf16")));
    let bytes = |entry: &Value| entry["bytes"].as_u64().unwrap();
    assert!(bytes(&report) == bytes(first) + bytes(mtp) && bytes(mtp) > 2 * bytes(first));
    scratch.fails("inspect ct_nvfp4a16_mtp_qwen35 --block mlp", &["mtp.layers.0.mlp"]);
}

fn a_printed_declaration_can_be_edited_run_and_emitted(scratch: &Scratch) {
    scratch.link("mxfp4_gpt_oss");
    let text = scratch.succeeds("inspect mxfp4_gpt_oss --block model.layers.0.mlp");
    scratch.write("same.moe", &text);
    scratch.write("edited.moe", text.replace("alpha: 1.702", "alpha: 1.0"));
    let [inferred, same, edited] =
        ["", "--declaration same.moe", "--declaration edited.moe"].map(|option| {
            scratch.succeeds(&format!("run mxfp4_gpt_oss --device cpu --output y {option}"));
            scratch.tensor("y", "output").data.to_vec()
        });
    assert!(inferred == same && inferred != edited);

    let sizes = text.lines().next().unwrap().strip_prefix("// Its sizes: ").unwrap();
    scratch.succeeds(&format!("emit same.moe {sizes} --arch sm_90a --format cuda --out kernels"));
    assert_eq!(scratch.list("kernels"), ["GptOss"]);
}

fn an_unquantized_shared_expert_that_nothing_excludes_gets_a_warning(scratch: &Scratch) {
    scratch.link("ct_int4_kimi_k2");
    let original = scratch.path("ct_int4_kimi_k2");
    let config = fs::read_to_string(original.join("config.json")).unwrap();
    scratch.write("config.json", config.replace("shared_experts.*", "other.*"));
    symlink(original.join("model.safetensors"), scratch.path("model.safetensors")).unwrap();
    let (status, _, warnings) = scratch.command("inspect .");
    assert!(warnings.contains("shared_experts") && warnings.contains("nothing excludes it"));
    assert_eq!((status, &*scratch.command("inspect ct_int4_kimi_k2").2), (Some(0), ""));
}

fn a_cached_model_is_found_by_its_name(scratch: &Scratch) {
    let repository = "hub/models--some--model";
    for folder in ["blobs", "refs", "snapshots/abc", "snapshots/older"] {
        fs::create_dir_all(scratch.path(&format!("{repository}/{folder}"))).unwrap();
    }
    scratch.write(&format!("{repository}/refs/main"), "abc");
    for (blob, name) in ["config.json", "model.safetensors"].into_iter().enumerate() {
        let bytes = fs::read(format!("../tests/fixtures/mxfp4_gpt_oss/{name}")).unwrap();
        scratch.write(&format!("{repository}/blobs/{blob}"), bytes);
        let link = scratch.path(&format!("{repository}/snapshots/abc/{name}"));
        symlink(format!("../../blobs/{blob}"), link).unwrap();
    }
    for model in ["some/model", "some/model@abc", repository] {
        scratch.succeeds(&format!("HF_HUB_CACHE=hub run {model} --device cpu --output y"));
    }
    scratch.fails("HF_HUB_CACHE=hub inspect some/model@v2", &["no revision `v2`", "older"]);
    scratch.fails("HF_HUB_CACHE=hub inspect some/other", &["nothing is downloaded"]);
}

/// Kimi-K2's sizes, in files that are holes after their headers.
fn a_large_model_is_read_from_its_headers(scratch: &Scratch) {
    let (layers, experts, hidden, width) = (60, 384, 7168, 2048);
    fs::create_dir(scratch.path("large")).unwrap();
    let mut index = String::new();
    for layer in 0..layers {
        let (file, mut header, mut end) = (format!("{layer}.safetensors"), String::new(), 0);
        let mut add = |name: String, dtype, shape: &[u64], size: u64| {
            let name = format!("model.layers.{layer}.mlp.{name}");
            let offsets = [end, end + shape.iter().product::<u64>() * size];
            let entry =
                format!(r#""dtype":"{dtype}","shape":{shape:?},"data_offsets":{offsets:?}"#);
            write!(header, r#","{name}":{{{entry}}}"#).unwrap();
            write!(index, r#","{name}":"{file}""#).unwrap();
            end = offsets[1];
        };
        add("gate.weight".into(), "BF16", &[experts, hidden], 2);
        add("gate.e_score_correction_bias".into(), "F32", &[experts], 4);
        let projections = [("gate", width, hidden), ("up", width, hidden), ("down", hidden, width)];
        for (expert, (name, n, k)) in (0..experts).flat_map(|e| projections.map(|it| (e, it))) {
            let module = format!("experts.{expert}.{name}_proj");
            add(format!("{module}.weight_packed"), "I32", &[n, k / 8], 4);
            add(format!("{module}.weight_scale"), "BF16", &[n, k / 32], 2);
            add(format!("{module}.weight_shape"), "I64", &[2], 8);
        }
        let header = format!("{{{}}}", &header[1..]);
        let (name, length) = (format!("large/{file}"), header.len() as u64);
        scratch.write(&name, [&length.to_le_bytes(), header.as_bytes()].concat());
        let file = fs::File::options().write(true).open(scratch.path(&name)).unwrap();
        file.set_len(8 + length + end).unwrap();
    }
    let index = format!(r#"{{"weight_map":{{{}}}}}"#, &index[1..]);
    scratch.write("large/model.safetensors.index.json", index);
    let weights = json!({ "num_bits": 4, "group_size": 32, "symmetric": true });
    let config = json!({
        "model_type": "kimi_k2", "hidden_size": hidden, "moe_intermediate_size": width,
        "n_routed_experts": experts, "num_experts_per_tok": 8, "routed_scaling_factor": 2.827,
        "quantization_config": {
            "quant_method": "compressed-tensors", "format": "pack-quantized",
            "config_groups": { "all": { "targets": ["Linear"], "weights": weights } },
        },
    });
    scratch.write("large/config.json", config.to_string());

    let started = Instant::now();
    let said = scratch.succeeds("inspect large");
    println!("inspected in {:.2?}", started.elapsed());
    assert!(said.contains("60 MoE blocks, 531.8") && said.contains("E=384"), "{said}");
}
