"""Times 4-bit MoE layers on one GPU: the existing peers, and any contender beside them."""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import statistics
import sys
import time
import traceback
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from workload import Workload

HERE = Path(__file__).resolve().parent
PEERS = {path.stem.removeprefix("peer_"): path for path in sorted(HERE.glob("peers/peer_*.py"))}
BASELINE = "bf16"  # reads 16-bit weights, so it is shown but never ranked
CACHES = ("TRITON_CACHE_DIR", "HUMMING_CACHE_DIR", "CUDA_CACHE_PATH", "REFEREE_LIBRARIES")
PROCESSES = multiprocessing.get_context("forkserver")
Result = dict[str, Any]


def _work(pipe: Connection, job: str, args: tuple[object, ...]) -> None:
    import measure

    result: Result = {}
    try:
        for result in getattr(measure, job)(*args):
            pipe.send(result)
    except NotImplementedError as reason:
        pipe.send({"unsupported": str(reason)})
    except Exception as error:
        traceback.print_exc()
        pipe.send(result | {"error": repr(error)[:300]})


def isolated(timeout: float, job: str, *args: object) -> Result:
    """Runs a function of measure.py in its own process and returns the last result it yielded."""
    receiver, sender = PROCESSES.Pipe(duplex=False)
    process = PROCESSES.Process(target=_work, args=(sender, job, args))
    process.start()
    sender.close()
    deadline = time.monotonic() + timeout
    result: Result = {}
    try:
        while receiver.poll(max(0.0, deadline - time.monotonic())):
            result = receiver.recv()
        result["error"] = f"timed out after {timeout:g} s"
    except EOFError:
        process.join(10)
        if process.exitcode:
            result.setdefault("error", f"exit code {process.exitcode}")
    process.kill()
    process.join()
    return result


def fastest(run: Result, tokens: str, key: str) -> float | None:
    """The least `key` over the variants of one adapter that passed the check."""
    variants = run.get("cells", {}).get(tokens, {}).values()
    return min((cell[key] for cell in variants if key in cell), default=None)


def best_peer(runs: Result, tokens: str) -> float | None:
    """The least time of the ranked peers on one workload."""
    rivals = (run for name, run in runs.items() if name in PEERS and name != BASELINE)
    return min(filter(None, (fastest(run, tokens, "us") for run in rivals)), default=None)


def table(report: Result) -> str:
    """Markdown: microseconds for the layer and, in brackets, for its GEMM kernels alone."""

    def number(us: float) -> str:
        return f"{us:.1f}" if us < 100 else f"{us:.0f}"

    def entry(run: Result, tokens: str) -> str:
        if (us := fastest(run, tokens, "us")) is not None:
            gemm_us = fastest(run, tokens, "gemm_us")
            return number(us) + (f" ({number(gemm_us)})" if gemm_us else "")
        return "FAILED" if "error" in run or run.get("cells", {}).get(tokens) else "-"

    names = list(next(iter(report["runs"].values())))
    contenders = [name for name in names if name not in PEERS]
    rows = [["workload", "tokens", "floor", *names, "best peer/floor"]]
    rows[0] += [f"{name} speed-up" for name in contenders]
    for work, runs in report["runs"].items():
        for tokens, floor in report["floors"][work].items():
            us = {name: fastest(run, tokens, "us") for name, run in runs.items()}
            best = best_peer(runs, tokens)
            row = [work, tokens, number(floor["us"]), *(entry(runs[n], tokens) for n in names)]
            for divisor in (floor["us"], *(us[name] for name in contenders)):
                row.append(f"{best / divisor:.2f}" if best and divisor else "-")
            rows.append(row)
    widths = [max(map(len, column)) for column in zip(*rows)]
    rows.insert(1, ["-" * (width - 1) + ":" for width in widths])
    return "\n".join("| " + " | ".join(map(str.rjust, row, widths)) + " |" for row in rows)


def means(report: Result) -> Iterator[str]:
    """Each contender's geometric mean speed-up, over all cells and for each token count."""

    def mean(name: str, cells: list[tuple[str, str]]) -> str:
        runs = report["runs"]
        times = [(best_peer(runs[w], t), fastest(runs[w][name], t, "us")) for w, t in cells]
        ratios = [best / us for best, us in times if best and us]
        value = f"{statistics.geometric_mean(ratios):.3f}" if ratios else "-"
        return f"{value} ({len(ratios)} of {len(cells)} cells)"

    cells = [(work, tokens) for work, floors in report["floors"].items() for tokens in floors]
    for name in next(iter(report["runs"].values())):
        if name not in PEERS:
            yield f"\n{name} speed-up, geometric mean: {mean(name, cells)}"
            for count in dict.fromkeys(tokens for _, tokens in cells):
                yield f"{count:>7} tokens: {mean(name, [c for c in cells if c[1] == count])}"


