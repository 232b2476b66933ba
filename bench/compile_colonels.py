"""Compiles some of FlashInfer's Colonels tactics behind C entry points.

stage.py runs it with nvcc, the folder of FlashInfer's headers and the output's as its arguments.
"""

from __future__ import annotations

import math
import os
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

FLAGS = [
    *("-w", "-use_fast_math", "-DNDEBUG", "-O1", "--expt-relaxed-constexpr", "-Xcompiler=-fPIC"),
    *("-static-global-template-stub=false", "-Xfatbin=-compress-all"),
    "-gencode=arch=compute_90a,code=sm_90a",
    *("-Idata/cccl/cub", "-Idata/cccl/libcudacxx/include", "-Idata/cccl/thrust", "-Idata/include"),
    *("-std=c++20", "-shared", "-cudart=shared"),
]
SWIGLU = "moe_activation::Kind::SWIGLU"

#: A tile's tokens (0 for GEMV), each warp's rows, warps, stages, and for `w8a8_persistent` whether
#: results are added from registers.
Tactic = tuple[int, ...]

_PLAIN: list[Tactic] = [
    *((m, *rest) for m in (8, 16) for rest in ((32, 8, 3), (32, 8, 5), (64, 4, 3), (64, 8, 3))),
    *((32, 32, 8, 5), (32, 64, 8, 3), (48, 32, 8, 4), (48, 64, 8, 2)),
    *((64, 32, 8, 4), (64, 64, 8, 2), (96, 32, 8, 4), (128, 32, 8, 3)),
]
_LOOPING: list[Tactic] = [
    *((16, 32, 8, 5), (32, 32, 8, 5), (48, 32, 8, 4)),
    *((64, 32, 8, 4), (96, 32, 8, 3), (128, 32, 8, 3)),
]
_WIDE: list[Tactic] = [(16, 64, 8, 3), (48, 64, 8, 2), (64, 64, 8, 2), (96, 64, 8, 2)]
TACTICS: dict[str, list[Tactic]] = {
    "w8a8": _PLAIN,
    "w8a8_persistent": [
        *((*tactic, from_registers) for tactic in _LOOPING for from_registers in (0, 1)),
        *((*tactic, 0) for tactic in _WIDE[:3]),
    ],
    "bf16": _PLAIN,
    "bf16_persistent": _LOOPING + _WIDE,
    "bf16_gemv": [
        (0, n, warps, z) for n, warps in ((32, 2), (64, 4), (128, 8), (256, 8)) for z in (1, 2)
    ],
}


def entry_point(name: str, variant: str, tactic: Tactic) -> str:
    """All have one signature, and return 0 for a shape that the tactic does not serve."""
    kind, _, style = variant.partition("_")
    function = "launch_fused_moe_kernel_up_down_acc"
    routing = f"sorted, experts, padded, weights, top_k, m, n, k, e, slots, {tactic[0]}"
    template = list(map(str, tactic))
    if kind == "w8a8":
        element, arguments = "fp8", "x, xs, w1, s1, w2, s2, out, {}, 1.f"
    else:
        activation = f"moe_activation::make_params<{SWIGLU}>(moe_activation::ParamDict())"
        element, arguments = "bf16", "x, w1, w2, out, {}, 1.f, " + activation
        template.append(SWIGLU)
    if style == "persistent":
        function = f"{variant}::{function}"
    elif style == "gemv":
        function, template = f"{function}_gemv", [*template[1:], "false"]
        routing = "sorted, weights, top_k, m, n, k, e"
    return f"""
extern "C" int64_t {name}({element}* x, float* xs, {element}* w1, float* s1, {element}* w2,
    float* s2, bf16* out, int* sorted, int* experts, int* padded, float* weights, int64_t top_k,
    int64_t m, int64_t n, int64_t k, int64_t e, int64_t slots, cudaStream_t stream) {{
  try {{
    return {function}<{", ".join(template)}>({arguments.format(routing)}, stream);
  }} catch (...) {{
    return 0;
  }}
}}"""


def source(variant: str, tactics: Sequence[Tactic]) -> str:
    """One library, whose `names` lists its entry points."""
    kind, joint, style = variant.partition("_")
    names = {f"{variant}__" + "_".join(map(str, tactic)): tactic for tactic in tactics}
    lines = [
        f'#include "flashinfer/colonels/fused_moe_{kind}_up_down_acc{joint}{style}.cuh"',
        '#include "flashinfer/colonels/fused_moe_activation.h"',
        f'extern "C" char const* names() {{ return "{" ".join(names)}"; }}',
        *(entry_point(name, variant, tactic) for name, tactic in names.items()),
    ]
    return "\n".join(lines) + "\n"


def main() -> None:
    nvcc, sources, out = (Path(argument).resolve() for argument in sys.argv[1:])
    out.mkdir()
    units: dict[str, str] = {}  # a few tactics to a library, so that they compile in parallel
    for variant, tactics in TACTICS.items():
        parts = math.ceil(len(tactics) / (2 if variant == "w8a8_persistent" else 3))
        units |= {f"{variant}_{i}": source(variant, tactics[i::parts]) for i in range(parts)}

    def compile_unit(name: str) -> None:
        (sources / f"{name}.cu").write_text(units[name])
        command = [str(nvcc), *FLAGS, f"{name}.cu", "-o", str(out / f"{name}.so")]
        # ptxas prints many notes, which matter only after a failure.
        done = subprocess.run(command, cwd=sources, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"nvcc failed on {name}.cu:\n{done.stderr}")

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(compile_unit, units))


if __name__ == "__main__":
    main()
