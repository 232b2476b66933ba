"""A real exporter's experts, with the model's own output for them."""

from pathlib import Path

import torch
from safetensors.torch import load_file

import nibble_moe

FIXTURES = Path(__file__).parents[2] / "tests/fixtures"
FIXTURE = FIXTURES / "modelopt_nvfp4_qwen3"
DECLARATION = "pub layer Qwen { weights: NvFp4 as Bf16, epilogue: SwiGlu, routing: Renormalize }"
EXPERTS, TOP_K = 8, 2


def weights(device="cpu", experts=range(EXPERTS)):
    stored = load_file(FIXTURE / "model.safetensors")
    parts = {"weight": "weight", "scale": "weight_scale", "global_scale": "weight_scale_2"}
    return {
        f"{matrix}.{part}": torch.stack(
            [stored[f"model.layers.0.mlp.experts.{e}.{matrix}_proj.{suffix}"] for e in experts]
        ).to(device)
        for matrix in ("gate", "up", "down")
        for part, suffix in parts.items()
    }


def build(tensors, declaration=DECLARATION, **options):
    return nibble_moe.Layer(declaration, tensors, **{"top_k": TOP_K, "max_tokens": 16} | options)


def example(device="cpu"):
    """The input, its routing as keywords, its logits and the expected output."""
    data = load_file(FIXTURE / "expected.safetensors", device=device)
    route = {name: data[name] for name in ("topk_ids", "topk_weights")}
    return data["hidden_states"], route, data["router_logits"], data["routed_output"]


def error(actual, expected):
    return ((actual.float() - expected).norm() / expected.norm()).item()
