"""FlashInfer's calls, which read weights in place, against a `Layer` that has packed the same ones.

It uses the referee's method on Kimi-K2's experts, and fails if the results differ or a call takes
over 1.25 times as long. Needs a GPU, and the package from `make bench-stage`.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import layer
import measure
import nibble_moe
from nibble_moe import flashinfer
from workload import Timing, Workload

WORK = Workload("kimi-k2-tp8", "int4", 7168, 256, 384, 8, "swiglu", bias=False)
TOKENS = (1, 2, 3, 4, 8, 16, 64, 256, 1024, 8192)
TIMING = Timing(replays=9, sustained=False, profile=False)
LIMIT = 1.25
DECLARATION = """pub layer Packed {
    weights: MxInt4 as Bf16, storage: TrtLlmGen, epilogue: SwiGlu, routing: Renormalize,
}"""
RENORMALIZE = 1

Step = Callable[[], Tensor]


class Contest:
    def __init__(self) -> None:
        # Random codes and scales are as good in one order as in another.
        drawn = layer.random_layer(WORK)
        first, second = ((it.codes, it.scales.flatten(1)) for it in (drawn.w1, drawn.w2))
        names = "gate_up.weight", "gate_up.scale", "down.weight", "down.scale"
        tensors = dict(zip(names, (*first, *second)))
        self._packed = nibble_moe.Layer(DECLARATION, tensors, top_k=WORK.top_k)
        sizes = WORK.experts, WORK.top_k, None, None, WORK.intermediate, 0, WORK.experts, None
        self._rest = (*first, None, None, None, *second, *sizes, RENORMALIZE)

    def from_logits(self, batch: layer.Batch) -> tuple[Step, Step]:
        """The packed layer's call and FlashInfer's."""
        logits = batch.topk_weights.new_full((len(batch.x), WORK.experts), -100)
        logits.scatter_(1, batch.topk_ids.long(), batch.topk_weights.log())
        call = partial(flashinfer.trtllm_mxint4_block_scale_moe, logits, None, batch.x, *self._rest)
        return partial(self._packed, batch.x, logits=logits), lambda: call()[0]

    def routed(self, batch: layer.Batch) -> tuple[Step, Step]:
        x, ids, weights = batch.x, batch.topk_ids, batch.topk_weights.bfloat16()
        words = ids << 16 | weights.view(torch.int16)
        call = partial(flashinfer.trtllm_mxint4_block_scale_routed_moe, words, x, *self._rest)
        packed = partial(self._packed, x, topk_ids=ids, topk_weights=weights.float())
        return packed, lambda: call()[0]

    def passes(self) -> bool:
        print(f"{torch.cuda.get_device_name()}: microseconds, and the worst token's difference")
        print(f"{'call':12}{'tokens':>7}{'packed':>9}{'in place':>9}{'ratio':>7}{'differs':>9}")
        passed = True
        for tokens in TOKENS:
            batches = layer.random_batches(WORK, tokens)
            for calls in (self.from_logits, self.routed):
                packed, in_place = zip(*map(calls, batches))
                errors = measure.errors([in_place[0]()], [packed[0]().float()])
                base, own = (measure.median_us(steps, TIMING) for steps in (packed, in_place))
                figures = f"{base:9.1f}{own:9.1f}{own / base:7.3f}{errors['worst_row']:9.5f}"
                print(f"{calls.__name__:12}{tokens:7}{figures}", flush=True)
                passed &= own <= LIMIT * base and not measure.is_wrong(errors, WORK)
        return passed


if __name__ == "__main__":
    sys.exit(not Contest().passes())
