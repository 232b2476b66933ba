"""Chooses a peer's fastest correct tactic for each batch size, as its own autotuner would."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from layer import Batch, Layer, random_batches, reference
from measure import COMPILING, LIMITS, errors
from workload import arithmetic

HEADROOM = 0.9  # of the error limits, since the referee checks another batch too


class Unusable(Exception):
    """A tactic does not serve this shape, or is wrong on it."""


class Tuned:
    """The `Forward` of `variant`, which runs the fastest of each batch size's `candidates`."""

    def __init__(
        self,
        variant: str,
        layer: Layer,
        tokens: Sequence[int],
        run: Callable[[str, Tensor, Tensor, Tensor], Tensor],
        candidates: Callable[[int], Sequence[str]],
    ) -> None:
        self.run, self.limits = run, LIMITS[arithmetic(variant)]
        self.chosen: dict[int, str] = {}
        self.refusals: dict[int, str] = {}
        if COMPILING in os.environ:
            return
        device = layer.w1.codes.device.type
        runs = [random_batches(layer.workload, count, device)[:16] for count in tokens]
        for count, batches, want in zip(tokens, runs, reference(layer, [it[0] for it in runs])):
            best = math.inf
            for tactic in candidates(count):
                try:
                    self._check(tactic, batches[0], want)
                except Unusable as reason:
                    self.refusals[count] = str(reason)
                    continue
                if (cost := self._milliseconds(tactic, batches, best)) < best:
                    best, self.chosen[count] = cost, tactic

    def _check(self, tactic: str, batch: Batch, want: Tensor) -> None:
        found, (whole, row) = errors([self.run(tactic, *batch)], [want]), self.limits
        if found["rel_l2"] > HEADROOM * whole or found["worst_row"] > HEADROOM * row:
            raise Unusable(f"{tactic} has errors of {found}")

    def _milliseconds(self, tactic: str, batches: Sequence[Batch], best: float) -> float:
        samples: list[float] = []
        host_s = 200e-6 * len(batches)
        for _ in range(3):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            torch.cuda._sleep(int(host_s * 3e9))  # the host queues every launch meanwhile
            begin = time.perf_counter()
            start.record()
            for batch in batches:
                self.run(tactic, *batch)
            end.record()
            host_s = time.perf_counter() - begin
            end.synchronize()
            samples.append(start.elapsed_time(end))
            if samples[-1] > max(1.5 * best, 5):  # too slow to be worth repeating
                break
        return min(samples)

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        if len(x) in self.chosen:
            return self.run(self.chosen[len(x)], x, ids, weights)
        if len(x) in self.refusals:
            raise RuntimeError(f"no usable tactic; the last: {self.refusals[len(x)]}")
        raise NotImplementedError("not tuned for this batch size")
