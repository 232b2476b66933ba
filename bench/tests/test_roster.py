"""Which peers run on which cells, and what is staged for them."""

import json
from pathlib import Path

import pytest

from referee import MODES
from roster import PEERS, adapter_file, missing_parts, suited
from stage import STEPS

BENCH = Path(__file__).parents[1]


def test_every_peer_has_an_adapter_and_steps_that_stage_it():
    assert set(map(adapter_file, PEERS)) == set(BENCH.resolve().glob("peers/peer_*.py"))
    assert set(missing_parts(PEERS, None)) == set(STEPS)


@pytest.mark.parametrize(
    ("mode", "file", "peers"),
    [
        ("routed", "workloads.json", "frost humming marlin ogs bf16"),
        ("routed", "wide.json", "humming triton deepgemm colonels grouped_mm"),
        ("routed", "other_fp8.json", "humming triton deepgemm colonels"),
        ("linear", "linears.json", "cublas humming tinygemm"),
        ("block", "blocks.json", "cublas"),
    ],
)
def test_the_default_peers_suit_the_cells(mode, file, peers):
    workloads = json.loads((BENCH / file).read_text())["workloads"]
    assert suited([MODES[mode][0](name, **it) for name, it in workloads.items()]) == peers.split()


def test_only_the_chosen_peers_absent_parts_are_staged(tmp_path):
    (tmp_path / "vllm").mkdir()
    assert missing_parts(["marlin", "triton", "cublas"], tmp_path) == ["triton_tables"]
