"""What vLLM runs around a layer of routed experts, and how to stop it."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.fused_moe.router.fused_moe_router import FusedMoERouter
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.linear import LinearBase

from .._facts import Extent, LayerFacts, NotServed, first_reason


class _OwnLogits(MoERunner):
    """For a model that makes the logits itself. The compiler drops that work once it is unused."""

    def forward(
        self, hidden_states: Tensor, router_logits: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        result: Tensor = super().forward(hidden_states, hidden_states, *args, **kwargs)
        return result


class _Reached(Exception):
    """Ends a model's block where it calls the runner."""


@contextmanager
def _on_trial(what: str) -> Iterator[None]:
    """A model's own code may need a running engine, and then nothing can be shown about it."""
    try:
        yield
    except (AssertionError, AttributeError, TypeError, ValueError) as error:
        raise NotServed(f"vLLM's {what} cannot be tried alone: {error!r}") from error


class Block:
    """The `Surroundings` of a runner, which is a child of `parent`."""

    def __init__(
        self, runner: MoERunner, parent: torch.nn.Module, facts: LayerFacts, fuse: bool
    ) -> None:
        self._runner, self._parent, self._facts, self._fuse = runner, parent, facts, fuse
        self._returns_experts = get_current_vllm_config().aux_output_config.enabled
        self.has_shared = runner.shared_experts is not None
        self._router: list[Tensor] = []
        #: The ids that the parameters had which it took from vLLM's modules.
        self.removed: set[int] = set()

    def obstacle(self, extent: Extent) -> str | None:
        runner, moe, router = self._runner, self._runner.moe_config, self._runner.router
        takes_more = len(inspect.signature(self._parent.forward).parameters) != 1
        obstacles = {
            Extent.TOP_K: {
                "`fuse` is off": not self._fuse,
                "expert load balancing is on": self._facts.slots,
                "requests may ask for the chosen experts": self._returns_experts,
                "the model has a runner of its own": type(runner) is not MoERunner,
                "its choice depends on the tokens' ids": (
                    moe.has_hash_routing or router.bias_vl is not None
                ),
                "the model's router prepares its logits": (
                    type(router).prepare_monolithic_logits
                    is not FusedMoERouter.prepare_monolithic_logits
                ),
                "vLLM spreads the routing's scale over the layer in float16": (
                    moe.in_dtype == torch.float16 and runner.routed_scaling_factor != 1
                ),
            },
            Extent.ROUTER: {
                "tokens cross between ranks after it": (
                    moe.dp_size * moe.pcp_size > 1 or moe.is_sequence_parallel
                ),
                "the model transforms the experts' input or output": (
                    runner.routed_input_transform is not None
                    or runner.routed_output_transform is not None
                ),
                "vLLM fuses it with the shared expert's gate": runner._fse_fuse_gate,
                "the model's logits may depend on more than the experts' input": (
                    runner.gate is None and takes_more
                ),
            },
            Extent.SHARED: {},
        }[extent]
        return first_reason(obstacles)

    def logits(self, x: Tensor) -> Tensor:
        with _on_trial("router"):
            seen, logits = self._arguments_of_runner(x)
            if not torch.equal(seen, x):
                raise NotServed("the model changes its input between the block and the experts")
            found: Tensor = logits if self._runner.gate is None else self._runner.gate(x)[0]
        return found

    def _arguments_of_runner(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if self._runner.gate is not None:
            return x, x

        def stop(hidden_states: Tensor, router_logits: Tensor, *_: object, **__: object) -> None:
            raise _Reached(hidden_states, router_logits)

        self._runner.forward = stop
        try:
            self._parent(x.clone())
        except _Reached as reached:
            return reached.args[0], reached.args[1]
        finally:
            del self._runner.forward
        raise NotServed("the model's block does not call its experts")

    def choose(self, x: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        with _on_trial("top-k"):
            weights, ids = self._runner.router.select_experts(x, logits, torch.int32)
        return ids, weights.float() * self._runner.routed_scaling_factor

    def shared(self, x: Tensor) -> Tensor:
        with _on_trial("shared expert"):
            result: Tensor = self._runner.shared_experts._layer(x)
        return result

    def summed(self, part: Tensor) -> Tensor:
        total, moe = part.to("cpu", copy=True), self._runner.moe_config
        if moe.tp_size * moe.ep_size > 1:
            torch.distributed.all_reduce(total, group=get_tp_group().cpu_group)
        return total

    def placement(self) -> list[int]:
        slots_of = self._runner.eplb_state.logical_to_physical_map
        if slots_of is None:
            return self._facts.first_placement()
        held = {slot: expert for expert, slots in enumerate(slots_of.tolist()) for slot in slots}
        return [held[slot] for slot in range(self._runner.moe_config.num_experts)]

    def hand_over(self, extent: Extent) -> None:
        runner = self._runner
        if extent >= Extent.TOP_K:
            runner.routed_scaling_factor = 1.0
            bias = runner.routed_experts.e_score_correction_bias
            self._router = [] if bias is None else [bias]
        if extent >= Extent.ROUTER:
            if runner.gate is None:
                runner.__class__ = _OwnLogits
                gates = [it for it in self._parent.children() if isinstance(it, LinearBase)]
            else:
                gates, runner.gate = [runner.gate], None
            self._router += [it for gate in gates for it in gate.parameters()]
        if extent >= Extent.SHARED:
            for module in runner.shared_experts.modules():
                # A gate has one row, and its tensor still goes to vLLM.
                if isinstance(module, LinearBase) and module.output_size > 1:
                    self.removed.update(map(id, module.parameters()))
                    _empty(module)
            runner._shared_experts = None
            runner._forward_entry = runner._select_forward()

    def check_router(self, is_new: bool) -> None:
        """After a load. vLLM's copy of our router may change only with the whole block."""
        sums = [it.double().sum().item() for it in self._router]
        if is_new:
            self._sums = sums
        elif sums != self._sums:
            raise ValueError(
                f"the router of `{self._facts.name}` was updated alone, but is packed with its "
                "experts; send the whole block in the checkpoint's format"
            )


def _empty(linear: LinearBase) -> None:
    linear._parameters.clear()
    linear._buffers.clear()
    linear.quant_method, linear._skip_layerwise_reload = None, True
