"""Tiny whole models in each format, with other weights for each seed."""

import re

import architectures
import tiny_models
import torch
from tiny_models import EXPERTS, codes

from nibble_moe import _native

# Settings that vLLM needs, or that give a family all the parts that it can have.
FAMILIES = {
    "qwen3_moe": {"norm_topk_prob": True},
    "qwen2_moe": {},
    "glm4_moe": {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5, "head_dim": 32},
    "granitemoe": {},
    "granitemoeshared": {},
    "gemma4": {},
    "qwen3_5_moe": {"layer_types": ["full_attention"] * 2},
    "qwen3_vl_moe": {"norm_topk_prob": True},
    "mixtral": {},
    "phimoe": {"lm_head_bias": True, "attention_bias": True},
    "llama4": {"attention_chunk_size": None},
    "gpt_oss": {},
}
DECLARED = "NvFp4 { element: Uint4 }"
ATTENTION = r"self_attn\.\w_proj\.weight"


def plain(folder, family="qwen3_moe", seed=0, **overrides):
    width = "moe_intermediate_size" if family.endswith("_moe") else "intermediate_size"
    model = architectures.build(family, **FAMILIES[family] | {width: 128} | overrides)
    torch.manual_seed(seed)
    for name, tensor in model.state_dict().items():
        if tensor.ndim > 1:
            # Every matrix keeps its input's size, so that each counts in the result.
            gain = 1.0 if "embed" in name else tensor.shape[-1] ** -0.5
            tensor.normal_(std=gain * (0.5 if "self_attn" in name else 1.0))
    architectures.save(model, folder)
    return folder


def quantized(weights, family="qwen3_moe"):
    """By `nibble-moe quantize`."""

    def write(folder, seed=0):
        source = plain(folder.with_name(f"{folder.name}-source"), family, seed)
        arguments = [str(source), "--weights", weights, "--output", str(folder)]
        assert _native.command(["nibble-moe", "quantize", *arguments]) == 0
        return folder

    return write


def exported(matrix, settings, pattern=EXPERTS):
    """With random tensors from `matrix` for the weights whose names match."""

    def write(folder, seed=0):
        def change(tensors, config):
            for name in sorted(tensors):
                if re.search(pattern, name):
                    module, shape = name.removesuffix(".weight"), tensors.pop(name).shape
                    tensors |= {f"{module}.{end}": it for end, it in matrix(*shape).items()}
            config["quantization_config"] = settings

        tiny_models.edit(plain(folder, seed=seed), change)
        return folder

    return write


def _scales(*shape, size):
    return (torch.rand(shape) + 0.5) * size


def _gptq(rows, columns):
    return {
        "qweight": codes(columns // 8, rows * 4).view(torch.int32),
        "qzeros": torch.full((columns // 32, rows // 8), 0x77777777, dtype=torch.int32),
        "scales": _scales(columns // 32, rows, size=1 / 64).bfloat16().half(),
        "g_idx": torch.arange(columns, dtype=torch.int32) // 32,
    }


def _gptq_act_order(rows, columns):
    return _gptq(rows, columns) | {"g_idx": torch.randperm(columns).int() // 32}


def _awq(rows, columns):
    return {
        "qweight": codes(columns, rows // 2).view(torch.int32),
        "qzeros": codes(columns // 32, rows // 2).view(torch.int32),
        "scales": _scales(columns // 32, rows, size=1 / 96).bfloat16().half(),
    }


def _fp8(rows, columns):
    return {
        "weight": torch.randn(rows, columns).to(torch.float8_e4m3fn),
        "weight_scale_inv": _scales(rows // 128, columns // 128, size=0.08),
    }


def _modelopt(rows, columns):
    return {
        "weight": codes(rows, columns // 2),
        "weight_scale": _scales(rows, columns // 16, size=64).to(torch.float8_e4m3fn),
        "weight_scale_2": torch.tensor(0.03 / 64),
        "input_scale": torch.tensor(4 / 2688),
    }


_OUTSIDE = ["lm_head"] + [
    f"model.layers.{layer}.{module}"
    for layer in range(2)
    for module in ["mlp.gate", *(f"self_attn.{it}_proj" for it in "qkvo")]
]
_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "desc_act": False}
_AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "gemm"}
_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": _OUTSIDE}
_INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32}

FORMATS = {
    "bf16": plain,
    "int4": quantized("MxInt4"),
    "int4-zero-points": quantized("MxInt4 { element: Uint4 }"),
    "int8": quantized("MxInt4 { element: Int8 }"),
    "nvfp4": quantized("NvFp4"),
    "mxfp4": quantized("MxFp4"),
    "mxfp8": quantized("MxFp8"),
    "fp8-tensor": quantized("Fp8"),
    "declared": quantized(DECLARED),
    "declared-act-order": quantized("MxFp4 { element: Uint4, act_order: true }"),
    "gpt-oss": quantized("MxFp4", "gpt_oss"),
    "gptq": exported(_gptq, _GPTQ),
    # vLLM itself refuses it.
    "gptq-act-order": exported(_gptq_act_order, _GPTQ | {"desc_act": True}),
    "awq": exported(_awq, _AWQ | {"modules_to_not_convert": _OUTSIDE}),
    "fp8-block": exported(_fp8, _FP8 | {"ignored_layers": _OUTSIDE}),
    "modelopt-nvfp4": exported(_modelopt, _MODELOPT),
}
#: Their attention is quantized too.
WITH_LINEARS = {
    "gptq": exported(_gptq, _GPTQ, f"{EXPERTS}|{ATTENTION}"),
    "awq": exported(_awq, _AWQ, f"{EXPERTS}|{ATTENTION}"),
    "int4": exported(
        tiny_models.int4,
        tiny_models.compressed_tensors("pack-quantized", _INT4, ["lm_head", r"re:.*mlp\.gate$"]),
        f"{EXPERTS}|{ATTENTION}",
    ),
}
