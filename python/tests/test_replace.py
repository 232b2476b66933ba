"""Weights replaced in place."""

import pytest
import torch
from conftest import needs_gpu
from safetensors.torch import load_file
from support import EXPERTS, FIXTURE, build, example, weights

import nibble_moe

REVERSED = range(EXPERTS)[::-1]
#: Experts 2 to 4 of `REVERSED` among the others.
MIXED = [0, 1, 5, 4, 3, 5, 6, 7]


def test_some_or_all_experts_are_replaced(device):
    x, route, _, _ = example(device)
    layer = build(weights(device))
    before = layer(x, **route)
    layer.replace_experts(range(2, 5), weights(device, REVERSED[2:5]))
    assert torch.equal(layer(x, **route), build(weights(device, MIXED))(x, **route))
    assert not torch.equal(layer(x, **route), before)
    layer.replace_weights(weights())
    assert torch.equal(layer(x, **route), before)


def test_a_blocks_experts_are_replaced(device):
    x = load_file(FIXTURE / "expected.safetensors", device=device)["hidden_states"]
    source = nibble_moe.Checkpoint(FIXTURE).block()
    block, tensors = source.build(device=device, max_tokens=16), source.tensors()
    before = block(x)
    routed = {name: it for name, it in tensors.items() if name.startswith("experts.")}
    routed["experts.down.global_scale"] = 2 * routed["experts.down.global_scale"]
    block.replace_experts(block.local_experts, routed)
    assert torch.equal(block(x), 2 * before)
    block.replace_weights(tensors)
    assert torch.equal(block(x), before)


def test_a_refusal_changes_nothing(device):
    x, route, _, _ = example(device)
    layer, other = build(weights(device)), weights(device, REVERSED)
    before = layer(x, **route)
    with pytest.raises(ValueError, match=r"down\.global_scale"):
        layer.replace_weights(other | {"down.global_scale": torch.full([EXPERTS], torch.nan)})
    with pytest.raises(TypeError, match=r"`up\.scale` is BF16"):
        layer.replace_weights(other | {"up.scale": other["up.scale"].bfloat16()})
    with pytest.raises(ValueError, match="`ids` is"):
        layer.replace_experts(range(4, 12), other)
    with pytest.raises(ValueError, match="`ids` is"):
        layer.replace_experts(range(0, 16, 2), other)
    assert torch.equal(layer(x, **route), before)


@needs_gpu
def test_one_graph_runs_weights_a_then_b_then_a():
    x, _, logits, _ = example("cuda")
    a, b = weights("cuda"), weights("cuda", REVERSED)
    of_a, of_b, of_mixed = (build(it)(x, logits=logits) for it in (a, b, weights("cuda", MIXED)))
    layer, graph = build(a), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(x, logits=logits)
    for tensors, wanted in ((a, of_a), (b, of_b), (a, of_a)):
        layer.replace_weights(tensors)
        graph.replay()
        assert torch.equal(y, wanted)
    layer.replace_experts(range(2, 5), weights("cuda", REVERSED[2:5]))
    graph.replay()
    assert torch.equal(y, of_mixed) and not torch.equal(of_a, of_b)
