"""The vLLM plugin's forward function with no vLLM, on the calls that `make test-vllm` saved."""

import json
import os
from pathlib import Path

import pytest
import torch

from nibble_moe.vllm._experts import Experts, Settings

FOLDER = os.environ.get("NIBBLE_MOE_VLLM_CALLS")
pytestmark = pytest.mark.skipif(not FOLDER, reason="NIBBLE_MOE_VLLM_CALLS is not set")
# Every format and tensor, both uneven splits, and both kinds of expert map.
CALLS = [
    "modelopt_nvfp4_split_scales_mixtral",
    "modelopt_nvfp4_nemotron_h-tensor-1",
    "ct_nvfp4_glm5-expert-1",
    "mxfp4_gpt_oss-tensor-1",
    "mxfp4_deepseek_v4",
    "ct_int4_kimi_k2-tensor-0",
    "ct_int4_asym_deepseek_v3-round_robin-1",
    "in_batches",
]


def replayable(function, device):
    """On a GPU, the function captured with no call before, as a graph that returns its output."""
    if device == "cpu":
        return function
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = function()
    return lambda: graph.replay() or output


@pytest.mark.parametrize("name", CALLS)
def test_a_saved_call_is_replayed(name, device):
    call = torch.load(Path(FOLDER) / f"{name}.pt", map_location=device)
    settings = Settings(**json.loads(call["settings"]))
    experts = Experts(settings, call["parameters"], call["expert_map"])
    x, weights, ids = arguments = [torch.zeros_like(it) for it in call["arguments"]]
    replay = replayable(lambda: experts.forward(x, weights, ids), device)

    def check(expected):
        error = (replay().float() - expected).norm(dim=1)
        assert (error <= 0.01 * expected.norm(dim=1)).all(), error / expected.norm(dim=1)

    for order in (lambda rows: rows, lambda rows: rows.flip(0)):
        for argument, saved in zip(arguments, call["arguments"]):
            argument.copy_(order(saved))
        expected = order(call["output"]).float()
        check(expected)
    # vLLM marks the rows that pad a graph's batch with -1, and leaves anything in them.
    for no_expert in (-1, -2, settings.experts, settings.experts + 1, 2**31 - 1):
        ids[::2], x[::2], expected[::2] = no_expert, torch.nan, 0
        check(expected)
