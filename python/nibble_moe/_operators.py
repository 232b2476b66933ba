"""The `torch.library` operators, through which whatever traces a model sees its calls."""

from __future__ import annotations

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor

from . import _native

_Native = _native.Module | _native.Quantizer
_MODULES: weakref.WeakValueDictionary[int, _Native] = weakref.WeakValueDictionary()
# Far from any real size, which the compiler would take to be the same variable.
_KEYS = itertools.count(1 << 24)


def new_handle(module: _Native) -> Tensor:
    """An empty tensor whose width names the module, and which is never made again.

    An int would be a constant to `torch.compile`, which would then compile once for each layer.
    A value in host memory would keep it from using CUDA graphs, and an address can be reused.
    """
    key = next(_KEYS)
    _MODULES[key] = module
    with torch.inference_mode(False):
        handle = torch.empty(0, key, dtype=torch.uint8, device=module.device)
    # As `torch._dynamo.maybe_mark_dynamic` does, which takes seconds to import.
    handle._dynamo_weak_dynamic_indices = {1}  # type: ignore[attr-defined]
    return handle


def _run(handle: Tensor, *arguments: Any) -> None:
    module = _MODULES.get(handle.shape[1])
    if module is None:
        raise RuntimeError("the nibble_moe module that this call was traced from no longer exists")
    module.run(arguments)


def _define(name: str, parameters: str) -> None:
    """An operator that writes into tensors from its caller, and so has no shapes to infer."""

    def fake(handle: Tensor, *arguments: object) -> None:
        # One tensor on meta sends a real call here too, where it would leave its output unwritten.
        for parameter, value in zip(f"x, {parameters}".split(", "), arguments):
            if isinstance(value, Tensor) and value.is_meta and not handle.is_meta:
                given = parameter.split()[-1]
                raise ValueError(f"`{given}` is on meta, but must be on {handle.device}")

    tags = (torch.Tag.needs_fixed_stride_order, torch.Tag.pt2_compliant_tag)
    torch.library.define(name, f"(Tensor handle, Tensor x, {parameters}) -> ()", tags=tags)
    torch.library.impl(name, "default", _run)
    torch.library.register_fake(name, fake)


_define(
    "nibble_moe::run",
    "Tensor? topk_ids, Tensor? topk_weights, Tensor? logits, Tensor? input_scales, Tensor(a!) out,"
    " Tensor(b!)? ids_out, Tensor(c!)? weights_out, Tensor(d!)? logits_out, str scale_layout,"
    " bool unsummed",
)
_define("nibble_moe::quantize", "Tensor(a!) codes, Tensor(b!) scales")


# Tracing a backward pass must succeed, since `torch.compile` does so whether or not it will run.
@torch.library.custom_op("nibble_moe::refuse_gradient", mutates_args=())
def _refuse_gradient(gradient: Tensor, source: Tensor) -> Tensor:
    raise RuntimeError("nibble_moe is for inference: no gradient flows through its modules")


_refuse_gradient.register_fake(lambda gradient, source: torch.empty_like(source))


class _Zero(torch.autograd.Function):
    """A zero that depends on a tensor, and fails when it is asked how."""

    @staticmethod
    def forward(context: Any, source: Tensor) -> Tensor:
        context.save_for_backward(source)
        return source.new_zeros(())

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        return _refuse_gradient(gradient, *context.saved_tensors)


def forbid_backward(result: Tensor, source: Tensor) -> None:
    """Makes a backward pass fail, where it would otherwise leave out the path to `source`."""
    result.sub_(_Zero.apply(source))  # type: ignore[no-untyped-call]
