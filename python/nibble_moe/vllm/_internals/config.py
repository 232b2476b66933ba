"""`--quantization nibble_moe`: the checkpoint's usual configuration, but for its MoE layers.

Every vLLM process imports this, whether or not the plugin is on, so it imports little.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, get_args

import torch
import vllm
from vllm.logger import init_logger
from vllm.model_executor.layers.quantization import (
    QuantizationMethods,
    get_quantization_config,
    register_quantization_config,
)
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

NAME = "nibble_moe"
TESTED_VERSIONS = "0.35", "0.36"
_USUAL_METHOD = "nibble_moe_usual_method"

# vLLM shows only the loggers under its own name.
logger = init_logger("vllm.nibble_moe")


@register_quantization_config(NAME)
class Plugin(QuantizationConfig):
    """The configuration of a model that is not quantized, or whose format vLLM does not know.

    Any other keeps its usual one, since models and loaders look at that one's class and name.
    """

    def __init__(self, refusal: str | None = None) -> None:
        super().__init__()
        _turn_on(self, refusal)

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        # A folder that declares its format names this method itself.
        if user_quant != NAME or hf_quant_cfg.get("quant_method") == NAME:
            return None
        # The usual method depends on the model's type, which `from_config` is not told.
        usual = _usual_method(hf_quant_cfg, hf_config)
        for config in (hf_config, hf_config.get_text_config()):
            for key in ("quantization_config", "compression_config"):
                if (stored := getattr(config, key, None)) is not None:
                    stored[_USUAL_METHOD] = usual
        return NAME

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> QuantizationConfig:
        if config.get("quant_method") == NAME:
            return cls("it is our own")
        config = dict(config)
        try:
            usual = get_quantization_config(config.pop(_USUAL_METHOD)).from_config(config)
        except (NotImplementedError, ValueError) as refusal:
            return cls(str(refusal))
        _turn_on(usual)
        return usual

    def get_name(self) -> str:
        return NAME

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod

        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None


def _usual_method(stored: dict[str, Any], hf_config: Any) -> str:
    # vLLM lists the methods of single models last, and they have the first claim.
    claims = (
        get_quantization_config(name).override_quantization_method(stored, None, hf_config)
        for name in reversed(get_args(QuantizationMethods))
    )
    return str(next(filter(None, claims), stored["quant_method"]))


def _turn_on(config: QuantizationConfig, refusal: str | None = None) -> None:
    if ".".join(vllm.__version__.split(".")[:2]) not in TESTED_VERSIONS:
        logger.warning_once(
            "nibble-moe is tested with vLLM %s, but this is %s. It uses vLLM's internals, so check "
            "its results before you rely on them.",
            " and ".join(TESTED_VERSIONS),
            vllm.__version__,
        )
    hooks = Hooks(config, refusal)
    config.get_quant_method, config.maybe_update_config = hooks, hooks.note_model


@dataclass(eq=False)
class Hooks:
    """Stands in for two methods of a configuration. It is a class so that it pickles for workers.

    Attributes:
        refusal: Why vLLM has no method for the checkpoint's format, if it has none.
        model: The folder or name that the configuration is of. A draft model has its own.
    """

    config: QuantizationConfig
    refusal: str | None
    model: str = ""
    revision: str | None = None

    def __call__(self, layer: torch.nn.Module, prefix: str) -> Any:
        from .model import choose

        return choose(self, layer, prefix)

    def usual_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        return type(self.config).get_quant_method(self.config, layer, prefix)

    def note_model(self, model: str, hf_config: Any = None, revision: str | None = None) -> None:
        self.model, self.revision = model, revision
        type(self.config).maybe_update_config(self.config, model, hf_config, revision)
