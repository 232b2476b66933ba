"""Listing and forcing the schedules of a layer or a linear."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from . import _native
from ._module import Module
from ._options import bounds, checked, positive
from ._warnings import reporting

if TYPE_CHECKING:
    from typing_extensions import Self


@dataclass(frozen=True, repr=False)
class Schedule:
    """The kernels that run a call, from a module's `schedules`. Its text is for people."""

    _knobs: _native.Schedule

    def __repr__(self) -> str:
        return str(self._knobs)


class Scheduled(Module):
    """A module with one schedule for each token count. A block has one for each of its parts."""

    def schedules(self, tokens: int) -> list[Schedule]:
        """The one in use for this many tokens, then the others worth timing. The CPU has none."""
        return [Schedule(it) for it in self._native.schedules(positive("tokens", tokens))]

    def with_schedule(self, tokens: range, schedule: Schedule) -> Self:
        """Another module, which runs these token counts with `schedule` and the rest as this does.

        It beats what is declared or tuned, and may compile. The two share their packed weights.
        """
        start, stop = bounds("tokens", tokens, "token counts")
        checked("schedule", schedule, Schedule, "one of `schedules(tokens)`")
        with reporting():
            return self._around(self._native.with_schedule(start, stop - 1, schedule._knobs))