def failures(report: Result) -> Iterator[str]:
    for work, runs in report["runs"].items():
        for name, run in runs.items():
            if "error" in run:
                yield f"{work} {name}: {run['error']}"
            for tokens, variants in run.get("cells", {}).items():
                for variant, cell in variants.items():
                    if "error" in cell:
                        yield f"{work} {name}/{variant} at {tokens} tokens: {cell}"


def dumps(value: object, depth: int = 0) -> str:
    """Indented JSON, with every object that holds no other object on one line."""
    if not isinstance(value, dict) or not any(isinstance(v, dict) for v in value.values()):
        return json.dumps(value)
    items = (f"{' ' * depth} {json.dumps(k)}: {dumps(v, depth + 1)}" for k, v in value.items())
    return "{\n" + ",\n".join(items) + "\n" + " " * depth + "}"


def main() -> int:
    start = time.monotonic()
    spec = json.loads((HERE / "workloads.json").read_text())
    known = list(spec["workloads"])
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--staged", type=Path, required=True, help="the folder that stage.py filled")
    add("--workloads", nargs="+", choices=known, default=known)
    add("--tokens", nargs="+", type=int, default=spec["tokens"])
    add("--peers", nargs="*", choices=list(PEERS), default=list(PEERS))
    add("--variants", nargs="+", default=[], help="adapters that have any of these run only these")
    add("--contender", type=Path, action="append", default=[], metavar="FILE.py")
    add("--out", type=Path, help="where to write the full results as JSON")
    add("--sustained", action="store_true", help="time at the power limit; skips the profile")
    add("--cache", type=Path, default=Path.home() / ".cache/moe-referee", help="JIT caches")
    add("--jobs", type=int, default=12, help="adapters compiling at once")
    add("--timeout", type=float, default=240, help="seconds per worker process")
    args = parser.parse_args()

    adapters = {name: PEERS[name] for name in sorted(args.peers, key=lambda n: n == BASELINE)}
    for path in args.contender:
        if not path.is_file() or path.stem in adapters or path.stem in PEERS:
            parser.error(f"{path} must be a file whose name no other adapter has")
        adapters[path.stem] = path.resolve()
    if not adapters or min(args.tokens) < 1:
        parser.error("needs at least one adapter, and positive token counts")
    if not (args.staged / "versions.json").is_file():
        parser.error(f"run stage.py {args.staged} first")
    workloads = [Workload(name, **spec["workloads"][name]) for name in args.workloads]
    tokens = sorted(set(args.tokens))

    cold = not args.cache.exists()
    os.environ.update({name: str(args.cache.resolve() / name.lower()) for name in CACHES})
    sys.path.append(str(args.staged.resolve()))
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # importing must not start CUDA before a fork
    PROCESSES.set_forkserver_preload(["torch", "triton", "torch._dynamo", "torch._inductor.config"])

    pairs = [(name, work) for name in adapters for work in workloads]

    def run(job: str, name: str, work: Workload, *more: object) -> Result:
        begin = time.monotonic()
        result = isolated(args.timeout, job, adapters[name], work, tokens, args.variants, *more)
        seconds = time.monotonic() - begin
        print(f"{job} {name} {work.name}: {seconds:.1f} s", file=sys.stderr, flush=True)
        return result

    with ThreadPoolExecutor(args.jobs) as pool:
        compiled = list(pool.map(lambda pair: run("compile_only", *pair), pairs))
    compile_s = time.monotonic() - start

    report = isolated(args.timeout, "ceilings", workloads, tokens, args.sustained)
    if "error" in report:
        sys.exit(f"could not measure the ceilings: {report['error']}")
    report["peers"] = json.loads((args.staged / "versions.json").read_text())
    report |= {"cold_caches": cold, "jobs": args.jobs, "compile_phase_s": round(compile_s)}
    report["sustained"] = args.sustained
    report["runs"] = {work.name: {} for work in workloads}
    for (name, work), jit in zip(pairs, compiled):  # one at a time: each has the GPU to itself
        result = run("evaluate", name, work, args.sustained)
        report["runs"][work.name][name] = {"jit": jit} | result
        report["total_s"] = round(time.monotonic() - start)
        if args.out:
            args.out.write_text(dumps(report) + "\n")

    print("{card}: reads {read_gb_s} GB/s, BF16 {bf16_tflop_s} TFLOP/s".format(**report))
    print(f"microseconds: layer (GEMM kernels alone); took {report['total_s']} s")
    failed = list(failures(report))
    print(table(report), *means(report), *failed, sep="\n")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
