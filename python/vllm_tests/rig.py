"""Real vLLM MoE layers on the CPU, filled from the fixtures by vLLM's own loaders."""

import contextlib
import dataclasses
import json
import os
from pathlib import Path
from unittest import mock

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from vllm import distributed
from vllm.config import (
    DeviceConfig,
    ModelConfig,
    ParallelConfig,
    VllmConfig,
    set_current_vllm_config,
)
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.model_loader.utils import process_weights_after_loading
from vllm.model_executor.models.gpt_oss import GptOssForCausalLM, GptOssModel, GptOssRoutedExperts
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins

FIXTURES = Path(__file__).parents[2] / "tests" / "fixtures"
# Rounding the weights, the intermediate and the output to BF16 costs up to 0.4%.
TOLERANCE = 0.01
NUMBERED = {"ckpt_names": ("w1", "w2", "w3")}
# What each family's model in vLLM passes to `FusedMoEFactory`, beyond the sizes and the routing.
SERVED = {
    "modelopt_nvfp4_qwen3": {},
    "modelopt_nvfp4_nemotron_h": {
        "activation": "relu2_no_mul",
        "ckpt_names": ("up_proj", "down_proj", None),
    },
    "modelopt_nvfp4_split_scales_mixtral": NUMBERED,
    "modelopt_w4a16_mixed_qwen35": {},
    "ct_nvfp4_glm5": {},
    "ct_nvfp4a16_mtp_qwen35": {},
    "ct_mxfp4_qwen3": {},
    "ct_int4_kimi_k2": {},
    "ct_int4_asym_deepseek_v3": {},
    "mxfp4_deepseek_v4": {**NUMBERED, "swiglu_limit": 10.0},
    "mxfp4_gpt_oss": {
        "activation": "swigluoai",
        "has_bias": True,
        "routed_experts_cls": GptOssRoutedExperts,
    },
}


@contextlib.contextmanager
def process_group(rank, ranks, folder):
    load_general_plugins()
    with set_current_vllm_config(configure("ct_mxfp4_qwen3", ranks=ranks)):
        distributed.init_distributed_environment(
            ranks, rank, f"file://{folder}/store", rank, backend="gloo"
        )
        distributed.initialize_model_parallel(ranks, backend="gloo")
    yield
    distributed.destroy_model_parallel()
    distributed.destroy_distributed_environment()


def configure(case, *, quantization="nibble_moe", ranks=1, parallel=None, model=None, **options):
    model_config = ModelConfig(
        model=str(FIXTURES / case),
        quantization=quantization,
        skip_tokenizer_init=True,
        **(model or {}),
    )
    parallel_config = ParallelConfig(
        tensor_parallel_size=ranks,
        distributed_executor_backend="mp" if ranks > 1 else "uni",
        **(parallel or {}),
    )
    return VllmConfig(
        model_config=model_config,
        parallel_config=parallel_config,
        device_config=DeviceConfig("cpu"),
        **options,
    )


def relative_error(found, expected):
    """That of the worst token."""
    return ((found.float() - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()


class Rig:
    """A fixture's routed experts as a vLLM layer. vLLM's top-k needs CUDA, so the ids are given."""

    def __init__(self, case, config=None, **options):
        self.case, self.config = case, config or configure(case)
        path = FIXTURES / case / "expected.safetensors"
        self.expected = load_file(path)
        with safe_open(path, "pt") as file:
            self.prefix = f"{file.metadata()['prefix']}.experts"
        self.x = self.expected["hidden_states"]
        self.routing = self.expected["topk_weights"], self.expected["topk_ids"]
        width, hidden = self.expected["dequant_up"].shape
        # vLLM refuses experts with no gate unless it sees an accelerator.
        is_ungated = "dequant_gate" not in self.expected
        platform = mock.patch.object(type(current_platform), "is_xpu", lambda _: is_ungated)
        with set_current_vllm_config(self.config), platform:
            self.layer = FusedMoEFactory(
                num_experts=self.expected["router_logits"].shape[1],
                top_k=self.routing[0].shape[1],
                hidden_size=hidden,
                intermediate_size=width,
                params_dtype=self.config.model_config.dtype,
                quant_config=self.config.quant_config,
                prefix=self.prefix,
                custom_routing_function=lambda **_: self.routing,
                **SERVED.get(case, {}) | options,
            )
        self.experts = self.layer.routed_experts

    def stored(self):
        return stored(self.case, self.prefix)

    def load(self, tensors=None):
        tensors = self.stored() if tensors is None else tensors
        if isinstance(self.experts, GptOssRoutedExperts):
            named = ((f"layers.0.mlp.experts.{name}", it) for name, it in tensors.items())
            model = OneGptOssBlock(self.config, self.layer)
            model.load_weights(GptOssForCausalLM.hf_to_vllm_mapper.apply(named))
        else:
            # DeepSeek-V4's model renames its scales in this way.
            renamed = (
                (name.replace(".scale", ".weight_scale"), it) for name, it in tensors.items()
            )
            list(self.layer.load_weights(renamed))
        self.parameters = {name: it.data for name, it in self.experts.named_parameters()}
        return self

    def process(self):
        with set_current_vllm_config(self.config):
            process_weights_after_loading(self.layer, self.config.model_config, torch.device("cpu"))
        return self

    def run(self):
        x = self.x.to(self.config.model_config.dtype)
        with set_forward_context(None, self.config):
            return self.layer(x, self.expected["router_logits"])

    def check(self, name):
        """Compares with the fixture, and saves what python/tests/test_vllm_forward.py replays."""
        error = relative_error(self.load().process().run(), self.expected["routed_output"])
        assert error < TOLERANCE, f"{name} is off by {error:.1%}"
        assert not list(self.experts.parameters()), "the unpacked weights are still held"
        if folder := os.environ.get("NIBBLE_MOE_VLLM_CALLS"):
            method, arguments = self.experts.quant_method, (self.x, *self.routing)
            call = {
                "settings": json.dumps(dataclasses.asdict(method.settings)),
                "parameters": self.parameters,
                "expert_map": self.experts.expert_map,
                "arguments": arguments,
                "output": method.apply(self.experts, *arguments, None, None),
            }
            Path(folder).mkdir(parents=True, exist_ok=True)
            torch.save(call, Path(folder) / f"{name}.pt")


def stored(case, prefix):
    return {
        name.removeprefix(f"{prefix}."): tensor
        for path in (FIXTURES / case).glob("model*.safetensors")
        for name, tensor in load_file(path).items()
        if name.startswith(f"{prefix}.")
    }


class OneGptOssBlock(GptOssModel):
    """gpt-oss splits its experts in the model's loader. The model's attention needs a GPU."""

    def __init__(self, config, experts):
        torch.nn.Module.__init__(self)
        self.config, self.parallel_config = config.model_config.hf_config, config.parallel_config
        block = torch.nn.ModuleDict({"mlp": torch.nn.ModuleDict({"experts": experts})})
        self.layers = torch.nn.ModuleList([block])
