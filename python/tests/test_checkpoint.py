"""`load`, `Checkpoint`, `Block` and `Linear`, against the models' own outputs."""

import json
import shutil
import subprocess
import sys
import warnings

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import FIXTURE, FIXTURES, error

import nibble_moe

# Biases; a gated shared expert; a selection bias and ReLU2.
MODELS = ["mxfp4_gpt_oss", "modelopt_w4a16_mixed_qwen35", "modelopt_nvfp4_nemotron_h"]
EXPERT = "model.layers.0.mlp.experts.0.up_proj"


def expected(model, device="cpu"):
    return load_file(FIXTURES / model / "expected.safetensors", device=device)


@pytest.mark.parametrize("model", MODELS)
def test_a_block_matches_its_model(model, device):
    data = expected(model, device)
    block = nibble_moe.load(FIXTURES / model, device=device, max_tokens=16)
    assert isinstance(block, nibble_moe.Block) and block.device.type == device
    x, logits = data["hidden_states"], torch.empty_like(data["router_logits"])
    ids, weights = torch.empty_like(data["topk_ids"]), torch.empty_like(data["topk_weights"])
    assert error(block(x[None])[0], data["output"]) < 0.01
    block(x, routing_out=(ids, weights), logits_out=logits)
    assert error(logits, data["router_logits"]) < 1e-4
    assert torch.equal(ids.sort().values, data["topk_ids"].sort().values)
    assert error(block(x, topk_ids=data["topk_ids"].long()), data["output"]) < 0.01
    assert error(block(x, topk_ids=(ids + 1) % block.experts), data["output"]) > 0.1


@pytest.mark.parametrize("model", MODELS)
def test_a_block_is_built_again_from_its_declaration_and_tensors(model):
    x = expected(model)["hidden_states"]
    weights = nibble_moe.Checkpoint(FIXTURES / model, expert_parallel=(1, 2)).block()
    loaded = weights.build()
    sizes = {"top_k": loaded.top_k, "local_experts": loaded.local_experts}
    assert loaded.local_experts == range(loaded.experts // 2, loaded.experts)
    again = nibble_moe.Block(weights.declaration, weights.tensors(), **sizes)
    assert torch.equal(again(x), loaded(x))


def test_the_widths_of_a_latent_block_follow_from_its_tensors():
    declaration = """
        layer Experts { weights: Bf16 as Bf16, epilogue: Identity, routing: Renormalize }
        pub block Latent { experts: Experts, router: { bias: false }, latent: { weights: Bf16 } }
    """
    tensors = {
        "router.weight": torch.zeros(1, 128),
        "latent_down.weight": torch.eye(64, 128),
        "experts.up.weight": torch.eye(32, 64)[None],
        "experts.down.weight": torch.eye(64, 32)[None],
        "latent_up.weight": torch.eye(128, 64),
    }
    block = nibble_moe.Block(declaration, {k: v.bfloat16() for k, v in tensors.items()}, top_k=1)
    x = torch.arange(128, dtype=torch.bfloat16)
    assert torch.equal(block(x), x * (x < 32))


def test_ranks_of_both_kinds_sum_to_the_block():
    data = expected(MODELS[1])
    parts = [
        nibble_moe.load(FIXTURES / MODELS[1], tensor_parallel=(t, 2), expert_parallel=(e, 2))
        for t in range(2)
        for e in range(2)
    ]
    assert error(sum(part(data["hidden_states"]).float() for part in parts), data["output"]) < 0.01


def test_routed_experts_load_alone():
    data = expected(MODELS[1])
    (prefix,) = nibble_moe.Checkpoint(FIXTURES / MODELS[1]).blocks
    layer = nibble_moe.load(FIXTURES / MODELS[1], block=prefix, routed_experts=True)
    y = layer(data["hidden_states"], logits=data["router_logits"])
    assert error(y, data["routed_output"]) < 0.01


def test_a_linear_matches_the_exporters_dequantized_matrix(device):
    data = expected(FIXTURE.name, device)
    x, name = data["hidden_states"], EXPERT.replace("0.up", f"{data['dequant_expert'].item()}.up")
    linear = nibble_moe.load(FIXTURE, linear=name, device=device, max_tokens=16)
    assert (linear.out_features, linear.in_features) == data["dequant_up"].shape
    assert error(linear(x), x.float() @ data["dequant_up"].T) < 0.01
    weights = nibble_moe.Checkpoint(FIXTURE).linear(name)
    again = nibble_moe.Linear(weights.declaration, weights.tensors(), device=device, max_tokens=16)
    out = x.new_empty(1, len(x), linear.out_features)
    assert torch.equal(again(x[None], out=out)[0], linear(x))


def test_a_declaration_overrides_the_familys():
    data = expected(FIXTURE.name)
    text = nibble_moe.Checkpoint(FIXTURE).routed_experts().declaration
    other = nibble_moe.Checkpoint(FIXTURE, declaration=text.replace("SwiGlu", "GeGluTanh"))
    y = other.routed_experts().build()(data["hidden_states"], logits=data["router_logits"])
    assert 0.02 < error(y, data["routed_output"]) < 0.5


def test_a_block_that_chooses_by_token_id_insists_on_the_ids(tmp_path):
    source, data = FIXTURES / "mxfp4_deepseek_v4", expected("mxfp4_deepseek_v4")
    (prefix,) = nibble_moe.Checkpoint(source).blocks
    tensors = load_file(source / "model.safetensors")
    del tensors[f"{prefix}.gate.bias"]
    tensors[f"{prefix}.gate.tid2eid"] = data["topk_ids"].long()
    save_file(tensors, tmp_path / "model.safetensors")
    config = json.loads((source / "config.json").read_text()) | {"num_hash_layers": 64}
    (tmp_path / "config.json").write_text(json.dumps(config))
    block = nibble_moe.Checkpoint(tmp_path, by_token_id=True).block().build()
    x = data["hidden_states"]
    assert error(block(x, topk_ids=block.token_table[torch.arange(len(x))]), data["output"]) < 0.01
    with pytest.raises(TypeError, match="by token id"):
        block(x)
    layer = nibble_moe.Checkpoint(tmp_path, by_token_id=True).routed_experts().build()
    y = layer(x, logits=data["router_logits"], topk_ids=layer.token_table[torch.arange(len(x))])
    assert error(y, data["routed_output"]) < 0.01
    with pytest.raises(TypeError, match="by token id"):
        layer(x, logits=data["router_logits"])


@pytest.mark.parametrize(
    "names, words", [({"expert": "experts"}, "`expert`"), ({"experts": "moe"}, "no MoE block")]
)
def test_listing_blocks_under_a_wrong_name_is_an_error(names, words):
    with pytest.raises(ValueError, match=words):
        _ = nibble_moe.Checkpoint(FIXTURE, names=names).blocks


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"block": "nowhere"}, ValueError, "no MoE block `nowhere`"),
        ({"block": 3}, TypeError, "`block` must be a tensor prefix"),
        ({"routed_experts": "no"}, TypeError, "`routed_experts` must be a bool"),
        ({"linear": 3}, TypeError, "`linear` must be a module's name"),
        ({"linear": "lm_head", "routed_experts": True}, TypeError, "`linear` cannot be combined"),
        ({"linear": EXPERT, "tensor_parallel": (0, 2)}, ValueError, "not split"),
        ({"tensor_parallel": (2, 2)}, ValueError, "`tensor_parallel` is"),
        ({"expert_parallel": 2}, TypeError, "`expert_parallel` must be"),
    ],
)
def test_a_wrong_request_is_named(options, kind, message):
    with pytest.raises(kind, match=message):
        nibble_moe.load(FIXTURE, **options)


