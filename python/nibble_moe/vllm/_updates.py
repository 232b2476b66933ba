"""Taking our tensors out of the stream that vLLM loads a model from, at its start or later."""

from collections.abc import Iterable, Iterator

from torch import Tensor

from .. import _native
from ._experts import Experts

Named = tuple[str, Tensor]


class Updates:
    """A reload may come in several calls and any order. A layer changes once it is whole.

    Attributes:
        loaded: The layers that the present load has reached: at the start with any tensor, and
            later with all.
    """

    def __init__(self, layers: list[Experts]) -> None:
        self._layers = layers
        self.begin()

    def begin(self) -> None:
        """Forgets the tensors of any load that has failed."""
        self.loaded: set[Experts] = set()
        self._waiting: dict[Experts, tuple[_native.StoredTensors, set[str]]] = {}
        self._owners: dict[str, Experts] | None = None

    def sift(self, weights: Iterable[Named]) -> Iterator[Named]:
        """Gives those that vLLM loads itself. It keeps its routers' matrices, whoever runs them."""
        if self._owners is None:
            self._owners = {name: it for it in self._layers for name in it.needed | it.taken}
        owners = self._owners
        for name, tensor in weights:
            if (layer := owners.get(name)) is None:
                yield name, tensor
                continue
            if not layer.is_built:
                self.loaded.add(layer)
            elif name in layer.needed:
                self._collect(layer, name, tensor)
            if name not in layer.taken:
                yield name, tensor

    def _collect(self, layer: Experts, name: str, tensor: Tensor) -> None:
        if layer not in self._waiting:
            self._waiting[layer] = _native.StoredTensors(), set(layer.needed)
        given, lacking = self._waiting[layer]
        given.add(name, tensor)
        lacking.discard(name)
        if not lacking:
            del self._waiting[layer]
            layer.replace(given)
            self.loaded.add(layer)

    def finish(self) -> set[Experts]:
        """Ends a load, and gives the layers that it reached."""
        loaded, waiting = self.loaded, self._waiting
        self.begin()
        for layer, (_, lacking) in waiting.items():
            raise ValueError(
                f"the update brings some tensors of `{layer.facts.name}`, but lacks "
                f"{len(lacking)}, such as `{min(lacking)}`; a block's are packed together, so send "
                "them all. Its experts are as they were"
            )
        return loaded
