"""Joining a vLLM model: as its layers are made, once it is whole, and at each load."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.quantization.online.requantization import is_requantization_source
from vllm.model_executor.model_loader import utils as loader_utils
from vllm.model_executor.model_loader.reload import record_metadata_for_reloading
from vllm.model_executor.model_loader.reload.trace import TraceTensor

from .._experts import Experts
from .._facts import NotServed
from .._report import Report
from .._sources import StoredBlock
from .._updates import Named, Updates
from .block import Block
from .config import NAME, Hooks, Plugin, logger
from .experts import PACKED, NibbleMoeMethod, facts_of
from .files import Files
from .linears import Linears

# On a layer of routed experts, why it is not ours.
_REASON = "nibble_moe_reason"


def choose(hooks: Hooks, layer: torch.nn.Module, prefix: str) -> Any:
    """Our method if we serve `layer`, and otherwise the one that vLLM would use without us."""
    if not isinstance(layer, RoutedExperts):
        return hooks.usual_method(layer, prefix)
    files = Files.of(hooks)
    try:
        if is_requantization_source():
            raise NotServed("vLLM quantizes them while loading")
        facts = facts_of(layer, files)
        return NibbleMoeMethod(layer.moe_config, Experts(facts, files.block(facts)))
    except NotServed as reason:
        if hooks.refusal or files.settings.quantize:
            raise ValueError(
                f"only nibble-moe has the format of `{prefix}`, but must leave it, since {reason}"
            ) from None
        setattr(layer, _REASON, str(reason))
        logger.debug("nibble-moe leaves `%s` to vLLM, since %s", prefix, reason)
    try:
        return hooks.usual_method(layer, prefix)
    except (NotImplementedError, ValueError) as error:
        raise ValueError(
            f"nibble-moe leaves `{prefix}` to vLLM, since {getattr(layer, _REASON)}. vLLM cannot "
            f"serve them either: {error}"
        ) from error


class Served:
    """One model. It stands in for the two methods with which vLLM begins and ends every load."""

    # A draft model shares its target's option, and need have no experts.
    _has_served: ClassVar[bool] = False

    def __init__(self, model: torch.nn.Module, hooks: Hooks) -> None:
        files = self._files = Files.of(hooks)
        self._config, self._hooks = get_current_vllm_config(), hooks
        self._report, self._is_loaded = Report(), False
        self._blocks: dict[Experts, tuple[RoutedExperts, Block]] = {}
        # The parameters that each block's tensors stand for, which a direct reload insists on.
        self._parameters_of: dict[Experts, set[str]] = {}
        self._update: object = None
        within, modules = set(), set()
        for name, runner in model.named_modules():
            if not isinstance(runner, MoERunner):
                continue
            layer = runner.routed_experts
            if not isinstance(layer.quant_method, NibbleMoeMethod):
                unasked = "the model makes them with no quantization method"
                self._report.leave("experts", getattr(layer, _REASON, unasked))
                continue
            experts, parent = (
                layer.quant_method.experts,
                model.get_submodule(name.rpartition(".")[0]),
            )
            block = Block(runner, parent, experts.facts, files.settings.fuse)
            self._blocks[experts] = layer, block
            experts.surround(block)
            self._parameters_of[experts] = {f"{name}.routed_experts.{PACKED}"}
            within.add(re.split(r"(?<=\.)\d+\.", name)[0])
            modules.add(runner)
        self._updates = Updates(list(self._blocks))
        self._linears = Linears(model, files, within, modules)
        self._linears.take_quantized()
        self._model = model
        self._load_weights: Any = model.load_weights
        self._own_hook = getattr(model, "process_weights_after_loading", None)
        self._attached = {
            NAME: self,
            "load_weights": self._load,
            "process_weights_after_loading": self._finish,
        }
        vars(model).update(self._attached)
        if files.is_saved_state:
            model._register_state_dict_hook(self._widen_scalars)

    def detach(self) -> None:
        for name in self._attached:
            del vars(self._model)[name]
        self._linears.give_back()

    def _widen_scalars(self, _: object, state: dict[str, Tensor], *__: object) -> None:
        """vLLM saves some attention scales with an axis that they lack until they are loaded."""
        if not self._is_loaded:
            state.update({name: it.view(1) for name, it in state.items() if it.ndim == 0})

    def _load(self, weights: Iterable[Named], *args: Any, **kwargs: Any) -> set[str] | None:
        self._require_experts()
        # A direct reload can fail before it reaches our hook, but makes this set anew each time.
        if (update := vars(self._model).get("_loaded_params")) is not self._update:
            self._update = update
            self._updates.begin()
        try:
            loaded = self._load_weights(
                map(self._vet, self._updates.sift(map(_real, weights))), *args, **kwargs
            )
        except BaseException:
            self._updates.begin()
            raise
        if loaded is None:
            return None
        names = set(loaded).union(*(self._parameters_of[it] for it in self._updates.loaded))
        if not self._is_loaded and isinstance(self._hooks.config, Plugin):
            self._files.check_loaded(self._model, names)
        return names

    def _vet(self, named: Named) -> Named:
        """Some models would take a matrix's codes for its weights, and skip its scales."""
        name, tensor = named
        is_plain = tensor.is_floating_point() and tensor.element_size() > 1
        if self._hooks.refusal and not is_plain and name.endswith(("weight", "weight_packed")):
            raise ValueError(
                f"`{name}` is quantized, but lies outside the routed experts, and vLLM has no "
                f"method for its format: {self._hooks.refusal}"
            )
        return named

    def _require_experts(self) -> None:
        reasons = self._report.left()
        may_have_none = self._config.parallel_config.pipeline_parallel_size > 1 and not reasons
        if not (self._blocks or Served._has_served or may_have_none):
            raise ValueError(
                f"`--quantization {NAME}` was given, but nibble-moe would serve no layer: "
                + (f"it leaves to vLLM {reasons}" if reasons else "the model has no MoE layers")
            )

    def _finish(self) -> None:
        # The model's own hook may still change its matrices.
        if self._own_hook is not None:
            self._own_hook()
        loaded = self._updates.finish()
        if self._is_loaded:
            self._linears.refresh()
        else:
            self._start(loaded)
        for experts, (_, block) in self._blocks.items():
            block.check_router(is_new=not self._is_loaded or experts in loaded)
        self._is_loaded = True

    def _start(self, loaded: set[Experts]) -> None:
        self._require_experts()
        refuted: dict[object, str] = {}
        parameters = self._model.named_parameters(remove_duplicate=False)
        names = {name: id(it) for name, it in parameters}
        for experts, (layer, block) in self._blocks.items():
            is_streamed = isinstance(experts.source, StoredBlock) and not self._files.is_dummy
            if is_streamed and experts not in loaded:
                raise ValueError(
                    f"vLLM has loaded this model without `{min(experts.taken)}`, which nibble-moe "
                    f"would read for `{layer.layer_name}`; try `--load-format safetensors`"
                )
            layer.quant_method.build(layer, self._files, refuted)
            self._parameters_of[experts] |= {it for it in names if names[it] in block.removed}
            self._report.add(experts)
        self._linears.take_plain()
        self._linears.report(self._report)
        Served._has_served |= bool(self._blocks)
        logger.info_once("%s", str(self._report))
        # vLLM's cache of compiled graphs goes by this, and the graph depends on what we took.
        if isinstance(self._config.additional_config, dict):
            taken = self._config.additional_config.setdefault(f"{NAME}_serves", [])
            taken.append(self._report.served())


def _real(named: Named) -> Named:
    if isinstance(named[1], TraceTensor):
        raise ValueError(
            "a load plan writes straight into parameters, but nibble-moe must pack the experts; "
            "send the update without one"
        )
    return named


def _after_making(model: torch.nn.Module) -> None:
    """A multimodal model makes its language model in the same way, and only the outer one loads."""
    record_metadata_for_reloading(model)
    hooks = getattr(get_current_vllm_config().quant_config, "get_quant_method", None)
    if isinstance(hooks, Hooks):
        for module in model.modules():
            if inner := vars(module).get(NAME):
                inner.detach()
        Served(model, hooks)


# vLLM has no hook for a whole model, but this is the last that it calls on a new one.
loader_utils.record_metadata_for_reloading = _after_making