def test_a_checkpoints_errors_name_its_own_arguments():
    checkpoint = nibble_moe.Checkpoint(FIXTURES / "ct_nvfp4a16_mtp_qwen35")
    for method, name in [("block", "prefix"), ("routed_experts", "prefix"), ("linear", "module")]:
        with pytest.raises(TypeError, match=f"`{name}` must be"):
            getattr(checkpoint, method)(3)
    with pytest.raises(ValueError, match="2 MoE blocks; choose one by its prefix"):
        checkpoint.block()


def test_the_loaders_warnings_are_raised_once_at_the_callers_line(tmp_path):
    shutil.copytree(FIXTURE, tmp_path / "zero")
    tensors = load_file(FIXTURE / "model.safetensors")
    tensors[f"{EXPERT}.weight_scale_2"].zero_()
    save_file(tensors, tmp_path / "zero/model.safetensors")
    config = shutil.copytree(FIXTURES / "ct_int4_kimi_k2", tmp_path / "bf16") / "config.json"
    config.write_text(config.read_text().replace("shared_experts.*", "other.*"))
    # A worker thread finds the first.
    for model, message in [("zero", "weight_scale_2` is 0"), ("bf16", "nothing excludes it")]:
        with pytest.warns(RuntimeWarning, match=message) as caught:
            nibble_moe.load(tmp_path / model)
        assert [it.filename for it in caught] == [__file__]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        nibble_moe.load(FIXTURE)


def test_a_folder_without_weights_is_refused(tmp_path):
    shutil.copy(FIXTURE / "config.json", tmp_path)
    with pytest.raises(ValueError, match="safetensors"):
        nibble_moe.load(tmp_path)


def test_a_child_builds_from_a_checkpoint_that_was_opened_before_the_fork():
    program = (
        "import os, signal, sys, nibble_moe\n"
        "checkpoint = nibble_moe.Checkpoint(sys.argv[1])\n"
        "(prefix,) = checkpoint.blocks\n"
        "if os.fork() == 0:\n"
        "    signal.alarm(30)\n"
        "    checkpoint.block(prefix).build()\n"
        "    os._exit(0)\n"
        "assert os.wait()[1] == 0\n"
    )
    subprocess.run([sys.executable, "-c", program, FIXTURE], check=True)
