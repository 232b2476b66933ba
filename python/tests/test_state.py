"""Saving, copying and moving modules, which goes by their declared tensors."""

import copy
import pickle
import shutil

import pytest
import torch
from conftest import needs_gpu
from support import FIXTURE, FIXTURES, build, error, example, weights

import nibble_moe


def other_weights(device="cpu", experts=range(8)):
    return {name: it.roll(1, 0)[list(experts)] for name, it in bytewise(weights(device)).items()}


def bytewise(tensors):
    return {
        name: it.view(torch.uint8) if it.element_size() == 1 else it for name, it in tensors.items()
    }


def same(first, second):
    first, second = bytewise(first), bytewise(second)
    return first.keys() == second.keys() and all(
        torch.equal(it.cpu(), second[name].cpu()) for name, it in first.items()
    )


def result(layer):
    x, route, _, _ = example(str(layer.device))
    return layer(x, **route).cpu()


def test_a_state_dict_has_the_declared_tensors_and_follows_replacements(device):
    given = weights(device)
    layer = build(given, keep_tensors=True)
    model = torch.nn.ModuleDict({"moe": layer})
    given["down.weight"].zero_()
    assert same(model.state_dict(), {f"moe.{name}": it for name, it in weights().items()})
    layer.replace_weights(other_weights(device))
    assert same(layer.state_dict(), other_weights())
    layer.replace_experts(range(2, 5), weights(device, range(2, 5)))
    mixed = other_weights()
    for name, tensor in bytewise(weights()).items():
        mixed[name][2:5] = tensor[2:5]
    assert same(layer.state_dict(), mixed)
    assert torch.equal(result(layer), result(build(mixed, device=device)))


def test_a_state_dict_loads_whole_or_not_at_all(device):
    source, layer = build(weights()), build(other_weights(device))
    model, before = torch.nn.ModuleDict({"moe": layer}), result(layer)
    state = source.state_dict(prefix="moe.")
    lacking = {name: it for name, it in state.items() if name != "moe.up.scale"}
    with pytest.raises(RuntimeError, match=r"`up\.scale` is missing"):
        model.load_state_dict(lacking, strict=False)
    found = model.load_state_dict({"moe.extra": before}, strict=False)
    assert found.missing_keys == list(state) and found.unexpected_keys == ["moe.extra"]
    assert torch.equal(result(layer), before)
    model.load_state_dict(state)
    assert error(result(layer), example()[3]) < 0.01


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
def test_a_copy_computes_the_same_and_has_weights_of_its_own(duplicate, device):
    sizes = {"experts": 8, "local_experts": range(2, 6), "activations": "mxfp8"}
    layer = build(weights(device, range(2, 6)), keep_tensors=True, max_tokens=40, **sizes).eval()
    expected, twin = result(layer), duplicate(layer)
    assert (twin.max_tokens, twin.training, twin.device) == (40, False, layer.device)
    assert torch.equal(result(twin), expected)
    twin.replace_experts(range(2, 6), other_weights(device, range(2, 6)))
    assert not torch.equal(result(twin), expected) and torch.equal(result(layer), expected)
    assert same(layer.state_dict(), weights(experts=range(2, 6)))


@pytest.mark.parametrize(
    "name", ["mxfp4_gpt_oss", "modelopt_nvfp4_nemotron_h", "gptq_int4_qwen3", "bf16_fused_qwen35"]
)
def test_a_checkpoints_block_is_pickled_with_no_option(name, device):
    checkpoint = nibble_moe.Checkpoint(FIXTURES / name)
    block = checkpoint.block(checkpoint.blocks[-1]).build(device=device, max_tokens=4)
    x = torch.randn(4, block.in_features, dtype=block.dtype, device=device)
    assert torch.equal(pickle.loads(pickle.dumps(block))(x), block(x))


def test_a_pickle_of_a_later_version_is_refused():
    state = build(weights()).__getstate__() | {"version": 2}
    with pytest.raises(ValueError, match="pickled as version 2"):
        nibble_moe.Layer.__new__(nibble_moe.Layer).__setstate__(state)


def test_a_pickle_of_version_1_opens():
    linear = nibble_moe.Linear.__new__(nibble_moe.Linear)
    state = {
        "version": 1,
        "kind": "linear",
        "declaration": "version 1;\npub linear Head { weights: Bf16 as Bf16 }",
        "tensors": {"weight": 2 * torch.eye(16, dtype=torch.bfloat16)},
        "sizes": None,
        "options": {"max_tokens": 4, "device": torch.device("cpu")},
        "attributes": vars(torch.nn.Module()),
    }
    linear.__setstate__(state)
    x = torch.arange(16, dtype=torch.bfloat16)
    assert torch.equal(linear(x), 2 * x)


@needs_gpu
def test_a_model_moves_to_the_gpu_and_back():
    model = torch.nn.ModuleDict({"moe": build(weights())})
    expected = result(model.moe)
    assert model.cuda().moe.device.type == "cuda"
    assert error(result(model.moe), expected.float()) < 0.01
    assert torch.equal(result(model.cpu().moe), expected)


@needs_gpu
def test_a_module_that_kept_nothing_says_how_to():
    layer = nibble_moe.load(FIXTURE, routed_experts=True, device="cuda", max_tokens=16)
    assert same(layer.state_dict(), weights())
    layer.replace_weights(other_weights())
    for module in (layer, build(weights("cuda"))):
        for attempt in (type(module).state_dict, copy.deepcopy, pickle.dumps, type(module).cpu):
            with pytest.raises(RuntimeError, match="keep_tensors=True"):
                attempt(module)


@needs_gpu
def test_a_module_is_never_saved_from_files_that_have_changed(tmp_path):
    folder = shutil.copytree(FIXTURE, tmp_path / "model")
    layer = nibble_moe.load(folder, routed_experts=True, device="cuda", max_tokens=16)
    (folder / "model.safetensors").write_bytes(b"")
    with pytest.raises(ValueError, match="has changed since it was opened"):
        layer.state_dict()
