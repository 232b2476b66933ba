"""What stands in a transformers model for its routed experts and its quantized linears."""

from __future__ import annotations

import torch
from torch import Tensor

from .. import Layer, Linear
from .._batches import in_batches


class Replacement(torch.nn.Module):
    """Empty while transformers loads the rest of the model, and given its kernels afterwards.

    Attributes:
        source: Its name in the checkpoint.
        stored_bytes: Its size there.
        anchor: transformers plans and places tensors, so this one stands for the packed weights.
    """

    anchor: Tensor
    kernels: Layer | Linear

    def __init__(self, source: str, stored_bytes: int) -> None:
        super().__init__()
        self.source, self.stored_bytes = source, stored_bytes
        self.register_buffer("anchor", torch.empty(1), persistent=False)

    def _run(self, x: Tensor, **routing: Tensor) -> Tensor:
        rows = x.to(self.kernels.dtype).reshape(-1, x.shape[-1]).contiguous()
        result = in_batches(self.kernels, self.kernels.max_tokens, rows, **routing)
        return torch.unflatten(result.to(x.dtype), 0, x.shape[:-1])


class QuantizedExperts(Replacement):
    """The model's own router has chosen, and its own shared experts are added afterwards."""

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return self._run(
            hidden_states,
            topk_ids=top_k_index.contiguous(),
            topk_weights=top_k_weights.float().contiguous(),
        )


class QuantizedLinear(Replacement):
    @property
    def weight(self) -> Tensor:
        """Models ask a linear's weight for its type and device. It has no elements to misuse."""
        return self.anchor.new_empty(0)

    def forward(self, x: Tensor) -> Tensor:
        return self._run(x)
