"""Real exporters' experts in one of vLLM's layers, with given routing."""

import contextlib
import json
from unittest import mock

import loading
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from support import FIXTURES

CASES = sorted(it.parent.name for it in FIXTURES.glob("*/expected.safetensors"))
QWEN, UNQUANTIZED = "modelopt_nvfp4_qwen3", "bf16_fused_qwen35"
# What each family's model in vLLM passes to `FusedMoEFactory`, beyond the sizes and the routing.
ARGUMENTS = {
    "nemotron_h": {"activation": "relu2_no_mul", "ckpt_names": ("up_proj", "down_proj", None)},
    "deepseek_v4": {"swiglu_limit": 10.0},
    "gpt_oss": {"activation": "swigluoai", "has_bias": True},
}


class OneLayer(torch.nn.Module):
    """A model that has just the fixture's experts."""

    @classmethod
    @contextlib.contextmanager
    def of(cls, case, lora=None, **arguments):
        # Finding out about each family's own class would take long.
        architecture = {"architectures": ["Qwen3MoeForCausalLM"]}
        config = loading.configured(
            FIXTURES / case, {"fuse": False}, lora, hf_overrides=architecture
        )
        with (
            loading.one_rank(config),
            mock.patch.object(cls, "given", (case, arguments), create=True),
        ):
            yield loading.made(config, cls)

    def __init__(self, vllm_config, prefix):
        from vllm.model_executor.layers.fused_moe import FusedMoEFactory
        from vllm.platforms import current_platform

        super().__init__()
        (case, arguments), self.config = self.given, vllm_config
        self.data = load_file(FIXTURES / case / "expected.safetensors")
        with safe_open(FIXTURES / case / "expected.safetensors", "pt") as file:
            self.name = f"{file.metadata()['prefix']}.experts"
        family = json.loads((FIXTURES / case / "config.json").read_text())["model_type"]
        self.routing = self.data["topk_weights"], self.data["topk_ids"]
        hidden, width = self.data["dequant_down"].shape
        # vLLM refuses experts with no gate unless it sees an accelerator.
        with mock.patch.object(type(current_platform), "is_xpu", lambda _: family == "nemotron_h"):
            self.experts = FusedMoEFactory(
                num_experts=self.data["router_logits"].shape[1],
                top_k=self.routing[0].shape[1],
                hidden_size=hidden,
                intermediate_size=width,
                quant_config=vllm_config.quant_config,
                prefix=self.name,
                custom_routing_function=lambda **_: self.routing,
                **ARGUMENTS.get(family, {}) | arguments,
            )

    def load_weights(self, weights):
        assert not [it for it, _ in weights if it.startswith(f"{self.name}.")]
        return set()

    def check(self, expected):
        from vllm.forward_context import set_forward_context

        loading.load(self, self.config)
        x = self.data["hidden_states"].to(self.config.model_config.dtype)
        with set_forward_context(None, self.config):
            found = self.experts(x, self.data["router_logits"])
        assert ((found - expected).norm(dim=1) < 0.01 * expected.norm(dim=1)).all()


@pytest.mark.parametrize("case", CASES)
def test_a_layer_computes_the_fixture_before_and_after_a_reload(case):
    with OneLayer.of(case) as model:
        for _ in range(2):
            model.check(model.data["routed_output"])


@pytest.mark.parametrize(
    ("arguments", "kind", "parameters"),
    [
        ({"activation": "gelu"}, "GeluAndMul", ()),
        ({"activation": "gelu_tanh"}, "GeluAndMul", ("tanh",)),
        ({"swiglu_limit": 0.5}, "SiluAndMulWithClamp", (0.5,)),
        ({"activation": "swiglustep", "swiglu_limit": 0.5}, "SwigluStepAndMul", (0.5,)),
        (
            {"activation": "swigluoai_uninterleave", "swiglu_limit": 0.5}
            | {"swiglu_alpha": 1.7, "swiglu_beta": 1.0},
            "SiluAndMulWithClamp",
            (0.5, 1.7, 1.0),
        ),
        ({"apply_router_weight_on_input": True}, "SiluAndMul", ()),
    ],
)
def test_a_layers_settings_mean_what_they_mean_in_vllm(arguments, kind, parameters):
    from vllm.model_executor.layers import activation

    with OneLayer.of(QWEN, **arguments) as model:
        weights, ids = model.routing
        ids[:, 0], ids[:, 1:] = model.data["dequant_expert"], -1
        gate, up, down = (model.data[f"dequant_{it}"] for it in ("gate", "up", "down"))
        before, after = weights[:, :1], 1.0
        if "apply_router_weight_on_input" not in arguments:
            before, after = after, before
        both = model.data["hidden_states"].float() * before @ torch.cat([gate, up]).T
        model.check(getattr(activation, kind)(*parameters).forward_native(both) @ down.T * after)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"swiglu_alpha": 2.0}, "alpha 2.0"),
        ({"has_bias": True}, "vLLM's experts have biases"),
    ],
)
def test_experts_that_we_do_not_serve_keep_vllms_method(arguments, reason, monkeypatch):
    monkeypatch.setattr("nibble_moe.vllm._internals.model.Served._has_served", False)
    # vLLM finds no kernel for its quantized methods without a GPU.
    with OneLayer.of(UNQUANTIZED, **arguments) as model:
        assert type(model.experts.routed_experts.quant_method).__module__.startswith("vllm.")
        with pytest.raises(ValueError, match=f"would serve no layer.*{reason}"):
            loading.fill(model, model.config)


def test_both_reasons_are_given_where_vllm_has_no_kernel_either():
    from vllm.config import LoRAConfig

    reasons = r"since LoRA is on\. vLLM cannot serve them either: \w"
    with pytest.raises(ValueError, match=reasons), OneLayer.of(QWEN, LoRAConfig()):
        pass
