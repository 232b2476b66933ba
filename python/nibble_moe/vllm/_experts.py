"""One rank's part of an MoE layer, from its first build through every reload."""

from __future__ import annotations

from torch import Tensor

from .. import _native
from .._batches import in_batches
from .._module import Routed
from . import _saved, _trial
from ._facts import Extent, LayerFacts, NotServed, Surroundings
from ._saved import SavedBlock
from ._sources import StoredBlock, build


class Experts:
    """Its routed experts, and whatever else of their block can be shown to be ours.

    Attributes:
        left: Why the next larger extent is not ours, if the block has more.
        needed: The stored tensors that a reload must bring.
        taken: Those that vLLM must not see, since it has no place for them.
    """

    module: Routed

    def __init__(self, facts: LayerFacts, source: StoredBlock | SavedBlock) -> None:
        self.facts, self.source = facts, source
        self.extent, self.is_built, self._is_reloaded = Extent.EXPERTS, False, False
        self.left: str | None = None
        self.needed: set[str] = set()
        self.taken = source.taken_names(self.extent) if isinstance(source, StoredBlock) else set()

    def surround(self, around: Surroundings) -> None:
        """Once the model exists, and before it is loaded."""
        self._around = around
        # An outer model surrounds the layers of its language model once more.
        if isinstance(self.source, SavedBlock) and self.extent != self.source.extent:
            self.extent = self.source.extent
            for extent in list(Extent)[1 : self.extent + 1]:
                if reason := around.obstacle(extent):
                    raise ValueError(
                        f"`{self.facts.name}` was saved with its {extent.last_part}, which cannot "
                        f"be ours now, since {reason}; start the server as it was started then"
                    )
            around.hand_over(self.extent)

    def build(self, options: dict[str, object], refuted: dict[object, str]) -> None:
        """`refuted` has the reasons of the model's failed trials, which are not worth repeating."""
        if isinstance(self.source, SavedBlock):
            self.module, self.is_built = build(self.source.recipe, options), True
            return
        for extent in reversed(self._possible_extents(self.source)):
            recipe = self.source.read(extent, self._around.placement)
            # Ranks differ in their declarations, but must agree on what to try.
            if (key := (extent, self.source.format)) not in refuted:
                self.module = build(recipe, options)
                try:
                    if extent is not Extent.EXPERTS:
                        _trial.check(self.module, extent, self._around)
                    break
                except NotServed as reason:
                    refuted[key] = str(reason)
            self.left = refuted[key]
        self.extent, self._declaration, self.is_built = extent, recipe.declaration, True
        self.needed, self.taken = self.source.needed_names(extent), self.source.taken_names(extent)
        self._around.hand_over(extent)

    def _possible_extents(self, source: StoredBlock) -> list[Extent]:
        possible = [Extent.EXPERTS]
        for extent in list(Extent)[1 : None if self._around.has_shared else Extent.SHARED]:
            self.left = self._around.obstacle(extent) or source.obstacle(extent)
            if self.left:
                break
            possible.append(extent)
        return possible

    def replace(self, given: _native.StoredTensors) -> None:
        """Takes the `needed` tensors at the old addresses, so that captured graphs stay valid."""
        assert isinstance(self.source, StoredBlock)
        recipe = self.source.read(self.extent, self._around.placement, given)
        if recipe.declaration != self._declaration:
            raise ValueError(
                f"the new weights of `{self.facts.name}` are\n{recipe.declaration}\nbut the server "
                f"was started with\n{self._declaration}\nRestart it to change a format"
            )
        self.module.replace_weights(recipe.tensors())
        self._is_reloaded = True

    def state(self) -> dict[str, Tensor]:
        """What stands for it in a `state_dict`."""
        if isinstance(self.source, SavedBlock):
            return self.source.entries
        if not self.is_built:
            return {}
        if self._is_reloaded:
            raise RuntimeError(
                f"`{self.facts.name}` has been reloaded, and its new weights exist only in packed "
                "form; save the model from a server that was started on those weights"
            )
        recipe = self.source.read(self.extent, self.facts.first_placement)
        return _saved.entries(self.facts, self.extent, self.module, recipe, self.source.format)

    def slices(self, packed: Tensor) -> list[Tensor]:
        """Views of the experts' memory with a row for each, by which they can be moved."""
        count = len(self.module.local_experts)
        return [
            packed[start:end].view(count, -1) for start, end in self.module._native.expert_runs()
        ]

    def run(self, x: Tensor, **routing: Tensor) -> Tensor:
        """This rank's part of the result. A CUDA graph can capture it."""
        if not self.is_built:
            raise RuntimeError(f"`{self.facts.name}` is called before its weights are loaded")
        per_token = {name: tensor.contiguous() for name, tensor in routing.items()}
        return in_batches(self.module, self.facts.max_tokens, x.contiguous(), **per_token)
