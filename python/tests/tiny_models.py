"""Whole checkpoints of tiny random models, laid out as each exporter lays them out."""

import json
import re

import torch
import transformers
from safetensors.torch import load_file, save_file

SIZES = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "initializer_range": 0.1,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": None,
    "dtype": "bfloat16",
}
EXPERTS = r"\.experts\."
LINEARS = r"_proj\w*\.weight|lm_head"


def codes(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


def nvfp4(rows, columns):
    """The global scale is 1, since transformers ignores that of an expert."""
    return {
        "weight_packed": codes(rows, columns // 2),
        "weight_scale": (torch.rand(rows, columns // 16) * 0.03 + 0.02).to(torch.float8_e4m3fn),
        "weight_global_scale": torch.ones(1),
    }


def int4(rows, columns):
    return {
        "weight_packed": codes(rows, columns // 2).view(torch.int32),
        "weight_scale": (torch.rand(rows, columns // 32) * 0.02 + 0.01).bfloat16(),
        "weight_shape": torch.tensor([rows, columns]),
    }


def compressed_tensors(name, weights, ignore):
    group = {"targets": ["Linear"], "format": name, "weights": weights | {"symmetric": True}}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": name,
        "config_groups": {"group_0": group},
        "ignore": ignore,
    }


def gpt_oss(folder):
    config = transformers.GptOssConfig(**SIZES, num_local_experts=4, head_dim=32, sliding_window=4)

    def store(name, tensor):
        if not re.search(EXPERTS, name):
            return {name: tensor}
        if name.endswith("_bias"):
            return {name: torch.randn_like(tensor) * 0.3}
        experts, columns, rows = tensor.shape
        return {
            f"{name}_blocks": codes(experts, rows, columns // 32, 16),
            f"{name}_scales": codes(experts, rows, columns // 32) % 2 + 122,
        }

    unconverted = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    save(folder, config, store, {"quant_method": "mxfp4", "modules_to_not_convert": unconverted})


def qwen3(folder):
    """NVFP4 in the experts, the attention, a dense layer and the head."""
    sizes = SIZES | {"num_hidden_layers": 3, "mlp_only_layers": [1]}
    config = transformers.Qwen3MoeConfig(**sizes, num_experts=4, moe_intermediate_size=32)
    weights = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
    settings = compressed_tensors("nvfp4-pack-quantized", weights, [r"re:.*mlp\.gate$"])
    save(folder, config, quantizing(LINEARS, nvfp4), settings)


def deepseek_v3(folder):
    """INT4 in the routed experts alone, as in Kimi-K2."""
    config = transformers.DeepseekV3Config(
        **SIZES | {"num_hidden_layers": 3},
        first_k_dense_replace=1,
        n_routed_experts=8,
        n_group=2,
        topk_group=1,
        moe_intermediate_size=32,
        q_lora_rank=32,
        kv_lora_rank=32,
        qk_rope_head_dim=16,
        qk_nope_head_dim=16,
        v_head_dim=32,
    )
    weights = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32}
    ignore = ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.\w+_proj"]
    settings = compressed_tensors("pack-quantized", weights, ignore)
    save(folder, config, quantizing(EXPERTS, int4), settings)


def quantizing(pattern, quantized):
    def store(name, tensor):
        if not re.search(pattern, name):
            return {name: tensor}
        module = name.removesuffix(".weight")
        return {f"{module}.{suffix}": it for suffix, it in quantized(*tensor.shape).items()}

    return store


def save(folder, config, store, settings):
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)

    def quantize(tensors, config):
        for name in sorted(tensors):
            tensors.update(store(name, tensors.pop(name)))
        config["quantization_config"] = settings

    edit(folder, quantize)


def edit(folder, change):
    """Lets `change` alter the checkpoint's tensors and its configuration."""
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    config = json.loads((folder / "config.json").read_text())
    change(tensors, config)
    path.unlink()
    save_file(tensors, path, {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
