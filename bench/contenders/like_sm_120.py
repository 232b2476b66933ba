"""nibble-moe's kernels and schedules for sm_120, compiled for the card at hand."""

from __future__ import annotations

import runpy
from collections.abc import Mapping, Sequence
from pathlib import Path

from layer import Forward, Layer

_NATIVE = runpy.run_path(str(Path(__file__).with_name("nibble_moe.py")))

GEMM_KERNELS: str = _NATIVE["GEMM_KERNELS"]


def prepare(layer: Layer, tokens: Sequence[int]) -> Mapping[str, Forward]:
    variants: Mapping[str, Forward] = _NATIVE["prepare"](layer, tokens, like="sm_120")
    return variants
