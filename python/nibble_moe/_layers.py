"""Layers, linears and blocks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from torch import Tensor
from typing_extensions import Self, Unpack

from ._module import NOTHING, Module, Routed, build
from ._native import Schedule
from ._options import (
    Activations,
    Options,
    ScaleLayout,
    bounds,
    checked,
    pair,
    positive,
    routed_sizes,
)
from ._warnings import reporting


class Scheduled(Module):
    """A module with one schedule for each token count. A block has one for each of its parts."""

    def schedules(self, tokens: int) -> list[Schedule]:
        """The one in use for this many tokens, then the others worth timing. The CPU has none."""
        return self._native.schedules(positive("tokens", tokens))

    def with_schedule(self, tokens: range, schedule: Schedule) -> Self:
        """Another module, which runs these token counts with `schedule` and the rest as this does.

        It beats what is declared or tuned, and may compile. The two share their packed weights.
        """
        start, stop = bounds("tokens", tokens, "token counts")
        checked("schedule", schedule, Schedule, "one of `schedules(tokens)`")
        with reporting():
            return self._around(self._native.with_schedule(start, stop - 1, schedule))


class Layer(Routed, Scheduled):
    """The routed experts of one MoE layer.

    Building a layer compiles its kernels and packs a copy of the weights, so `tensors` can be
    freed afterwards. The sizes come from `down.weight`.

    Args:
        declaration: Text in the nibble-moe language.
        tensors: The tensors that the declaration calls for, by name, on the CPU or the GPU.
        top_k: Experts per token.
        name: Which `pub layer` to build, if the declaration has several.
        experts: The number of experts over all ranks, if `tensors` holds only some of them.
        local_experts: The ids of those that it holds. Any other id adds nothing.
        activations: What the experts' activations are quantized to, whatever is declared.
        options: See `Options`.
    """

    def __init__(
        self,
        declaration: str,
        tensors: Mapping[str, Tensor],
        *,
        top_k: int,
        name: str | None = None,
        experts: int | None = None,
        local_experts: range | None = None,
        activations: Activations | None = None,
        **options: Unpack[Options],
    ) -> None:
        routed = routed_sizes(top_k, experts, local_experts, activations)
        super().__init__(build("layer", declaration, name, tensors, routed, options))

    def forward(
        self,
        x: Tensor,
        *,
        topk_ids: Tensor | None = None,
        topk_weights: Tensor | None = None,
        logits: Tensor | None = None,
        out: Tensor | None = None,
        unsummed: bool = False,
        routing_out: tuple[Tensor, Tensor] | None = None,
        input_scales: Tensor | None = None,
        scale_layout: ScaleLayout = "linear",
    ) -> Tensor:
        """Runs the layer on the current stream.

        Args:
            x: [..., hidden], of the declared precision.
            topk_ids: int32 or int64 [..., top_k].
            topk_weights: float32 [..., top_k], used as given.
            logits: [..., experts], if the declaration has `routing`. They give the weights, and
                without `topk_ids` also the ids.
            out: Where to write the result. By default, a new tensor.
            unsummed: Leaves the result as [..., top_k, hidden], for the caller to weight and add.
            routing_out: With `logits`, where to write the int32 ids and float32 weights.
            input_scales: Takes `x` as codes with these block scales, as from a `Quantizer`.
            scale_layout: How those scales are laid out.
        """
        written = (out, *pair("routing_out", routing_out), None)
        read = topk_ids, topk_weights, logits, input_scales
        return self._run(x, read, written, scale_layout, bool(unsummed))

    def with_schedule(self, tokens: range, schedule: Schedule) -> Self:
        forced = super().with_schedule(tokens, schedule)
        forced.token_table, forced._prefix = self.token_table, self._prefix
        return forced

    if TYPE_CHECKING:
        __call__ = forward


class Linear(Scheduled):
    """One quantized matrix, such as a language model's head. The sizes come from `weight`.

    The arguments are those of `Layer`, for a `pub linear`.
    """

    def __init__(
        self,
        declaration: str,
        tensors: Mapping[str, Tensor],
        *,
        name: str | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(build("linear", declaration, name, tensors, None, options))

    def forward(self, x: Tensor, *, out: Tensor | None = None) -> Tensor:
        """Takes [..., in_features] to [..., out_features], on the current stream."""
        return self._run(x, NOTHING, (out, None, None, None))

    if TYPE_CHECKING:
        __call__ = forward


class Block(Routed):
    """A model's whole MoE module: the router, the routed experts and what surrounds them.

    The arguments are those of `Layer`, for a `pub block`. The router says how many experts
    there are.
    """

    def __init__(
        self,
        declaration: str,
        tensors: Mapping[str, Tensor],
        *,
        top_k: int,
        name: str | None = None,
        local_experts: range | None = None,
        activations: Activations | None = None,
        **options: Unpack[Options],
    ) -> None:
        routed = routed_sizes(top_k, None, local_experts, activations)
        super().__init__(build("block", declaration, name, tensors, routed, options))

    def forward(
        self,
        x: Tensor,
        *,
        topk_ids: Tensor | None = None,
        out: Tensor | None = None,
        routing_out: tuple[Tensor, Tensor] | None = None,
        logits_out: Tensor | None = None,
    ) -> Tensor:
        """Runs the block on the current stream.

        Args:
            x: [..., hidden], of the declared precision.
            topk_ids: int32 or int64 [..., top_k], in place of the router's choice. The router
                still gives their weights.
            out: Where to write the result. By default, a new tensor.
            routing_out: Where to write the int32 ids and float32 weights, both [..., top_k].
            logits_out: Where to write the router's logits, float32 [..., its rows].
        """
        written = (out, *pair("routing_out", routing_out), logits_out)
        return self._run(x, (topk_ids, None, None, None), written)

    if TYPE_CHECKING:
        __call__ = forward
