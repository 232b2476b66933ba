"""The line of the log that says what is ours and what stays vLLM's."""

from collections import Counter

from ._experts import Experts
from ._facts import Extent


class Report:
    def __init__(self) -> None:
        self._served: Counter[str] = Counter()
        self._left: Counter[str] = Counter()

    def serve(self, what: str) -> None:
        self._served[what] += 1

    def leave(self, what: str, reason: str) -> None:
        self._left[f"{what}, since {' '.join(reason.split())}"] += 1

    def add(self, layer: Experts) -> None:
        parts = [it.last_part for it in Extent if Extent.EXPERTS < it <= layer.extent]
        self.serve(" + ".join([f"{layer.source.format} experts", *parts]))
        if layer.left:
            self.leave(Extent(layer.extent + 1).last_part, layer.left)

    def served(self) -> str:
        return _listed(self._served)

    def left(self) -> str:
        return _listed(self._left)

    def __str__(self) -> str:
        line = f"nibble-moe serves {self.served() or 'nothing of this model'}."
        return f"{line} It leaves to vLLM {self.left()}." if self._left else line


# Reasons may name their layers, and then no two are the same.
_MOST_LISTED = 8


def _listed(counts: Counter[str]) -> str:
    listed = [f"{count} x {what}" for what, count in counts.items()]
    if len(listed) > _MOST_LISTED:
        listed[_MOST_LISTED:] = [f"and {sum(list(counts.values())[_MOST_LISTED:])} more"]
    return "; ".join(listed)
