"""Where an MoE layer's weights come from: a checkpoint, through the reader of every other host."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from .. import Block, Layer, _native
from .._module import Routed
from .._options import routed_sizes
from .._warnings import reporting
from ._facts import Extent, LayerFacts, NotServed, first_reason

_WHOLE = (0, 1)


class Recipe(Protocol):
    """One module's declaration and tensors."""

    declaration: str

    def tensors(self) -> dict[str, Tensor]: ...

    def build(self, options: dict[str, object]) -> _native.Module: ...


@dataclass
class Gathered:
    """A recipe whose tensors are torch's."""

    kind: str
    declaration: str
    tensors: Callable[[], dict[str, Tensor]]
    top_k: int
    experts: int
    local: range

    def build(self, options: dict[str, object]) -> _native.Module:
        sizes = routed_sizes(self.top_k, self.experts, self.local)
        return _native.Module(self.kind, self.declaration, None, self.tensors(), sizes, options)


def build(recipe: Recipe, options: dict[str, object]) -> Routed:
    with reporting():
        native = recipe.build(options)
    return (Block if native.kind == "block" else Layer)._around(native)


@contextmanager
def refusals() -> Iterator[None]:
    """Surrounds the reader, where whatever it refuses can still be left to vLLM."""
    try:
        with reporting():
            yield
    except ValueError as error:
        raise NotServed(str(error)) from None


def find_block(name: str, prefixes: list[str]) -> str:
    """The checkpoint's block for vLLM's layer. Models rename modules, but keep their numbers."""

    def split(path: str) -> tuple[list[str], set[str]]:
        return re.findall(r"(?<![^.])\d+(?![^.])", path), set(path.split("."))

    numbers, words = split(name)
    distances = {it: len(words ^ split(it)[1]) for it in prefixes if split(it)[0] == numbers}
    nearest = [it for it in distances if distances[it] == min(distances.values())]
    if len(nearest) != 1:
        raise NotServed(f"the checkpoint has {len(nearest)} MoE blocks that could be `{name}`")
    return nearest[0]


