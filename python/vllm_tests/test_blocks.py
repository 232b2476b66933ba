"""How much of a block is ours, in vLLM's own models."""

import engines
import folders
import pytest
import tiny_models
import torch

WHOLE = "experts + top-k + router + shared expert"
EXTENTS = {
    "qwen2_moe": f"{WHOLE}.",
    "glm4_moe": f"{WHOLE}.",
    # It weights the experts' input, and lies within a multimodal model.
    "llama4": f"{WHOLE}.",
    # These make their logits outside vLLM's runner, and the last has its shared expert there too.
    "granitemoe": "experts + top-k + router.",
    "mixtral": "experts + top-k + router.",
    "gpt_oss": "experts + top-k + router.",
    "granitemoeshared": "experts + top-k + router.",
}


def runners(model):
    return [it for it in model.modules() if hasattr(it, "routed_experts")]


def forbid_vllms_routing(model):
    for runner in runners(model):
        runner.router.select_experts = None


@pytest.mark.parametrize("family", EXTENTS)
def test_a_models_block_is_ours(family, tmp_path, log):
    folder = folders.plain(tmp_path, family)
    with engines.started(folder, language_model_only=True) as llm:
        assert EXTENTS[family] in log[-1]
        llm.apply_model(forbid_vllms_routing)
        engines.check(llm, folder)


@pytest.mark.parametrize("mode", ["direct", "layerwise"])
def test_a_fused_shared_expert_is_held_once_and_reloaded(mode, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    first, second = (folders.plain(tmp_path / str(it), "qwen2_moe", it) for it in range(2))
    with engines.started(first) as llm:
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(second)})
        engines.check(llm, second)
        (names,) = llm.apply_model(lambda model: [name for name, _ in model.named_parameters()])
        assert not [it for it in names if "shared_expert." in it and "_proj" in it]


def test_fusing_can_be_turned_off(tmp_path, log):
    folder = folders.plain(tmp_path, "glm4_moe")
    with engines.started(folder, {"fuse": False}) as llm:
        assert "Bf16 experts. It leaves to vLLM 1 x top-k, since `fuse` is off" in log[-1]
        engines.check(llm, folder)


def test_a_routing_that_differs_in_vllm_stays_vllms(tmp_path, log):
    folder = folders.plain(tmp_path)
    with engines.started(folder, hf_overrides={"norm_topk_prob": False}) as llm:
        assert "2 x top-k, since vLLM chooses or weights experts otherwise" in log[-1]
        found = engines.predictions(llm)
    tiny_models.edit(folder, lambda _, config: config.update(norm_topk_prob=False))
    assert engines.error(found, engines.reference(folder)) < engines.TOLERANCE


def test_vllms_top_k_counts(tmp_path, log):
    folder = folders.plain(tmp_path)
    with engines.started(folder, hf_overrides={"num_experts_per_tok": 1}) as llm:
        assert "experts + top-k + router." in log[-1]
        found = engines.predictions(llm)
    tiny_models.edit(folder, lambda _, config: config.update(num_experts_per_tok=1))
    assert engines.error(found, engines.reference(folder)) < engines.TOLERANCE


def scaled(folder, end, factor):
    def change(tensors, _):
        tensors |= {name: it * factor for name, it in tensors.items() if name.endswith(end)}

    tiny_models.edit(folder, change)
    return engines.reference(folder)


def test_a_router_that_differs_in_vllm_stays_vllms(tmp_path, log, monkeypatch):
    from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear

    usual = GateLinear.forward
    monkeypatch.setattr(GateLinear, "forward", lambda gate, x: usual(gate, 2 * x))
    folder = folders.plain(tmp_path, "glm4_moe")
    with engines.started(folder) as llm:
        assert "experts + top-k. It leaves to vLLM 1 x router, since vLLM's router" in log[-1]
        found = engines.predictions(llm)
    assert engines.error(found, scaled(folder, "mlp.gate.weight", 2)) < engines.TOLERANCE


def test_a_shared_expert_that_differs_in_vllm_stays_vllms(tmp_path, log, monkeypatch):
    from vllm.model_executor.models.glm4_moe import Glm4MoeMLP

    usual = Glm4MoeMLP.forward
    monkeypatch.setattr(Glm4MoeMLP, "forward", lambda mlp, x: usual(mlp, x) * 1.0625)
    folder = folders.plain(tmp_path, "glm4_moe")
    with engines.started(folder) as llm:
        assert "router. It leaves to vLLM 1 x shared expert, since vLLM's shared" in log[-1]
        found = engines.predictions(llm)
    # The dense layer is of the same class.
    expected = scaled(folder, ("shared_experts.down_proj.weight", "mlp.down_proj.weight"), 1.0625)
    assert engines.error(found, expected) < engines.TOLERANCE


def test_a_routing_function_of_the_models_own_is_tried_like_any_other(tmp_path, log):
    folder = folders.plain(tmp_path, "phimoe")
    with engines.started(folder, hf_overrides={"architectures": ["PhiMoEForCausalLM"]}) as llm:
        assert "experts + top-k + router." in log[-1]
        engines.check(llm, folder)


def test_a_runner_of_the_models_own_keeps_its_routing(tmp_path, log, monkeypatch):
    # vLLM then leaves the routing in transformers' code.
    fuser = "vllm.model_executor.models.transformers.moe.MoEBlockFuser.match"
    monkeypatch.setattr(fuser, lambda *_: None)
    folder = folders.plain(tmp_path, "qwen2_moe")
    with engines.started(folder, model_impl="transformers") as llm:
        assert "2 x Bf16 experts. It leaves to vLLM 2 x top-k, since the model has" in log[-1]
        engines.check(llm, folder)


@pytest.mark.parametrize("family", ["qwen2_moe", "granitemoe"])
def test_a_model_compiles_as_one_graph(family, tmp_path, monkeypatch):
    from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

    # As on a GPU, the runner is one operator.
    def operator(runner):
        shares = runner.shared_experts is not None
        return torch.ops.vllm.moe_forward_shared if shares else torch.ops.vllm.moe_forward

    graphs = []

    def backend(graph, _):
        graphs.append(str(graph.graph))
        return graph

    def compile_model(model):
        model.model.forward = torch.compile(model.model.forward, backend=backend, fullgraph=True)

    monkeypatch.setattr(MoERunner, "_select_forward", operator)
    folder = folders.plain(tmp_path, family)
    with engines.started(folder, {"linears": "all"}) as llm:
        llm.apply_model(compile_model)
        engines.check(llm, folder)
    assert all("nibble_moe.vllm_linear" in it and "moe_forward_shared" not in it for it in graphs)
    assert graphs
