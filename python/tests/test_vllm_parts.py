"""The parts of the vLLM plugin that need no vLLM, and so also run where only a GPU is."""

import dataclasses
import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from conftest import needs_gpu
from safetensors.torch import load_file, save_file
from support import DECLARATION, FIXTURE, FIXTURES, error, example, weights

import nibble_moe
from nibble_moe import _native
from nibble_moe._options import settle
from nibble_moe.vllm import _linears, _saved
from nibble_moe.vllm._experts import Experts
from nibble_moe.vllm._facts import Extent, LayerFacts, NotServed
from nibble_moe.vllm._settings import Settings
from nibble_moe.vllm._sources import StoredBlock, find_block
from nibble_moe.vllm._updates import Updates

X, ROUTE, LOGITS, EXPECTED = example()
STORED = load_file(FIXTURE / "model.safetensors")
FACTS = LayerFacts(
    name="language_model.model.layers.0.mlp.experts",
    dtype=torch.bfloat16,
    hidden=X.shape[1],
    experts=8,
    top_k=2,
    epilogue="SwiGlu",
    needs_interleaving=False,
    has_bias=False,
    weighs_input=False,
    slots=None,
    tensor_parallel=(0, 1),
    expert_parallel=(0, 1),
    max_tokens=16,
)


class Qwen:
    """The fixture's routing, in torch."""

    has_shared = False

    def __init__(self, facts):
        self.held = facts.first_placement()
        self._is_balanced = facts.slots

    def obstacle(self, extent):
        return "it is balanced" if self._is_balanced else None

    def logits(self, x):
        return x.float() @ STORED["model.layers.0.mlp.gate.weight"].to(x.device).float().T

    def choose(self, x, logits):
        best, ids = logits.topk(2)
        return ids, best.softmax(1)

    def summed(self, part):
        return part

    def placement(self):
        return self.held

    def hand_over(self, extent):
        self.extent = extent


def hosted(device, facts=FACTS, source=None):
    """A layer, its surroundings and the memory that its experts are packed in."""
    source = source or StoredBlock(nibble_moe.Checkpoint(FIXTURE)._native, facts, False)
    experts, around = Experts(facts, source), Qwen(facts)
    packed = torch.full((source.packed_bytes,), 0xFF, dtype=torch.uint8, device=device)

    def allocate(is_main, size):
        return packed[:size] if is_main else packed.new_empty(size)

    experts.surround(around)
    options = settle({"max_tokens": facts.max_tokens}, torch.device(device))
    experts.build(options | {"allocate": allocate}, {})
    return experts, around, packed


def update(experts, tensors):
    updates = Updates([experts])
    passed = [name for name, _ in updates.sift(tensors.items())]
    assert updates.finish() == {experts}
    return passed


def doubled(device):
    """The fixture's tensors, with twice its result."""
    return {
        name: (2 * it if name.endswith("down_proj.weight_scale_2") else it).to(device)
        for name, it in STORED.items()
    }


def test_only_its_internals_import_vllm():
    package = Path(nibble_moe.__file__).parent
    imports = re.compile(r"^\s*(from|import) vllm\b", re.MULTILINE)
    found = {it.parent for it in package.rglob("*.py") if imports.search(it.read_text())}
    assert found == {package / "vllm/_internals"}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("fast", "must be an object"),
        ({"activation": "fp8"}, "has no setting `activation`"),
        ({"activations": "int8"}, "one of bf16, fp8, mxfp8, nvfp4"),
        ({"linears": True}, "one of faster, all, none"),
        ({"fuse": "no"}, "true or false"),
        ({"tuning": 3}, "a string"),
    ],
)
def test_a_wrong_setting_is_refused(given, message):
    with pytest.raises(ValueError, match=message):
        Settings.of(given)


def test_a_layer_finds_its_block_by_number_and_then_by_words():
    stored = ["model.language_model.layers.0.mlp", "model.language_model.layers.10.mlp"]
    stored.append("mtp.layers.0.mlp")
    assert find_block("language_model.model.layers.0.mlp.experts", stored) == stored[0]
    assert find_block("model.layers.10.ffn.experts", stored) == stored[1]
    assert find_block("mtp.layers.0.mlp.experts", stored) == stored[2]
    for name, prefixes in (("layers.1.experts", stored), ("c.0.experts", ["a.0", "b.0"])):
        with pytest.raises(NotServed, match="MoE blocks that could be"):
            find_block(name, prefixes)


def test_a_block_runs_and_takes_new_weights(device):
    experts, around, _ = hosted(device)
    assert around.extent is Extent.ROUTER
    x = torch.cat([X] * 3).to(device)
    assert error(experts.run(x).cpu(), torch.cat([EXPECTED] * 3)) < 0.01
    passed = update(experts, doubled(device))
    assert "model.layers.0.mlp.gate.weight" in passed and not any(
        ".experts." in it for it in passed
    )
    assert error(experts.run(x).cpu(), 2 * torch.cat([EXPECTED] * 3)) < 0.01


