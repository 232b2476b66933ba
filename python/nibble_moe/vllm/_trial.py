"""Whether one of our modules computes what vLLM would.

A module's routing and shared expert come from the model's family, which knows nothing of vLLM's
code for that model. So we take them over only once both have given the same results.
"""

import torch
from torch import Tensor

from .. import Block, Layer
from .._batches import in_batches
from .._module import Routed
from ._facts import Extent, NotServed, Surroundings

_TOKENS = 128
# Deviations of the logits: a small one shows the scores, and a large one shows caps.
_SPREADS = 1.0, 3.0
# Both sides route in FP32, so only a tie, which may fall either way, can exceed this.
_WEIGHT_ERROR, _TIES = 1e-4, 2
# vLLM may round logits to 16 bits.
_LOGIT_ERROR = 0.01
# vLLM may quantize a shared expert's activations to FP8. That is noise, which no factor is.
_SHARED_ERROR, _SHARED_FACTOR_ERROR = 0.08, 0.02
# Inputs of this size reach the clamps that activations have.
_LARGE = 16.0


@torch.no_grad()
def check(module: Routed, extent: Extent, around: Surroundings) -> None:
    """Raises `NotServed` on every rank, or on none."""
    x = _normal(module, module.in_features).to(module.dtype)
    if isinstance(module, Layer):
        _check_top_k(module, x, around)
    elif isinstance(module, Block):
        problem = None
        try:
            _check_router(module, x, around)
        except NotServed as reason:
            problem = reason
        if around.summed(torch.tensor(float(problem is not None))):
            raise problem or NotServed("another rank's router differs from its family's")
        if extent is Extent.SHARED:
            for size in (1.0, _LARGE):
                _check_shared(module, x * size, around)


def _normal(module: Routed, width: int) -> Tensor:
    generator = torch.Generator().manual_seed(width)
    values = torch.randn(_TOKENS, width, generator=generator, dtype=torch.float32, device="cpu")
    return values.to(module.device)


def _spread(rows: Tensor) -> Tensor:
    spreads = torch.tensor(_SPREADS, device=rows.device).repeat(_TOKENS // len(_SPREADS))
    return (rows * spreads[:, None]).to(rows.dtype)


def _run(module: Routed, x: Tensor, **per_token: Tensor) -> tuple[Tensor, Tensor]:
    """The ids and weights that it chooses."""
    ids = x.new_empty((_TOKENS, module.top_k), dtype=torch.int32)
    weights = torch.empty_like(ids, dtype=torch.float32)

    def call(x: Tensor, ids: Tensor, weights: Tensor, **rest: Tensor) -> Tensor:
        result: Tensor = module(x, routing_out=(ids, weights), **rest)
        return result

    in_batches(call, module.max_tokens, x, ids=ids, weights=weights, **per_token)
    return ids, weights


def _check_top_k(layer: Layer, x: Tensor, around: Surroundings) -> None:
    logits = _spread(_normal(layer, layer.experts))
    _compare_choices(_run(layer, x, logits=logits), around.choose(x, logits.clone()))


def _check_router(block: Block, x: Tensor, around: Surroundings) -> None:
    expected = around.logits(x).float()
    if expected.shape != (_TOKENS, block.experts):
        raise NotServed(f"vLLM's router has {expected.shape[-1]} logits, not {block.experts}")
    deviation = (expected - expected.mean(0)).std().item()
    x = _spread(x / (deviation or 1.0))
    logits = torch.empty_like(expected)
    chosen = _run(block, x, logits_out=logits)
    if not _error(logits, around.logits(x).float()) <= _LOGIT_ERROR:
        raise NotServed("vLLM's router gives other logits than the checkpoint's matrix")
    _compare_choices(chosen, around.choose(x, logits))


def _compare_choices(found: tuple[Tensor, Tensor], expected: tuple[Tensor, Tensor]) -> None:
    def by_id(ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        ids, order = ids.long().sort(1)
        return ids, weights.float().gather(1, order)

    (ids, weights), (their_ids, their_weights) = by_id(*found), by_id(*expected)
    if ids.shape == their_ids.shape:
        bound = _WEIGHT_ERROR * their_weights.abs().amax(1, keepdim=True)
        agrees = ((ids == their_ids) & ((weights - their_weights).abs() <= bound)).all(1)
        if (~agrees).sum() <= _TIES:
            return
    raise NotServed("vLLM chooses or weights experts otherwise than the model's family")


def _check_shared(block: Block, x: Tensor, around: Surroundings) -> None:
    nobody = x.new_full((_TOKENS, block.top_k), -1, dtype=torch.int32)
    ours = in_batches(block, block.max_tokens, x, topk_ids=nobody)
    found, expected = (around.summed(it.float()) for it in (ours, around.shared(x.clone())))
    factor = (found * expected).sum() / expected.square().sum()
    if not (_error(found, expected) <= _SHARED_ERROR and abs(factor - 1) <= _SHARED_FACTOR_ERROR):
        raise NotServed("vLLM's shared expert gives other results than the model's family")


def _error(found: Tensor, expected: Tensor) -> float:
    return float((found - expected).norm() / expected.norm())
