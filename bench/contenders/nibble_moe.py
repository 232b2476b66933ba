"""nibble-moe through its public Python API, with default settings."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from torch import Tensor

from layer import OAI_ALPHA, OAI_LIMIT, Forward, Layer, Weight
from workload import Rounding

# The referee puts this folder on the path, where this file would pass for the package.
_HERE = Path(__file__).resolve().parent
sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != _HERE]

import nibble_moe  # noqa: E402

GEMM_KERNELS = r"^nibble_(gate_up|down)"

_FORMATS = {"mxfp4": "MxFp4", "nvfp4": "NvFp4", "int4": "MxInt4 { element: Int4Offset8 }"}
_EPILOGUES = {
    "swiglu": "SwiGlu",
    "swiglu_oai": f"ClampedSwiGlu {{ alpha: {OAI_ALPHA}, beta: 1.0, limit: {OAI_LIMIT} }}",
    "relu2": "Relu2",
}


def _tensors(prefix: str, weight: Weight) -> dict[str, Tensor]:
    parts = {
        "weight": weight.codes,
        "scale": weight.scales,
        "global_scale": weight.global_scale,
        "bias": weight.bias,
    }
    return {f"{prefix}.{part}": tensor for part, tensor in parts.items() if tensor is not None}


def rounding(variant: str) -> Rounding:
    return "mxfp8"


def prepare(layer: Layer, tokens: Sequence[int], like: str | None = None) -> Mapping[str, Forward]:
    work = layer.workload
    declaration = f"""
        pub layer Contender {{
            weights: {_FORMATS[work.format]} as Bf16,
            {"gate_up: GateFirst," if work.gated else ""}
            {"bias: true," if work.bias else ""}
            {"activations: MxFp8," if work.w4a8 else ""}
            epilogue: {_EPILOGUES[work.activation]},
        }}
    """
    tensors = _tensors("gate_up" if work.gated else "up", layer.w1) | _tensors("down", layer.w2)
    experts = nibble_moe.Layer(
        declaration,
        tensors,
        top_k=work.top_k,
        max_tokens=max(tokens),
        experts=work.experts,
        local_experts=work.local,
        like=like,
    )

    def forward(x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        return experts(x, topk_ids=topk_ids, topk_weights=topk_weights)

    return {"default": forward}
