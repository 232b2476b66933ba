"""The benchmark's contender against the benchmark's own reference, at small sizes."""

import json
import runpy
from pathlib import Path

import pytest

BENCH = Path(__file__).parents[2] / "bench"
WORKLOADS = json.loads((BENCH / "workloads.json").read_text())["workloads"]


@pytest.mark.parametrize("name", WORKLOADS)
def test_the_contender_declares_what_the_referee_computes(name, device, monkeypatch):
    monkeypatch.syspath_prepend(BENCH)
    from layer import random_batches, random_layer, reference
    from workload import Workload

    work = Workload(name, **WORKLOADS[name] | {"hidden": 128, "intermediate": 64, "experts": 16})
    layer = random_layer(work, device)
    batch = random_batches(work, 9, device)[0]
    variants = runpy.run_path(BENCH / "contenders/nibble_moe.py")["prepare"](layer, [1, 9])
    (expected,) = reference(layer, [batch])
    assert list(variants) == ["default"]
    assert (variants["default"](*batch) - expected).norm() / expected.norm() < 0.01
