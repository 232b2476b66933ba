"""What vLLM says about one of its MoE layers, in our own terms."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Protocol

import torch
from torch import Tensor


class NotServed(Exception):
    """Its text completes "this is left to vLLM, since"."""


def first_reason(obstacles: Mapping[str, object]) -> str | None:
    """Of reasons, each with whether it applies."""
    return next((reason for reason, applies in obstacles.items() if applies), None)


class Extent(IntEnum):
    """How much of an MoE block is ours. Each includes those before it."""

    EXPERTS = 0
    TOP_K = 1
    ROUTER = 2
    SHARED = 3

    @property
    def kind(self) -> str:
        """The kind of module that serves it."""
        return "block" if self >= Extent.ROUTER else "layer"

    @property
    def last_part(self) -> str:
        return ("experts", "top-k", "router", "shared expert")[self]


@dataclass(frozen=True, kw_only=True)
class LayerFacts:
    """What is known before the rest of the model exists.

    Attributes:
        name: vLLM's, which need not be the checkpoint's.
        epilogue: In our language.
        needs_interleaving: Whether gate and up rows alternate in the model's fused matrices.
        slots: With load balancing, the experts and their copies over all ranks.
        tensor_parallel: (rank, ranks), as is `expert_parallel`.
    """

    name: str
    dtype: torch.dtype
    hidden: int
    experts: int
    top_k: int
    epilogue: str
    needs_interleaving: bool
    has_bias: bool
    weighs_input: bool
    slots: int | None
    tensor_parallel: tuple[int, int]
    expert_parallel: tuple[int, int]
    max_tokens: int

    def first_placement(self) -> list[int]:
        """The expert that each slot holds before any load balancing."""
        return [slot % self.experts for slot in range(self.slots or self.experts)]


class Surroundings(Protocol):
    """The rest of a layer's block, as vLLM would run it."""

    @property
    def has_shared(self) -> bool: ...

    def obstacle(self, extent: Extent) -> str | None:
        """Why the last part of this extent must stay vLLM's, whatever it computes."""

    def logits(self, x: Tensor) -> Tensor: ...

    def choose(self, x: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The ids, and the weights with every factor that vLLM applies to the routed experts."""

    def shared(self, x: Tensor) -> Tensor: ...

    def summed(self, part: Tensor) -> Tensor:
        """Over the ranks whose outputs vLLM adds up. All of them must call it."""

    def placement(self) -> list[int]:
        """With load balancing, the expert that each slot now holds."""

    def hand_over(self, extent: Extent) -> None:
        """Stops vLLM from running what is ours."""


#: Gives memory for packed weights, by whether they are the routed experts' and by their bytes.
Allocate = Callable[[bool, int], Tensor]
