"""What layers, linears and blocks have in common."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C import _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.autograd.graph import increment_version
from torch.compiler import is_compiling
from typing_extensions import Self

from . import _native
from ._autograd import check_derivatives, forbid_backward
from ._operators import new_handle
from ._options import Options, bounds, checked, named_tensors, routed_sizes, settle
from ._warnings import reporting

#: The ids, weights, logits and input scales that a call reads. Or what it writes: the output, and
#: the ids, weights and logits that are recorded.
Four = tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]
NOTHING: Four = None, None, None, None

_T = TypeVar("_T")
# Of what `pickle` stores.
_VERSION = 1
_PLAIN = Tensor, torch.nn.Parameter
_READ = "x", "topk_ids", "topk_weights", "logits", "input_scales"
_WRITTEN = "out", "routing_out[0]", "routing_out[1]", "logits_out"


def build(
    kind: str,
    declaration: str,
    name: str | None,
    tensors: Mapping[str, Tensor],
    experts: dict[str, object] | None,
    options: Options,
) -> _native.Module:
    checked("declaration", declaration, str, "a str")
    checked("name", name, str | None, "a str")
    tensors = named_tensors(tensors)
    last = {"layer": "down.weight", "linear": "weight", "block": "experts.down.weight"}[kind]
    # The native code refuses a missing weight, or one on a device that it cannot read.
    home = getattr(tensors.get(last), "device", torch.device("cpu"))
    with reporting():
        return _native.Module(kind, declaration, name, tensors, experts, settle(options, home))


class Module(torch.nn.Module):
    """Kernels and their packed weights on one device, for inference.

    Rows of the input, the output and logits may be strided; ids and weights are contiguous. Several
    streams may share a module, a graph keeps those that it captured, and a call in a green context
    keeps to its SMs. Tracers see one custom op, which serves all layers of the same sizes.

    Attributes:
        device: Where it runs.
        dtype: The type of its input.
        output_dtype: The type of its output.
        in_features: The width of its input.
        out_features: The width of its output.
        max_tokens: The most tokens in one call.
    """

    def __init__(self, native: _native.Module) -> None:
        super().__init__()
        self._adopt(native)

    def _adopt(self, native: _native.Module) -> None:
        self._name, self.device, self.max_tokens, given, made, self._routing = native.describe()
        (self.dtype, self.in_features), (self.output_dtype, self.out_features) = given, made
        self._native, self._handle = native, new_handle(native, self.device)

    @classmethod
    def _around(cls, native: _native.Module) -> Self:
        """Skips the public constructor, which would build its own."""
        module = cls.__new__(cls)
        Module.__init__(module, native)
        return module

    def replace_weights(self, tensors: Mapping[str, Tensor]) -> None:
        """Takes all the tensors anew, at the same addresses, so that CUDA graphs stay valid.

        It waits for the work that is queued. If it refuses the tensors, nothing changes.
        """
        with reporting():
            self._native.replace(None, named_tensors(tensors))

    def extra_repr(self) -> str:
        features = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{self._name}, {features}, device={self.device}"

    def _run(
        self,
        x: Tensor,
        read: Four,
        written: Four,
        layout: str = "linear",
        unsummed: bool = False,
        borrowed: Sequence[Tensor] = (),
    ) -> Tensor:
        """`borrowed` are the weights of a module that has none of its own."""
        if is_compiling() or _is_observed((x, *read, *written, *borrowed)):
            sources = dict(zip(_READ, (x, *read)))
            if borrowed:
                sources |= zip(self._native.borrowed, borrowed)
            out = self._observed_output(x, sources, written, unsummed)
            arguments = x, *read, out, *written[1:], layout, unsummed, list(borrowed)
            with torch.no_grad():
                torch.ops.nibble_moe.run(self._handle, *arguments)
            forbid_backward((out, *written[1:]), sources.values())
        else:
            # The dispatcher would add about as much time as the launch takes.
            out = _native.run(self._native, x, read, written, layout, unsummed, borrowed)
        for tensor in () if is_compiling() else written:
            if tensor is not None:
                increment_version(tensor)
        return out

    def _observed_output(
        self, x: Tensor, sources: dict[str, Tensor | None], written: Four, unsummed: bool
    ) -> Tensor:
        """What the operator writes into, after the checks that it would pass over."""
        targets = dict(zip(_WRITTEN, written))
        for name, value in {**sources, **targets}.items():
            if not isinstance(value, Tensor) and (value is not None or name == "x"):
                raise TypeError(f"`{name}` must be a torch.Tensor, not {type(value).__name__}")
        check_derivatives(sources, targets)
        if written[0] is not None:
            return written[0]
        each = (self._routing[1], self.out_features) if unsummed else (self.out_features,)
        return x.new_empty((*x.shape[:-1], *each), dtype=self.output_dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Serves `.to`, `.cuda`, `.half` and the like, also those of a model that holds it."""
        moved = fn(torch.empty(0, dtype=self.dtype, device=self.device))
        if moved.dtype != self.dtype or moved.device.type not in ("cpu", "cuda"):
            raise RuntimeError(
                f"a nibble_moe.{type(self).__name__} is compiled for {self.dtype} on {self.device}"
                f" and cannot change to {moved.dtype} on {moved.device}; build another"
            )
        if moved.device != self.device:
            # It must be able to come back. The CPU stands in for no GPU.
            changes = {"device": moved.device, "keep_tensors": True, "like": None}
            self._adopt(self._rebuilt("moved", changes))
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, *_: object) -> None:
        tensors = self._kept(self._native.tensors(), "saved")
        destination.update({prefix + name: tensor for name, tensor in tensors.items()})

    def _load_from_state_dict(
        self,
        state_dict: Mapping[str, Any],
        prefix: str,
        local_metadata: object,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        # That runs the user's hooks, and knows none of our keys.
        lists = missing_keys, unexpected_keys, error_msgs
        super()._load_from_state_dict(state_dict, prefix, local_metadata, False, *lists)
        keys = {prefix + name: name for name in self._native.tensor_names}
        missing = [key for key in keys if key not in state_dict]
        missing_keys += missing
        unexpected_keys += [key for key in state_dict if key.startswith(prefix) and key not in keys]
        if len(missing) == len(keys):
            return
        try:
            self.replace_weights(
                {it: state_dict[key] for key, it in keys.items() if key in state_dict}
            )
        except (TypeError, ValueError) as error:
            error_msgs.append(f"`{prefix}*`: {error}")

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = type(self).__new__(type(self))
        native = self._rebuilt("copied", {})
        vars(twin).update(copy.deepcopy(self._attributes(), memo))
        twin._adopt(native)
        return twin

    def __getstate__(self) -> dict[str, Any]:
        options = self._native.options | {"device": self.device}
        return {
            "version": _VERSION,
            "kind": self._native.kind,
            "declaration": f"version 1;\n{self._native.declaration}",
            # Torch cannot unpickle its 8-bit floats.
            "tensors": {
                name: tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor
                for name, tensor in self._kept(self._native.tensors(), "pickled").items()
            },
            "sizes": self._sizes(),
            "options": {name: options[name] for name in Options.__annotations__},
            "attributes": self._attributes(),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] != _VERSION:
            raise ValueError(
                f"this nibble_moe.{type(self).__name__} was pickled as version {state['version']}, "
                f"but this release reads version {_VERSION}; upgrade nibble-moe"
            )
        super().__init__()
        vars(self).update(state["attributes"])
        parts = (state[name] for name in ("tensors", "sizes", "options"))
        self._adopt(build(state["kind"], state["declaration"], None, *parts))

    def _attributes(self) -> dict[str, Any]:
        """All but what belongs to this process."""
        own = ("_native", "_handle", "_compiled_call_impl")
        return {name: value for name, value in vars(self).items() if name not in own}

    def _sizes(self) -> dict[str, object] | None:
        """What its tensors do not say."""
        return None

    def _rebuilt(self, purpose: str, changes: dict[str, object]) -> _native.Module:
        options = self._native.options | {"device": self.device} | changes
        with reporting():
            return self._kept(self._native.rebuilt(options), purpose)

    def _kept(self, found: _T | None, purpose: str) -> _T:
        if found is None:
            raise RuntimeError(
                f"this nibble_moe.{type(self).__name__} cannot be {purpose}, since its weights are "
                f"packed for {self.device} and it has kept no others; build it with "
                "`keep_tensors=True`"
            )
        return found


class Routed(Module):
    """A module with routed experts.

    Attributes:
        experts: Their number over all ranks.
        top_k: Experts per token.
        local_experts: The ids of those that it holds.
        token_table: If its checkpoint chooses experts by token id, each token's: int32
            [vocabulary, top_k]. Every call must then bring `topk_ids=token_table[input_ids]`.
    """

    token_table: Tensor | None = None
    # Its block's in the checkpoint, by which ranks tell that they run the same layer.
    _prefix: str | None = None

    def _adopt(self, native: _native.Module) -> None:
        super()._adopt(native)
        self.experts, self.top_k, start, stop = self._routing
        self.local_experts = range(start, stop)
        if self.token_table is not None:
            self.token_table = self.token_table.to(self.device)

    def _sizes(self) -> dict[str, object]:
        sizes = routed_sizes(self.top_k, self.experts, self.local_experts)
        return sizes | {"by_token_id": self.token_table is not None}

    def replace_experts(self, ids: range, tensors: Mapping[str, Tensor]) -> None:
        """`replace_weights` for some of the local experts.

        It takes only the tensors that have an expert axis, with just these experts on it.
        """
        with reporting():
            self._native.replace(bounds("ids", ids), named_tensors(tensors))


def _is_observed(tensors: tuple[Tensor | None, ...]) -> bool:
    """Whether autograd, a tracer or a tensor subclass may need to see the call."""
    for tensor in tensors:
        if tensor is not None and (type(tensor) not in _PLAIN or tensor.requires_grad):
            return True
    return bool(_len_torch_dispatch_stack() or _is_tracing() or forward_ad._current_level >= 0)
