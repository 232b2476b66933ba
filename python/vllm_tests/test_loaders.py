"""Folders from `nibble-moe quantize` through models that cannot run here, with us and without."""

import importlib
import os
import subprocess
import sys
from unittest import mock

import folders
import loading
import pytest
import torch
from safetensors.torch import load_file

import nibble_moe

METHODS = "vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe"
# vLLM finds no kernel without a GPU, so we name one that it has there.
BACKENDS = {
    "w4a4_nvfp4": ("nvfp4", "select_nvfp4_moe_backend", "NvFp4MoeBackend", "MARLIN"),
    "wna16": ("int_wna16", "select_wna16_moe_backend", "WNA16MoEBackend", "MARLIN"),
    "w8a8_fp8": ("fp8", "select_fp8_moe_backend", "Fp8MoeBackend", "TRITON"),
}


def last_runner(model):
    return [it for it in model.modules() if hasattr(it, "routed_experts")][-1]


@pytest.mark.parametrize(
    ("family", "served"),
    [
        ("gemma4", "experts"),
        ("qwen3_5_moe", "experts + top-k + router + shared expert"),
        ("qwen3_vl_moe", "experts + top-k + router"),
    ],
)
def test_a_models_layers_find_their_blocks(family, served, tmp_path, log):
    from vllm.model_executor.layers.attention import Attention

    folder = folders.quantized("MxInt4", family)(tmp_path / "model")
    config = loading.configured(folder, language_model_only=True)
    # Attention has no weights of its own.
    bare = {"__init__": lambda it, *_, **__: torch.nn.Module.__init__(it)}
    idle = {"process_weights_after_loading": lambda *_: None}
    with loading.one_rank(config), mock.patch.multiple(Attention, **bare | idle):
        loading.load(model := loading.made(config), config)
    assert served in log[-1].partition(". It leaves")[0]
    checkpoint = nibble_moe.Checkpoint(folder)
    expected = checkpoint.routed_experts(checkpoint.blocks[-1]).tensors()["down.weight"]
    held = last_runner(model).routed_experts.quant_method.experts.module.state_dict()
    assert torch.equal(held.get("down.weight", held.get("experts.down.weight")), expected)


def filled_without_us(folder):
    from vllm.model_executor.layers.quantization.online import requantization

    config = loading.configured(folder, quantization=None)
    with loading.one_rank(config), requantization.skip_checkpoint_backend_selection():
        loading.fill(model := loading.made(config), config)
    layer = last_runner(model).routed_experts
    assert type(layer.quant_method).__module__.startswith("vllm.")
    return layer


@pytest.mark.parametrize(
    ("weights", "method"),
    [
        ("NvFp4", "w4a4_nvfp4"),
        ("MxFp4", None),
        ("MxInt4", "wna16"),
        ("MxInt4 { element: Uint4 }", "wna16"),
        ("MxInt4 { element: Int8 }", "wna16"),
        ("Fp8", "w8a8_fp8"),
        ("Fp8Block { scale: F32 per Row }", "w8a8_fp8"),
        ("Fp8Block", "w8a8_fp8"),
    ],
)
def test_vllm_alone_loads_a_standard_format(weights, method, tmp_path, monkeypatch):
    if method is not None:
        oracle, select, kinds, kind = BACKENDS[method]
        oracle = importlib.import_module(f"vllm.model_executor.layers.fused_moe.oracle.{oracle}")
        chosen = getattr(oracle, kinds)[kind], None
        target = f"{METHODS}.compressed_tensors_moe_{method}.{select}"
        monkeypatch.setattr(target, lambda *_, **__: chosen)
    folder = folders.quantized(weights)(tmp_path / "model")
    layer, compared = filled_without_us(folder), 0
    for file in folder.glob("*.safetensors"):
        for name, tensor in load_file(file).items():
            if not name.startswith(f"{layer.layer_name}.") or name.endswith("weight_shape"):
                continue
            expert, projection, part = name.split(".")[-3:]
            is_down = projection == "down_proj"
            held = layer.get_parameter(f"{'w2' if is_down else 'w13'}_{part}")[int(expert)]
            held = held if is_down else held.chunk(2)[projection == "up_proj"]
            assert torch.equal(held.double().flatten(), tensor.double().flatten()), name
            compared += 1
    assert compared


@pytest.mark.parametrize("weights", ["MxFp4", "Bf16"])
def test_vllm_alone_loads_gpt_oss(weights, tmp_path):
    folder = folders.quantized(weights, "gpt_oss")(tmp_path / "model")
    layer = filled_without_us(folder)
    checkpoint = nibble_moe.Checkpoint(folder)
    ours = checkpoint.routed_experts(checkpoint.blocks[-1]).tensors()
    for name, held in layer.named_parameters():
        matrix, _, part = name.partition("_")
        own = ours.pop(f"{'down' if matrix == 'w2' else 'gate_up'}.{part.removeprefix('weight_')}")
        assert torch.equal(held[tuple(map(slice, own.shape))], own.view(held.dtype)), name
    assert not ours


def test_vllm_alone_refuses_gpt_oss_in_any_other_format(tmp_path):
    folder = folders.quantized("MxInt4", "gpt_oss")(tmp_path / "model")
    script = (
        "import sys, vllm.config; vllm.config.ModelConfig(sys.argv[1], skip_tokenizer_init=True)"
    )
    without_us = os.environ | {"VLLM_PLUGINS": ""}
    done = subprocess.run(
        [sys.executable, "-c", script, folder], env=without_us, capture_output=True, text=True
    )
    assert done.returncode and "Unknown quantization method: nibble_moe" in done.stderr
