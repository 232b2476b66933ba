"""What the operator asks for, under `nibble_moe` in `--additional-config`."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Literal, get_args

from .._options import Activations

Linears = Literal["faster", "all", "none"]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """docs/vllm.md says what each means."""

    activations: Activations = "bf16"
    linears: Linears = "faster"
    fuse: bool = True
    quantize: str | None = None
    declaration: str | None = None
    tuning: str | None = None

    @classmethod
    def of(cls, given: object) -> Settings:
        where, known = "`nibble_moe` in `--additional-config`", [it.name for it in fields(cls)]
        if not isinstance(given, dict):
            raise ValueError(f"{where} is {given!r}, but must be an object")
        choices = {"activations": get_args(Activations), "linears": get_args(Linears)}
        for name, value in given.items():
            if name not in known:
                raise ValueError(f"{where} has no setting `{name}`, only {', '.join(known)}")
            if name in choices and value not in choices[name]:
                wanted = f"one of {', '.join(choices[name])}"
            elif not isinstance(value, bool if name == "fuse" else str):
                wanted = "true or false" if name == "fuse" else "a string"
            else:
                continue
            raise ValueError(f"{where} gives `{name}` as {value!r}, but it must be {wanted}")
        return cls(**given)
