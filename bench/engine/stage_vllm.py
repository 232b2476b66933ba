"""Packs enough of vLLM for the comparison, for a Hopper machine that has no network."""

from __future__ import annotations

import argparse
import fnmatch
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import hopper_code

HERE = Path(__file__).resolve().parent
ASSEMBLER = "nvidia-cuda-nvcc==13.0.88"
MACHINE = [
    "--python-version=3.12",
    *(f"--platform=manylinux_2_{glibc}_x86_64" for glibc in range(31, 16, -1)),
    "--platform=manylinux2014_x86_64",
]
WITH_KERNELS = [
    "vllm/_C_stable_libtorch.abi3.so",
    "vllm/_moe_C_stable_libtorch.abi3.so",
    "vllm/vllm_flash_attn/_vllm_fa3_C.abi3.so",
]
#: The first pattern that a file matches says whether it is packed. Any other is.
PACKED = {
    **dict.fromkeys([*WITH_KERNELS, "vllm/cumem_allocator.*"], True),
    "vllm/*/fused_moe/configs/*H[12]00*": True,
    "vllm/*/fused_moe/configs/*": False,
    **dict.fromkeys(["vllm/*.so", "vllm/*vllm-rs", "vllm/*.jpg", "vllm/*/static/*"], False),
    **dict.fromkeys(["vllm/third_party/deep_gemm/*", "vllm/third_party/fmha_sm100/*"], False),
    "vllm/vllm_flash_attn/cute/*": False,
    "vllm/*": True,
    **dict.fromkeys(["*/RECORD", "*/sboms/*", "*/test/*", "*/tests/*", "*.data/*"], False),
    **dict.fromkeys(["mistral_common/data/*", "nvtx/*.c"], False),
    **dict.fromkeys([f"tvm_ffi/{it}/*" for it in ("3rdparty", "include", "src")], False),
}
#: In each file, a text that must occur once, and what takes its place.
EDITS = {
    # Torch 2.11 has no such argument.
    "vllm/compilation/backends.py": (b"tuple_return=True,", b""),
    # Only the warm-up would use this Triton kernel, which is slow to compile.
    "vllm/v1/sample/ops/topk_topp_sampler.py": (
        b"topk_topp_triton.is_supported(logits.shape[-1]):",
        b"False:",
    ),
}


def pip(*arguments: str | Path) -> None:
    options = ["--quiet", "--disable-pip-version-check", "--no-deps", "--only-binary=:all:"]
    subprocess.run([sys.executable, "-m", "pip", *arguments, *options], check=True)


def unpack(path: Path, site: Path, ptxas: Path) -> None:
    with zipfile.ZipFile(path) as wheel:
        for member in wheel.infolist():
            name = member.filename
            if not next((PACKED[it] for it in PACKED if fnmatch.fnmatchcase(name, it)), True):
                continue
            file = Path(wheel.extract(member, site))
            file.chmod(0o755 if member.is_dir() or member.external_attr >> 16 & 0o100 else 0o644)
            if name in WITH_KERNELS:
                file.write_bytes(hopper_code.cut(file.read_bytes(), ptxas))
            if name in EDITS:
                (old, new), text = EDITS[name], file.read_bytes()
                if text.count(old) != 1:
                    raise ValueError(f"{name} does not have {old!r} exactly once")
                file.write_bytes(text.replace(old, new))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archive", type=Path, help="the .tar.xz to write")
    archive: Path = parser.parse_args().archive
    with tempfile.TemporaryDirectory() as scratch:
        tools, wheels, site = (Path(scratch, it) for it in ("tools", "wheels", "site"))
        pip("install", "--no-compile", "--target", tools, ASSEMBLER)
        pip("download", *MACHINE, "--dest", wheels, "--requirement", HERE / "wheels.txt")
        for wheel in sorted(wheels.iterdir()):
            unpack(wheel, site, tools / "nvidia/cu13/bin/ptxas")
        # Files of one kind compress better side by side.
        names = sorted(
            (it for it in site.rglob("*") if it.is_file()), key=lambda it: (it.suffix, it)
        )
        listing = "\0".join(str(it.relative_to(site)) for it in names).encode()
        compressor = "--use-compress-program=xz --x86 --lzma2=preset=4,dict=32MiB"
        tar = ["tar", "-c", compressor, "-f", str(archive), "-C", str(site), "--null", "-T-"]
        subprocess.run(tar, input=listing, check=True)
    print(f"{archive} has {archive.stat().st_size / 2**20:.1f} MiB")


if __name__ == "__main__":
    main()
