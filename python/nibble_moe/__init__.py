"""Quantized Mixture-of-Experts layers on generated CUDA kernels, for torch tensors."""

import importlib.util
import os

from . import _native
from ._checkpoint import Checkpoint, Weights, load
from ._layers import Block, Layer, Linear
from ._options import Options

__all__ = ["Block", "Checkpoint", "Layer", "Linear", "Options", "Weights", "load"]
__version__: str = _native.VERSION


def _offer_nvidia_wheels() -> None:
    """NVRTC's wheels, which CUDA builds of torch depend on, fill the `nvidia` namespace."""
    spec = importlib.util.find_spec("nvidia")
    for folder in (spec and spec.submodule_search_locations) or ():
        _native.add_site_packages(os.path.dirname(folder))


_offer_nvidia_wheels()
