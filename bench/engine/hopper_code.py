"""Cuts vLLM's libraries down to the kernels that the comparison runs on Hopper."""

from __future__ import annotations

import re
import struct
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import zstandard

_PTX, _BINARY = 1, 2
_HOPPER, _TURING = 90, 75
_CONTAINER = struct.pack("<IHH", 0xBA55ED50, 1, 16)
# Kind, version, sizes of the header and the body, compressed size, an unused word, the compiler's
# minor and major version, architecture, an unused word, flags, another unused word, and full size.
_HEADER = struct.Struct("<HHIQIIHHIQQQQ")
_ZSTD_ON_LINUX = 0x8011

# Marlin's template arguments are numbers for its types: BF16 with FP4, FP8 or INT4.
_BF16_MARLIN = (
    rb"marlin_moe_wna166MarlinILl1125899906909960"
    rb"ELl(562949953487106|2814749767172868|1125899907892224)E"
)
#: Marlin comes only as PTX that is too new for a CUDA 13.0 driver, so we assemble what we need.
_ASSEMBLED = re.compile(_BF16_MARLIN + rb"|gptq_marlin_repack_kernel")
#: The large binaries of other models, of quantized linears, and of other kinds of attention.
_UNUSED = re.compile(
    rb"_ZN6marlin6Marlin|fusedMiniMaxM3|fp32_router_gemm_kernel|[cC]onvMixKernel"
    rb"|flash_fwd_hdim(?!(64|128)_bf16)|flash_fwd_hdim\w*softcap"
)


@dataclass
class _Entry:
    """One translation unit for one architecture, as a view of its library."""

    space: memoryview
    fields: list[int]

    @property
    def target(self) -> tuple[int, int]:
        return self.fields[0], self.fields[8]

    def code(self) -> bytes:
        start, size = self.fields[2], self.fields[4]
        return bytes(zstandard.decompress(self.space[start : start + size], 1 << 30))

    def erase(self) -> None:
        """Zeros compress to nothing, and Hopper's driver never looks at Turing's binaries."""
        start = self.fields[2]
        self.fields[0], self.fields[8] = _BINARY, _TURING
        _HEADER.pack_into(self.space, 0, *self.fields)
        self.space[start:] = bytes(len(self.space) - start)

    def replace(self, binary: bytes) -> None:
        body, room = zstandard.compress(binary, 19), len(self.space) - _HEADER.size
        if len(body) > room:
            raise ValueError(f"a binary takes {len(body)} bytes, but its PTX had only {room}")
        sizes = _HEADER.size, room, len(body), 0
        rest = 8, 1, _HOPPER, 0, _ZSTD_ON_LINUX, 0, len(binary)
        self.space[:] = _HEADER.pack(_BINARY, 0x101, *sizes, *rest) + body.ljust(room, b"\0")


def _entries(library: bytearray) -> Iterator[_Entry]:
    end = 0
    while (start := library.find(_CONTAINER, end)) >= 0:
        position = start + 16
        end = position + int.from_bytes(library[start + 8 : position], "little")
        while position < end:
            fields = list(_HEADER.unpack_from(library, position))
            if fields[0] not in (_PTX, _BINARY):
                raise ValueError(f"there is no GPU code at byte {position}")
            following = position + fields[2] + fields[3]
            yield _Entry(memoryview(library)[position:following], fields)
            position = following


def _assemble(ptx: bytes, ptxas: Path) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        source, binary = Path(folder, "marlin.ptx"), Path(folder, "marlin.cubin")
        source.write_bytes(re.sub(rb"\.version 9\.\d+", b".version 9.0", ptx).rstrip(b"\0"))
        subprocess.run([ptxas, "-O3", f"-arch=sm_{_HOPPER}", source, "-o", binary], check=True)
        return binary.read_bytes()


def cut(original: bytes, ptxas: Path) -> bytearray:
    """The library with every other entry erased, and all at their old places."""
    library = bytearray(original)
    for entry in _entries(library):
        if entry.target == (_BINARY, _HOPPER) and not _UNUSED.search(entry.code()):
            continue
        if entry.target[0] == _PTX and _ASSEMBLED.search(ptx := entry.code()):
            entry.replace(_assemble(ptx, ptxas))
        else:
            entry.erase()
    return library
