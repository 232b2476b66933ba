"""Dispatch and combine between the expert-parallel ranks of a `torch.distributed` group."""

from __future__ import annotations

import operator
import secrets
import socket
import weakref
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _get_dispatch_mode, _is_tracing, _TorchDispatchModeKey
from torch.autograd.graph import increment_version

from . import _native
from ._autograd import check_derivatives, forbid_backward
from ._layers import Layer
from ._options import checked, positive
from ._warnings import reporting, warn

__all__ = ["Exchange"]

_T = TypeVar("_T")
_TRANSPORTS = ("auto", "peer", "all_to_all")
#: Windows that this rank is done with and others may not be, by a name and those ranks.
_IDLE_WINDOWS: dict[tuple[str, frozenset[int]], object] = {}


def _bringing_its_layer(call: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Counts a round's layer before anything can refuse the call, even Python for its arguments."""

    @wraps(call)
    def counted(self: Exchange, layer: Layer, *others: Any, **named: Any) -> Tensor:
        checked("layer", layer, Layer, "a nibble_moe.Layer")
        self._native.bring(layer._native, layer._prefix)
        return call(self, layer, *others, **named)

    return counted


class Exchange:
    """Sends tokens to the ranks that hold their experts, and adds up what comes back.

    Every rank of the group builds one at the same time, with the same options. It serves all
    layers that have the sizes, types, `dispatch` and experts of the first, one call at a time.
    Every rank must first bring its layers in the same order, by which the ranks tell them apart. It
    must also build them in the same order, unless they come from a checkpoint.

    A call is a graph break under `torch.compile`, and other tracers refuse it. "all_to_all" makes
    four calls a round, and outside a capture waits for the first; gloo's cannot be captured. A
    dropped exchange's "peer" window stays until all ranks have dropped theirs and build another.

    Args:
        layer: This rank's experts.
        group: 2 to 64 ranks. By default, all.
        max_tokens: The most tokens that one rank brings to a call.
        rank_of_expert: The rank of each expert. A rank's layer then holds its experts by rising id,
            and unless their ids are consecutive, its `local_experts` counts them from 0. By
            default, the layers' `local_experts` say where the experts are.
        transport: "peer" writes into the other ranks' memory, and "all_to_all" goes through the
            group. "auto" is the first for GPUs of one machine that can map each other's memory.
        timeout: How many seconds a rank waits for the others. With "all_to_all" the group's own
            timeout applies.

    Attributes:
        transport: "peer" or "all_to_all".
        held_experts: The ids of the experts that this rank holds.
        max_tokens: As given.
    """

    def __init__(
        self,
        layer: Layer,
        *,
        group: dist.ProcessGroup | None = None,
        max_tokens: int = 256,
        rank_of_expert: Iterable[int] | None = None,
        transport: Literal["auto", "peer", "all_to_all"] = "auto",
        timeout: float = 60.0,
    ) -> None:
        checked("layer", layer, Layer, "a nibble_moe.Layer")
        if transport not in _TRANSPORTS:
            raise ValueError(f"`transport` is {transport!r}, but must be one of {_TRANSPORTS}")
        if transport == "peer" and layer.device.type not in _MAPPERS:
            raise ValueError('ranks on the CPU cannot map memory; use `transport="all_to_all"`')
        rank, ranks = dist.get_rank(group), dist.get_world_size(group)
        if rank < 0:
            raise ValueError("this process is not in `group`")
        self._group, self._device = group, layer.device
        self.max_tokens = positive("max_tokens", max_tokens)
        table = None if rank_of_expert is None else _table(rank_of_expert)
        options: dict[str, object] = {
            "ranks": ranks,
            "rank_of_expert": table,
            "max_tokens": self.max_tokens,
            "timeout": checked("timeout", timeout, int | float, "a number of seconds"),
        }
        size = _native.Exchange.window_bytes(layer._native, options)
        self._agree(
            {
                "the release of nibble-moe": _native.VERSION,
                "`max_tokens`": self.max_tokens,
                "`rank_of_expert`": table,
                "`transport`": transport,
                "the type of device": layer.device.type,
                "the layer's width, experts and k": (layer.in_features, layer.experts, layer.top_k),
                "the layer's types": (str(layer.dtype), str(layer.output_dtype)),
                "the bytes that the layer's `dispatch` needs": size,
            }
        )
        if table is None:
            options["rank_of_expert"] = _table_of(self._gather(layer.local_experts), layer.experts)

        mapped = None if transport == "all_to_all" else self._map(size, transport == "peer")
        self.transport = "all_to_all" if mapped is None else "peer"
        self._staging = None
        if mapped is None:
            self._staging = _Staging(size, self._device, group)
            memory = (self._staging.window, self._staging.outbox)
            mapped = [tensor.data_ptr() for tensor in memory], memory
        is_staged = self._staging is not None
        with reporting():
            self._native = _native.Exchange(layer._native, options, rank, is_staged, *mapped)
        self._native.bring(layer._native, layer._prefix)
        self.held_experts = self._native.held_experts
        # No rank may send before all have cleared their windows.
        self._gather(None)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @_bringing_its_layer
    def __call__(
        self,
        layer: Layer,
        x: Tensor,
        *,
        topk_ids: Tensor | None = None,
        topk_weights: Tensor | None = None,
        logits: Tensor | None = None,
        out: Tensor | None = None,
        tokens_per_rank: int | None = None,
    ) -> Tensor:
        """Runs this rank's tokens through all ranks' experts, on the current stream.

        Every rank must call it, even with no tokens. The tensors are those of a `Layer`'s call.

        Args:
            layer: This rank's experts. Its `max_tokens` is at least ranks times `tokens_per_rank`.
            tokens_per_rank: A bound on every rank's token count, which all must give alike. A
                tight one is faster. By default, `max_tokens`.
        """
        bound = self.max_tokens
        if tokens_per_rank is not None:
            bound = positive("tokens_per_rank", tokens_per_rank or 1)
        if _is_tracing() or _get_dispatch_mode(_TorchDispatchModeKey.PROXY) is not None:
            raise RuntimeError("a trace cannot record a round; call the exchange outside it")
        read = {"x": x, "topk_ids": topk_ids, "topk_weights": topk_weights, "logits": logits}
        check_derivatives(read, {"out": out})
        others = topk_ids, topk_weights, logits, out
        result = self._native.run(layer._native, x, others, bound, self._staging)
        increment_version(result)
        forbid_backward([result], read.values())
        self.check()
        return result

    def check(self) -> None:
        """Raises a `RuntimeError` if a rank has timed out or disagreed. It never waits.

        Outputs are NaN from then on, and every rank needs a new exchange.
        """
        self._native.check()

    def _gather(self, value: _T) -> list[_T]:
        """Every rank's value, once all have finished the work that they had queued."""
        values: list[Any] = [None] * dist.get_world_size(self._group)
        if self._device.type == "cuda":
            # NCCL moves objects through the current device.
            with torch.cuda.device(self._device):
                torch.cuda.synchronize()
                dist.all_gather_object(values, value, self._group)
        else:
            dist.all_gather_object(values, value, self._group)
        return values

    def _agree(self, terms: dict[str, object]) -> None:
        first, *others = self._gather(terms)
        for rank, theirs in enumerate(others, 1):
            for name, value in first.items():
                if theirs.get(name) != value:
                    raise ValueError(
                        f"the ranks differ in {name}: rank 0 has {value}, and rank {rank} has "
                        f"{theirs.get(name)}"
                    )

    def _map(self, size: int, is_required: bool) -> tuple[list[int], object] | None:
        """The address of every rank's window, and what keeps them. All ranks get them, or none."""
        mapper = _MAPPERS.get(self._device.type)
        machines = set(self._gather(socket.gethostname()))
        if mapper is None or (len(machines) > 1 and not is_required):
            return None
        self._free_idle_windows()
        outcome: int | str
        try:
            bases, outcome, memory = mapper(size, self._device, self._group)
        except RuntimeError as error:
            outcome = str(error)
        outcomes = self._gather(outcome)
        offsets = [offset for offset in outcomes if isinstance(offset, int)]
        if len(offsets) == len(outcomes):
            return [base + offset for base, offset in zip(bases, offsets)], self._lease(memory)
        reason = next(reason for reason in outcomes if isinstance(reason, str))
        problem = f"the ranks cannot map each other's memory: {reason}"
        if is_required:
            raise RuntimeError(problem)
        warn(f"using all_to_all, since {problem}")
        return None

    def _ranks(self) -> frozenset[int]:
        group = self._group or dist.distributed_c10d._get_default_group()
        return frozenset(dist.get_process_group_ranks(group))

    def _lease(self, memory: object) -> object:
        """Dropping the result leaves the memory idle, since other ranks may still use it."""
        lease, name = _Lease(), self._gather(secrets.token_hex())[0]
        weakref.finalize(lease, _IDLE_WINDOWS.__setitem__, (name, self._ranks()), memory)
        return lease

    def _free_idle_windows(self) -> None:
        """Frees those that all of their ranks are done with."""
        own, *others = map(set, self._gather(list(_IDLE_WINDOWS)))
        for name, ranks in own.intersection(*others):
            if ranks <= self._ranks():
                del _IDLE_WINDOWS[name, ranks]


class _Lease:
    """The native exchange holds it for as long as this rank, or a graph of it, can run a round."""


class _Staging:
    """Moves bytes between the ranks' outboxes and windows, through their group."""

    def __init__(self, size: int, device: torch.device, group: dist.ProcessGroup | None) -> None:
        self.window = torch.zeros(size, dtype=torch.uint8, device=device)
        self.outbox = torch.zeros_like(self.window)
        self._group = group

    def transfer(self, start: int, end: int, to_window: bool) -> None:
        window, outbox = self.window[start:end], self.outbox[start:end]
        target, source = (window, outbox) if to_window else (outbox, window)
        dist.all_to_all_single(target, source, group=self._group)

    def read(self, start: int, end: int) -> bytes:
        if self.window.is_cuda and torch.cuda.is_current_stream_capturing():
            return b""
        return bytes(self.window[start:end].tolist())


def _symmetric_memory(
    size: int, device: torch.device, group: dist.ProcessGroup | None
) -> tuple[list[int], int, object]:
    """Each rank's allocation, this rank's window's offset in its own, and what keeps them."""
    import torch.distributed._symmetric_memory as symmetric

    window = symmetric.empty(size, dtype=torch.uint8, device=device)
    handle = symmetric.rendezvous(window, group or dist.distributed_c10d._get_default_group())
    bases = list(handle.buffer_ptrs)
    return bases, window.data_ptr() - bases[handle.rank], (window, handle)


_MAPPERS = {"cuda": _symmetric_memory}


def _table(rank_of_expert: Iterable[int]) -> list[int]:
    checked("rank_of_expert", rank_of_expert, Iterable, "a sequence of ranks")
    table = [operator.index(rank) for rank in rank_of_expert]
    for expert, rank in enumerate(table):
        if not 0 <= rank < 2**32:
            raise ValueError(f"`rank_of_expert` puts expert {expert} on {rank}, which is no rank")
    return table


def _table_of(held: list[range], experts: int) -> list[int]:
    owners = sorted((expert, rank) for rank, ids in enumerate(held) for expert in ids)
    if [expert for expert, _ in owners] != list(range(experts)):
        raise ValueError(
            f"the ranks' layers hold the experts {held}, but each of the {experts} must be on "
            "exactly one rank; correct `local_experts`, or pass `rank_of_expert`"
        )
    return [rank for _, rank in owners]
