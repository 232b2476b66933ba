"""Modules from a Hugging Face model's files."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from . import _native
from ._layers import Block, Layer, Linear
from ._module import Routed
from ._options import Activations, Options, checked, flag, rank, settle
from ._warnings import reporting

_M = TypeVar("_M", Block, Layer, Linear)
_WHOLE = (0, 1)
_Path = str | os.PathLike[str]
Declaration = _Path


def _text_or_path(declaration: Declaration | None) -> str | Path | None:
    checked("declaration", declaration, str | os.PathLike | None, "a str or a path")
    if declaration is None:
        return None
    # Every item has brackets, and no file's name is likely to.
    is_text = isinstance(declaration, str) and (
        "{" in declaration or not declaration.endswith(".moe")
    )
    return str(declaration) if is_text else Path(declaration)


class Weights(Generic[_M]):
    """What one module is built from, as a `Checkpoint` gives it."""

    def __init__(self, kind: type[_M], native: _native.Weights, prefix: str | None) -> None:
        self._kind: type[_M] = kind
        self._native, self._prefix = native, prefix

    @property
    def declaration(self) -> str:
        """What it computes, in the nibble-moe language."""
        return self._native.declaration

    def tensors(self) -> dict[str, Tensor]:
        """A copy on the CPU of the tensors that the declaration calls for."""
        return self._native.tensors()

    def build(self, **options: Unpack[Options]) -> _M:
        """Compiles the kernels, and packs the weights straight from the files."""
        with reporting():
            native = self._native.build(settle(options, torch.get_default_device()))
        module = self._kind._around(native)
        if isinstance(module, Routed):
            module._prefix = self._prefix
            if (table := self._native.token_table()) is not None:
                module.token_table = table.to(module.device)
        return module


class Checkpoint:
    """A Hugging Face model, opened once for any number of modules.

    Its files are mapped. Once one is written in place, reading fails, but built modules still work.

    Args:
        model: A folder, or the name of a model in the Hugging Face cache. Nothing is downloaded.
        tensor_parallel: (rank, ranks), to read one part of each expert's width.
        expert_parallel: (rank, ranks), to read one range of the experts. The outputs of all
            ranks, of both kinds, sum to the whole block's.
        activations: What the routed experts' activations are quantized to, and with `fp8` those of
            other FP8 weights. By default they stay 16-bit, however the model was exported.
        declaration: Text in the language, or the path of a `.moe` file. It declares the model's
            `family`, or one `pub` item of each kind that is read in place of what that implies.
        quantize: A format to round each block's routed experts into as the block is read: a
            built-in name or one of `declaration`, with any overrides.
        search: Whether `quantize` searches each scale for the least error.
        names: What the model calls its modules, by role, such as {"gate": "w1"}.
        by_token_id: Allows blocks that choose experts by token id; see a module's `token_table`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        tensor_parallel: tuple[int, int] = _WHOLE,
        expert_parallel: tuple[int, int] = _WHOLE,
        activations: Activations | None = None,
        declaration: Declaration | None = None,
        quantize: str | None = None,
        search: bool = True,
        names: Mapping[str, str] | None = None,
        by_token_id: bool = False,
    ) -> None:
        checked("names", names, Mapping | None, "a mapping")
        self._native = _native.Checkpoint(
            os.fsdecode(checked("model", model, str | os.PathLike, "a path or a name")),
            rank("tensor_parallel", tensor_parallel),
            rank("expert_parallel", expert_parallel),
            dict(names or {}),
            flag("by_token_id", by_token_id, default=False),
            checked("activations", activations, str | None, "a str"),
            _text_or_path(declaration),
            checked("quantize", quantize, str | None, "the name of a format"),
            flag("search", search, default=True),
        )

    @property
    def folder(self) -> Path:
        """Where its `config.json` is."""
        return self._native.folder

    @property
    def blocks(self) -> list[str]:
        """The tensor prefix of each MoE block, in layer order. Having none is a `ValueError`."""
        with reporting():
            return self._native.blocks

    def block(self, prefix: str | None = None) -> Weights[Block]:
        """The MoE block with this prefix, or the only one."""
        checked("prefix", prefix, str | None, "a tensor prefix")
        return self._weights(Block, prefix)

    def routed_experts(self, prefix: str | None = None) -> Weights[Layer]:
        """The routed experts of the block with this prefix, or of the only one."""
        checked("prefix", prefix, str | None, "a tensor prefix")
        return self._weights(Layer, prefix)

    def linear(self, module: str) -> Weights[Linear]:
        """One matrix, such as "lm_head"."""
        checked("module", module, str, "a module's name")
        return self._weights(Linear, module)

    def _weights(self, kind: type[_M], name: str | None, **changes: Any) -> Weights[_M]:
        with reporting():
            native = self._native.weights(kind.__name__.lower(), name, **changes)
        return Weights(kind, native, name or self.blocks[0])


class _OfBlock(Options, total=False):
    block: str | None
    tensor_parallel: tuple[int, int]
    expert_parallel: tuple[int, int]
    activations: Activations | None
    declaration: Declaration | None
    quantize: str | None
    search: bool


@overload
def load(
    model: _Path, *, routed_experts: Literal[False] = ..., **rest: Unpack[_OfBlock]
) -> Block: ...
@overload
def load(model: _Path, *, routed_experts: Literal[True], **rest: Unpack[_OfBlock]) -> Layer: ...
@overload
def load(
    model: _Path, *, linear: str, declaration: Declaration | None = ..., **rest: Unpack[Options]
) -> Linear: ...
def load(
    model: str | os.PathLike[str],
    *,
    block: str | None = None,
    routed_experts: bool = False,
    linear: str | None = None,
    tensor_parallel: tuple[int, int] = _WHOLE,
    expert_parallel: tuple[int, int] = _WHOLE,
    activations: Activations | None = None,
    declaration: Declaration | None = None,
    quantize: str | None = None,
    search: bool = True,
    **options: Unpack[Options],
) -> Block | Layer | Linear:
    """Builds one module of a Hugging Face model. `Checkpoint` serves many, and has more options.

    The arguments that are not listed here are those of `Checkpoint`.

    Args:
        block: The tensor prefix of an MoE block, if there are several.
        routed_experts: Gives a `Layer` of only the block's routed experts.
        linear: In place of a block, a matrix such as "lm_head".
        options: See `Options`.
    """
    checked("block", block, str | None, "a tensor prefix")
    checked("linear", linear, str | None, "a module's name")
    routed_experts = flag("routed_experts", routed_experts, default=False)
    if linear is not None and (block is not None or routed_experts or quantize is not None):
        raise TypeError("`linear` cannot be combined with `block`, `routed_experts` or `quantize`")
    checkpoint = Checkpoint(
        model,
        tensor_parallel=tensor_parallel,
        expert_parallel=expert_parallel,
        activations=activations,
        declaration=declaration,
        quantize=quantize,
        search=search,
    )
    if linear is not None:
        return checkpoint.linear(linear).build(**options)
    if routed_experts:
        return checkpoint.routed_experts(block).build(**options)
    return checkpoint.block(block).build(**options)
