"""Weights that a trainer sends, and a state that is saved."""

import shutil

import engines
import folders
import pytest
import torch
from safetensors.torch import load_file

ROUTER = "model.layers.1.mlp.gate.weight"


def tensors_of(folder):
    files = sorted(folder.glob("*.safetensors"))
    return {name: it.clone() for file in files for name, it in load_file(file).items()}


def update(llm, *calls):
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader.reload import finish_reload, start_reload

    config = llm.llm_engine.vllm_config

    def send(model):
        with set_current_vllm_config(config):
            start_reload(model)
            for weights in calls:
                model.load_weights(weights)
            finish_reload(model, config.model_config, torch.device("cpu"))

    llm.apply_model(send)


def overwritten(named):
    """As from a sender that has one buffer."""
    for name, tensor in named:
        yield name, (buffer := tensor.clone())
        buffer.zero_()


@pytest.fixture
def pair(tmp_path):
    return [folders.FORMATS["int4"](tmp_path / str(it), seed=it) for it in range(2)]


def test_an_update_may_come_in_any_order_and_outlive_the_files(pair, monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", "direct")
    named = list(tensors_of(pair[1]).items())
    with engines.started(pair[0]) as llm:
        for file in pair[0].glob("*.safetensors"):
            file.write_bytes(b"")
        update(llm, *(overwritten(named[start::3][::-1]) for start in range(3)))
        engines.check(llm, pair[1])


@pytest.mark.parametrize("mode", ["direct", "layerwise"])
def test_an_update_that_lacks_a_tensor_is_refused_and_forgotten(mode, pair, monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    old, new = map(tensors_of, pair)
    del old[min(it for it in old if ".experts." in it)]
    with engines.started(pair[0]) as llm:
        with pytest.raises((RuntimeError, ValueError), match=r"layers\.0\.mlp\.experts"):
            update(llm, old.items())
        update(llm, new.items())
        engines.check(llm, pair[1])


def test_a_router_is_never_updated_alone(pair):
    def in_place(worker):
        weights = [(ROUTER, tensors_of(pair[1])[ROUTER])]
        with torch.no_grad():
            worker.reload_weights(weights_iterator=weights, is_checkpoint_format=False)

    with engines.started(pair[0]) as llm, pytest.raises(ValueError, match="was updated alone"):
        llm.collective_rpc(in_place)


def test_an_update_with_a_load_plan_is_refused(pair, monkeypatch):
    from vllm.distributed.weight_transfer.base import ParamMeta
    from vllm.model_executor.model_loader.reload import plan_loads, start_reload

    def plan(model):
        start_reload(model)
        named = tensors_of(pair[1]).items()
        plan_loads(model, [ParamMeta(name, it.dtype, tuple(it.shape)) for name, it in named])

    monkeypatch.setenv("VLLM_RELOAD_MODE", "direct")
    with engines.started(pair[0]) as llm, pytest.raises(RuntimeError, match="without one"):
        llm.apply_model(plan)


def test_another_format_is_refused(pair, tmp_path):
    other = folders.FORMATS["int8"](tmp_path / "other")
    with engines.started(pair[0]) as llm, pytest.raises(ValueError, match=r"mlp\.experts"):
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(other)})


def test_a_start_on_dummy_weights_takes_real_ones(pair):
    with engines.started(pair[0], load_format="dummy") as llm:
        update(llm, tensors_of(pair[1]).items())
        engines.check(llm, pair[1])


@pytest.mark.parametrize(
    ("write", "settings"),
    [
        (folders.quantized("NvFp4", "glm4_moe"), {}),
        (folders.quantized(folders.DECLARED, "granitemoe"), {}),
        (folders.plain, {"quantize": "MxFp4", "fuse": False}),
        (folders.WITH_LINEARS["int4"], {"linears": "all"}),
    ],
)
def test_a_saved_state_serves_the_same(write, settings, tmp_path):
    folder, saved = write(tmp_path / "model"), tmp_path / "saved"
    shutil.copytree(folder, saved, ignore=shutil.ignore_patterns("*.safetensors*"))
    with engines.started(folder, settings) as llm:
        expected = engines.predictions(llm)
        llm.llm_engine.engine_core.save_sharded_state(path=str(saved), max_size=1 << 17)
        llm.collective_rpc("reload_weights")
        with pytest.raises(RuntimeError, match="has been reloaded"):
            llm.apply_model(lambda model: model.state_dict())
    shutil.rmtree(folder)
    with engines.started(saved, settings, load_format="sharded_state") as llm:
        assert engines.same(engines.predictions(llm), expected)
