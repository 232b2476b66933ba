//! What a host with a model and a loader of its own asks of the reader.

use std::fs;

use nibble_moe_checkpoint::{Checkpoint, Host, Loaded, Options, Rank, Scope, Stored, TensorFile};
use nibble_moe_spec::Precision;

use crate::model::*;

fn contents(loaded: Loaded) -> Vec<(String, Vec<u8>)> {
    let tensors = loaded.tensors.into_iter();
    tensors.map(|it| (it.name, (0..it.pieces).flat_map(|at| (it.read)(at)).collect())).collect()
}

/// Copies that outlive the file.
fn stored<'a>(model: &Model, names: impl IntoIterator<Item = &'a String>) -> Vec<Stored> {
    let file = TensorFile::open(&model.path("model.safetensors")).unwrap();
    let tensors = names.into_iter().map(|name| file.tensor(name).unwrap());
    tensors.map(|it| Stored { data: it.data.to_vec().into(), ..it }).collect()
}

#[test]
fn a_ranks_sources_are_all_that_it_needs_and_no_more() {
    for fixture in [KIMI, GPT_OSS, GPTQ, FUSED, NEMOTRON] {
        let model =
            Model::copy(fixture).options(|it| it.shard.expert = Rank { index: 1, count: 2 });
        let checkpoint = model.open().unwrap();
        let prefix = &checkpoint.blocks(&model.1).unwrap()[0];
        let names = checkpoint.sources(prefix, Scope::Block, &model.1).unwrap();
        assert!(!names.iter().any(|name| name.contains(".experts.0.")), "{fixture}");
        let (expected, given) = (contents(model.first_block().unwrap()), stored(&model, &names));
        fs::write(model.path("model.safetensors"), "").unwrap();

        let load = |given: &[Stored]| {
            checkpoint.holding(given.iter().cloned()).load(prefix, Scope::Block, &model.1)
        };
        assert!(contents(load(&given).unwrap()) == expected, "{fixture}");
        let message = load(&given[1..]).unwrap_err().to_string();
        assert!(message.contains(&given[0].name), "{message}");
    }
}

#[test]
fn a_linear_is_read_from_given_tensors_with_no_files() {
    let (model, options) = (Model::copy(GPTQ), Options::default());
    let (checkpoint, name) = (model.open().unwrap(), "model.layers.0.mlp.experts.0.up_proj");
    let expected = contents(checkpoint.load(name, Scope::Linear, &options).unwrap());
    let given = stored(&model, &checkpoint.sources(name, Scope::Linear, &options).unwrap());
    let model = model.without("model.safetensors");
    let checkpoint = Checkpoint::of_tensors(&model.path(""), given).unwrap();
    assert!(contents(checkpoint.load(name, Scope::Linear, &options).unwrap()) == expected);
}

#[test]
fn what_a_host_has_decided_beats_the_family() {
    let host = Host {
        precision: Some(Precision::F16),
        top_k: Some(1),
        epilogue: Some("GeGlu".into()),
        routing: None,
        keeps_shared: true,
    };
    let model = Model::copy(KIMI).options(|it| it.host = host);
    let description = model.first_block().unwrap().description;
    let text = description.declaration.unwrap();
    assert!(text.contains("as F16") && text.contains("epilogue: GeGlu"), "{text}");
    assert!(!text.contains("shared") && description.shared_modules.len() == 3, "{text}");
    assert_eq!(description.shape.top_k(), 1);
}

#[test]
fn a_host_that_routes_needs_no_family_and_answers_for_the_settings() {
    for model in [Model::copy(QWEN).set("model_type", "new"), Model::copy(QWEN).set("n_group", 4)] {
        let (checkpoint, mut options) = (model.open().unwrap(), Options::default());
        let read = |it: &Options| checkpoint.describe("model.layers.0.mlp", Scope::Experts, it);
        assert!(read(&options).is_err());
        (options.host.epilogue, options.host.routing) = (Some("SwiGlu".into()), Some(None));
        assert!(!read(&options).unwrap().declaration.unwrap().contains("routing"));
    }
}
