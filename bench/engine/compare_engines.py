"""Whole vLLM engines with nibble-moe and with its peers, on one random model and one GPU.

They start side by side, and are then measured in turn. The exit status is 1 if one fails, or if a
result of ours is wrong.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import multiprocessing
import os
import re
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import one_engine
import torch
from random_model import FORMATS, MODELS, RandomModel

BATCHES = 1, 32
_OURS = {"quantization": "nibble_moe"}


def _ours(**settings: object) -> dict[str, Any]:
    return _OURS | {"additional_config": {"nibble_moe": settings}}


ENGINES: dict[str, dict[str, Any]] = {
    "nibble": _OURS,
    "nibble-experts": _ours(fuse=False, linears="none"),
    "nibble-blocks": _ours(linears="none"),
    "nibble-all": _ours(linears="all"),
    "nibble-offloaded": _OURS | {"cpu_offload_gb": 1},
    "nibble-direct": _OURS | {"enable_sleep_mode": True},
    "nibble-layerwise": _OURS | {"enable_sleep_mode": True},
    **{peer: {"moe_backend": peer} for peer in ("marlin", "humming", "triton")},
}
#: These reload and sleep, and are not timed.
RELOAD_MODES = {"nibble-direct": "direct", "nibble-layerwise": "layerwise"}
#: Our error may be this many times the nearest peer's, which is within the noise of 500 tokens.
ERROR_MARGIN = 1.25
LOCAL = {
    **dict.fromkeys(["DO_NOT_TRACK", "HF_HUB_OFFLINE", "VLLM_NO_USAGE_STATS"], "1"),
    **dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], "lo"),
    **dict.fromkeys(["VLLM_ENABLE_V1_MULTIPROCESSING", "VLLM_USE_FLASHINFER_SAMPLER"], "0"),
    "VLLM_HOST_IP": "127.0.0.1",
    "OMP_NUM_THREADS": "2",
    "PYTHONUNBUFFERED": "1",
}
CACHES = ["VLLM_CACHE_ROOT", "TRITON_CACHE_DIR", "NIBBLE_MOE_CACHE", "TORCHINDUCTOR_CACHE_DIR"]
CACHES += ["HUMMING_CACHE_DIR", "HUMMING_TMP_DIR"]


class Engine:
    """One engine's process, and its figures. After a failure it does nothing more."""

    def __init__(self, name: str, args: argparse.Namespace, work: Path) -> None:
        self.name, self.log, self._timeout = name, args.out / f"{name}.log", args.timeout
        self.figures: dict[str, float] = {}
        self.has_failed = False
        options = {
            "max_model_len": args.prompt + 512,
            "max_num_batched_tokens": max(args.prompt, 512),
            "max_num_seqs": max(BATCHES),
            "kv_cache_memory_bytes": 1 << (27 if args.tiny else 31),
            "gpu_memory_utilization": 0.1,
            "enable_prefix_caching": False,
            "skip_tokenizer_init": True,
            "kernel_config": {"enable_jit_warmup": False},
            "compilation_config": {"cudagraph_capture_sizes": [1, 2, 4, 8, 16, 32, 64]},
        }
        environment = {it: str(work / name / it) for it in CACHES}
        environment["VLLM_RELOAD_MODE"] = RELOAD_MODES.get(name, "auto")
        self._arguments = work / "model", self.log, environment, options | ENGINES[name] | args.llm
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._pid = self._process.submit(os.getpid)

    def begin(self) -> None:
        self._starting = self._process.submit(one_engine.start, *self._arguments)

    def wait(self) -> None:
        self.figures |= self._result(self._starting) or {}

    def call(self, function: Callable[..., Any], *arguments: object) -> Any:
        if not self.has_failed:
            return self._result(self._process.submit(function, *arguments))

    def measure(self, function: Callable[..., dict[str, float]], *arguments: object) -> None:
        self.figures |= self.call(function, *arguments) or {}

    def end(self) -> None:
        """vLLM's own teardown can take long, or hang."""
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._pid.result(), signal.SIGKILL)
        self._process.shutdown(wait=False, cancel_futures=True)

    def _result(self, pending: Any) -> Any:
        try:
            return pending.result(self._timeout)
        except Exception:
            self.has_failed = True
            print(f"{self.name} failed:\n{traceback.format_exc()[-2500:]}", flush=True)


