import os
import sys
from pathlib import Path

import pytest
import tomllib

# vLLM reads these as it is imported. They keep it, and the ranks that it starts, on this machine.
os.environ.update(
    GLOO_SOCKET_IFNAME="lo",
    HF_HUB_OFFLINE="1",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_NO_USAGE_STATS="1",
    VLLM_CACHE_ROOT=os.path.join(sys.prefix, "cache"),
    TORCHDYNAMO_DISABLE="1",
)


@pytest.fixture(scope="session", autouse=True)
def entry_points(tmp_path_factory):
    """Gives the staged package the entry points of a wheel, so that vLLM finds the plugin."""
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    info = tmp_path_factory.mktemp("site") / "nibble_moe-0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: nibble-moe\nVersion: 0\n")
    group = "vllm.general_plugins"
    lines = [f"{name} = {target}" for name, target in project["entry-points"][group].items()]
    (info / "entry_points.txt").write_text("\n".join([f"[{group}]", *lines]))
    sys.path.append(str(info.parent))


@pytest.fixture(scope="session")
def one_rank(entry_points, tmp_path_factory):
    import rig

    with rig.process_group(0, 1, tmp_path_factory.mktemp("rendezvous")):
        yield
