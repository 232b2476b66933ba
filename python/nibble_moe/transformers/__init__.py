"""MoE models in transformers, with their experts on our kernels and never expanded."""

from __future__ import annotations

import os
from typing import Any

from transformers import PreTrainedModel

from .. import Checkpoint
from .._checkpoint import Declaration
from .._native import DEFAULT_MAX_TOKENS
from .._options import Activations, path
from ._builder import Builder
from ._config import Config
from ._quantizer import Settings

__all__ = ["from_pretrained"]

# Most others choose files or rename tensors, and our loader would not follow them.
_OPTIONS = ("attn_implementation", "device_map", "dtype", "generation_config", "max_memory")


def from_pretrained(
    model: str | os.PathLike[str],
    *,
    quantize: str | None = None,
    search: bool = True,
    declaration: Declaration | None = None,
    activations: Activations = "bf16",
    max_tokens: int = DEFAULT_MAX_TOKENS,
    tuning: str | os.PathLike[str] | None = None,
    **options: Any,
) -> PreTrainedModel:
    """Loads a model for inference. Its routed experts and quantized linears are never expanded.

    A model is refused if a miniature of its experts differs from ours by 1%. Llama 4, DBRX and
    JetMoE are known by name instead, and JetMoE's attention experts stay in transformers. Our
    modules compute in the checkpoint's 16-bit type, or else BF16, whatever `dtype` is.

    Args:
        model: A folder, or the name of a model in the Hugging Face cache. Nothing is downloaded.
        quantize: A format to round the routed experts into, built in or of `declaration`.
        search: Whether `quantize` searches each scale for the least error.
        declaration: Text in the language, or the path of a `.moe` file. It may declare formats,
            and a family that describes the routed experts in place of transformers' own module.
        activations: What the routed experts' inputs are quantized to. Linears stay in 16 bits,
            unless this and their weights are FP8.
        max_tokens: The most tokens in one launch. Longer inputs take several.
        tuning: A file from `nibble-moe tune`, for the routed experts.
        options: For transformers' own `from_pretrained`, such as `device_map` and `dtype`.
    """
    if unknown := sorted(options.keys() - _OPTIONS):
        raise TypeError(f"`{unknown[0]}` is not supported; transformers' options are {_OPTIONS}")
    plain = Checkpoint(model, activations=activations)
    folder = os.fspath(plain.folder)
    stated = Config(folder)
    stated.refuse_transforms()
    model_class = stated.model_class()
    # Hash layers need nothing more of us, since the model's router looks the tokens up.
    experts = Checkpoint(
        folder,
        activations=activations,
        declaration=declaration,
        quantize=quantize,
        search=search,
        by_token_id=True,
    )
    builder = Builder(
        linears=plain,
        experts=experts,
        config=stated,
        quantizes=quantize is not None,
        max_tokens=max_tokens,
        tuning=path("tuning", tuning),
    )
    # Kernels from the Hub can take over a whole MoE block, and would look for its dense weights.
    loaded, report = model_class.from_pretrained(
        folder,
        config=stated.unquantized(model_class),
        quantization_config=Settings(builder=builder),
        use_kernels=False,
        output_loading_info=True,
        **options,
    )
    if missing := sorted(report["missing_keys"]):
        raise ValueError(
            f"{folder} lacks `{missing[0]}`, which transformers would fill with random values "
            f"({len(missing)} missing in all)"
        )
    # transformers leaves these as views of the files, which may yet be rewritten or truncated.
    for tensor in (*loaded.parameters(), *loaded.buffers()):
        if tensor.is_cpu:
            tensor.data = tensor.data.clone()
    return loaded
