"""Engines of two processes, and the real server."""

import shutil

import engines
import folders
import pytest
import servers
import torch


def test_tensor_parallelism_serves_reloads_and_saves(tmp_path, capfd):
    write = folders.quantized("MxInt4", "qwen2_moe")
    first, second = (write(tmp_path / str(it), seed=it) for it in range(2))
    saved, options = tmp_path / "saved", {"tensor_parallel_size": 2}
    shutil.copytree(first, saved, ignore=shutil.ignore_patterns("*.safetensors*"))
    with engines.started(first, {"linears": "all"}, **options) as llm:
        assert "2 x MxInt4" in (log := "".join(capfd.readouterr())) and "+ shared expert" in log
        expected = engines.check(llm, first)
        llm.llm_engine.engine_core.save_sharded_state(path=str(saved))
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(second)})
        engines.check(llm, second)
    with engines.started(saved, {"linears": "all"}, load_format="sharded_state", **options) as llm:
        assert engines.same(engines.predictions(llm), expected)


@pytest.mark.parametrize("name", [it for it in folders.FORMATS if it != "fp8-block"])
@pytest.mark.slow
def test_each_format_is_cut_for_two_ranks(name, tmp_path):
    folder = folders.FORMATS[name](tmp_path / "model")
    with engines.started(folder, tensor_parallel_size=2) as llm:
        engines.check(llm, folder)


def predictions(server):
    """As `engines.predictions`, but the prompts' own tokens are left out of the logprobs."""
    request = {"prompt": engines.PROMPTS, "max_tokens": 1, "temperature": 0}
    choices = server.ask("/v1/completions", request | {"prompt_logprobs": engines.VOCABULARY})
    steps = [it["prompt_logprobs"][1:] for it in choices["choices"]]
    rows = [[[step[str(id)]["logprob"] for id in range(len(step))] for step in it] for it in steps]
    return torch.tensor(engines.PROMPTS), torch.tensor(rows)


@pytest.mark.parametrize(
    ("ranks", "extent"),
    [
        ("tensor_parallel_size", "experts + top-k + router + shared expert."),
        ("data_parallel_size", "experts + top-k. It leaves to vLLM 1 x router, since tokens cross"),
    ],
)
def test_the_server_answers_under_expert_parallelism(ranks, extent, tmp_path):
    write = folders.quantized("Fp8Block", "glm4_moe")
    first, second = (write(tmp_path / str(it), seed=it) for it in range(2))
    options = {ranks: 2, "enable_expert_parallel": True, "api_server_count": 1}
    with servers.started(first, tmp_path / "log", **options) as server:
        assert extent in server.log.read_text()
        assert engines.error(predictions(server), engines.reference(first)) < engines.TOLERANCE
        reload = {"method": "reload_weights", "kwargs": {"weights_path": str(second)}}
        server.ask("/collective_rpc", reload)
        assert engines.error(predictions(server), engines.reference(second)) < engines.TOLERANCE
