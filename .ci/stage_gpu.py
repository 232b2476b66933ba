"""Gathers the command and the GPU tests, stripped, for a machine that has a GPU but no Rust.

Copy the repository there with the folder, and call `run` in it from the repository's root.
Arguments go to every Rust test binary. `$PYTHON`, or `python3`, needs what `.ci/torch.txt` lists.
"""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

GPU_TESTS = ("gpu", "cpu", "checkpoints", "command", "host_contract", "gpu_contract", "process")
SCRIPT = """#!/usr/bin/env bash
here=$(cd "$(dirname "$0")" && pwd)
export NIBBLE_MOE_REQUIRE_GPU=1
status=0
{tests}
exit $status
"""
# As cargo does, each test runs in its package's folder and is told where the command is.
TEST = """echo "== {name}"
(cd {folder} && env "CARGO_BIN_EXE_nibble-moe=$here/nibble-moe" "$here/{name}" "$@") || status=1"""
# The C programs, each with its first argument. They are run only when no test is named.
C_PROGRAMS = {
    "capi/examples/run_block.c": "tests/fixtures/modelopt_nvfp4_qwen3",
    "capi/tests/contract.c": "tests/fixtures",
}
C_TEST = """[ $# -gt 0 ] || {{ echo "== {name}"; "$here/{name}" {argument} cuda; }} || status=1"""
# The one test of the example crate that uses a GPU.
EXAMPLE_TEST = """[ $# -gt 0 ] || "$here/test-example" matches_the_cpu_device || status=1"""
PYTHON_TEST = (
    '[ $# -gt 0 ] || PYTHONPATH=$here/python "${PYTHON:-python3}" -m pytest -m gpu || status=1'
)


def build_tests(*options: str) -> list[Any]:
    """Cargo's messages about what it built."""
    build = ["cargo", "test", "--no-run", "--message-format=json-render-diagnostics"]
    done = subprocess.run([*build, *options], check=True, stdout=subprocess.PIPE, text=True)
    return [json.loads(line) for line in done.stdout.splitlines()]


def stage_example(stage: Path, cargo_options: list[str]) -> str:
    # Not `--locked`: its lock file starts as a copy of the workspace's, which cargo must adapt.
    artifacts = build_tests(*cargo_options, "--test=experts")
    (test,) = (it for it in artifacts if it.get("target", {}).get("kind") == ["test"])
    subprocess.run(["strip", "-o", stage / "test-example", test["executable"]], check=True)
    return EXAMPLE_TEST


def stage_python(stage: Path, package: Path) -> None:
    shutil.copytree(package, stage / "python", ignore=shutil.ignore_patterns("__pycache__"))
    subprocess.run(["strip", stage / "python/nibble_moe/_native.abi3.so"], check=True)


def stage_c(stage: Path, library: str) -> list[str]:
    subprocess.run(["strip", "-o", stage / Path(library).name, library], check=True)
    tests = []
    for source, argument in C_PROGRAMS.items():
        name = f"c-{Path(source).stem}"
        link = [f"-L{stage}", "-lnibble_moe_c", "-ldl", "-lm", "-Wl,-rpath,$ORIGIN"]
        subprocess.run(["cc", "-Icapi/include", source, "-o", stage / name, *link], check=True)
        tests.append(C_TEST.format(name=name, argument=argument))
    return tests


def main() -> None:
    stage, package = map(Path, sys.argv[1:3])
    # `programs` is not staged, but has cargo build the C library.
    artifacts = build_tests("--locked", *(f"--test={name}" for name in [*GPU_TESTS, "programs"]))

    shutil.rmtree(stage, ignore_errors=True)
    stage.mkdir(parents=True)
    tests = [stage_example(stage, sys.argv[3:])]
    for artifact in artifacts:
        if artifact.get("target", {}).get("name") == "nibble_moe_c":
            tests += stage_c(stage, next(it for it in artifact["filenames"] if it.endswith(".so")))
        if not artifact.get("executable") or artifact["target"]["name"] == "programs":
            continue
        name = artifact["target"]["name"]
        if artifact["target"]["kind"] == ["test"]:
            folder = Path(artifact["manifest_path"]).parent.relative_to(Path.cwd())
            name = "-".join(["test", *folder.parts, name])
            tests.append(TEST.format(name=name, folder=shlex.quote(str(folder))))
        subprocess.run(["strip", "-o", stage / name, artifact["executable"]], check=True)
    stage_python(stage, package)
    (stage / "run").write_text(SCRIPT.format(tests="\n".join([*sorted(tests), PYTHON_TEST])))
    (stage / "run").chmod(0o755)
    size = sum(path.stat().st_size for path in stage.rglob("*"))
    print(f"staged {size / 2**20:.0f} MiB; from the repository's root, call {stage}/run")


if __name__ == "__main__":
    main()
