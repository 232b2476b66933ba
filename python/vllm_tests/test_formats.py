"""Every format through a whole engine: its start, and both of vLLM's ways to reload."""

import engines
import folders
import pytest


@pytest.mark.parametrize("mode", ["direct", "layerwise"])
@pytest.mark.parametrize("name", folders.FORMATS)
def test_an_engine_generates_and_reloads(name, mode, tmp_path, monkeypatch, log):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    first, second = (folders.FORMATS[name](tmp_path / str(it), seed=it) for it in range(2))
    with engines.started(first) as llm:
        assert "2 x" in log[-1] and "experts + top-k + router" in log[-1]
        before = engines.check(llm, first)
        assert engines.error(before, engines.reference(second)) > 10 * engines.TOLERANCE
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(second)})
        engines.check(llm, second)
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(first)})
        assert engines.same(engines.predictions(llm), before)
