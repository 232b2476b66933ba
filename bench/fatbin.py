"""Cuts a library's GPU code down to what Hopper runs, so that it compresses to a few MiB."""

from __future__ import annotations

import struct
from collections.abc import Container


def _section(elf: bytearray, name: bytes) -> tuple[int, int]:
    """The start and end of a section in a little-endian ELF64 file."""
    (table,) = struct.unpack_from("<Q", elf, 0x28)
    stride, count, names = struct.unpack_from("<HHH", elf, 0x3A)
    headers = [struct.unpack_from("<I20xQQ", elf, table + i * stride) for i in range(count)]
    for label, start, size in headers:
        if elf.startswith(name + b"\0", headers[names][1] + label):
            return start, start + size
    raise ValueError(f"no section {name!r}")


def prune_device_code(library: bytes, units: Container[int]) -> bytearray:
    """Blanks all GPU code but the sm_90 binaries and the PTX of `units`, which stay untouched."""
    elf = bytearray(library)
    position, end = _section(elf, b".nv_fatbin")
    unit = 0
    while position < end:
        header, size = struct.unpack_from("<6xHQ", elf, position)
        entry, position = position + header, position + header + size
        while entry < position:
            kind, header, size, arch = struct.unpack_from("<H2xIQ12xI", elf, entry)
            if unit not in units or not (kind == 1 or arch == 90):
                struct.pack_into("<H", elf, entry, 2)  # relabel as a binary ...
                struct.pack_into("<I", elf, entry + 28, 75)  # ... that Hopper never selects
                elf[entry + header : entry + header + size] = bytes(size)
            entry += header + size
        position += -position % 8
        unit += 1
    return elf
