"""FP8 activations, against DeepSeek's scheme and vLLM's static one written in torch."""

import pytest
import torch
from safetensors.torch import load_file
from support import FIXTURES, error
from torch.nn.functional import silu

import nibble_moe

E4M3 = torch.float8_e4m3fn


def by_groups(x):
    groups = x.float().split(128, dim=1)
    scales = [it.abs().amax(1, keepdim=True).clamp(min=1e-10) / 448 for it in groups]
    return torch.cat(
        [(it / scale).to(E4M3).float() * scale for it, scale in zip(groups, scales)], 1
    )


class Stored:
    """A checkpoint's matrices, as their exporter's own kernels multiply them."""

    def __init__(self, folder, block):
        self.tensors, self.block = load_file(FIXTURES / folder / "model.safetensors"), block

    def weight(self, module):
        codes = self.tensors[f"{module}.weight"].float()
        scales = self.tensors.get(f"{module}.weight_scale_inv")
        scales = self.tensors[f"{module}.weight_scale"] if scales is None else scales
        if self.block is None:
            return codes * scales.float().reshape(-1, 1)
        rows, columns = (torch.arange(it) // self.block for it in codes.shape)
        return codes * scales.float().reshape(rows[-1] + 1, -1)[rows][:, columns]

    def quantized(self, x, *projections):
        if self.block is not None:
            return by_groups(x)
        ends = tuple(f"{it}_proj.input_scale" for it in projections)
        scale = max(it.float().max() for name, it in self.tensors.items() if name.endswith(ends))
        return (x.float() * (1 / scale)).clamp(-448, 448).to(E4M3).float() * scale

    def expert(self, module, x):
        gate, up, down = (self.weight(f"{module}.{it}_proj") for it in ("gate", "up", "down"))
        x = self.quantized(x, "gate", "up")
        return self.quantized((silu(x @ gate.T) * (x @ up.T)).bfloat16(), "down") @ down.T


def tokens(folder):
    width = load_file(FIXTURES / folder / "expected.safetensors")["hidden_states"].shape[1]
    return torch.randn(200, width, generator=torch.Generator().manual_seed(0)).bfloat16()


SCHEMES = pytest.mark.parametrize(
    ("folder", "block"), [("fp8_block_deepseek_v3", 128), ("autoround_fp8_rows", None)]
)


@SCHEMES
def test_a_block_takes_the_scheme_of_its_checkpoint(folder, block, device):
    stored, x = Stored(folder, block), tokens(folder)
    (prefix,) = nibble_moe.Checkpoint(FIXTURES / folder).blocks
    top_k = load_file(FIXTURES / folder / "expected.safetensors")["topk_ids"].shape[1]
    weights = torch.empty(len(x), top_k, device=device)
    routing = weights.int(), weights
    quantized, plain = (
        nibble_moe.load(FIXTURES / folder, device=device, activations=mode)(
            x.to(device), routing_out=routing
        ).cpu()
        for mode in ("fp8", "bf16")
    )
    ids, weights = (it.cpu() for it in routing)
    expected = sum(
        (weights * (ids == id)).sum(1, keepdim=True) * stored.expert(f"{prefix}.experts.{id}", x)
        for id in ids.unique().tolist()
    )
    if f"{prefix}.shared_experts.up_proj.weight" in stored.tensors:
        expected += stored.expert(f"{prefix}.shared_experts", x)
    # A last bit of the intermediate can change its code, which is a step of 6 to 12%.
    assert error(quantized, expected) < 0.02 and error(plain, expected) > 0.035


@SCHEMES
def test_a_linear_takes_the_scheme_of_its_checkpoint(folder, block, device):
    stored = Stored(folder, block)
    checkpoint = nibble_moe.Checkpoint(FIXTURES / folder, activations="fp8")
    module = f"{checkpoint.blocks[0]}.experts.0.up_proj"
    x = tokens(folder)
    expected = stored.quantized(x, "experts.0.up") @ stored.weight(module).T
    source = checkpoint.linear(module)
    linear = nibble_moe.Linear(source.declaration, source.tensors(), device=device)
    assert error(linear(x.to(device)).cpu(), expected) < 0.005


@pytest.mark.parametrize(
    ("folder", "activations"),
    [
        ("modelopt_fp8_block", "Fp8 { per: 128 }"),
        ("ct_mxfp8", "MxFp8"),
        # Only its second matrices are calibrated.
        ("quark_fp8", "Fp8 { per: Row }"),
        # Its input scales are for four bits.
        ("modelopt_nvfp4_qwen3", "Fp8 { per: Row }"),
    ],
)
def test_other_checkpoints_get_the_scales_that_suit_them(folder, activations):
    block = nibble_moe.Checkpoint(FIXTURES / folder, activations="fp8").block()
    assert f"activations: {activations}," in block.declaration
