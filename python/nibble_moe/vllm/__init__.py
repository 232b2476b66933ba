"""The vLLM plugin, which `--quantization nibble_moe` turns on."""

__all__ = ["register"]


def register() -> None:
    """Adds `nibble_moe` to vLLM's quantization methods. vLLM calls this in every process."""
    from ._internals import config  # noqa: F401
