"""Real exporters' experts, as vLLM configures their folders and streams their tensors."""

import json
from unittest import mock

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from support import FIXTURES

CASES = sorted(it.parent.name for it in FIXTURES.glob("*/expected.safetensors"))
# What each family's model in vLLM passes to `FusedMoEFactory`, beyond the sizes and the routing.
ARGUMENTS = {
    "nemotron_h": {"activation": "relu2_no_mul", "ckpt_names": ("up_proj", "down_proj", None)},
    "deepseek_v4": {"swiglu_limit": 10.0},
    "gpt_oss": {"activation": "swigluoai", "has_bias": True},
}


def configured(folder):
    from vllm.config import DeviceConfig, ModelConfig, VllmConfig
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    # The fixtures have one block each, and finding out about a model's class takes long.
    architecture = {"architectures": ["Qwen3MoeForCausalLM"]}
    model = ModelConfig(
        str(folder), quantization="nibble_moe", skip_tokenizer_init=True, hf_overrides=architecture
    )
    return VllmConfig(model_config=model, device_config=DeviceConfig("cpu"))


@pytest.fixture(scope="module")
def one_rank(entry_points, tmp_path_factory):
    from vllm import distributed
    from vllm.config import set_current_vllm_config

    store = f"file://{tmp_path_factory.mktemp('rendezvous')}/store"
    with set_current_vllm_config(configured(FIXTURES / "ct_mxfp4_qwen3")):
        distributed.init_distributed_environment(1, 0, store, 0, backend="gloo")
        distributed.initialize_model_parallel(1, backend="gloo")
    yield
    distributed.cleanup_dist_env_and_memory()


@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize("case", CASES)
def test_a_layer_computes_the_fixture_before_and_after_a_reload(case):
    from vllm.config import set_current_vllm_config
    from vllm.forward_context import set_forward_context
    from vllm.model_executor.layers.fused_moe import FusedMoEFactory
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.model_executor.model_loader import utils as loading
    from vllm.platforms import current_platform

    folder = FIXTURES / case
    expected = load_file(folder / "expected.safetensors")
    with safe_open(folder / "expected.safetensors", "pt") as file:
        name = f"{file.metadata()['prefix']}.experts"
    family = json.loads((folder / "config.json").read_text())["model_type"]
    routing = expected["topk_weights"], expected["topk_ids"]
    width, hidden = expected["dequant_up"].shape

    class OneLayer(torch.nn.Module):
        def __init__(self, vllm_config, prefix):
            super().__init__()
            self.experts = FusedMoEFactory(
                num_experts=expected["router_logits"].shape[1],
                top_k=routing[0].shape[1],
                hidden_size=hidden,
                intermediate_size=width,
                quant_config=vllm_config.quant_config,
                prefix=name,
                custom_routing_function=lambda **_: routing,
                **ARGUMENTS.get(family, {}),
            )

        def load_weights(self, weights):
            assert not [it for it, _ in weights if it.startswith(f"{name}.")]
            return set()

    config = configured(folder)
    config.additional_config = {"nibble_moe": {"fuse": False}}
    # vLLM refuses experts with no gate unless it sees an accelerator.
    ungated = mock.patch.object(type(current_platform), "is_xpu", lambda _: family == "nemotron_h")
    with set_current_vllm_config(config):
        with ungated:
            model = loading.initialize_model(config, model_class=OneLayer)
        for _ in range(2):
            get_model_loader(config.load_config).load_weights(model, config.model_config)
            loading.process_weights_after_loading(model, config.model_config, torch.device("cpu"))
            x = expected.get("routed_input", expected["hidden_states"])
            with set_forward_context(None, config):
                found = model.experts(x.to(config.model_config.dtype), expected["router_logits"])
            errors = (found - expected["routed_output"]).norm(dim=1)
            assert (errors < 0.01 * expected["routed_output"].norm(dim=1)).all()
