"""A random model with quantized experts, and transformers' own FP32 model of the same weights."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

#: Qwen3-30B-A3B's, but for the number of experts, whose key differs between the models.
_SIZES = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts_per_tok": 8}
_SIZES |= {"num_attention_heads": 32, "num_key_value_heads": 4, "vocab_size": 151936}
_TINY_SIZES = {"hidden_size": 256, "moe_intermediate_size": 128, "num_experts_per_tok": 8}
_TINY_SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 512}
_EXPERTS, _TINY_EXPERTS = 128, 16
#: Each with the key for its number of experts.
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "qwen3": ("num_experts", {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"]}),
    "shared": (
        "n_routed_experts",
        {"model_type": "glm4_moe", "architectures": ["Glm4MoeForCausalLM"]}
        | {"n_shared_experts": 1, "first_k_dense_replace": 0, "routed_scaling_factor": 2.5},
    ),
}

_E2M1 = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]
_FP4 = _E2M1 + [-it for it in _E2M1]
_FP8_BLOCK = 128
_NVFP4_TYPICAL_SCALE = 128


@dataclass(frozen=True)
class _Nibbles:
    """One of compressed-tensors' 4-bit formats."""

    name: str
    values: list[float]
    scheme: dict[str, Any]


_NIBBLES = {
    "int4": _Nibbles(
        "pack-quantized",
        [it - 8.0 for it in range(16)],
        {"type": "int", "strategy": "group", "group_size": 32},
    ),
    "nvfp4": _Nibbles(
        "nvfp4-pack-quantized",
        _FP4,
        {"type": "float", "strategy": "tensor_group", "group_size": 16},
    ),
    "mxfp4": _Nibbles(
        "mxfp4-pack-quantized", _FP4, {"type": "float", "strategy": "group", "group_size": 32}
    ),
}
FORMATS = [*_NIBBLES, "fp8"]


