"""The peers: what each one serves, and what it needs staged."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple, get_args

from workload import GROUP_SIZE, AnyWorkload, Format

BASELINE = "bf16"  # reads 16-bit weights, so it is shown but never ranked
DENSE_BASELINE = "cublas"  # where other peers ran too, it gets a summary of its own


class Peer(NamedTuple):
    modes: Collection[str]
    formats: Collection[str]
    parts: Collection[str]  #: the files and folders of stage.py's that it reads

    def serves(self, work: AnyWorkload) -> bool:
        return work.mode in self.modes and work.format in self.formats


_FOUR_BITS, _WIDE = tuple(GROUP_SIZE), ("fp8", "bf16")
PEERS = {
    "frost": Peer(["routed"], _FOUR_BITS, ["frost"]),
    DENSE_BASELINE: Peer(["linear", "block"], get_args(Format), []),
    "humming": Peer(["routed", "linear"], [*_FOUR_BITS, "fp8"], ["vllm", "humming"]),
    "marlin": Peer(["routed"], _FOUR_BITS, ["vllm"]),
    "ogs": Peer(["routed"], ["mxfp4"], ["vllm", "triton_kernels"]),
    "tinygemm": Peer(["linear"], ["int4"], []),
    "triton": Peer(["routed"], _WIDE, ["vllm", "triton_tables"]),
    "deepgemm": Peer(["routed"], _WIDE, ["deepgemm.tar.xz"]),
    "colonels": Peer(["routed"], _WIDE, ["vllm", "colonels.tar.xz"]),
    "grouped_mm": Peer(["routed"], ["bf16"], ["vllm"]),
    BASELINE: Peer(["routed"], _FOUR_BITS, ["vllm"]),
}


def adapter_file(peer: str) -> Path:
    return Path(__file__).resolve().parent / "peers" / f"peer_{peer}.py"


def suited(workloads: Collection[AnyWorkload]) -> list[str]:
    """The peers that serve any of these workloads."""
    return [name for name, peer in PEERS.items() if any(map(peer.serves, workloads))]


def missing_parts(peers: Iterable[str], staged: Path | None) -> list[str]:
    parts = dict.fromkeys(part for name in peers for part in PEERS[name].parts)
    return [part for part in parts if staged is None or not (staged / part).exists()]
