"""Prints the referee's results as Markdown, and draws a contender's speed-ups."""

from __future__ import annotations

import argparse
import json
import math
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from results import Result, contenders, failures, heading, places, speedups, summary, table

# Mid tones on a clear background, which show on light and dark pages alike.
INK = "#7d8590"
COLOURS = ("#2f81f7", "#e0700b", "#1f9e6e", "#c55bc0", "#a08c00")
MARKERS = "osD^v"
DASHES = {"uniform": "-", "zipf": "--"}
STYLE: dict[Any, Any] = {
    "font.size": 10,
    "text.color": INK,
    "axes.edgecolor": INK,
    "axes.labelcolor": INK,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "xtick.color": INK,
    "ytick.color": INK,
    "lines.markersize": 4,
    "savefig.transparent": True,
    "svg.fonttype": "none",  # text stays text, which keeps the file small
    "svg.hashsalt": "nibble-moe",  # the same results give the same file
}


def chart(report: Result, name: str) -> Figure:
    """Speed-up against token count: a colour per workload and a dash per routing."""
    ratios, every = speedups(report, name), places(report)
    tokens = sorted({cell.tokens for _, cell in every})
    routings = list(dict.fromkeys(cell.routing for _, cell in every))
    figure = Figure(figsize=(7.5, 3.4), layout="constrained")
    axes = figure.subplots()
    axes.axhline(1.0, color=INK, linewidth=1.2)
    legend = []
    for i, work in enumerate(report["floors"]):
        colour, marker = COLOURS[i % len(COLOURS)], MARKERS[i % len(MARKERS)]
        legend.append(Line2D([], [], color=colour, marker=marker, label=work))
        for routing in routings:
            line = [(w, cell) for w, cell in every if w == work and cell.routing == routing]
            values = [ratios.get(place, math.nan) for place in line]  # a missing cell leaves a gap
            axes.plot(tokens, values, DASHES[routing], color=colour, marker=marker)
    if len(routings) > 1:
        legend += [Line2D([], [], color=INK, ls=DASHES[r], label=f"{r} routing") for r in routings]
    axes.set_xscale("log")
    axes.set_xticks(tokens, map(str, tokens))
    axes.minorticks_off()
    axes.set_ylim(bottom=min(1.0, *ratios.values()) - 0.1)
    axes.grid(axis="y", color=INK, alpha=0.2)
    axes.set(xlabel="tokens", ylabel="speed-up over the best peer")
    axes.set_title(report["card"], loc="left", fontsize="medium")
    figure.legend(handles=legend, loc="outside right center", frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="what the referee's --out wrote")
    parser.add_argument("--chart", type=Path, metavar="FILE.svg", help="of the first contender")
    parser.add_argument("--gemms", action="store_true", help="add the GEMM kernels' own times")
    parser.add_argument("--without", nargs="+", default=[], metavar="ADAPTER", help="leave out")
    args = parser.parse_args()
    try:
        report = json.loads(args.results.read_bytes())
    except (OSError, ValueError) as error:
        parser.error(f"cannot read {args.results}: {error}")
    if not isinstance(report, dict) or "runs" not in report:
        parser.error(f"{args.results} is not what the referee's --out writes")
    for runs in report["runs"].values():
        for name in args.without:
            runs.pop(name, None)

    print(heading(report), table(report, args.gemms), summary(report), sep="\n\n")
    for failure in failures(report):
        print(f"\n- Failed: {failure}")
    if args.chart:
        names = contenders(report)
        if not names or not speedups(report, names[0]):
            parser.error(f"no cell of {args.results} has times of both a contender and a peer")
        try:
            with matplotlib.rc_context(STYLE):
                chart(report, names[0]).savefig(args.chart, metadata={"Date": None})
        except (OSError, ValueError) as error:
            parser.error(f"cannot write {args.chart}: {error}")


if __name__ == "__main__":
    main()
