"""Finds what stage.py has left in the folder that the referee put on the path."""

from __future__ import annotations

import fcntl
import os
import subprocess
import sys
from pathlib import Path

STAGED = next(Path(entry) for entry in sys.path if (Path(entry) / "versions.json").exists())


def unpacked(name: str) -> Path:
    """The contents of `name.tar.xz`, unpacked once into the cache."""
    folder = Path(os.environ["REFEREE_LIBRARIES"]) / name
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / ".unpacked", "a+") as mark:
        fcntl.flock(mark, fcntl.LOCK_EX)  # several workers start at once
        if not os.fstat(mark.fileno()).st_size:
            subprocess.run(["tar", "xf", STAGED / f"{name}.tar.xz", "-C", folder], check=True)
            mark.write("done")
    return folder
