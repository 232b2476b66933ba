"""The operator's settings, and the files that vLLM loads a model from."""

from __future__ import annotations

import functools
import weakref
from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor
from vllm import envs
from vllm.config import LoadConfig, get_current_vllm_config
from vllm.model_executor.model_loader import DefaultModelLoader, get_model_loader
from vllm.model_executor.model_loader.sharded_state_loader import ShardedStateLoader
from vllm.model_executor.model_loader.weight_utils import download_weights_from_hf

from ... import Checkpoint, _native
from ..._options import settle
from .. import _saved
from .._facts import LayerFacts
from .._saved import SavedBlock
from .._settings import Settings
from .._sources import StoredBlock, refusals
from .config import NAME, Hooks


class Files:
    """One model's, opened at most once in each process."""

    _opened: ClassVar[weakref.WeakKeyDictionary[Hooks, Files]] = weakref.WeakKeyDictionary()

    def __init__(self, hooks: Hooks) -> None:
        config = get_current_vllm_config()
        additional = config.additional_config if isinstance(config.additional_config, dict) else {}
        self.settings = Settings.of(additional.get(NAME, {}))
        self._model, self._revision, self._load = hooks.model, hooks.revision, config.load_config
        self._loader = get_model_loader(config.load_config)
        self.is_dummy = config.load_config.load_format == "dummy"
        self.is_saved_state = isinstance(self._loader, ShardedStateLoader)

    @classmethod
    def of(cls, hooks: Hooks) -> Files:
        if hooks not in cls._opened:
            cls._opened[hooks] = cls(hooks)
        return cls._opened[hooks]

    def options(self, device: torch.device, max_tokens: int) -> dict[str, object]:
        """Those of any module."""
        invariant, tuning = bool(envs.VLLM_BATCH_INVARIANT), self.settings.tuning
        return settle(
            {"batch_invariant": invariant, "tuning": tuning, "max_tokens": max_tokens}, device
        )

    def check_loaded(self, model: torch.nn.Module, loaded: set[str]) -> None:
        """vLLM does so for a model that is not quantized, but our option makes it seem to be."""
        loader = self._loader
        if isinstance(loader, DefaultModelLoader) and loader.enable_weights_track is None:
            loader.track_weights_loading(model, set(loaded))

    def block(self, facts: LayerFacts) -> StoredBlock | SavedBlock:
        if self.is_saved_state:
            return SavedBlock(self._saved_layers, facts)
        return StoredBlock(self._checkpoint, facts, self.settings.quantize is not None)

    @functools.cached_property
    def folder(self) -> Path:
        """vLLM downloads weights after making the model, but they decide its layers."""
        if Path(self._model).is_dir():
            return Path(self._model)
        cache, ignored = self._load.download_dir, self._load.ignore_patterns
        load = LoadConfig(load_format="safetensors", download_dir=cache, ignore_patterns=ignored)
        DefaultModelLoader(load)._prepare_weights(self._model, None, self._revision, False, None)
        return Path(download_weights_from_hf(self._model, cache, ["*.json"], self._revision))

    @functools.cached_property
    def _checkpoint(self) -> _native.Checkpoint:
        settings = self.settings
        with refusals():
            return Checkpoint(
                self.folder,
                activations=None if settings.activations == "bf16" else settings.activations,
                declaration=settings.declaration,
                quantize=settings.quantize,
            )._native

    @functools.cached_property
    def _saved_layers(self) -> dict[str, dict[str, Tensor]]:
        pattern = ShardedStateLoader._render_default_pattern(self._loader.pattern, part="*")
        return _saved.read(sorted(self.folder.glob(pattern)))
