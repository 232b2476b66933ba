"""The `bf16` baseline under another name, so that it is ranked where the weights are BF16."""

from peer_bf16 import GEMM_KERNELS, prepare

__all__ = ["GEMM_KERNELS", "prepare"]
