"""Checks torch tensors, and describes their memory to the native code."""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch import Tensor

#: Name, GPU number (None for the CPU), address, type, shape and row stride.
Raw = tuple[str, int | None, int, str, tuple[int, ...], int]

DTYPES = {
    torch.uint8: "U8",
    torch.int8: "I8",
    torch.int32: "I32",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.float8_e8m0fnu: "F8_E8M0",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float32: "F32",
}


def ordinal(name: str, device: torch.device) -> int | None:
    """The number of a GPU, or None for the CPU."""
    if device.type == "cuda":
        return torch.cuda.current_device() if device.index is None else device.index
    if device.type != "cpu":
        raise ValueError(f"`{name}` must be on the CPU or a CUDA device, not on {device}")
    return None


def typed(name: str, value: object, dtypes: Collection[torch.dtype]) -> Tensor:
    """`value`, if it is a dense tensor of one of these types."""
    if not isinstance(value, Tensor):
        raise TypeError(f"`{name}` must be a torch.Tensor, not {type(value).__name__}")
    if value.dtype not in dtypes:
        raise TypeError(f"`{name}` is {value.dtype}, but must be {' or '.join(map(str, dtypes))}")
    if value.layout is not torch.strided:
        raise TypeError(f"`{name}` is {value.layout}, but must be a dense tensor")
    return value


def describe(name: str, tensor: Tensor) -> Raw:
    """For a tensor that is contiguous, or a matrix whose rows are."""
    shape = tuple(tensor.shape)
    if tensor.is_contiguous():
        row_stride = shape[-1] if shape else 1
    elif len(shape) == 2 and (tensor.stride(1) == 1 or shape[1] == 1):
        row_stride = tensor.stride(0)
    else:
        raise ValueError(
            f"`{name}` has strides {tensor.stride()}, but each of its rows must be contiguous; "
            "call .contiguous() on it"
        )
    place = ordinal(name, tensor.device)
    return name, place, tensor.data_ptr(), DTYPES[tensor.dtype], shape, row_stride
