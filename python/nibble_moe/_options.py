"""Checks on what modules are built from, in Python's own terms."""

from __future__ import annotations

import operator
import os
from collections.abc import Mapping
from types import UnionType
from typing import Literal, TypedDict, TypeVar

import torch
from torch import Tensor

from ._native import DEFAULT_MAX_TOKENS

_T = TypeVar("_T")

Activations = Literal["bf16", "fp8", "mxfp8", "nvfp4"]
ScaleLayout = Literal["linear", "128x4", "8x4"]


class Options(TypedDict, total=False):
    """The keywords with which any module is built.

    Attributes:
        max_tokens: The most tokens in one call; 8192 by default.
        device: Where to run. By default, where the weights are or, from a checkpoint, torch's
            default device.
        pdl: Whether kernels overlap by programmatic dependent launch. It changes no result.
        batch_invariant: Whether a token's result has the same bits in every batch, also where that
            is not declared. Small batches are then slower.
        tuning: A file from `nibble-moe tune` to take schedules from. Whatever in it does not
            apply to these weights and this GPU is passed over with a `RuntimeWarning`.
        bundle: A file from `nibble-moe compile` to take kernels from, with no NVRTC. It is
            machine code, so trust it as you would a library.
        like: An architecture, such as "sm_120", whose kernels and schedules this GPU runs.
        keep_tensors: Whether a module on a GPU keeps a copy of its tensors in host memory, so that
            it can be saved, copied and moved. One on the CPU needs none, nor does one whose
            weights are still those of a checkpoint's files.
    """

    max_tokens: int
    device: torch.device | str | int | None
    pdl: bool | None
    batch_invariant: bool | None
    tuning: str | os.PathLike[str] | None
    bundle: str | os.PathLike[str] | None
    like: str | None
    keep_tensors: bool | None


def settle(options: Options, default_device: torch.device) -> dict[str, object]:
    """The options with their defaults, as the native code takes them."""
    for unknown in options.keys() - Options.__annotations__.keys():
        known = ", ".join(Options.__annotations__)
        raise TypeError(f"there is no option `{unknown}`; the common ones are {known}")
    device = options.get("device")
    return {
        "max_tokens": positive("max_tokens", options.get("max_tokens", DEFAULT_MAX_TOKENS)),
        "device": default_device if device is None else torch.device(device),
        "pdl": flag("pdl", options.get("pdl"), default=True),
        "batch_invariant": flag("batch_invariant", options.get("batch_invariant"), default=False),
        "tuning": path("tuning", options.get("tuning")),
        "bundle": path("bundle", options.get("bundle")),
        "like": checked("like", options.get("like"), str | None, "a str"),
        "keep_tensors": flag("keep_tensors", options.get("keep_tensors"), default=False),
    }


def checked(name: str, value: _T, kind: type | UnionType, wanted: str) -> _T:
    if not isinstance(value, kind):
        raise TypeError(f"`{name}` must be {wanted}, not {type(value).__name__}")
    return value


def flag(name: str, value: bool | None, *, default: bool) -> bool:
    return default if value is None else checked(name, value, bool, "a bool")


def path(name: str, value: str | os.PathLike[str] | None) -> str | None:
    checked(name, value, str | os.PathLike | None, "a path")
    return None if value is None else os.fsdecode(value)


def named_tensors(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return dict(checked("tensors", tensors, Mapping, "a mapping from names to tensors"))


def positive(name: str, value: int) -> int:
    if not hasattr(value, "__index__"):
        raise TypeError(f"`{name}` must be an int, not {type(value).__name__}")
    if not 0 < value < 2**32:
        raise ValueError(f"`{name}` is {value}, but must be a positive 32-bit number")
    return operator.index(value)


def bounds(name: str, ids: range, what: str = "expert ids") -> tuple[int, int]:
    """The start and end of consecutive numbers."""
    checked(name, ids, range, "a range")
    if ids.step != 1 or not 0 <= ids.start < ids.stop < 2**32:
        raise ValueError(f"`{name}` is {ids}, but must be one or more consecutive {what}")
    return ids.start, ids.stop


def rank(name: str, value: tuple[int, int]) -> tuple[int, int]:
    match value:
        case (int(index), int(count)):
            if not 0 <= index < count < 2**32:
                raise ValueError(f"`{name}` is {value}, but needs 0 <= rank < ranks")
            return index, count
    raise TypeError(f"`{name}` must be (rank, ranks), not {value!r}")


def pair(name: str, value: tuple[Tensor, Tensor] | None) -> tuple[Tensor | None, Tensor | None]:
    if value is None:
        return None, None
    is_pair = isinstance(value, (tuple, list)) and len(value) == 2
    if not is_pair or not isinstance(value[0], Tensor) or not isinstance(value[1], Tensor):
        raise TypeError(f"`{name}` must be a pair of tensors")
    return value


def routed_sizes(
    top_k: int, experts: int | None, local: range | None, activations: str | None = None
) -> dict[str, object]:
    return {
        "activations": checked("activations", activations, str | None, "a str"),
        "top_k": positive("top_k", top_k),
        "experts": None if experts is None else positive("experts", experts),
        "local_experts": None if local is None else bounds("local_experts", local),
        "by_token_id": False,
    }
