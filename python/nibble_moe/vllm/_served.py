"""Which of vLLM's MoE layers we serve, and what they are in our language."""

from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.offloader import get_offloader

from ._experts import Settings

_PRECISIONS = {torch.bfloat16: "Bf16", torch.float16: "F16"}
_GPT_OSS = "GptOssMxfp4MoEMethod"
GPT_OSS_LAYER = "GptOssRoutedExperts"
_DECLARED = "DeclaredParameters"
_INT4 = "CompressedTensorsWNA16MoEMethod"
# By the class of vLLM's own method, the format and the weights that share a scale. A subclass may
# mean something else, so only these names count.
_FORMATS = {
    "ModelOptNvFp4FusedMoE": ("NvFp4", 16),
    "CompressedTensorsW4A4Nvfp4MoEMethod": ("NvFp4 { global: Divisor }", 16),
    "CompressedTensorsW4A4Mxfp4MoEMethod": ("MxFp4", 32),
    "CompressedTensorsW4A8Mxfp4MoEMethod": ("MxFp4", 32),
    "Mxfp4MoEMethod": ("MxFp4", 32),
    "PackedMxfp4MoEMethod": ("MxFp4", 32),
    _GPT_OSS: ("MxFp4", 32),
}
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
_ACTIVATIONS = {"bf16": None, "fp8": "Fp8 { per: Row }", "mxfp8": "MxFp8", "nvfp4": "NvFp4"}
COLUMN_GRANULE = 16


class NotServed(Exception):
    """Its text completes "vLLM's own method serves this layer, since"."""


def settings(layer: Any, usual: Any) -> Settings:
    """For a `RoutedExperts` whose method would otherwise be `usual`. All ranks decide alike."""
    moe, method = layer.moe_config, type(usual).__name__
    if moe.in_dtype not in _PRECISIONS:
        raise NotServed(f"its activations are {moe.in_dtype}")
    precision = _PRECISIONS[moe.in_dtype]
    format_name, block = _format(usual, precision)
    _check_features(layer, method)

    # vLLM's loaders deal out whole blocks, so the last rank may get fewer than the others.
    whole = moe.intermediate_size
    padded_width = -(-whole // (block * moe.tp_size)) * block
    if whole % block or moe.hidden_dim % block or padded_width * (moe.tp_size - 1) >= whole:
        raise NotServed(
            f"its sizes, {moe.hidden_dim} and {whole}, do not give each of {moe.tp_size} ranks "
            f"whole blocks of {block}"
        )
    gated_order = "InterleavedGateFirst" if method == _GPT_OSS else "GateFirst"
    return Settings(
        weights=f"{format_name} as {precision}",
        epilogue=_epilogue(moe),
        activations=_activations(layer, usual, format_name),
        gate_up=gated_order if moe.is_act_and_mul else None,
        bias=moe.has_bias,
        weigh_input=layer.apply_router_weight_on_input,
        width=min(padded_width, whole - moe.tp_rank * padded_width),
        padded_width=padded_width,
        experts=moe.num_experts,
        top_k=moe.experts_per_token,
        # Data-parallel ranks gather each other's tokens.
        max_tokens=moe.max_num_tokens * moe.dp_size * moe.pcp_size,
        batch_invariant=bool(envs.VLLM_BATCH_INVARIANT),
        tuning=_options().get("tuning"),
    )


def _format(usual: Any, precision: str) -> tuple[str, int]:
    name = type(usual).__name__
    if name in _FORMATS:
        return _FORMATS[name]
    if name == _DECLARED:
        return usual.weights, usual.block
    if name != _INT4:
        raise NotServed("its weights are not NVFP4, MXFP4 or compressed-tensors INT4")
    if usual.num_bits != 4 or usual.group_size <= 0 or usual.group_size % COLUMN_GRANULE:
        raise NotServed(f"it has {usual.num_bits}-bit weights with group size {usual.group_size}")
    element = "Int4Offset8" if usual.symmetric else "Uint4"
    scale = f"{precision} per {usual.group_size}"
    return f"MxInt4 {{ element: {element}, scale: {scale} }}", usual.group_size


def _options() -> dict[str, str]:
    additional = get_current_vllm_config().additional_config
    options = additional.get("nibble_moe", {}) if isinstance(additional, dict) else {}
    if not (
        isinstance(options, dict)
        and options.keys() <= {"activations", "tuning"}
        and all(isinstance(value, str) for value in options.values())
        and options.get("activations", "bf16") in _ACTIVATIONS
    ):
        raise ValueError(
            f"`--additional-config` gives `nibble_moe` as {options!r}, but its settings are "
            f"`activations`, which is one of {list(_ACTIVATIONS)}, and `tuning`, a file's path"
        )
    return options


def _activations(layer: Any, usual: Any, format_name: str) -> str | None:
    name = _options().get("activations", "bf16")
    if name == "nvfp4" and (not format_name.startswith("NvFp4") or usual.use_a16):
        raise ValueError(
            f"nvfp4 activations need calibrated input scales, and the checkpoint has none for "
            f"`{layer.layer_name}`; use bf16 or mxfp8"
        )
    return _ACTIVATIONS[name]


def _check_features(layer: Any, method: str) -> None:
    moe, parallel = layer.moe_config, layer.moe_config.moe_parallel_config
    model = get_current_vllm_config().model_config
    kind = type(layer).__name__
    is_gpt_oss = method == _GPT_OSS or (method, kind) == (_DECLARED, GPT_OSS_LAYER)
    obstacles = {
        # Subclasses bring loaders and steps of their own.
        f"it is a {kind} in this format": kind
        != (GPT_OSS_LAYER if is_gpt_oss else "RoutedExperts"),
        "it has biases or interleaved rows, outside gpt-oss": (
            not is_gpt_oss and (moe.has_bias or moe.activation.value == "swigluoai")
        ),
        "the model pads its experts": (
            moe.intermediate_pad
            or moe.intermediate_size_per_partition_unpadded != moe.intermediate_size_per_partition
        ),
        "it has fused shared experts": layer.expert_map_manager.num_fused_shared_experts,
        "this rank or another would hold no expert": moe.num_experts < moe.ep_size,
        "LoRA is on": moe.is_lora_enabled,
        "expert load balancing is on": parallel.enable_eplb,
        # That reads the `state_dict` at every step.
        "weights are offloaded without UVA": not getattr(get_offloader(), "uva_offloading", True),
        "sleep mode is on": model is not None and model.enable_sleep_mode,
        f"the all-to-all backend is {parallel.all2all_backend}": (
            parallel.use_all2all_kernels and not parallel.use_ag_rs_all2all_kernels
        ),
    }
    for reason, applies in obstacles.items():
        if applies:
            raise NotServed(reason)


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
    raise NotServed(f"its activation is {name} with alpha {alpha}, beta {beta} and limit {limit}")
