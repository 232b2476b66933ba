"""vLLM's layer of routed experts: what it says of itself, and our method for it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.offloader import NoopOffloader, get_offloader

from .._experts import Experts
from .._facts import Allocate, Extent, LayerFacts, NotServed, first_reason
from .files import Files

# By vLLM's activation, the epilogue if the layer sets none of alpha, beta and limit.
_EPILOGUES = {
    "silu": "SwiGlu",
    "gelu": "GeGlu",
    "gelu_tanh": "GeGluTanh",
    "swigluoai": "SwiGluBias { limit: 7.0 }",
    "swiglustep": "SwiGluStep { limit: 7.0 }",
    "silu_no_mul": "Silu",
    "gelu_no_mul": "Gelu",
    "relu2_no_mul": "Relu2",
}
PACKED = "packed"


def facts_of(layer: RoutedExperts, files: Files) -> LayerFacts:
    """Raises `NotServed` on all ranks alike."""
    moe, parallel = layer.moe_config, layer.moe_config.moe_parallel_config
    offloader = get_offloader()
    obstacles = {
        f"their activations are {moe.in_dtype}": moe.in_dtype
        not in (torch.bfloat16, torch.float16),
        "the model runs them in a way of its own": any(
            getattr(type(layer), step) is not getattr(RoutedExperts, step)
            for step in ("forward_modular", "forward_monolithic", "get_expert_weights")
        ),
        "the shared experts are fused with them": layer.expert_map_manager.num_fused_shared_experts,
        "LoRA is on": moe.is_lora_enabled,
        "elastic expert parallelism is on": (
            get_current_vllm_config().parallel_config.enable_elastic_ep
        ),
        "load balancing cannot move experts whose activations are quantized": (
            parallel.enable_eplb and files.settings.activations != "bf16"
        ),
        # The others move a parameter for each call, and our kernels keep its address.
        "weights are offloaded without UVA": not (
            isinstance(offloader, NoopOffloader) or getattr(offloader, "uva_offloading", False)
        ),
        f"the all-to-all backend is {parallel.all2all_backend}": (
            parallel.use_all2all_kernels and not parallel.use_ag_rs_all2all_kernels
        ),
    }
    if reason := first_reason(obstacles):
        raise NotServed(reason)
    return LayerFacts(
        name=layer.layer_name,
        dtype=moe.in_dtype,
        hidden=moe.hidden_dim,
        experts=moe.num_logical_experts,
        top_k=moe.experts_per_token,
        epilogue=_epilogue(moe),
        needs_interleaving=moe.activation.value == "swigluoai",
        has_bias=moe.has_bias,
        weighs_input=layer.apply_router_weight_on_input,
        slots=moe.num_experts if parallel.enable_eplb else None,
        tensor_parallel=(moe.tp_rank, moe.tp_size),
        expert_parallel=(moe.ep_rank, moe.ep_size),
        # Data-parallel ranks gather each other's tokens.
        max_tokens=moe.max_num_tokens * moe.dp_size * moe.pcp_size + moe.sp_size - 1,
    )


def _epilogue(moe: Any) -> str:
    name, limit = moe.activation.value, moe.swiglu_limit
    alpha = 1.0 if moe.swiglu_alpha is None else float(moe.swiglu_alpha)
    beta = 0.0 if moe.swiglu_beta is None else float(moe.swiglu_beta)
    # vLLM's backends disagree about what alpha and beta mean to the other activations.
    is_plain = (alpha, beta) == (1.0, 0.0)
    if limit is None and is_plain and name in _EPILOGUES:
        return _EPILOGUES[name]
    if limit is not None and 0 < limit < torch.finfo(torch.float32).max:
        if name == "swigluoai_uninterleave" or (name == "silu" and is_plain):
            return f"ClampedSwiGlu {{ alpha: {alpha}, beta: {beta}, limit: {float(limit)} }}"
        if name == "swiglustep" and is_plain:
            return f"SwiGluStep {{ limit: {float(limit)} }}"
    raise NotServed(f"their activation is {name} with alpha {alpha}, beta {beta} and limit {limit}")


def allocate_on(device: torch.device, main: Tensor | None = None) -> Allocate:
    """Torch's memory, which vLLM counts and puts to sleep. `main` is the routed experts'."""

    def allocate(is_main: bool, size: int) -> Tensor:
        if is_main and main is not None:
            return main[:size]
        return torch.empty(size, dtype=torch.uint8, device=device)

    return allocate


class NibbleMoeMethod(FusedMoEMethodBase):
    """The layer's one parameter is the packed experts. Their tensors never reach its loader."""

    def __init__(self, moe: Any, experts: Experts) -> None:
        super().__init__(moe)
        self.experts = experts

    @property
    def topk_indices_dtype(self) -> torch.dtype:
        return torch.int32

    @property
    def supports_eplb(self) -> bool:
        return True

    @property
    def is_monolithic(self) -> bool:
        return self.experts.extent >= Extent.TOP_K

    def maybe_roundup_sizes(self, hidden: int, width: int, *_: object) -> tuple[int, int]:
        return hidden, width

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> None:
        return None

    def create_weights(self, layer: RoutedExperts, *_: object, **__: object) -> None:
        # It exists this early so that vLLM can offload it. The CPU device packs nothing.
        size = (
            self.experts.source.packed_bytes if torch.device(self.moe.device).type != "cpu" else 0
        )
        packed = torch.nn.Parameter(torch.empty(size, dtype=torch.uint8), requires_grad=False)
        layer.register_parameter(PACKED, packed)
        layer._skip_layerwise_reload = True
        layer.get_expert_weights = lambda: self.experts.slices(layer.get_parameter(PACKED).data)
        layer._register_state_dict_hook(self._declare)

    def _declare(self, layer: RoutedExperts, state: dict[str, Tensor], prefix: str, _: Any) -> None:
        del state[prefix + PACKED]
        state.update({prefix + name: tensor for name, tensor in self.experts.state().items()})

    def build(self, layer: RoutedExperts, files: Files, refuted: dict[object, str]) -> None:
        packed = layer.get_parameter(PACKED).data
        options = files.options(packed.device, self.experts.facts.max_tokens)
        try:
            self.experts.build(options | {"allocate": allocate_on(packed.device, packed)}, refuted)
        except ValueError as error:
            raise ValueError(f"`{layer.layer_name}` cannot be packed: {error}") from error

    def apply(
        self,
        layer: RoutedExperts,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any,
        shared_experts_input: Tensor | None,
    ) -> Tensor:
        return self.experts.run(x, topk_ids=topk_ids, topk_weights=topk_weights.float())

    def apply_monolithic(
        self,
        layer: RoutedExperts,
        x: Tensor,
        router_logits: Tensor,
        input_ids: Tensor | None = None,
    ) -> Tensor:
        if self.experts.extent is Extent.TOP_K:
            return self.experts.run(x, logits=router_logits)
        return self.experts.run(x)
