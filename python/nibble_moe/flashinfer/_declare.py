"""FlashInfer's arguments as a declaration and its tensors."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from .._layers import Layer
from .._options import positive
from ._checks import contiguous, expect, typed
from ._routing import Routing

#: FlashInfer sets no limit, and a call's workspace is only as large as that call needs.
_MAX_TOKENS = 1 << 18
#: The weights of a row in one block of 128 bytes, and those that share a scale.
_BLOCK, _GROUP = 256, 32


class Weights(NamedTuple):
    gemm1_weights: Tensor
    gemm1_weights_scale: Tensor
    gemm2_weights: Tensor
    gemm2_weights_scale: Tensor


class Parameters(NamedTuple):
    gemm1_alpha: Tensor | None
    gemm1_beta: Tensor | None
    gemm1_clamp_limit: Tensor | None


class Settings(NamedTuple):
    """Whatever else decides the kernels."""

    hidden: int
    intermediate: int
    experts: int
    top_k: int
    first_local: int
    local: int
    pdl: bool
    #: Which of the `Parameters` are given.
    given: tuple[bool, ...]
    routing: Routing | None


def build(
    settings: Settings, weights: Weights, parameters: Parameters, bias: Tensor | None
) -> Layer:
    experts = positive("num_experts", settings.experts)
    local = positive("local_num_experts", settings.local)
    positive("intermediate_size", settings.intermediate)
    if not 0 <= settings.first_local <= experts - local:
        raise ValueError(
            f"`local_expert_offset` is {settings.first_local} and `local_num_experts` is {local}, "
            f"but those experts must lie within `num_experts`, {experts}"
        )
    if settings.hidden % _BLOCK or settings.intermediate % _BLOCK:
        raise ValueError(
            f"the width of `hidden_states` is {settings.hidden} and `intermediate_size` is "
            f"{settings.intermediate}, but this layout needs multiples of {_BLOCK}"
        )
    return Layer(
        _declaration(settings),
        tensors_of(settings, weights, parameters, bias),
        top_k=settings.top_k,
        experts=experts,
        local_experts=range(settings.first_local, settings.first_local + local),
        max_tokens=_MAX_TOKENS,
        pdl=settings.pdl,
    )


def _declaration(settings: Settings) -> str:
    has_alpha, has_beta, has_limit = settings.given
    alpha = "PerExpert" if has_alpha else "1.0"
    beta = "PerExpert" if has_beta else "0.0"
    epilogue = "SwiGlu"
    if has_limit:
        epilogue = f"ClampedSwiGlu {{ alpha: {alpha}, beta: {beta}, limit: PerExpert }}"
    elif has_alpha or has_beta:
        epilogue = f"Unclamped {{ alpha: {alpha}, beta: {beta} }}"
    routing = settings.routing
    return f"""
        epilogue Unclamped(gate, up; alpha, beta) {{ gate * sigmoid(alpha * gate) * (up + beta) }}
        {f"routing Method {{ {routing.declaration(settings.experts)} }}" if routing else ""}
        pub layer TrtLlmMxInt4 {{
            weights: MxInt4 as Bf16,
            storage: TrtLlmGen,
            epilogue: {epilogue},
            {"routing: Method," if routing else ""}
        }}
    """


def tensors_of(
    settings: Settings, weights: Weights, parameters: Parameters, bias: Tensor | None
) -> dict[str, Tensor]:
    """Checks the tensors, and names them as the declaration does."""
    device, local = weights.gemm1_weights.device, settings.local
    tensors: dict[str, Tensor] = {}
    for prefix, gemm, rows, columns in (
        ("gate_up", "gemm1", 2 * settings.intermediate, settings.hidden),
        ("down", "gemm2", settings.hidden, settings.intermediate),
    ):
        name = f"{gemm}_weights"
        codes = typed(name, getattr(weights, name), torch.uint8)
        blocked = (local, columns // _BLOCK, rows, _BLOCK // 2)
        expect(name, codes, device, blocked, (local, rows, columns // 2))
        contiguous(name, codes)
        name = f"{gemm}_weights_scale"
        scales = typed(name, getattr(weights, name), torch.bfloat16)
        count = rows * columns // _GROUP
        shapes = (local, rows, columns // _GROUP), (local, count), (local * count,)
        expect(name, scales, device, *shapes)
        contiguous(name, scales)
        tensors |= {f"{prefix}.weight": codes, f"{prefix}.scale": scales.view(local, count)}
    for name, own_name, tensor in zip(parameters._fields, ("alpha", "beta", "limit"), parameters):
        if tensor is not None:
            expect(name, typed(name, tensor, torch.float32), device, (local,))
            tensors[f"epilogue.{own_name}"] = tensor
    if bias is not None:
        tensors["routing.bias"] = bias.float()
    return tensors