@torch.no_grad()
def add_errors(answers: dict[Engine, Any], model: RandomModel, folder: Path) -> None:
    """The mean distance of each engine's logprobs from FP32's, on its own sequences."""
    reference = model.reference(folder)
    for engine, answer in answers.items():
        tokens, found = (torch.tensor(it, device=model.device) for it in answer)
        logprobs = reference(tokens[:, :-1]).logits.log_softmax(-1)
        distances = (found - logprobs.gather(2, tokens[:, 1:, None])[..., 0]).abs()
        prompt = one_engine.PROMPT_TOKENS
        engine.figures["error"] = distances.mean().item()
        engine.figures["prefill_error"] = distances[:, :prompt].mean().item()
        engine.figures["decode_error"] = distances[:, prompt:].mean().item()


def faults(engines: list[Engine]) -> list[str]:
    found = [f"{it.name} failed; see {it.log}" for it in engines if it.has_failed]
    peers = [it.figures for it in engines if not it.name.startswith("nibble")]
    least = min((it["error"] for it in peers if "error" in it), default=float("inf"))
    for engine in (it for it in engines if it.name.startswith("nibble")):
        figures = engine.figures
        if not figures.get("error", 0) <= ERROR_MARGIN * least:
            found.append(f"{engine.name} is further from FP32 than its peers")
        if not figures.get("other_weights", 1) > 0:
            found.append(f"{engine.name} ignored new weights")
        steps = ("reloaded", "slept", "slept_and_reloaded")
        found += [f"{engine.name} changed once {it}" for it in steps if figures.get(it, 0) != 0]
    return found


def show(engines: list[Engine]) -> None:
    print(f"{'':22}" + "".join(f"{it.name:>18}" for it in engines))
    for row in dict.fromkeys(row for it in engines for row in it.figures):
        cells = (f"{it.figures[row]:.5g}" if row in it.figures else "-" for it in engines)
        print(f"{row:22}" + "".join(f"{it:>18}" for it in cells))
    for row in (f"graph_us_{batch}" for batch in BATCHES):
        times = {it.name: it.figures[row] for it in engines if row in it.figures}
        if peers := [time for name, time in times.items() if not name.startswith("nibble")]:
            for name in (it for it in times if it.startswith("nibble")):
                print(f"{row}: the best peer takes {min(peers) / times[name]:.3f} x {name}'s")
    for engine in engines:
        for line in re.findall("nibble-moe serves.*", engine.log.read_text(errors="replace")):
            print(f"{engine.name}: {line}")


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, required=True, help="a folder for the logs and figures.json")
    add("--model", choices=list(MODELS), default="qwen3")
    add("--format", choices=FORMATS, default="int4")
    add("--layers", type=int, default=48)
    add("--engines", nargs="+", choices=list(ENGINES), default=["nibble", "marlin", "humming"])
    add("--prompt", type=int, default=8192, help="the tokens before the first token that is timed")
    add("--check", action="store_true", help="compares logprobs with FP32; for about 8 layers")
    add("--untimed", action="store_true", help="leaves out the timing")
    add("--llm", type=json.loads, default={}, help="more options of vLLM's LLM, as JSON")
    add("--timeout", type=float, default=300, help="the seconds that one step may take")
    add("--tiny", action="store_true", help="narrows the model, to try all this out")
    return parser.parse_args()


def measure(engines: list[Engine], args: argparse.Namespace, work: Path) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = RandomModel(args.model, args.format, args.layers, args.tiny, device)
    model.write(work / "model", seed=0)
    if RELOAD_MODES.keys() & set(args.engines):
        model.write(work / "other", seed=1)
    torch.cuda.empty_cache()
    for step in (Engine.begin, Engine.wait):
        for engine in engines:
            step(engine)
    answers = {it: it.call(one_engine.logprobs) for it in engines if args.check}
    for engine in engines:
        if engine.name in RELOAD_MODES:
            engine.measure(one_engine.changes, work / "model", work / "other")
        elif not args.untimed:
            for batch in BATCHES:
                engine.measure(one_engine.decoding, batch)
            engine.measure(one_engine.first_token, args.prompt)
    if args.check:
        add_errors({it: answer for it, answer in answers.items() if answer}, model, work / "model")


def main() -> None:
    args = arguments()
    args.out.mkdir(parents=True, exist_ok=True)
    os.environ.update(LOCAL)
    with tempfile.TemporaryDirectory() as work:
        engines = [Engine(name, args, Path(work)) for name in args.engines]
        try:
            measure(engines, args, Path(work))
        finally:
            figures = {it.name: it.figures for it in engines}
            (args.out / "figures.json").write_text(json.dumps(figures, indent=1))
            for engine in engines:
                engine.end()
    show(engines)
    sys.exit("\n".join(faults(engines)) or None)


if __name__ == "__main__":
    main()
