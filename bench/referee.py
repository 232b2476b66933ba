"""Times routed experts, linears or blocks on one GPU: the peers, and any contender beside them."""

from __future__ import annotations

import argparse
import json
import math
import multiprocessing
import os
import sys
import time
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import product
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, get_args

from results import Result, by_arithmetic, failures, heading, summary, table
from roster import BASELINE, PEERS, adapter_file, missing_parts, suited
from workload import AnyWorkload, BlockWorkload, Cell, LinearWorkload, Routing, Timing, Workload

HERE = Path(__file__).resolve().parent
CACHES = (
    "TRITON_CACHE_DIR",
    "HUMMING_CACHE_DIR",
    "DG_JIT_CACHE_DIR",
    "CUDA_CACHE_PATH",
    "REFEREE_LIBRARIES",
)
PROCESSES = multiprocessing.get_context("forkserver")
CRASHES = 2  # after this many, a variant is given up for the workload: each costs a new process
#: By mode: the type of its workloads, and their file.
MODES: dict[str, tuple[Any, str]] = {
    "routed": (Workload, "workloads.json"),
    "linear": (LinearWorkload, "linears.json"),
    "block": (BlockWorkload, "blocks.json"),
}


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


def isolated(timeout: float, job: str, *args: object, cell_timeout: float = math.inf) -> Result:
    """Runs a function of measure.py in its own process and returns the last result it yielded."""
    receiver, sender = PROCESSES.Pipe(duplex=False)
    process = PROCESSES.Process(target=_work, args=(sender, job, args))
    process.start()
    sender.close()
    start, patience = time.monotonic(), math.inf
    result: Result = {}
    try:
        while receiver.poll(max(0.0, min(patience, start + timeout - time.monotonic()))):
            result = receiver.recv()
            patience = cell_timeout if "running" in result else math.inf
        result.setdefault("error", f"timed out after {time.monotonic() - start:.0f} s")
    except EOFError:
        process.join(10)
        if process.exitcode:
            result.setdefault("error", f"exit code {process.exitcode}")
    process.kill()
    process.join()
    return result


def resume(attempt: Callable[[Result], Result], cells: Sequence[Cell]) -> Result:
    """Calls `attempt` with the cells settled so far, until it ends outside a cell."""
    settled: Result = {cell.key: {} for cell in cells}
    crashes: Counter[str] = Counter()
    while "running" in (result := attempt(settled)):
        (key, variant), settled = result["running"], result["cells"]
        settled[key][variant] = {"error": result.get("error", "the process ended")}
        crashes[variant] += 1
        if crashes[variant] == CRASHES:
            for variants in settled.values():
                variants.setdefault(variant, {"error": f"not run after {CRASHES} crashes"})
    return result | {"cells": result.get("cells", settled)}


def serves(name: str, work: AnyWorkload) -> bool:
    """A contender is asked, by starting it."""
    return name not in PEERS or PEERS[name].serves(work)


def to_compile(name: str, workloads: Sequence[Any]) -> Sequence[AnyWorkload]:
    """The workloads that fill an adapter's JIT caches."""
    workloads = [work for work in workloads if serves(name, work)]
    if name != "marlin":
        return workloads
    # Its kernels depend on the format alone, and its repacking takes four times a layer's memory.
    largest_first = sorted(workloads, key=lambda work: -len(work.local) * work.expert_bytes)
    return list({work.format: work for work in largest_first}.values())


def dumps(value: object, depth: int = 0) -> str:
    """Indented JSON, with every object that holds no other object on one line."""
    if not isinstance(value, dict) or not any(isinstance(v, dict) for v in value.values()):
        return json.dumps(value)
    items = (f"{' ' * depth} {json.dumps(k)}: {dumps(v, depth + 1)}" for k, v in value.items())
    return "{\n" + ",\n".join(items) + "\n" + " " * depth + "}"


