"""The comparison of engines that bench/ has for a GPU, on tiny models."""

import json
import os
import subprocess
import sys
from pathlib import Path

import engines
import pytest

SCRIPT = Path(__file__).parents[2] / "bench/engine/compare_engines.py"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "format"),
    [("qwen3", "int4"), ("shared", "fp8"), ("qwen3", "nvfp4"), ("shared", "mxfp4")],
)
def test_the_benchmarks_models_are_served_and_its_reference_agrees(model, format, tmp_path):
    options = {it: engines.OPTIONS[it] for it in ("enforce_eager", "compilation_config")}
    options["enable_sleep_mode"] = False
    arguments = ["--model", model, "--format", format, "--llm", json.dumps(options), "--untimed"]
    arguments += ["--tiny", "--layers=2", "--check", "--prompt=64", "--engines=nibble-direct"]
    done = subprocess.run([sys.executable, SCRIPT, "--out", tmp_path, *arguments], env=os.environ)
    assert done.returncode == 0
    # Logits deviate by 2, of which BF16 costs about 1%.
    assert json.loads((tmp_path / "figures.json").read_text())["nibble-direct"]["error"] < 0.06