def _draw(format: str, experts: int, rows: int, columns: int) -> dict[str, Tensor]:
    """One matrix of every expert, by suffix. It keeps the size of its input."""
    if format == "fp8":
        scales = torch.rand(experts, rows // _FP8_BLOCK, columns // _FP8_BLOCK) + 0.5
        weights = (64 * torch.randn(experts, rows, columns)).to(torch.float8_e4m3fn)
        return {"weight": weights, "weight_scale_inv": scales / 64 / columns**0.5}
    nibbles = _NIBBLES[format]
    # INT4's lowest code has no opposite, and would give the weights a mean.
    least = int(format == "int4")
    pairs = torch.randint(least, 16, (experts, rows, columns // 2, 2), dtype=torch.uint8)
    codes = pairs[..., 0] + 16 * pairs[..., 1]
    typical = 1 / torch.tensor(nibbles.values[least:]).square().mean().sqrt() / columns**0.5
    scales = (torch.rand(experts, rows, columns // nibbles.scheme["group_size"]) + 0.5) * typical
    if format == "int4":
        size = torch.tensor([[rows, columns]] * experts)
        packed = codes.view(torch.int32)
        return {"weight_packed": packed, "weight_scale": scales.bfloat16(), "weight_shape": size}
    if format == "mxfp4":
        return {"weight_packed": codes, "weight_scale": (scales.log2().round() + 127).byte()}
    divisor = (_NVFP4_TYPICAL_SCALE / typical).expand(experts, 1)
    blocks = (scales * divisor[0]).to(torch.float8_e4m3fn)
    return {"weight_packed": codes, "weight_scale": blocks, "weight_global_scale": divisor}


def _expand(format: str, stored: dict[str, Tensor]) -> Tensor:
    """One expert's matrix in FP32."""
    if format == "fp8":
        blocks = torch.ones(_FP8_BLOCK, _FP8_BLOCK)
        return stored["weight"].float() * torch.kron(stored["weight_scale_inv"], blocks)
    codes, scales = stored["weight_packed"].view(torch.uint8).long(), stored["weight_scale"].float()
    values = torch.tensor(_NIBBLES[format].values)[torch.stack([codes % 16, codes // 16], 2)]
    scales = (scales - 127).exp2() if format == "mxfp4" else scales
    weights = (values.view(*scales.shape, -1) * scales[..., None]).flatten(1)
    return weights / stored.get("weight_global_scale", 1.0)


def _settings(format: str, dense: list[str]) -> dict[str, Any]:
    if format == "fp8":
        block = {"weight_block_size": [_FP8_BLOCK] * 2, "activation_scheme": "dynamic"}
        return {"quant_method": "fp8", "ignored_layers": dense, **block}
    name, weights = _NIBBLES[format].name, _NIBBLES[format].scheme
    group = {"targets": ["Linear"], "weights": weights | {"num_bits": 4, "symmetric": True}}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": name,
        "config_groups": {"experts": group | {"format": name}},
        "ignore": dense,
    }


@dataclass(frozen=True)
class RandomModel:
    """`name` is one of `MODELS`. A tiny one tries the benchmark out."""

    name: str
    format: str
    layers: int
    is_tiny: bool
    device: str

    def settings(self) -> dict[str, Any]:
        """Of config.json, but for the format."""
        experts, own = MODELS[self.name]
        return (
            own
            | (_TINY_SIZES if self.is_tiny else _SIZES)
            | {experts: _TINY_EXPERTS if self.is_tiny else _EXPERTS, "head_dim": 128}
            | {"num_hidden_layers": self.layers, "norm_topk_prob": True, "dtype": "bfloat16"}
            | {"max_position_embeddings": 32768, "rope_theta": 1e6, "tie_word_embeddings": False}
        )

    def _architecture(self, device: str) -> Any:
        with torch.device(device):
            config = AutoConfig.for_model(**self.settings())
            return AutoModelForCausalLM.from_config(
                config, dtype=torch.float32, experts_implementation="eager"
            )

    def write(self, folder: Path, seed: int) -> None:
        folder.mkdir()
        torch.manual_seed(seed)
        shapes = {name: it.shape for name, it in self._architecture("meta").state_dict().items()}
        by_file: dict[str, list[str]] = {}
        for name in shapes:
            part = name.split(".")[2] if name.startswith("model.layers.") else "ends"
            by_file.setdefault(f"model-{part}.safetensors", []).append(name)
        index: dict[str, str] = {}
        for file, names in by_file.items():
            with torch.device(self.device):
                tensors = dict(it for name in names for it in self._tensors(name, shapes[name]))
            save_file(tensors, folder / file, {"format": "pt"})
            index |= dict.fromkeys(tensors, file)
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
        dense = [it.removesuffix(".weight") for it in shapes if len(shapes[it]) == 2]
        config = self.settings() | {"quantization_config": _settings(self.format, dense)}
        (folder / "config.json").write_text(json.dumps(config))

    def _tensors(self, name: str, shape: torch.Size) -> Iterator[tuple[str, Tensor]]:
        if len(shape) == 3:
            module, matrices = name.rpartition(".")[0], _matrices(name)
            for matrix in matrices:
                drawn = _draw(self.format, shape[0], shape[1] // len(matrices), shape[2])
                for suffix, stacked in drawn.items():
                    for expert, tensor in enumerate(stacked.cpu()):
                        yield f"{module}.{expert}.{matrix}.{suffix}", tensor.clone()
        elif len(shape) == 2:
            # The router and the head are decided, and attention leaves most to the experts.
            gains = {"embed_tokens": shape[1] ** 0.5, "gate": 2.0, "lm_head": 2.0, "o_proj": 0.5}
            deviation = gains.get(name.split(".")[-2], 1.0) / shape[1] ** 0.5
            yield name, (deviation * torch.randn(shape)).bfloat16().cpu()
        else:
            yield name, torch.full(shape, float(name.endswith("weight"))).bfloat16().cpu()

    @torch.no_grad()
    def reference(self, folder: Path) -> Any:
        """It takes four bytes for each weight."""
        model = self._architecture(self.device).eval()
        stored: dict[str, dict[str, Tensor]] = {}
        for file in folder.glob("*.safetensors"):
            for name, tensor in load_file(file, self.device).items():
                module, _, suffix = name.rpartition(".")
                stored.setdefault(module, {})[suffix] = tensor
        with torch.device(self.device):
            for name, parameter in model.named_parameters():
                module, _, suffix = name.rpartition(".")
                if parameter.ndim < 3:
                    parameter.copy_(stored[module][suffix])
                    continue
                for expert, own in enumerate(parameter):
                    parts = (stored[f"{module}.{expert}.{it}"] for it in _matrices(name))
                    own.copy_(torch.cat([_expand(self.format, it) for it in parts]))
        return model


def _matrices(name: str) -> list[str]:
    """What a checkpoint calls the parts of transformers' fused parameter."""
    return ["gate_proj", "up_proj"] if name.endswith("gate_up_proj") else ["down_proj"]
