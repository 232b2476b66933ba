"""The operator's settings, and what happens where we cannot serve."""

from types import SimpleNamespace

import engines
import folders
import pytest
import tiny_models
import torch

import nibble_moe


def modules(model):
    found = [it.routed_experts for it in model.modules() if hasattr(it, "routed_experts")]
    return [it.quant_method.experts.module for it in found]


@pytest.mark.parametrize("weights", ["NvFp4", folders.DECLARED])
def test_quantizing_while_loading_and_reloading(weights, tmp_path, log):
    first, second = (folders.plain(tmp_path / str(it), seed=it) for it in range(2))
    with engines.started(first, {"quantize": weights}) as llm:
        assert "Bf16 experts" not in log[-1]
        found = engines.check(llm, first, quantize=weights)
        assert engines.error(found, engines.reference(first)) > engines.TOLERANCE
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(second)})
        engines.check(llm, second, quantize=weights)


def test_a_declared_format_needs_no_option(tmp_path):
    folder = folders.FORMATS["declared"](tmp_path / "model")
    with engines.started(folder, quantization=None) as llm:
        engines.check(llm, folder)


@pytest.mark.parametrize(
    ("name", "activations"), [("modelopt-nvfp4", "nvfp4"), ("mxfp4", "mxfp8"), ("fp8-block", "fp8")]
)
def test_quantized_activations(name, activations, tmp_path):
    folder = folders.FORMATS[name](tmp_path / "model")
    x = torch.randn(8, 128).bfloat16()
    with engines.started(folder, {"activations": activations}) as llm:
        (found,) = llm.apply_model(lambda model: modules(model)[0](x))
    plain, rounded = (
        nibble_moe.load(folder, block="model.layers.0.mlp", activations=it)(x)
        for it in (None, activations)
    )
    assert torch.equal(found, rounded) and not torch.equal(found, plain)


def test_tuning_and_batch_invariance_reach_the_modules(tmp_path, monkeypatch):
    # The variable itself would give torch kernels that need a GPU.
    flags = SimpleNamespace(VLLM_BATCH_INVARIANT=True)
    monkeypatch.setattr("nibble_moe.vllm._internals.files.envs", flags)
    folder, tuning = folders.plain(tmp_path / "model"), tmp_path / "tuning.toml"
    tuning.write_text("version = 1")
    with engines.started(folder, {"tuning": str(tuning)}) as llm:
        # The CPU device is invariant either way, and has no schedules.
        (options,) = llm.apply_model(lambda model: modules(model)[0]._native.options)
    assert options["batch_invariant"] and options["tuning"] == str(tuning)


def test_float16(tmp_path):
    folder = folders.FORMATS["int4"](tmp_path / "model")
    with engines.started(folder, dtype="float16") as llm:
        engines.check(llm, folder)


@pytest.mark.parametrize("mode", ["direct", "layerwise"])
@pytest.mark.parametrize("name", ["bf16", *folders.WITH_LINEARS])
def test_linears_and_the_head(name, mode, tmp_path, monkeypatch, log):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    write = folders.WITH_LINEARS.get(name, folders.plain)
    first, second = (write(tmp_path / str(it), seed=it) for it in range(2))
    with engines.started(first, {"linears": "all"}) as llm:
        kind = "16-bit" if name == "bf16" else "quantized"
        assert f"4 x {kind} linear; 1 x 16-bit head" in log[-1]
        engines.check(llm, first)
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(second)})
        engines.check(llm, second)


def test_start_up_fails_if_no_layer_is_served(tmp_path):
    strays = {f"model.layers.{it}.mlp.experts.0.up_proj.extra": torch.ones(1) for it in range(2)}
    tiny_models.edit(folders.plain(tmp_path), lambda tensors, _: tensors.update(strays))
    reason = r"would serve no layer: it leaves to vLLM 1 x experts, since .*0\.up_proj.*`extra`"
    with pytest.raises(ValueError, match=reason), engines.started(tmp_path):
        pass


def test_the_readers_refusal_is_the_reason(tmp_path):
    folder = folders.FORMATS["int4"](tmp_path / "model")
    lost = "model.layers.1.mlp.experts.3.up_proj.weight_scale"
    tiny_models.edit(folder, lambda tensors, _: tensors.pop(lost))
    with pytest.raises(ValueError, match=lost), engines.started(folder):
        pass


def test_an_unquantized_model_that_lacks_a_tensor_is_still_refused(tmp_path):
    tiny_models.edit(folders.plain(tmp_path), lambda tensors, _: tensors.pop("model.norm.weight"))
    with pytest.raises(ValueError, match=r"model\.norm\.weight"), engines.started(tmp_path):
        pass


def test_a_linear_in_a_format_that_vllm_refuses_is_an_error(tmp_path):
    folder = folders.WITH_LINEARS["gptq"](tmp_path)
    tiny_models.edit(folder, lambda _, it: it["quantization_config"].update(desc_act=True))
    reason = r"self_attn.*outside the routed experts.*desc_act"
    with pytest.raises(ValueError, match=reason), engines.started(folder):
        pass


def test_an_untested_version_gets_a_warning(monkeypatch, log):
    from nibble_moe.vllm._internals.config import Plugin

    Plugin()
    assert not log
    monkeypatch.setattr("vllm.__version__", "0.37.0")
    Plugin()
    assert "tested with vLLM 0.35 and 0.36, but this is 0.37.0" in log[0]