class StoredBlock:
    """One rank's part of a checkpoint's block. Making one raises `NotServed` on all ranks alike.

    Attributes:
        format: That of its experts, in our language.
        packed_bytes: Room for this rank's experts, at any extent.
    """

    def __init__(self, checkpoint: _native.Checkpoint, facts: LayerFacts, quantizes: bool) -> None:
        self._checkpoint, self._facts, self._quantizes = checkpoint, facts, quantizes
        rank, ranks = facts.expert_parallel
        each, rest = divmod(facts.slots or facts.experts, ranks)
        start = rank * each + min(rank, rest)
        self._local = range(start, start + each + (rank < rest))
        with refusals():
            self._prefix = find_block(facts.name, checkpoint.blocks)
            self._experts_names = self._names(Extent.EXPERTS, _WHOLE)
            found = self._describe(Extent.EXPERTS, facts.tensor_parallel[0])
        self._check(found, can_all_ranks_hold_some=each > 0)
        self.format = found.format
        sizes = found.sizes, (len(self._local), facts.slots or facts.experts)
        declarations = [found.declaration]
        if not facts.slots and self.obstacle(Extent.TOP_K) is None:
            declarations.append(self._describe(Extent.TOP_K).declaration)
        self.packed_bytes = max(_native.packed_bytes(it, "layer", *sizes) for it in declarations)

    def obstacle(self, extent: Extent) -> str | None:
        """Why the checkpoint and its family cannot give this much."""
        try:
            with refusals():
                found = self._describe(extent)
                self._names(extent, _WHOLE)
        except NotServed as reason:
            return str(reason)
        if not found.has_routing or found.by_token_id:
            return "the model's family has no routing that follows from logits"
        if found.has_more:
            return "the model's block has norms, latent projections or identity experts"
        if found.weighs_input != self._facts.weighs_input:
            return "vLLM and the model's family apply the weights at different ends"
        if extent is Extent.SHARED and not found.shared_modules:
            return "the model's family has no shared expert"
        return None

    def needed_names(self, extent: Extent) -> set[str]:
        """The stored tensors that this rank reads."""
        return self._names(extent, _WHOLE if self._facts.slots else self._facts.expert_parallel)

    def taken_names(self, extent: Extent) -> set[str]:
        """The stored tensors that vLLM has no place for, of whichever rank."""
        if extent is not Extent.SHARED:
            return self._experts_names
        modules = tuple(self._describe(extent).shared_modules)
        shared = {it for it in self.needed_names(extent) if it.startswith(modules)}
        return self._experts_names | shared

    def read(
        self,
        extent: Extent,
        placement: Callable[[], list[int]],
        given: _native.StoredTensors | None = None,
    ) -> Recipe:
        """From the files, or from tensors that are `given` under the files' names."""
        facts = self._facts

        def weights(part: tuple[int, int]) -> _native.Weights:
            checkpoint = self._checkpoint_for(extent, part)
            checkpoint = checkpoint if given is None else checkpoint.holding(given)
            with reporting():
                return checkpoint.weights(extent.kind, self._prefix)

        if not facts.slots:
            return weights(facts.expert_parallel)
        held = placement()[self._local.start : self._local.stop]
        singles = [weights((expert, facts.experts)) for expert in held]
        if any(it.declaration != singles[0].declaration for it in singles):
            raise ValueError("experts that differ in format cannot be balanced")

        def joined() -> dict[str, Tensor]:
            each = [it.tensors() for it in singles]
            return {name: torch.cat([it[name] for it in each]) for name in each[0]}

        declaration = singles[0].declaration
        return Gathered("layer", declaration, joined, facts.top_k, facts.slots, self._local)

    def _check(self, found: _native.Description, can_all_ranks_hold_some: bool) -> None:
        facts = self._facts
        stored, theirs = (found.sizes[0], found.experts), (facts.hidden, facts.experts)
        obstacles = {
            f"vLLM's hidden size and experts are {theirs}, but the checkpoint's {stored}": (
                stored != theirs
            ),
            "some rank would hold no expert": not can_all_ranks_hold_some,
            "each expert's result has a norm": found.has_more,
            "vLLM's experts have biases, but not the checkpoint's": (
                facts.has_bias and not found.has_bias
            ),
            "vLLM takes gate and up rows to alternate, but not the model's family": (
                facts.needs_interleaving and found.is_in_halves
            ),
            "act-order weights cannot be moved by load balancing": (
                facts.slots and found.has_group_index
            ),
        }
        if reason := first_reason(obstacles):
            raise NotServed(reason)

    def _names(self, extent: Extent, part: tuple[int, int]) -> set[str]:
        return self._checkpoint_for(extent, part).sources(extent.kind, self._prefix)

    def _describe(self, extent: Extent, tensor_rank: int = 0) -> _native.Description:
        # Rounding one expert shows the format of all.
        part = (0, self._facts.experts) if self._quantizes else _WHOLE
        checkpoint = self._checkpoint_for(extent, part, tensor_rank)
        return checkpoint.describe(extent.kind, self._prefix)

    def _checkpoint_for(
        self, extent: Extent, part: tuple[int, int], tensor_rank: int | None = None
    ) -> _native.Checkpoint:
        facts, (rank, ranks) = self._facts, self._facts.tensor_parallel
        decided: dict[str, object] = {
            "precision": str(facts.dtype),
            "top_k": facts.top_k,
            "epilogue": facts.epilogue,
            "routes": extent is Extent.EXPERTS,
            # Of a routing, only this field affects weights that a call brings.
            "routing": "TopK { apply_weights: Input }" if facts.weighs_input else None,
            "keeps_shared": extent is not Extent.SHARED,
        }
        tensor_parallel = rank if tensor_rank is None else tensor_rank, ranks
        return self._checkpoint.for_host(tensor_parallel, part, decided)
