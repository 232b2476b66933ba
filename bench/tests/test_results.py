"""The tables, the chart, and what a crash leaves of the results."""

import copy
import math

from referee import resume
from report import chart
from results import by_arithmetic, failures, summary, table
from workload import Cell

KEYS = ["2", "2 zipf", "17", "17 zipf"]


def run(*times):
    cells = ({"us": us} if us else {"error": "wrong output"} for us in times)
    return {"cells": {key: {"default": cell} for key, cell in zip(KEYS, cells)}}


REPORT = {
    "card": "a card",
    "floors": {work: {key: {"us": 5.0} for key in KEYS} for work in ("first", "cut")},
    "runs": {
        "first": {
            "humming": run(40, 30, 80, 50),
            "marlin": run(50, 20, None, 60),
            "bf16": run(1, 1, 1, 1),
            "ours": run(10, 40, 20, None),
        },
        "cut": {},
    },
}


def rows(markdown):
    return [[entry.strip() for entry in line.split("|")[1:-1]] for line in markdown.splitlines()]


def test_the_table_tells_routings_failures_and_missing_runs_apart():
    assert rows(table(REPORT))[2:7] == [
        ["first", "2", "5.0", "40.0", "50.0", "1.0", "10.0", "8.00", "4.00"],
        ["first", "2 zipf", "5.0", "30.0", "20.0", "1.0", "40.0", "4.00", "0.50"],
        ["first", "17", "5.0", "80.0", "FAILED", "1.0", "20.0", "16.00", "4.00"],
        ["first", "17 zipf", "5.0", "50.0", "60.0", "1.0", "FAILED", "10.00", "-"],
        ["cut", "2", "5.0", "-", "-", "-", "-", "-", "-"],
    ]
    assert len(list(failures(REPORT))) == 2


def test_the_summary_has_geometric_means_and_the_worst_cell():
    found = {label: rest for label, *rest in rows(summary(REPORT))}
    assert found["all"] == ["3 of 8", "2.000", "0.500", "first, 2 zipf"]
    assert found["2 tokens"] == ["2 of 4", "1.414", "0.500", "first, 2 zipf"]
    assert found["uniform routing"] == ["2 of 4", "4.000", "4.000", "first, 2"]
    assert found["cut"] == ["0 of 4", "-", "-", "-"]


def test_linears_are_summarised_by_format_and_also_against_cublas_alone():
    runs = {"cublas": run(40, 40, 40, 40), "ours": run(20, 20, 20, 20)}
    report = {
        "floors": {work: {key: {"us": 5.0} for key in KEYS} for work in ("bf16/a", "int4/a")},
        "runs": {"bf16/a": runs, "int4/a": runs | {"humming": run(10, 10, 10, 10)}},
    }
    best, cublas = ({row[0]: row[2] for row in rows(it)} for it in summary(report).split("\n\n"))
    assert (best["bf16/"], best["int4/"], cublas["int4/"]) == ("2.000", "0.500", "2.000")


def test_a_contenders_a8_variant_is_reported_beside_its_default():
    def timed(**times):
        return {"cells": {key: {name: {"us": us} for name, us in times.items()} for key in KEYS}}

    both = {"default": 20, "default-a8": 40}
    report = {
        "floors": {work: {key: {"us": 5.0} for key in KEYS} for work in ("fp8/a", "bf16/a")},
        "runs": {
            "fp8/a": {"triton": timed(**both)} | by_arithmetic("ours", timed(**both)),
            "bf16/a": {"triton": timed(table=60)} | by_arithmetic("ours", timed(default=20)),
        },
    }
    assert rows(table(report))[0][3:6] == ["triton", "ours", "ours-a8"]
    plain, a8 = ({row[0]: row[1:3] for row in rows(it)} for it in summary(report).split("\n\n"))
    assert (plain["fp8/"], plain["bf16/"]) == (["4 of 4", "1.000"], ["4 of 4", "3.000"])
    assert plain["bf16/ at 17 tokens"] == ["2 of 2", "3.000"]
    assert a8["all"] == ["4 of 4", "0.500"]


def test_splitting_a_run_keeps_each_failure_once():
    failed = {"error": "exit code -11", "cells": {"2": {"default-a8": {"error": "wrong output"}}}}
    assert len(list(failures({"runs": {"fp8/a": by_arithmetic("ours", failed)}}))) == 2
    unsupported = {"unsupported": "fp8", "cells": {"2": {}}}
    assert by_arithmetic("ours", unsupported) == {"ours": unsupported}


def test_the_chart_has_a_line_per_workload_and_routing():
    parity, uniform, zipf, *cut = chart(REPORT, "ours").axes[0].lines
    assert list(parity.get_ydata()) == [1, 1] and len(cut) == 2
    assert uniform.get_xydata().tolist() == [[2, 4], [17, 4]]
    assert zipf.get_ydata()[0] == 0.5 and math.isnan(zipf.get_ydata()[1])


def test_a_crash_loses_its_cell_and_a_second_one_its_variant():
    crashing = {("2 zipf", "once"), *((key, "always") for key in KEYS)}
    tried = []

    def attempt(settled):
        settled = copy.deepcopy(settled)
        for place in ((key, variant) for key in KEYS for variant in ("once", "always", "never")):
            if place[1] not in settled[place[0]]:
                tried.append(place)
                if place in crashing:
                    return {"cells": settled, "running": place, "error": "exit code -11"}
                settled[place[0]][place[1]] = {"us": 1.0}
        return {"cells": settled}

    cells = resume(attempt, [Cell.from_key(key) for key in KEYS])["cells"]
    assert {(k, v) for k in KEYS for v, cell in cells[k].items() if "error" in cell} == crashing
    assert len(tried) == len(set(tried)) == 4 + 2 + 4
