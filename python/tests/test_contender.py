"""The benchmark's contender against the benchmark's own reference, at small sizes."""

import json
import runpy
from pathlib import Path

import pytest

from layer import random_batches, random_layer, reference
from measure import MAX_ERROR, MAX_ROW_ERROR, errors, is_wrong
from workload import Workload

BENCH = Path(__file__).parents[2] / "bench"
WORKLOADS = {
    name: fields
    for file in ("workloads.json", "sweep.json")
    for name, fields in json.loads((BENCH / file).read_text())["workloads"].items()
}


@pytest.mark.parametrize("name", WORKLOADS)
def test_the_contender_declares_what_the_referee_computes(name, device):
    work = Workload(name, **WORKLOADS[name] | {"hidden": 128, "intermediate": 64, "experts": 32})
    layer = random_layer(work, device)
    batch = random_batches(work, 9, device)[0]
    variants = runpy.run_path(BENCH / "contenders/nibble_moe.py")["prepare"](layer, [1, 9])
    assert list(variants) == ["default"]
    found = errors([variants["default"](*batch)], reference(layer, [batch]))
    assert found["rel_l2"] < MAX_ERROR and found["worst_row"] < MAX_ROW_ERROR


@pytest.mark.parametrize("name", [n for n, it in WORKLOADS.items() if it["format"] == "mxfp4"])
def test_the_contender_follows_its_w4a8_reference(name, device):
    sizes = {"hidden": 128, "intermediate": 64, "experts": 32}
    work = Workload(name, **WORKLOADS[name] | sizes, w4a8=True)
    layer, batch = random_layer(work, device), random_batches(work, 9, device)[0]
    contender = runpy.run_path(BENCH / "contenders/nibble_moe.py")
    output = contender["prepare"](layer, [9])["default"](*batch)
    expected = reference(layer, [batch], contender["rounding"]("default"))
    assert not is_wrong(errors([output], expected), work)
