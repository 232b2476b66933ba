import os
import sys
from pathlib import Path

import pytest
import tomllib

HERE = Path(__file__).parent
sys.path.append(str(HERE.parent / "tests"))

# vLLM reads these as it is imported. They keep it, and the ranks that it starts, on this machine.
os.environ.update(
    DO_NOT_TRACK="1",
    GLOO_SOCKET_IFNAME="lo",
    HF_HUB_OFFLINE="1",
    OMP_NUM_THREADS="1",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_NO_USAGE_STATS="1",
    VLLM_TARGET_DEVICE="cpu",
)
os.environ.setdefault("VLLM_CACHE_ROOT", os.path.join(sys.prefix, "cache"))


@pytest.fixture(scope="session", autouse=True)
def entry_points(tmp_path_factory):
    """Makes plugins of the staged package and of our CPU kernels, here and in child processes."""
    group = "vllm.general_plugins"
    project = tomllib.loads((HERE.parents[1] / "pyproject.toml").read_text())["project"]
    plugins = project["entry-points"][group] | {"cpu_kernels": "cpu_kernels:install"}
    info = tmp_path_factory.mktemp("site") / "nibble_moe-0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: nibble-moe\nVersion: 0\n")
    lines = [f"{name} = {target}" for name, target in plugins.items()]
    (info / "entry_points.txt").write_text("\n".join([f"[{group}]", *lines]))
    sys.path.append(str(info.parent))
    inherited = [os.path.abspath(it) for it in os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    os.environ["PYTHONPATH"] = os.pathsep.join([*inherited, str(info.parent), str(HERE)])


@pytest.fixture
def log(monkeypatch):
    """The plugin's lines. vLLM's logger would show each only once in a process."""
    from nibble_moe.vllm._internals.config import logger

    lines = []
    for level in ("info_once", "warning_once"):
        monkeypatch.setattr(logger, level, lambda text, *values: lines.append(text % values))
    return lines
