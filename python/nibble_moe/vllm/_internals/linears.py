"""Which of vLLM's linears and heads are ours, and our methods for them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
)
from vllm.model_executor.offloader import NoopOffloader, get_offloader

from .. import _linears
from .._facts import NotServed, first_reason
from .._linears import Dense
from .._report import Report
from .._sources import Recipe, refusals
from .experts import allocate_on
from .files import Files

_PLAIN = UnquantizedLinearMethod, UnquantizedEmbeddingMethod
_MEASURED_CAPABILITY = (9, 0)
_MOST_FASTER_BITS = 4
_COLUMN_GRANULE = 16


class _Copy(UnquantizedLinearMethod):
    """vLLM keeps its 16-bit matrix, which models may read and tie."""

    def __init__(self, dense: Dense, serves_all: bool) -> None:
        super().__init__()
        self.dense, self._serves_all = dense, serves_all

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.dense.run(x, bias, None if self._serves_all else layer.weight)


class _Quantized(LinearMethodBase):
    """vLLM's method has made the parameters, and its loaders fill them as the model asks.

    They then move to the host, where they can still be reloaded and saved.
    """

    requires_device_loading = False

    def __init__(self, usual: Any, linears: Linears, name: str) -> None:
        self.usual, self._linears, self._name = usual, linears, name
        self.dense: Dense | None = None

    def create_weights(self, *_: object, **__: object) -> None:
        raise AssertionError("the usual method has done so")

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.dense is not None:
            return
        try:
            self.dense = self._linears.build_quantized(layer, self._name)
        except NotServed as reason:
            self._linears.left[layer] = str(reason)
            layer.quant_method = self.usual
            self.usual.process_weights_after_loading(layer)
            return
        layer.requires_unquantized_input = True
        for name, parameter in layer.named_parameters(recurse=False):
            if name != "bias":
                parameter.data = parameter.data.cpu()

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        assert self.dense is not None
        return self.dense.run(x, bias)


class Linears:
    """Those of one model. `within` are the prefixes of its decoder layers, and `blocks` its own."""

    def __init__(
        self, model: torch.nn.Module, files: Files, within: set[str], blocks: set[torch.nn.Module]
    ) -> None:
        config = get_current_vllm_config()
        self._files, self._dtype = files, config.model_config.dtype
        self._device = config.device_config.device
        self._max_tokens = config.scheduler_config.max_num_batched_tokens
        self._takes_all = files.settings.linears == "all"
        self._fused = getattr(model, "packed_modules_mapping", {})
        self.left: dict[torch.nn.Module, str] = {}
        # An attention layer reads the matrices within it, as MLA's does.
        readers = {it for it in model.modules() if isinstance(it, AttentionLayerBase)}
        others = readers if self._takes_all else readers | blocks
        skipped = {it for module in others for it in module.modules()}
        self._layers = {
            name: it
            for name, it in model.named_modules()
            if within
            and (isinstance(it, ParallelLMHead) or name.startswith(tuple(within)))
            and isinstance(it, LinearBase | ParallelLMHead)
            and not isinstance(it, GateLinear)
            and it not in skipped
        }
        if reason := self._obstacle(config):
            self.left = dict.fromkeys(self._layers.values(), reason)

    def _obstacle(self, config: Any) -> str | None:
        is_measured = (
            self._device.type == "cuda"
            and torch.cuda.get_device_capability() == _MEASURED_CAPABILITY
        )
        obstacles = {
            "`linears` is none": self._files.settings.linears == "none",
            "LoRA is on": config.lora_config is not None,
            "weights are offloaded": not isinstance(get_offloader(), NoopOffloader),
            "ours are known to be faster only on Hopper": not (self._takes_all or is_measured),
        }
        return first_reason(obstacles)

    def _open(self) -> Iterator[tuple[str, Any]]:
        """A fused block may have taken some since."""
        for name, layer in self._layers.items():
            if layer not in self.left and layer.quant_method is not None:
                yield name, layer

    def take_quantized(self) -> None:
        """Before vLLM processes their weights."""
        for name, layer in self._open():
            method = layer.quant_method
            if getattr(method, "uses_meta_device", False):
                self.left[layer] = "vLLM quantizes them while loading"
            elif not isinstance(method, _PLAIN):
                layer.quant_method = _Quantized(method, self, name)

    def give_back(self) -> None:
        """Undoes `take_quantized`."""
        for _, layer in self._open():
            if isinstance(layer.quant_method, _Quantized):
                layer.quant_method = layer.quant_method.usual

    def build_quantized(self, layer: Any, name: str) -> Dense:
        # The checkpoint's settings name the parts that vLLM has fused.
        module, _, leaf = name.rpartition(".")
        stored = f"{module}.{self._fused.get(leaf, [leaf])[0]}".lstrip(".")
        if isinstance(layer, ParallelLMHead):
            sizes = [layer.num_embeddings_per_partition], layer.embedding_dim
        else:
            columns = getattr(layer, "input_size_per_partition", layer.input_size)
            sizes = layer.output_partition_sizes, columns

        def read() -> Recipe:
            parameters = dict(layer.named_parameters(recurse=False))
            recipe, found = _linears.quantized(
                self._files.folder, stored, parameters, *sizes, self._dtype
            )
            if not self._takes_all and (found.bits > _MOST_FASTER_BITS or found.has_group_index):
                raise NotServed(f"vLLM's may be faster on {found.format}")
            return recipe

        with refusals():
            return Dense(read, self._options(self._max_tokens))

    def take_plain(self) -> None:
        """Once vLLM has processed their weights, and chosen its kernels."""
        plain = [it for _, it in self._open() if isinstance(it.quant_method, _PLAIN)]
        self.left |= {it: reason for it in plain if (reason := self._why_not_copy(it))}
        plain = [it for it in plain if it not in self.left]
        if plain and not self._takes_all:
            room = torch.cuda.get_device_properties().total_memory * _linears.COPIES_SHARE
            if sum(it.weight.nbytes for it in plain) > room:
                self.left |= dict.fromkeys(plain, "copies of them would take too much memory")
                return
        options = self._options(self._max_tokens if self._takes_all else _linears.FEW_TOKENS)
        for layer in plain:
            dense = Dense(lambda it=layer: _linears.plain(it.weight), options)  # type: ignore[misc]
            layer.quant_method = _Copy(dense, self._takes_all)

    def _why_not_copy(self, layer: Any) -> str | None:
        weight = layer.weight
        if (
            type(layer.quant_method) not in _PLAIN
            or (weight.ndim, weight.dtype) != (2, self._dtype)
            or weight.shape[1] % _COLUMN_GRANULE
        ):
            return "they are no plain 16-bit matrices"
        obstacles = {
            "batch invariance is on": envs.VLLM_BATCH_INVARIANT,
            "they have a bias": layer.bias is not None,
            "vLLM has a kernel for their shape": getattr(layer, "use_skinny_gemm", False),
            "vLLM's are as fast at their size": weight.nbytes > _linears.LARGEST_COPY_BYTES,
        }
        return None if self._takes_all else first_reason(obstacles)

    def _options(self, max_tokens: int) -> dict[str, object]:
        options = self._files.options(self._device, max_tokens)
        # A tuning file is for the experts, and each linear would warn that it has no entry.
        return options | {"allocate": allocate_on(self._device), "tuning": None}

    def refresh(self) -> None:
        """After any reload, however it wrote vLLM's parameters."""
        for _, layer in self._open():
            layer.quant_method.dense.refresh()

    def report(self, report: Report) -> None:
        for _, layer in self._open():
            is_copy = isinstance(layer.quant_method, _Copy)
            few = f" up to {_linears.FEW_TOKENS} tokens" if is_copy and not self._takes_all else ""
            report.serve(f"{'16-bit' if is_copy else 'quantized'} {_kind(layer)}{few}")
        for layer, reason in self.left.items():
            if layer.quant_method is not None:
                report.leave(_kind(layer), reason)


def _kind(layer: torch.nn.Module) -> str:
    return "head" if isinstance(layer, ParallelLMHead) else "linear"
