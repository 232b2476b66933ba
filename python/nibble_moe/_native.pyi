from ._tensors import Raw

VERSION: str

def add_site_packages(folder: str) -> None: ...

class Layer:
    def __init__(
        self, declaration: str, tensors: list[Raw], options: dict[str, object]
    ) -> None: ...
    @property
    def workspace_bytes(self) -> int: ...
    @property
    def tuning_warnings(self) -> list[str]: ...
    def launch(
        self, x: Raw, route: tuple[Raw, Raw | None], out: Raw, workspace: Raw, stream: int
    ) -> None: ...
