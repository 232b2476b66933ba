"""The benchmark's contender against the benchmark's own reference, at small sizes."""

import json
import runpy
from pathlib import Path

import pytest
import torch

from layer import random_batches, random_layer, reference
from measure import MAX_ERROR, MAX_ROW_ERROR, PREPARERS, PROBLEMS, errors, is_wrong
from workload import BlockWorkload, LinearWorkload, Workload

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


@pytest.mark.parametrize(
    ("weights", "variant"), [("bf16", "default"), ("fp8", "default"), ("fp8", "default-a8")]
)
def test_the_contender_passes_the_check_on_wide_weights(weights, variant, device):
    work = Workload("small", weights, 384, 256, 8, 2, "swiglu", bias=False)
    layer, batch = random_layer(work, device), random_batches(work, 9, device)[0]
    variants = runpy.run_path(BENCH / "contenders/nibble_moe.py")["prepare"](layer, [9])
    found = errors([variants[variant](*batch)], reference(layer, [batch]))
    assert not is_wrong(found, work, variant)
    # Activations that were left at 16 bits would pass the default's limits too.
    assert is_wrong(found, work) == (variant == "default-a8")


def small(kind, file, sizes):
    workloads = json.loads((BENCH / file).read_text())["workloads"]
    return list({kind("small", **fields | sizes) for fields in workloads.values()})


@pytest.mark.parametrize("adapter", ["contenders/nibble_moe.py", "peers/peer_cublas.py"])
@pytest.mark.parametrize(
    "work",
    sorted(
        small(LinearWorkload, "linears.json", {"rows": 64, "columns": 256})
        + small(
            BlockWorkload,
            "blocks.json",
            {"hidden": 128, "intermediate": 64, "experts": 32, "shared": 96},
        ),
        key=repr,
    ),
)
def test_linears_and_blocks_pass_the_check_on_their_first_and_last_copy(work, adapter, device):
    problem = PROBLEMS[work.mode]
    weights = problem.random_layer(work, device)
    first, *_, last = problem.random_batches(work, 40, device)
    assert (len(first.x), first.copy, last.copy) == (40, 0, work.copies - 1)
    forward = runpy.run_path(BENCH / adapter)[PREPARERS[work.mode]](weights, [40])["default"]
    with torch.compiler.set_stance("force_eager"):
        outputs = [forward(*first), forward(*last)]
    assert not is_wrong(errors(outputs, problem.reference(weights, [first, last])), work)
