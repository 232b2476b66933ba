"""A declared layer with its weights, callable on torch tensors."""

from __future__ import annotations

import math
import operator
import os
import warnings
from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from . import _native
from ._tensors import DTYPES, Raw, describe, ordinal, typed

_BY_NAME = {name: dtype for dtype, name in DTYPES.items()}
_LOGITS = (torch.float32, torch.bfloat16, torch.float16)


class Layer:
    """The routed experts of one MoE layer, for inference.

    Building a layer compiles its kernels and packs a copy of the weights, so `tensors` can be
    freed afterwards. The sizes come from `down.weight`.

    Args:
        declaration: Text in the nibble-moe language.
        tensors: The tensors that the declaration calls for, by name, on the CPU or a GPU.
        top_k: Experts per token.
        max_tokens: The most tokens in one call. It sizes the workspace.
        name: Which `pub layer` to build, if the declaration has several.
        experts: The number of experts over all ranks, if `tensors` holds only some of them.
        local_experts: The ids of those that it holds. Any other id adds nothing.
        device: Where to run. By default, where `down.weight` is.
        pdl: Whether kernels overlap by programmatic dependent launch. It changes no result.
        tuning: A file from `nibble-moe tune` to take schedules from. Whatever in it does not
            apply to this layer and GPU is passed over with a `RuntimeWarning`.
        like: An architecture, such as "sm_120", whose kernels and schedules this GPU runs.
    """

    def __init__(
        self,
        declaration: str,
        tensors: Mapping[str, Tensor],
        *,
        top_k: int,
        max_tokens: int = 8192,
        name: str | None = None,
        experts: int | None = None,
        local_experts: range | None = None,
        device: torch.device | str | None = None,
        pdl: bool = True,
        tuning: str | os.PathLike[str] | None = None,
        like: str | None = None,
    ) -> None:
        if not isinstance(declaration, str):
            raise TypeError(f"`declaration` must be a str, not {type(declaration).__name__}")
        if not isinstance(tensors, Mapping):
            raise TypeError(f"`tensors` must map names to tensors, not {type(tensors).__name__}")
        if not isinstance(tuning, str | os.PathLike | None):
            raise TypeError(f"`tuning` must be a path, not {type(tuning).__name__}")
        tensors = {key: typed(key, value, DTYPES).contiguous() for key, value in tensors.items()}
        described = [describe(key, tensor) for key, tensor in tensors.items()]
        down = tensors.get("down.weight")
        if down is None or down.ndim not in (3, 4):
            raise ValueError(
                "`tensors` must have `down.weight`, of shape [experts, hidden, columns], "
                "or [experts, blocks, hidden, columns] if its storage is blocked"
            )
        held, self._hidden = len(down), down.shape[-2]
        self._experts = held if experts is None else _positive("experts", experts)
        self._top_k = _positive("top_k", top_k)
        self._max_tokens = _positive("max_tokens", max_tokens)
        gpu = ordinal("device", down.device if device is None else torch.device(device))
        self._device = torch.device("cpu") if gpu is None else torch.device("cuda", gpu)

        options: dict[str, object] = {
            "name": name,
            "ordinal": gpu,
            "hidden": self._hidden,
            "down_columns": math.prod(down.shape[1:-2]) * down.shape[-1],
            "experts": self._experts,
            "top_k": self._top_k,
            "local_experts": _bounds(local_experts, held, self._experts),
            "max_tokens": self._max_tokens,
            "like": like,
            "pdl": bool(pdl),
            "tuning": None if tuning is None else os.fsdecode(tuning),
        }
        # This waits for all work queued on the GPU, so torch has filled the tensors by then.
        self._layer = _native.Layer(declaration, described, options)
        self._precision, self._output_dtype = (_BY_NAME[name] for name in self._layer.dtypes)
        for warning in self._layer.tuning_warnings:
            warnings.warn(warning, RuntimeWarning, stacklevel=2)

    def __call__(
        self,
        x: Tensor,
        *,
        topk_ids: Tensor | None = None,
        topk_weights: Tensor | None = None,
        logits: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """Runs the layer on the current stream. A CUDA graph can capture the call.

        The layer must outlive any graph that captured it. No gradient is recorded.

        Args:
            x: [tokens, hidden], of the declared precision.
            topk_ids: int32 [tokens, top_k].
            topk_weights: float32 [tokens, top_k], used as given.
            logits: [tokens, experts], in place of those two, if the declaration has `routing`.
            out: Where to write the result, which is as `x`, or float32 if that is declared. By
                default, a new tensor.
        """
        x = typed("x", x, (self._precision,))
        if x.ndim != 2:
            raise ValueError(f"`x` has shape {list(x.shape)}, but must be [tokens, {self._hidden}]")
        tokens = len(x)
        if tokens > self._max_tokens:
            raise ValueError(f"`x` has {tokens} tokens, but `max_tokens` is {self._max_tokens}")

        def matrix(name: str, value: object, dtypes: Collection[torch.dtype], width: int) -> Raw:
            tensor = typed(name, value, dtypes)
            if tensor.shape != (tokens, width):
                shape = list(tensor.shape)
                raise ValueError(f"`{name}` has shape {shape}, but must be {[tokens, width]}")
            if tensor.device != self._device:
                raise ValueError(f"`{name}` is on {tensor.device}, but the layer on {self._device}")
            return describe(name, tensor)

        source = matrix("x", x, (self._precision,), self._hidden)
        route: tuple[Raw, Raw | None]
        if logits is None and topk_ids is not None and topk_weights is not None:
            route = (
                matrix("topk_ids", topk_ids, (torch.int32,), self._top_k),
                matrix("topk_weights", topk_weights, (torch.float32,), self._top_k),
            )
        elif logits is not None and topk_ids is None and topk_weights is None:
            route = (matrix("logits", logits, _LOGITS, self._experts), None)
        else:
            raise TypeError("pass either `topk_ids` and `topk_weights`, or `logits`")
        if out is None:
            out = x.new_empty(x.shape, dtype=self._output_dtype)
        target = matrix("out", out, (self._output_dtype,), self._hidden)

        # From torch's allocator, each stream and each graph gets a workspace of its own.
        workspace = x.new_empty(self._layer.workspace_bytes(len(x)), dtype=torch.uint8)
        stream = torch.cuda.current_stream(self._device).cuda_stream if x.is_cuda else 0
        self._layer.launch(source, route, target, describe("workspace", workspace), stream)
        return out


def _positive(name: str, value: int) -> int:
    if not hasattr(value, "__index__"):
        raise TypeError(f"`{name}` must be an int, not {type(value).__name__}")
    if not 0 < value < 2**32:
        raise ValueError(f"`{name}` is {value}, but must be a positive 32-bit number")
    return operator.index(value)


def _bounds(local_experts: range | None, held: int, experts: int) -> tuple[int, int]:
    """The start and end of the ids of the `held` experts."""
    if local_experts is None:
        if held != experts:
            raise ValueError(
                f"`down.weight` holds {held} of {experts} experts; say which with `local_experts`"
            )
        return 0, held
    if not isinstance(local_experts, range):
        raise TypeError(f"`local_experts` must be a range, not {type(local_experts).__name__}")
    start, stop = local_experts.start, local_experts.stop
    if local_experts.step != 1 or stop - start != held or not 0 <= start < stop <= experts:
        raise ValueError(
            f"`local_experts` is {local_experts}, but must be {held} consecutive ids, as many as "
            f"`down.weight` holds, below `experts`, which is {experts}"
        )
    return start, stop
