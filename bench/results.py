"""Reads the referee's results, whole or cut short, and writes them as Markdown."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

from roster import BASELINE, DENSE_BASELINE, PEERS
from workload import Cell, arithmetic

Result = dict[str, Any]
Place = tuple[str, Cell]  #: a workload's name and one of its cells


def by_arithmetic(name: str, run: Result) -> dict[str, Result]:
    """Gives a contender's less exact variants a run of their own, under a name like `name-a8`.

    A run counts with its fastest variant, which would hide the others' times.
    """
    cells = run["cells"]
    endings = {arithmetic(variant) for variants in cells.values() for variant in variants}
    if "error" in run or not endings:
        endings.add("")
    runs: dict[str, Result] = {}
    for ending in sorted(endings):
        own = {
            key: {variant: it for variant, it in variants.items() if arithmetic(variant) == ending}
            for key, variants in cells.items()
        }
        runs[name + ending] = ({} if runs else run) | {"cells": own}  # the first keeps the rest
    return runs


def places(report: Result) -> list[Place]:
    return [(work, Cell.from_key(key)) for work, keys in report["floors"].items() for key in keys]


def adapters(report: Result) -> list[str]:
    return list(dict.fromkeys(name for runs in report["runs"].values() for name in runs))


def contenders(report: Result) -> list[str]:
    return [name for name in adapters(report) if name not in PEERS]


def fastest(run: Result, cell: Cell, figure: str = "us") -> float | None:
    """The least `figure` over the variants of one adapter that passed the check."""
    variants = run.get("cells", {}).get(cell.key, {}).values()
    return min((variant[figure] for variant in variants if figure in variant), default=None)


def best_peer(runs: Result, cell: Cell) -> float | None:
    """The least time of the ranked peers on one workload."""
    rivals = (run for name, run in runs.items() if name in PEERS and name != BASELINE)
    return min(filter(None, (fastest(run, cell) for run in rivals)), default=None)


def speedups(report: Result, name: str, peer: str | None = None) -> dict[Place, float]:
    """A peer's time, or else the best one's, over a contender's, wherever both have one."""
    ratios = {}
    for work, cell in places(report):
        runs = report["runs"][work]
        best = fastest(runs.get(peer, {}), cell) if peer else best_peer(runs, cell)
        us = fastest(runs.get(name, {}), cell)
        if best and us:
            ratios[work, cell] = best / us
    return ratios


def _markdown(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = [rows[0], ["-" * (width - 1) + ":" for width in widths], *rows[1:]]
    return "\n".join("| " + " | ".join(map(str.rjust, line, widths)) + " |" for line in lines)


def heading(report: Result) -> str:
    ceilings = "{card}: reads {read_gb_s} GB/s, BF16 {bf16_tflop_s} TFLOP/s".format(**report)
    modes = [mode for mode in ("sustained", "w4a8") if report.get(mode)]
    return ", ".join([ceilings, *modes]) + ". Times in microseconds."


def table(report: Result, gemms: bool = True) -> str:
    """Microseconds for the layer and, in brackets if `gemms`, for its GEMM kernels alone."""

    def number(us: float) -> str:
        return f"{us:.1f}" if us < 100 else f"{us:.0f}"

    def entry(run: Result, cell: Cell) -> str:
        if (us := fastest(run, cell)) is not None:
            gemm_us = fastest(run, cell, "gemm_us")
            return number(us) + (f" ({number(gemm_us)})" if gemms and gemm_us else "")
        return "FAILED" if "error" in run or run.get("cells", {}).get(cell.key) else "-"

    names = adapters(report)
    ratios = {name: speedups(report, name) for name in contenders(report)}
    rows = [["workload", "tokens", "floor", *names, "best peer/floor"]]
    rows[0] += [f"{name} speed-up" for name in ratios]
    for work, cell in places(report):
        runs, floor = report["runs"][work], report["floors"][work][cell.key]["us"]
        best = best_peer(runs, cell)
        row = [work, cell.key, number(floor), *(entry(runs.get(n, {}), cell) for n in names)]
        for ratio in (best and best / floor, *(r.get((work, cell)) for r in ratios.values())):
            row.append(f"{ratio:.2f}" if ratio else "-")
        rows.append(row)
    return _markdown(rows)


def _groups(every: Sequence[Place]) -> dict[str, list[Place]]:
    """All cells, then those of each token count, routing, folder and workload that differs.

    A workload's folder is what its name has before a slash. Each folder also has its token counts.
    """
    groups = {"all": list(every)}
    counts = [f"{cell.tokens} token{'s' * (cell.tokens > 1)}" for _, cell in every]
    folders = [work.partition("/")[0] + "/" if "/" in work else "others" for work, _ in every]
    both_differ = len(set(folders)) > 1 and len(set(counts)) > 1
    for labels in (
        counts,
        [f"{cell.routing} routing" for _, cell in every],
        folders,
        [f"{folder} at {count}" for folder, count in zip(folders, counts) if both_differ],
        [work for work, _ in every],
    ):
        if len(set(labels)) > 1:
            for label, place in zip(labels, every):
                groups.setdefault(label, []).append(place)
    return groups


def _entered(report: Result, name: str) -> list[Place]:
    """All cells, but for those of workloads where the contender has no such arithmetic."""
    plain, runs = name.removesuffix(arithmetic(name)), report["runs"]
    return [(w, cell) for w, cell in places(report) if name in runs[w] or plain not in runs[w]]


def summary(report: Result) -> str:
    """For each contender, the geometric mean and the least of its speed-ups, by group of cells."""
    tables = []
    peers = [name for name in adapters(report) if name in PEERS]
    rivals = [None, DENSE_BASELINE] if DENSE_BASELINE in peers and len(peers) > 1 else [None]
    for name, peer in product(contenders(report), rivals):
        ratios = speedups(report, name, peer)
        title = f"{name} speed-up" + (f" over {peer}" if peer else "")
        rows = [[title, "cells timed", "geometric mean", "least", "in cell"]]
        for label, group in _groups(_entered(report, name)).items():
            timed = [place for place in group if place in ratios]
            figures = ["-"] * 3
            if timed:
                work, cell = min(timed, key=ratios.__getitem__)
                mean = statistics.geometric_mean(ratios[place] for place in timed)
                figures = [f"{mean:.3f}", f"{ratios[work, cell]:.3f}", f"{work}, {cell.key}"]
            rows.append([label, f"{len(timed)} of {len(group)}", *figures])
        tables.append(_markdown(rows))
    return "\n\n".join(tables)


def failures(report: Result) -> Iterator[str]:
    for work, runs in report["runs"].items():
        for name, run in runs.items():
            if "error" in run:
                yield f"{work} {name}: {run['error']}"
            for key, variants in run.get("cells", {}).items():
                for variant, cell in variants.items():
                    if "error" in cell:
                        yield f"{work} {name}/{variant} at {key}: {cell}"
