"""FlashInfer's Frost kernels at one token: two launches of scalar FMAs, with no sort.

Each tactic that `compile_frost.py` compiled is a variant, with the grids of FlashInfer's launcher.
"""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import pad

from layer import Forward, Layer, Weight
from staged_files import STAGED

GEMM_KERNELS = r"fma_fc[12]"

_CUDA = ctypes.CDLL("libcuda.so.1")


def _driver(function: str, *arguments: object) -> None:
    if status := getattr(_CUDA, function)(*arguments):
        raise RuntimeError(f"{function} failed with {status}")


def _kernels(cubin: Path) -> list[ctypes.c_void_p]:
    module, kernels = ctypes.c_void_p(), []
    _driver("cuModuleLoadData", ctypes.byref(module), cubin.read_bytes())
    for name in cubin.with_suffix(".txt").read_bytes().split():
        kernels.append(ctypes.c_void_p())
        _driver("cuModuleGetFunction", ctypes.byref(kernels[-1]), module, name)
    return kernels


def _launch(
    kernel: ctypes.c_void_p, tensors: Sequence[Tensor], blocks: int, warps: int, shared_bytes: int
) -> None:
    addresses = [ctypes.c_void_p(tensor.data_ptr()) for tensor in tensors]
    parameters = (ctypes.c_void_p * len(addresses))(*map(ctypes.addressof, addresses))
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    grid, block = (blocks, 1, 1), (32 * warps, 1, 1)
    _driver("cuLaunchKernel", kernel, *grid, *block, shared_bytes, stream, parameters, None)


def _repack(weight: Weight, halves: int, rows: int, columns: int) -> tuple[Tensor, Tensor, Tensor]:
    """Codes, global scales and scales: up before gate, INT4 signed, and zeros to these sizes."""
    experts, _, code_bytes = weight.codes.shape

    def arranged(tensor: Tensor) -> Tensor:
        split = tensor.unflatten(1, (halves, -1)).flip(1)
        width = tensor.shape[2] * columns // (2 * code_bytes)
        return pad(split, (0, width - split.shape[3], 0, rows - split.shape[2])).flatten(1, 2)

    if weight.format == "int4":
        codes, scales = weight.codes ^ 0x88, weight.scales
    else:
        codes, scales = weight.codes, weight.scales.view(torch.uint8)
    factors = torch.ones((experts, halves), device=codes.device)
    if weight.global_scale is not None:
        factors *= weight.global_scale[:, None]
    return arranged(codes).contiguous(), factors, arranged(scales).contiguous()


def prepare(layer: Layer, tokens: Sequence[int]) -> Mapping[str, Forward]:
    work = layer.workload
    cubins = sorted((STAGED / "frost" / work.name).glob("*.cubin"))
    if not cubins or 1 not in tokens:
        raise NotImplementedError("one token, no biases, and a hidden size that 128 divides")
    width = work.intermediate + -work.intermediate % 128
    w1, *scales1 = _repack(layer.w1, 1 + work.gated, width, work.hidden)
    w2, *scales2 = _repack(layer.w2, 1, work.hidden, width)

    def forward(
        kernels: Sequence[ctypes.c_void_p], tactic: str, x: Tensor, ids: Tensor, weights: Tensor
    ) -> Tensor:
        if len(x) > 1:
            raise NotImplementedError("one token")
        first, second, *_ = map(int, tactic.split("-"))
        h, out = x.new_empty((work.top_k, width)), torch.empty_like(x)
        _launch(kernels[0], (x, w1, ids, h, *scales1), h.numel() // (8 * first), 8, 0)
        tensors = (h, w2, ids, weights, out, *scales2)
        _launch(kernels[1], tensors, work.hidden // second, work.top_k, 4 * second * work.top_k)
        return out

    return {cubin.stem: partial(forward, _kernels(cubin), cubin.stem) for cubin in cubins}
