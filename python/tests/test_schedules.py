"""Listing schedules, and forcing one."""

import pytest
import torch
from conftest import needs_gpu
from support import build, error, example, weights

import nibble_moe


def test_the_cpu_has_none_and_mistakes_are_named():
    layer = build(weights("cpu"), max_tokens=8)
    assert layer.schedules(8) == []
    with pytest.raises(ValueError, match="`tokens` is 9"):
        layer.schedules(9)
    with pytest.raises(ValueError, match="consecutive token counts"):
        layer.with_schedule(range(1, 8, 2), None)
    with pytest.raises(TypeError, match="`schedule`"):
        layer.with_schedule(range(1, 8), "128x16x256")


@needs_gpu
def test_a_forced_one_serves_its_own_counts_and_outlives_the_first_layer():
    x, route, _, expected = example("cuda")
    tokens = len(x)
    layer = build(weights("cuda"), max_tokens=tokens + 1)
    usual, *_, other = layer.schedules(tokens)
    forced = layer.with_schedule(range(tokens, tokens + 1), other)
    assert isinstance(forced, nibble_moe.Layer) and "stages" in str(other)
    assert [it.schedules(tokens)[0] for it in (layer, forced)] == [usual, other] != [usual] * 2
    assert forced.schedules(tokens + 1)[0] == layer.schedules(tokens + 1)[0]
    del layer
    assert error(forced(x, **route), expected) < 0.01


@needs_gpu
def test_a_linear_takes_each_of_its_own():
    weight = torch.randint(-4, 5, (64, 128), device="cuda").bfloat16()
    x = torch.randint(-4, 5, (3, 128), device="cuda").bfloat16()
    declaration = "pub linear Head { weights: Bf16 as Bf16, output: F32 }"
    linear = nibble_moe.Linear(declaration, {"weight": weight}, max_tokens=3)
    listed = linear.schedules(3)
    for schedule in (listed[1], listed[-1]):
        forced = linear.with_schedule(range(3, 4), schedule)
        assert torch.equal(forced(x).double(), x.double() @ weight.double().T)