def test_a_model_with_no_family_keeps_the_hosts_routing(tmp_path):
    folder = shutil.copytree(FIXTURE, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "new"}
    (folder / "config.json").write_text(json.dumps(config))
    source = StoredBlock(nibble_moe.Checkpoint(folder)._native, FACTS, False)
    experts, around, _ = hosted("cpu", source=source)
    assert around.extent is Extent.EXPERTS and "no routing" in experts.left
    assert error(experts.run(X, **ROUTE), EXPECTED) < 0.01


@needs_gpu
def test_a_graph_reads_the_hosts_memory_and_sees_a_reload():
    experts, _, packed = hosted("cuda")
    x, graph = X.cuda(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = experts.run(x)

    def replayed():
        graph.replay()
        return y.cpu()

    # As in sleep, which keeps the addresses.
    asleep = packed.cpu()
    packed.zero_()
    assert not replayed().any()
    packed.copy_(asleep)
    assert error(replayed(), EXPECTED) < 0.01
    packed.fill_(0xFF)
    update(experts, doubled("cuda"))
    assert error(replayed(), 2 * EXPECTED) < 0.01


def balanced(device):
    """Two ranks with twelve slots for the eight experts."""
    facts = [dataclasses.replace(FACTS, slots=12, expert_parallel=(it, 2)) for it in range(2)]
    return [hosted(device, it) for it in facts]


def through_slots(ranks, held, device):
    """Each expert's last copy serves it."""
    slots = torch.tensor([len(held) - 1 - held[::-1].index(it) for it in range(8)])
    route = ROUTE | {"topk_ids": slots[ROUTE["topk_ids"].long()]}
    route = {name: it.to(device) for name, it in route.items()}
    return sum(experts.run(X.to(device), **route).float().cpu() for experts, _, _ in ranks)


def test_balanced_experts_lie_in_their_slots_also_after_a_reload(device):
    ranks = balanced(device)
    assert error(through_slots(ranks, ranks[0][1].held, device), EXPECTED) < 0.01
    moved = [7, 7, 6, 5, 4, 3, 2, 1, 0, 0, 3, 5]
    for experts, around, _ in ranks:
        around.held = moved
        update(experts, doubled(device))
    assert error(through_slots(ranks, moved, device), 2 * EXPECTED) < 0.01


@needs_gpu
def test_experts_move_between_ranks_as_slices():
    ranks = balanced("cuda")
    for first, second in zip(*(experts.slices(packed) for experts, _, packed in ranks)):
        both = torch.cat([first, second]).flip(0)
        first.copy_(both[:6])
        second.copy_(both[6:])
    assert error(through_slots(ranks, ranks[0][1].held[::-1], "cuda"), EXPECTED) < 0.01


def saved_layers(folder, **changes):
    """Version 1 of the saved form, as it was first written."""
    tensors = weights()
    header = {
        "version": 1,
        "layer": FACTS.name,
        "extent": "TOP_K",
        "declaration": DECLARATION,
        "format": "NvFp4",
        "tensor_parallel": [0, 1],
        "expert_parallel": [0, 1],
        "experts": 8,
        "first_expert": 0,
        "local_experts": 8,
        "intermediate": tensors["up.weight"].shape[1],
    }
    tensors["header"] = torch.tensor(list(json.dumps(header | changes).encode()), dtype=torch.uint8)
    save_file({f"a.0.nibble_moe.{name}": it for name, it in tensors.items()}, folder / "part")
    return _saved.read([folder / "part"])


def test_a_state_of_version_1_opens(tmp_path, device):
    experts, around, _ = hosted(device, source=_saved.SavedBlock(saved_layers(tmp_path), FACTS))
    assert around.extent is Extent.TOP_K
    assert error(experts.run(X.to(device), logits=LOGITS.to(device)).cpu(), EXPECTED) < 0.01


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"version": 2}, "of version 2"), ({"tensor_parallel": [1, 2]}, "as it was started then")],
)
def test_a_state_that_does_not_fit_is_refused(changes, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        _saved.SavedBlock(saved_layers(tmp_path, **changes), FACTS)


def test_a_host_that_cannot_allocate_is_an_error_only_on_a_gpu(device):
    def refuse(is_main, size):
        raise torch.OutOfMemoryError("it is full")

    source = nibble_moe.Checkpoint(FIXTURES / "mxfp4_gpt_oss").block()._native
    options = settle({"max_tokens": 4}, torch.device(device)) | {"allocate": refuse}
    if device == "cpu":
        assert isinstance(source.build(options), _native.Module)
    else:
        with pytest.raises(RuntimeError, match="it is full"):
            source.build(options)


def test_a_linear_is_ours_for_few_tokens_and_torchs_for_more(device):
    weight = torch.randn(96, 64, device=device).bfloat16()
    options = settle({"max_tokens": _linears.FEW_TOKENS}, torch.device(device))
    dense, old = _linears.Dense(lambda: _linears.plain(weight), options), weight.clone()
    x = torch.randn(_linears.FEW_TOKENS + 1, 64, device=device).bfloat16()
    weight.neg_()
    assert error(dense.run(x[1:], None, weight), x[1:].float() @ old.float().T) < 0.005
    assert error(dense.run(x, None, weight), x.float() @ weight.float().T) < 0.005
    dense.refresh()
    assert error(dense.run(x, weight[:, 0]), x.float() @ weight.float().T + weight[:, 0]) < 0.005
