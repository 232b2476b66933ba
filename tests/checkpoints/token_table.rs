//! A block that chooses experts by token id.

use std::{fs, path::Path};

use nibble_moe::{Arch, Bundler, Checkpoint, Device, Layer, Route, Tensor, Verifier};
use safetensors::{Dtype, SafeTensors, tensor::TensorView};

use crate::{
    Outcome, build,
    fixture::{Fixture, floats},
};

const FOLDER: &str = "mxfp4_deepseek_v4";

/// The fixture's own choices become the table, in place of the bias that led to them.
fn with_table(fixture: &Fixture, top_k: usize, folder: &Path) -> Outcome {
    let source = fixture.checkpoint.folder();
    let file = fs::read(source.join("model.safetensors"))?;
    let mut tensors = SafeTensors::deserialize(&file)?.tensors();
    tensors.retain(|(name, _)| *name != format!("{}.gate.bias", fixture.prefix));
    let ids: Vec<i32> = fixture.values("topk_ids")?;
    let shape = vec![ids.len() / top_k, top_k];
    let table = TensorView::new(Dtype::I32, shape, bytemuck::cast_slice(&ids))?;
    tensors.push((format!("{}.gate.tid2eid", fixture.prefix), table));
    safetensors::serialize_to_file(tensors, None, &folder.join("model.safetensors"))?;
    let config = fs::read_to_string(source.join("config.json"))?;
    let config = config.replace("\"num_hash_layers\": 1,", "\"num_hash_layers\": 64,");
    Ok(fs::write(folder.join("config.json"), config)?)
}

pub fn needs_its_ids() -> Outcome {
    let (fixture, cpu) = (Fixture::open(FOLDER, "expected", 1)?, Device::cpu());
    let folder = tempfile::tempdir()?;
    with_table(
        &fixture,
        fixture.checkpoint.block(&fixture.prefix)?.shape().top_k(),
        folder.path(),
    )?;
    let checkpoint = Checkpoint::open(folder.path())?.by_token_id();
    let refused = |result: nibble_moe::Result<Tensor>| {
        assert!(result.is_err_and(|error| error.to_string().contains("by token id")));
    };

    let weights = checkpoint.block(&fixture.prefix)?;
    let (x, ids) = (fixture.input(&weights)?, weights.token_table().ok_or("no table")?);
    let block = build(&weights, x.shape()[0], &cpu)?;
    fixture.within("output", &floats(&block.call(&x).ids(ids).run()?)?, 0.01)?;
    refused(block.call(&x).run());
    assert!(Verifier::new(weights.spec(), weights.shape()).max_tokens(2).run(&cpu)?.passed());

    let weights = checkpoint.routed_experts(&fixture.prefix)?;
    let layer = Layer::builder(weights.spec(), weights.shape()).tensors(weights.tensors());
    let (layer, logits) = (layer.build(&cpu)?, fixture.values::<f32>("router_logits")?);
    let logits = Tensor::from_slice(&[x.shape()[0], weights.shape().experts()], &logits)?;
    let output = layer.call(&x, Route::ids_and_logits(ids, &logits)).run()?;
    fixture.within("routed_output", &floats(&output)?, 0.01)?;
    refused(layer.call(&x, Route::logits(&logits)).run());
    Bundler::new()
        .item(weights.spec(), weights.shape())
        .arch(Arch::Sm80)
        .max_tokens(1)
        .compile()?;
    Ok(())
}