def main() -> int:
    start = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--staged", type=Path, help="the folder that stage.py filled")
    add("--mode", choices=list(MODES), default="routed")
    add(
        "--cells",
        type=Path,
        metavar="FILE.json",
        help="workloads and tokens in place of the mode's",
    )
    add("--sweep", action="store_true", help="the cells of sweep.json; skips the profile")
    add("--w4a8", action="store_true", help="8-bit activations, on the MXFP4 workloads")
    add("--workloads", nargs="+", help="names from the file of cells")
    add("--tokens", nargs="+", type=int)
    add("--routings", nargs="+", choices=get_args(Routing))
    add("--peers", nargs="*", choices=list(PEERS), help="by default, all that suit the cells")
    add("--variants", nargs="+", default=[], help="adapters that have any of these run only these")
    add("--contender", type=Path, action="append", default=[], metavar="FILE.py")
    add("--out", type=Path, help="where to write the full results as JSON")
    add("--sustained", action="store_true", help="time at the power limit; skips the profile")
    add("--replays", type=int, default=9, help="a time is the median of this many")
    add("--cache", type=Path, default=Path.home() / ".cache/moe-referee", help="JIT caches")
    add("--jobs", type=int, default=12, help="adapters compiling at once")
    add("--timeout", type=float, default=240, help="seconds per worker process")
    add("--cell-timeout", type=float, default=120, help="seconds per variant in a cell")
    args = parser.parse_args()

    kind, file = MODES[args.mode]
    if args.mode != "routed" and (args.sweep or args.w4a8 or args.routings):
        parser.error("--sweep, --w4a8 and --routings are for the routed mode")
    peers = [name for name, peer in PEERS.items() if args.mode in peer.modes]
    if not set(args.peers or []) <= set(peers):
        parser.error(f"--peers must be among {', '.join(peers)}")
    spec = json.loads((args.cells or HERE / ("sweep.json" if args.sweep else file)).read_text())
    names = dict.fromkeys(args.workloads or spec["workloads"])
    if not names.keys() <= spec["workloads"].keys():
        parser.error(f"--workloads must be among {', '.join(spec['workloads'])}")
    try:
        workloads = [kind(name, **spec["workloads"][name]) for name in names]
    except ValueError as error:
        parser.error(str(error))
    args.peers = suited(workloads) if args.peers is None else args.peers
    if args.w4a8:
        workloads = [replace(work, w4a8=True) for work in workloads if work.format == "mxfp4"]
        args.peers = [name for name in args.peers if name == "humming"]
    if not workloads:
        parser.error("--w4a8 needs an MXFP4 workload")
    tokens = sorted(set(args.tokens or spec["tokens"]))
    routings = dict.fromkeys(args.routings or spec["routings"])
    cells = [Cell(count, routing) for count in tokens for routing in routings]
    profile = args.mode == "routed" and not (args.sustained or args.sweep)
    timing = Timing(args.replays, args.sustained, profile)

    adapters = {n: adapter_file(n) for n in sorted(args.peers, key=lambda n: n == BASELINE)}
    for path in args.contender:
        if not path.is_file() or path.stem in adapters or path.stem in PEERS:
            parser.error(f"{path} must be a file whose name no other adapter has")
        adapters[path.stem] = path.resolve()
    if not adapters or min(*tokens, args.replays) < 1:
        parser.error("needs at least one adapter, and positive counts of tokens and replays")
    if absent := [name for name in args.peers if missing_parts([name], args.staged)]:
        parser.error(f"needs --staged, with a folder from stage.py --peers {' '.join(absent)}")
    record = args.staged and args.staged / "versions.json"
    versions = json.loads(record.read_text()) if record and record.is_file() else {}

    cold = not args.cache.exists()
    os.environ.update({name: str(args.cache.resolve() / name.lower()) for name in CACHES})
    if args.staged:
        sys.path.append(str(args.staged.resolve()))
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # importing must not start CUDA before a fork
    PROCESSES.set_forkserver_preload(["torch", "triton", "torch._dynamo", "torch._inductor.config"])

    def run(job: str, name: str, work: AnyWorkload, *more: object) -> Result:
        if not serves(name, work):
            return {"unsupported": work.format}
        begin = time.monotonic()
        result = isolated(
            args.timeout, job, adapters[name], work, *more, cell_timeout=args.cell_timeout
        )
        seconds = time.monotonic() - begin
        print(f"{job} {name} {work.name}: {seconds:.1f} s", file=sys.stderr, flush=True)
        return result

    with ThreadPoolExecutor(args.jobs) as pool:
        compiled = {
            (name, work): pool.submit(run, "compile_only", name, work, tokens, args.variants)
            for name in adapters
            for work in to_compile(name, workloads)
        }
    compile_s = time.monotonic() - start

    report = isolated(args.timeout, "ceilings", workloads, cells, timing)
    if "error" in report:
        sys.exit(f"could not measure the ceilings: {report['error']}")
    report |= {"mode": args.mode, "peers": versions}
    report |= {"cold_caches": cold, "jobs": args.jobs, "compile_phase_s": round(compile_s)}
    report |= {"sustained": args.sustained, "replays": args.replays, "w4a8": args.w4a8}
    report["runs"] = {work.name: {} for work in workloads}
    # One at a time: each has the GPU to itself. A run that is cut short leaves whole workloads.
    for work, name in product(workloads, adapters):
        jit = {"jit": compiled[name, work].result()} if (name, work) in compiled else {}
        attempt = partial(run, "evaluate", name, work, cells, args.variants, timing)
        found = jit | resume(attempt, cells)
        report["runs"][work.name] |= {name: found} if name in PEERS else by_arithmetic(name, found)
        report["total_s"] = round(time.monotonic() - start)
        if args.out:
            args.out.write_text(dumps(report) + "\n")

    print(heading(report), table(report), summary(report), sep="\n\n")
    failed = list(failures(report))
    print(*failed, f"took {report['total_s']} s", sep="\n")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
