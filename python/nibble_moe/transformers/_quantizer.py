"""Our place in transformers' loading: it swaps modules before any weight is read."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from .. import Checkpoint
from .._options import Activations
from ._modules import QuantizedExperts, Replacement
from ._survey import replacements

_METHOD = "nibble_moe"


@register_quantization_config(_METHOD)
@dataclass(kw_only=True, repr=False)
class Settings(QuantizationConfigMixin):
    quant_method: Any = _METHOD
    folder: str
    activations: Activations
    max_tokens: int
    tuning: str | None


@register_quantizer(_METHOD)
class Quantizer(HfQuantizer):
    quantization_config: Settings
    requires_calibration = True

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        places = {str(it) for it in device_map.values()} if isinstance(device_map, dict) else set()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise ValueError(
                f"`device_map` spreads the model over {sorted(places)}, but packed weights cannot "
                "be offloaded: it must fit on the GPUs, or be wholly on the CPU"
            )

    def param_element_size(
        self, model: PreTrainedModel, param_name: str, param: torch.Tensor
    ) -> float:
        return self._anchors.get(param_name, param.element_size())

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> None:
        # Hash layers need nothing more of us, since the model's router looks the tokens up.
        self._checkpoint = Checkpoint(self.quantization_config.folder, by_token_id=True)
        found = dict(replacements(model, self._checkpoint.blocks, kwargs["checkpoint_files"]))
        if not any(isinstance(module, QuantizedExperts) for module in found.values()):
            raise ValueError(
                f"a {type(model).__name__} has none of the checkpoint's MoE blocks, "
                f"which are {self._checkpoint.blocks}"
            )
        for name, module in found.items():
            model.set_submodule(name, module)
        self._anchors = {f"{name}.anchor": module.stored_bytes for name, module in found.items()}
        model._keys_to_ignore_on_load_unexpected = {
            *(model._keys_to_ignore_on_load_unexpected or ()),
            *(re.escape(name.removeprefix(model.base_model_prefix) + ".") for name in found),
        }

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> None:
        # Packed weights do not come from torch's allocator, so it must give back what it has spare.
        torch.cuda.empty_cache()
        settings, plain = self.quantization_config, self._checkpoint
        quantizing = Checkpoint(settings.folder, by_token_id=True, activations=settings.activations)
        for module in [it for it in model.modules() if isinstance(it, Replacement)]:
            is_experts = isinstance(module, QuantizedExperts)
            read = quantizing.routed_experts if is_experts else plain.linear
            module.kernels = read(module.source).build(
                device=module.anchor.device,
                max_tokens=settings.max_tokens,
                tuning=settings.tuning if is_experts else None,
            )
        del self._checkpoint

    def is_serializable(self) -> bool:
        return False

    @property
    def is_trainable(self) -> bool:
        return False

    @property
    def is_compileable(self) -> bool:
        return True
