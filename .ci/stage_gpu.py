"""Gathers the command and the GPU tests, stripped, for a machine that has a GPU but no Rust.

Copy the repository there with the folder, and call `run` in it from the repository's root.
Arguments go to every test binary.
"""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

GPU_TESTS = ("gpu", "checkpoints", "command", "host_contract", "gpu_contract")
SCRIPT = """#!/usr/bin/env bash
here=$(cd "$(dirname "$0")" && pwd)
status=0
{tests}
exit $status
"""
# As cargo does, each test runs in its package's folder and is told where the command is.
TEST = """echo "== {name}"
(cd {folder} && env "CARGO_BIN_EXE_nibble-moe=$here/nibble-moe" "$here/{name}" "$@") || status=1"""


def main() -> None:
    stage = Path(sys.argv[1])
    build = ["cargo", "test", "--locked", "--no-run", "--message-format=json-render-diagnostics"]
    build += [f"--test={name}" for name in GPU_TESTS]
    messages = subprocess.run(build, check=True, stdout=subprocess.PIPE, text=True).stdout

    shutil.rmtree(stage, ignore_errors=True)
    stage.mkdir(parents=True)
    tests = []
    for artifact in map(json.loads, messages.splitlines()):
        if not artifact.get("executable"):
            continue
        name = artifact["target"]["name"]
        if artifact["target"]["kind"] == ["test"]:
            folder = Path(artifact["manifest_path"]).parent.relative_to(Path.cwd())
            name = "-".join(["test", *folder.parts, name])
            tests.append(TEST.format(name=name, folder=shlex.quote(str(folder))))
        subprocess.run(["strip", "-o", stage / name, artifact["executable"]], check=True)
    (stage / "run").write_text(SCRIPT.format(tests="\n".join(sorted(tests))))
    (stage / "run").chmod(0o755)
    size = sum(path.stat().st_size for path in stage.iterdir())
    print(f"staged {size / 2**20:.0f} MiB; from the repository's root, call {stage}/run")


if __name__ == "__main__":
    main()
