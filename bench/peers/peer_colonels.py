"""FlashInfer's Colonels kernels: both GEMMs in one kernel, which adds into the output in BF16.

The tactics that `compile_colonels.py` compiled are tuned for each batch size. The sort is vLLM's,
which has the same contract as FlashInfer's. The input's quantizer and the zeroing are timed.
"""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from vllm_slice import fused_moe

from layer import Forward, Layer
from operands import operand, require_plain_swiglu
from staged_files import unpacked
from tuner import Tuned, Unusable

GEMM_KERNELS = r"up_down_acc"


def _entry_points(kind: str) -> dict[str, Any]:
    """By name, which is like `variant__tokens_rest`."""
    found: dict[str, Any] = {}
    for path in sorted(unpacked("colonels").glob(f"{kind}*.so")):
        library = ctypes.CDLL(str(path))
        library.names.restype = ctypes.c_char_p
        found |= {name: getattr(library, name) for name in library.names().decode().split()}
    if not found:
        raise RuntimeError(f"no {kind} library is staged")
    return found


def _call(function: Any, *arguments: Tensor | int | None) -> bool:
    """Whether an entry point launched. Its arguments are all pointers or int64."""
    function.restype = ctypes.c_int64
    words = (it.data_ptr() if isinstance(it, Tensor) else it or 0 for it in arguments)
    return bool(function(*map(ctypes.c_int64, words)))


def _alternate(tensor: Tensor, run: int) -> Tensor:
    """From all gate rows and then all up rows to runs of each in turn."""
    halves: Tensor = tensor.unflatten(1, (2, -1, run))
    return halves.transpose(1, 2).flatten(1, 3).contiguous()


def prepare(layer: Layer, tokens: Sequence[int]) -> Mapping[str, Forward]:
    work = layer.workload
    require_plain_swiglu(work)
    fp8 = work.format == "fp8"
    entries = _entry_points("w8a8" if fp8 else "bf16")
    tiles = {name: int(name.split("__")[1].split("_")[0]) for name in entries}  # 0 for GEMV
    align = fused_moe("moe_align_block_size").moe_align_block_size
    w1 = _alternate(layer.w1.codes.view(torch.uint8), 8)
    s1, s2 = (_alternate(layer.w1.scales, 1), layer.w2.scales) if fp8 else (None, None)

    def run(tactic: str, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        out, (a, scales), tile = torch.zeros_like(x), operand(x, fp8), tiles[tactic]
        routing = align(ids, tile, work.experts, pad_sorted_ids=True) if tile else (ids, None, None)
        tensors = (a, scales, w1, s1, layer.w2.codes, s2, out, *routing, weights)
        sizes = (work.top_k, len(x), work.w1_rows, work.hidden, work.experts, routing[0].numel())
        if not _call(entries[tactic], *tensors, *sizes, torch.cuda.current_stream().cuda_stream):
            raise Unusable(f"{tactic} declined")
        return out

    def candidates(count: int) -> list[str]:
        """Those whose tile is near an expert's share of the rows."""
        share = count * work.top_k / work.experts
        least, most = min(share / 2, 64), max(16, 4 * share)
        near = [name for name, m in tiles.items() if (least <= m <= most if m else count <= 16)]
        return near or list(entries)

    name = "tuned-a8" if fp8 else "tuned-sum16"
    return {name: Tuned(name, layer, tokens, run, candidates)}
