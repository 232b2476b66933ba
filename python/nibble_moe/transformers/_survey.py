"""Which modules of a model hold the checkpoint's experts and quantized matrices."""

from __future__ import annotations

import inspect
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator

import torch
from safetensors import safe_open
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from ._modules import QuantizedExperts, QuantizedLinear, Replacement

_UNQUANTIZED = ("BF16", "F16", "F32", "F64")
# A matrix with one of these beside it is not what it seems, even if it is stored in 16 bits.
_SIGNS_OF_QUANTIZATION = re.compile(r"weight_\w+|qweight|pre_quant_scale")


def replacements(
    model: PreTrainedModel, blocks: Iterable[str], files: Iterable[str]
) -> Iterator[tuple[str, Replacement]]:
    """Each module's name in the model, and what is to stand there."""
    containers = [f"{block}.experts" for block in blocks]
    sizes, quantized = _read_headers(files, set(containers))
    names = _Names(model)
    for source in containers:
        if (name := names.of(source)) is None:
            continue
        module = model.get_submodule(name)
        if len(inspect.signature(module.forward).parameters) != 3:
            raise ValueError(
                f"`{source}` is not supported: a {type(module).__name__} does not take hidden "
                "states, expert ids and weights"
            )
        yield name, QuantizedExperts(source.removesuffix(".experts"), sizes[source])
    for source in sorted(quantized):
        if (name := names.of(source)) is None:
            continue
        kind = type(model.get_submodule(name))
        if kind is not torch.nn.Linear:
            raise _refusal(source, f"the model has a {kind.__name__} there, not a plain Linear")
        if f"{name}.weight" in model.all_tied_weights_keys:
            raise _refusal(source, "`tie_word_embeddings` ties it to the embedding")
        yield name, QuantizedLinear(source, sizes[source])


def _read_headers(files: Iterable[str], containers: set[str]) -> tuple[Counter[str], set[str]]:
    """The bytes of each module and expert container, and the other modules that are quantized."""
    sizes: Counter[str] = Counter()
    quantized = set()
    for path in files:
        with safe_open(path, framework="pt") as file:
            for key in file.keys():  # noqa: SIM118, as it is not iterable
                tensor, (module, _, leaf) = file.get_slice(key), key.rpartition(".")
                dtype = tensor.get_dtype()
                container = key.partition(".experts.")[0] + ".experts"
                if container in containers:
                    module = container
                elif _SIGNS_OF_QUANTIZATION.fullmatch(leaf) or (
                    leaf == "weight" and dtype not in _UNQUANTIZED
                ):
                    quantized.add(module)
                bits = re.search(r"\d+", dtype)
                sizes[module] += math.prod(tensor.get_shape()) * (int(bits[0]) if bits else 8) // 8
    return sizes, quantized


class _Names:
    """transformers' own rules for renaming a checkpoint's tensors."""

    def __init__(self, model: PreTrainedModel) -> None:
        rules = get_model_conversion_mapping(model)
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self._prefix = model.base_model_prefix
        self._modules = {f"{name}.weight": name for name, _ in model.named_modules()}

    def of(self, source: str) -> str | None:
        """`None` for what the model does not have, such as a multi-token-prediction layer."""
        key = f"{source}.weight"
        renamed, converter = rename_source_key(
            key, self._renamings, self._converters, self._prefix, self._modules
        )
        if converter is not None:
            raise _refusal(source, "transformers merges, splits or reorders it while loading")
        return self._modules.get(renamed, self._modules.get(key))


def _refusal(source: str, reason: str) -> ValueError:
    return ValueError(f"`{source}` is quantized, which is not supported where {reason}")
