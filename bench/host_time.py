"""The host's time for one eager call of `nibble_moe.Layer`, in microseconds.

Fails if the plain call takes 25 or more. Needs a GPU, and the package from `make bench-stage`.
"""

from __future__ import annotations

import statistics
import sys
import time
from collections.abc import Callable

import torch

import nibble_moe

DECLARATION = "pub layer Timed { weights: MxFp4 as Bf16, epilogue: SwiGlu, routing: Renormalize }"
HIDDEN, INTERMEDIATE, EXPERTS, TOP_K = 2048, 512, 256, 8
TOKENS = (1, 64, 2048)
LIMIT = 25.0
#: Few enough that the driver's queue never fills, which would make the host wait for the GPU.
CALLS, ROUNDS = 50, 41


def microseconds(call: Callable[[], object]) -> float:
    times = []
    for _ in range(ROUNDS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        times.append((time.perf_counter() - start) / CALLS * 1e6)
    return statistics.median(times)


def random_layer() -> nibble_moe.Layer:
    tensors = {}
    for matrix in ("gate", "up", "down"):
        rows, columns = (HIDDEN, INTERMEDIATE) if matrix == "down" else (INTERMEDIATE, HIDDEN)
        codes, scales = (EXPERTS, rows, columns // 2), (EXPERTS, rows, columns // 32)
        tensors[f"{matrix}.weight"] = torch.randint(256, codes, dtype=torch.uint8, device="cuda")
        tensors[f"{matrix}.scale"] = torch.full(scales, 120, dtype=torch.uint8, device="cuda")
    return nibble_moe.Layer(DECLARATION, tensors, top_k=TOP_K, max_tokens=max(TOKENS))


def measure(layer: nibble_moe.Layer, tokens: int) -> dict[str, float]:
    x = torch.randn(tokens, HIDDEN, dtype=torch.bfloat16, device="cuda")
    logits, out = torch.randn(tokens, EXPERTS, device="cuda"), torch.empty_like(x)
    weights, wide_ids = logits.softmax(1).topk(TOP_K)
    ids = wide_ids.int()
    return {
        "int32 ids": microseconds(lambda: layer(x, topk_ids=ids, topk_weights=weights)),
        "with out": microseconds(lambda: layer(x, topk_ids=ids, topk_weights=weights, out=out)),
        "int64 ids": microseconds(lambda: layer(x, topk_ids=wide_ids, topk_weights=weights)),
        "logits": microseconds(lambda: layer(x, logits=logits)),
        "torch's x + x": microseconds(lambda: x + x),
    }


def main() -> int:
    layer = random_layer()
    rows = {tokens: measure(layer, tokens) for tokens in TOKENS}
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for tokens, row in rows.items():
        print(f"{tokens:5} tokens:", ", ".join(f"{name} {it:.1f}" for name, it in row.items()))
    return int(any(row["int32 ids"] >= LIMIT for row in rows.values()))


if __name__ == "__main__":
    sys.exit(main())
