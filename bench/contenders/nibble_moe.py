"""nibble-moe through its public Python API, with default settings.

FP8 weights also get `default-a8`, with the 8-bit activations that their checkpoints are made for.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

import linear
from block import Block
from layer import OAI_ALPHA, OAI_LIMIT, Forward, Layer, Weight, or_failing
from workload import FP8_BLOCK, Rounding, Workload

# The referee puts this folder on the path, where this file would pass for the package.
_HERE = Path(__file__).resolve().parent
sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != _HERE]

import nibble_moe  # noqa: E402

GEMM_KERNELS = r"^nibble_(gate_up|down)"

_FORMATS = {
    "mxfp4": "MxFp4",
    "nvfp4": "NvFp4",
    "int4": "MxInt4 { element: Int4Offset8 }",
    "fp8": "Fp8Block",
    "bf16": "Bf16",
}
_EPILOGUES = {
    "swiglu": "SwiGlu",
    "swiglu_oai": f"ClampedSwiGlu {{ alpha: {OAI_ALPHA}, beta: 1.0, limit: {OAI_LIMIT} }}",
    "relu2": "Relu2",
}


def _tensors(prefix: str, weight: Weight) -> dict[str, Tensor]:
    parts = {
        "weight": weight.codes,
        "scale": None if weight.format == "bf16" else weight.scales,
        "global_scale": weight.global_scale,
        "bias": weight.bias,
    }
    return {f"{prefix}.{part}": tensor for part, tensor in parts.items() if tensor is not None}


def rounding(variant: str) -> Rounding:
    return "mxfp8"


def _declared(work: Workload, more: str = "") -> str:
    return f"""
        pub layer Contender {{
            weights: {_FORMATS[work.format]} as Bf16,
            {"gate_up: GateFirst," if work.gated else ""}
            {"bias: true," if work.bias else ""}
            {"activations: MxFp8," if work.w4a8 else ""}
            epilogue: {_EPILOGUES[work.activation]},
            {more}
        }}
    """


def _experts(layer: Layer) -> dict[str, Tensor]:
    first = "gate_up" if layer.workload.gated else "up"
    return _tensors(first, layer.w1) | _tensors("down", layer.w2)


def _forward(layer: Layer, tokens: Sequence[int], like: str | None, more: str = "") -> Forward:
    work = layer.workload
    experts = nibble_moe.Layer(
        _declared(work, more),
        _experts(layer),
        top_k=work.top_k,
        max_tokens=max(tokens),
        experts=work.experts,
        local_experts=work.local,
        like=like,
    )

    def forward(x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        return experts(x, topk_ids=topk_ids, topk_weights=topk_weights)

    return forward


def prepare(layer: Layer, tokens: Sequence[int], like: str | None = None) -> Mapping[str, Forward]:
    variants = {"default": _forward(layer, tokens, like)}
    if layer.workload.format == "fp8":
        name, field = "default-a8", f"activations: Fp8 {{ per: {FP8_BLOCK} }},"
        variants.update(or_failing(name, lambda: {name: _forward(layer, tokens, like, field)}))
    return variants


def prepare_linear(matrix: linear.Matrix, tokens: Sequence[int]) -> Mapping[str, linear.Forward]:
    work = matrix.workload
    if matrix.codes is None or matrix.scales is None:
        weights, tensors = "Bf16", {"weight": matrix.values.bfloat16()}
    else:
        weights = f"MxInt4 {{ element: Int4Offset8, scale: Bf16 per {work.group} }}"
        tensors = {"weight": matrix.codes, "scale": matrix.scales}
    declaration = f"pub linear Contender {{ weights: {weights} as Bf16 }}"
    copies = [
        nibble_moe.Linear(declaration, tensors, max_tokens=max(tokens)) for _ in range(work.copies)
    ]
    return {"default": lambda x, copy: copies[copy](x)}


def _with_routing(block: Block) -> tuple[str, dict[str, Tensor]]:
    work, tensors = block.workload, _experts(block.experts)
    routing = "Renormalize"
    if work.score == "sigmoid":
        routing = "DeepSeekV3"
        tensors["routing.bias"] = torch.zeros(work.experts)
    return _declared(work, f"routing: {routing} {{ scale: {work.routed_scale} }}"), tensors


def routed_experts(block: Block, tokens: Sequence[int]) -> nibble_moe.Layer:
    """A block's experts alone, which route from logits. The `cublas` peer does the rest."""
    top_k = block.workload.top_k
    return nibble_moe.Layer(*_with_routing(block), top_k=top_k, max_tokens=max(tokens))


def prepare_block(block: Block, tokens: Sequence[int]) -> Mapping[str, linear.Forward]:
    work, (declaration, experts) = block.workload, _with_routing(block)
    declaration += """
        pub block Whole {
            experts: Contender,
            shared: { weights: Bf16, epilogue: SwiGlu, gate_up: GateFirst },
        }
    """
    tensors = {f"experts.{name}": tensor for name, tensor in experts.items()} | {
        "router.weight": block.router,
        "shared.gate_up.weight": block.shared_w1,
        "shared.down.weight": block.shared_w2,
    }
    copies = [
        nibble_moe.Block(declaration, tensors, top_k=work.top_k, max_tokens=max(tokens))
        for _ in range(work.copies)
    ]
    return {"default": lambda x, copy: copies[copy](x)}
