"""Dense matrices that vLLM has loaded, cut for its rank and fused, on our kernels."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from .. import Linear, _native
from .._batches import in_batches
from .._warnings import reporting
from ._facts import NotServed
from ._sources import Recipe, refusals

#: With more, cuBLAS is the faster on 16-bit weights.
FEW_TOKENS = 64
#: What we gain on a 16-bit matrix is latency, which a larger one has too little of for its copy.
LARGEST_COPY_BYTES = 64 << 20
#: Of the GPU's memory, for all such copies.
COPIES_SHARE = 1 / 32

_PRECISIONS = {torch.bfloat16: "Bf16", torch.float16: "F16"}
# Activations stay 16-bit, and vLLM adds the bias and knows the size.
_UNUSED = "bias", "input_scale", "input_global_scale", "weight_shape"
_WHOLE = (0, 1)
_BY_KEY: weakref.WeakValueDictionary[int, Dense] = weakref.WeakValueDictionary()


class _Plain:
    def __init__(self, weight: Tensor) -> None:
        precision = _PRECISIONS[weight.dtype]
        self.declaration = f"pub linear Dense {{ weights: {precision} as {precision} }}"
        self._weight = weight.detach()

    def tensors(self) -> dict[str, Tensor]:
        return {"weight": self._weight}

    def build(self, options: dict[str, object]) -> _native.Module:
        return _native.Module("linear", self.declaration, None, self.tensors(), None, options)


def plain(weight: Tensor) -> Recipe:
    """A 16-bit matrix."""
    return _Plain(weight)


def quantized(
    folder: Path,
    name: str,
    parameters: Mapping[str, Tensor],
    rows: list[int],
    columns: int,
    dtype: torch.dtype,
) -> tuple[Recipe, _native.Description]:
    """Reads vLLM's parameters as the checkpoint's module `name`. `rows` has each fused part's."""
    given = _native.StoredTensors()
    for suffix, tensor in parameters.items():
        if suffix in _UNUSED:
            continue
        if tensor.shape == (len(rows),):
            if (tensor != tensor[0]).any():
                raise NotServed(f"the parts that vLLM fuses differ in their `{suffix}`")
            tensor = tensor[0]
        given.add(f"{name}.{suffix}", tensor.data)
    if "weight_shape" in parameters:
        given.add(f"{name}.weight_shape", torch.tensor([sum(rows), columns]))
    decided = dict.fromkeys(("top_k", "epilogue", "routing")) | {
        "precision": str(dtype),
        "routes": False,
        "keeps_shared": False,
    }
    with refusals():
        checkpoint = _native.Checkpoint.of_tensors(folder, given).for_host(_WHOLE, _WHOLE, decided)
        found = checkpoint.describe("linear", name)
        if found.sizes != [columns, sum(rows)]:
            raise NotServed("vLLM pads their matrices")
        return checkpoint.weights("linear", name), found


class Dense:
    """One linear, which `read` gives anew after each reload.

    Attributes:
        key: Its address names this linear. A compiled graph takes it as an input, and so serves
            every layer, and any later process.
    """

    def __init__(self, read: Callable[[], Recipe], options: dict[str, object]) -> None:
        first = read()
        with reporting():
            self.module = Linear._around(first.build(options))
        self._read, self._declaration = read, first.declaration
        self.out_features = self.module.out_features
        self.key = torch.empty(1, dtype=torch.uint8, device=self.module.device)
        _BY_KEY[self.key.data_ptr()] = self

    def refresh(self) -> None:
        try:
            recipe = self._read()
            if recipe.declaration != self._declaration:
                raise NotServed("they are in another format")
        except NotServed as reason:
            raise ValueError(f"a linear cannot take its new weights, since {reason}") from None
        self.module.replace_weights(recipe.tensors())

    def run(self, x: Tensor, bias: Tensor | None, weight: Tensor | None = None) -> Tensor:
        """Given the 16-bit `weight`, it leaves all but a few tokens to torch."""
        y: Tensor = torch.ops.nibble_moe.vllm_linear(x, self.key, weight, self.out_features)
        return y if bias is None else y + bias


def _run(x: Tensor, key: Tensor, weight: Tensor | None, out_features: int) -> Tensor:
    # The choice lies within the operator, since vLLM compiles one graph for all token counts.
    if weight is not None and x.numel() > FEW_TOKENS * x.shape[-1]:
        return torch.nn.functional.linear(x, weight)
    module, rows = _BY_KEY[key.data_ptr()].module, x.reshape(-1, x.shape[-1]).contiguous()
    if rows.data_ptr() % 16:
        rows = rows.clone()
    return in_batches(module, module.max_tokens, rows.detach()).view(*x.shape[:-1], out_features)


def _fake(x: Tensor, key: Tensor, weight: Tensor | None, out_features: int) -> Tensor:
    return x.new_empty((*x.shape[:-1], out_features))


_OPERATOR = "nibble_moe::vllm_linear"
torch.library.define(
    _OPERATOR, "(Tensor x, Tensor key, Tensor? weight, int out_features) -> Tensor"
)
torch.library.impl(_OPERATOR, "default", _run)
torch.library.register_fake(_OPERATOR, _fake)
