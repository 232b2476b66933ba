"""What the vLLM plugin's settings ask of a layer, with no vLLM."""

from unittest import mock

import pytest
import torch

from nibble_moe import Layer
from nibble_moe.vllm import _experts


@pytest.mark.parametrize("wanted", [False, True])
def test_options_reach_the_layer(wanted, tmp_path):
    file = tmp_path / "tuning.toml"
    file.write_text("version = 1")
    settings = _experts.Settings(
        weights="Bf16 as Bf16",
        activations=None,
        epilogue="Relu2",
        gate_up=None,
        bias=False,
        weigh_input=False,
        width=32,
        padded_width=32,
        experts=2,
        top_k=1,
        max_tokens=4,
        batch_invariant=wanted,
        tuning=str(file),
    )
    matrix = torch.zeros(2, 32, 32, dtype=torch.bfloat16)
    # The CPU device is invariant either way and has no schedules, so only the call shows them.
    with mock.patch.object(_experts, "Layer", wraps=Layer) as build:
        _experts.Experts(settings, {"w13_weight": matrix, "w2_weight": matrix}, None)
    assert build.call_args.kwargs["batch_invariant"] is wanted
    assert build.call_args.kwargs["tuning"] == str(file)
