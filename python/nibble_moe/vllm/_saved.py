"""One rank's MoE layers in a `state_dict`, as declared tensors that any later release can pack.

Version 1 has two kinds of entry under a layer's `nibble_moe.`. `header` is JSON as bytes, with the
fields that `entries` writes. The others are the tensors that its declaration lists.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._module import Routed
from ._facts import Extent, LayerFacts, NotServed
from ._sources import Gathered, Recipe

_VERSION = 1
_PREFIX = "nibble_moe."
_HEADER = "header"


def entries(
    facts: LayerFacts, extent: Extent, module: Routed, recipe: Recipe, format: str
) -> dict[str, Tensor]:

    header = {
        "version": _VERSION,
        "layer": facts.name,
        "extent": extent.name,
        "declaration": recipe.declaration,
        "format": format,
        "tensor_parallel": facts.tensor_parallel,
        "expert_parallel": facts.expert_parallel,
        "experts": module.experts,
        "first_expert": module.local_experts.start,
        "local_experts": len(module.local_experts),
        "intermediate": module._native.intermediate,
    }
    text = torch.frombuffer(bytearray(json.dumps(header).encode()), dtype=torch.uint8)
    return {_PREFIX + name: tensor for name, tensor in (recipe.tensors() | {_HEADER: text}).items()}


def read(files: list[Path]) -> dict[str, dict[str, Tensor]]:
    """Each layer's entries by its name, without their prefix. They are views of the files."""
    from safetensors import safe_open

    layers: dict[str, dict[str, Tensor]] = {}
    for path in files:
        with safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118
                module, found, name = key.partition(f".{_PREFIX}")
                if found:
                    layers.setdefault(module, {})[name] = file.get_tensor(key)
    return {_header(it)["layer"]: it for it in layers.values()}


def _header(tensors: dict[str, Tensor]) -> dict[str, Any]:
    if _HEADER not in tensors:
        raise ValueError("the saved state lacks a layer's header; is one of its parts missing?")
    header: dict[str, Any] = json.loads(bytes(tensors[_HEADER].tolist()))
    if header["version"] != _VERSION:
        raise ValueError(
            f"the saved state is of version {header['version']}, but this release reads version "
            f"{_VERSION}; upgrade nibble-moe"
        )
    return header


class SavedBlock:
    """A layer as it was saved, with the extent that was proven then."""

    def __init__(self, layers: dict[str, dict[str, Tensor]], facts: LayerFacts) -> None:
        if facts.name not in layers:
            raise NotServed("the state was saved while vLLM's own method served them")
        tensors = dict(layers[facts.name])
        header = _header(tensors)
        self.entries = {_PREFIX + name: tensor for name, tensor in tensors.items()}
        del tensors[_HEADER]
        count = facts.slots or facts.experts
        saved = [header[it] for it in ("tensor_parallel", "expert_parallel", "experts")]
        if saved != (wanted := [[*facts.tensor_parallel], [*facts.expert_parallel], count]):
            raise ValueError(
                f"`{facts.name}` was saved with the tensor-parallel rank, expert-parallel rank and "
                f"experts {saved}, but now has {wanted}; start the server as it was started then"
            )
        self.extent, self.format = Extent[header["extent"]], str(header["format"])
        kind, declaration = self.extent.kind, header["declaration"]
        local = range(header["first_expert"], header["first_expert"] + header["local_experts"])
        self.recipe = Gathered(kind, declaration, tensors.copy, facts.top_k, count, local)
        sizes = facts.hidden, header["intermediate"]
        self.packed_bytes = _native.packed_bytes(declaration, kind, sizes, (len(local), count))
