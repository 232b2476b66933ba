from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

_Four = tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]
_End = tuple[torch.dtype, int]

VERSION: str
DEFAULT_MAX_TOKENS: int

def add_site_packages(folder: str) -> None: ...
def check_storage(name: str, tensor: Tensor) -> None: ...
def keep_warnings() -> None: ...
def take_warnings() -> list[str]: ...
def command(arguments: list[str]) -> int: ...
def quantize(
    declaration: str,
    name: str | None,
    tensors: dict[str, Tensor],
    gate_up: str | None,
    search: bool,
) -> dict[str, Tensor]: ...
def run(
    module: Module,
    x: Tensor,
    read: _Four,
    written: _Four,
    layout: str,
    unsummed: bool,
    borrowed: Sequence[Tensor],
) -> Tensor: ...
def packed_bytes(
    declaration: str, kind: str, sizes: Sequence[int], experts: Sequence[int]
) -> int: ...

class StoredTensors:
    def add(self, name: str, tensor: Tensor) -> None: ...

class Description:
    declaration: str
    format: str
    bits: int
    has_group_index: bool
    has_bias: bool
    is_in_halves: bool
    has_routing: bool
    weighs_input: bool
    shared_modules: list[str]
    has_more: bool
    sizes: list[int]
    experts: int
    by_token_id: bool

class Schedule: ...

class Module:
    def __init__(
        self,
        kind: str,
        declaration: str,
        name: str | None,
        tensors: dict[str, Tensor],
        experts: dict[str, object] | None,
        options: dict[str, object],
    ) -> None: ...
    @staticmethod
    def borrowing(
        declaration: str, sizes: Sequence[int], local: tuple[int, int], options: dict[str, object]
    ) -> Module: ...
    borrowed: list[str]
    kind: str
    intermediate: int
    declaration: str
    tensor_names: list[str]
    options: dict[str, object]
    def rebuilt(self, options: dict[str, object]) -> Module | None: ...
    def tensors(self) -> dict[str, Tensor] | None: ...
    def expert_runs(self) -> list[tuple[int, int]]: ...
    def describe(self) -> tuple[str, torch.device, int, _End, _End, tuple[int, int, int, int]]: ...
    def replace(self, ids: tuple[int, int] | None, tensors: dict[str, Tensor]) -> None: ...
    def schedules(self, tokens: int) -> list[Schedule]: ...
    def with_schedule(self, least: int, most: int, new: Schedule) -> Module: ...

class Quantizer:
    def __init__(
        self, format: str, layout: str, encode_scale: float | None, device: torch.device
    ) -> None: ...
    def describe(self) -> tuple[torch.device, tuple[torch.dtype, ...], tuple[int, ...]]: ...
    def run(self, x: Tensor, codes: Tensor, scales: Tensor) -> None: ...

class Exchange:
    @staticmethod
    def window_bytes(module: Module, options: dict[str, object]) -> int: ...
    def __init__(
        self,
        module: Module,
        options: dict[str, object],
        rank: int,
        is_staged: bool,
        addresses: list[int],
        memory: object,
    ) -> None: ...
    held_experts: list[int]
    def bring(self, module: Module, name: str | None) -> None: ...
    def check(self) -> None: ...
    def run(
        self, module: Module, x: Tensor, others: _Four, tokens_per_rank: int, staging: object | None
    ) -> Tensor: ...

class Checkpoint:
    def __init__(
        self,
        model: str,
        tensor_parallel: tuple[int, int],
        expert_parallel: tuple[int, int],
        names: dict[str, str],
        by_token_id: bool,
        activations: str | None,
        declaration: str | Path | None,
        quantize: str | None,
        search: bool,
    ) -> None: ...
    folder: Path
    blocks: list[str]
    declared_model_types: list[str]
    @staticmethod
    def of_tensors(model: Path, tensors: StoredTensors) -> Checkpoint: ...
    def for_host(
        self,
        tensor_parallel: tuple[int, int],
        expert_parallel: tuple[int, int],
        decided: dict[str, object],
    ) -> Checkpoint: ...
    def holding(self, tensors: StoredTensors) -> Checkpoint: ...
    def sources(self, kind: str, name: str) -> set[str]: ...
    def describe(self, kind: str, name: str) -> Description: ...
    def weights(
        self,
        kind: str,
        name: str | None,
        family: str | None = None,
        part: tuple[int, int] | None = None,
    ) -> Weights: ...

class Weights:
    declaration: str
    def build(self, options: dict[str, object]) -> Module: ...
    def tensors(self) -> dict[str, Tensor]: ...
    def token_table(self) -> Tensor | None: ...
