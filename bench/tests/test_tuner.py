"""The choice among a peer's tactics."""

import pytest

from layer import Batch, random_batches, random_layer, reference
from measure import COMPILING
from peers.tuner import Tuned, Unusable
from workload import Workload

WORK = Workload("bf16", "bf16", 64, 32, 8, 2, "swiglu", bias=False)
LAYER = random_layer(WORK, "cpu")
MILLISECONDS = {"declines": 1, "off by 5%": 2, "fast": 3, "slow": 4}


def run(tactic, *batch):
    if tactic == "declines":
        raise Unusable(tactic)
    (exact,) = reference(LAYER, [Batch(*batch)])
    return (exact * (1.05 if tactic == "off by 5%" else 1)).bfloat16()


@pytest.fixture(autouse=True)
def no_clock(monkeypatch):
    monkeypatch.setattr(Tuned, "_milliseconds", lambda self, tactic, *_: MILLISECONDS[tactic])


@pytest.mark.parametrize(
    ("variant", "tactic"), [("tuned-sum16", "fast"), ("tuned-a8", "off by 5%")]
)
def test_the_fastest_tactic_within_the_variants_limits_is_chosen(variant, tactic):
    assert Tuned(variant, LAYER, [3], run, lambda _: sorted(MILLISECONDS)).chosen == {3: tactic}


def test_a_size_with_no_usable_tactic_fails():
    tuned = Tuned("tuned", LAYER, [3], run, lambda _: ["declines"])
    with pytest.raises(RuntimeError, match="declines"):
        tuned(*random_batches(WORK, 3, "cpu")[0])


def test_nothing_is_tuned_while_workers_share_the_card(monkeypatch):
    monkeypatch.setenv(COMPILING, "1")
    assert not Tuned("tuned", LAYER, [3], run, lambda _: ["fast"]).chosen
