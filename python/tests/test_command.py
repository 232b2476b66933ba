"""The command, as the Python package ships it."""

import subprocess
import sys

from support import FIXTURE


def command(*arguments):
    line = [sys.executable, "-X", "importtime", "-m", "nibble_moe", *arguments]
    return subprocess.run(line, capture_output=True, text=True)


def test_it_runs_without_importing_torch():
    done = command("inspect", FIXTURE)
    assert done.returncode == 0 and "model.layers.0.mlp" in done.stdout
    assert "nibble_moe._native" in done.stderr and " torch" not in done.stderr


def test_its_status_tells_a_failure_from_a_wrong_command_line(tmp_path):
    assert command("inspect", tmp_path).returncode == 1
    wrong = command("frobnicate")
    assert wrong.returncode == 2 and "Usage: nibble-moe" in wrong.stderr
