"""FP8 and BF16 experts: their data, reference, floors and error limits."""

from dataclasses import replace

import pytest
import torch

from layer import Batch, Layer, or_failing, random_batches, random_layer, reference
from measure import errors, floor, is_wrong
from workload import Workload

FP8 = Workload("fp8", "fp8", 384, 256, 8, 2, "swiglu", bias=False)
BF16 = replace(FP8, format="bf16")


def test_an_fp8_scale_covers_a_block_of_128_by_128():
    weight = random_layer(FP8, "cpu").w1
    assert (weight.codes.dtype, weight.scales.shape) == (torch.float8_e4m3fn, (8, 4, 3))
    scales = torch.kron(weight.scales[5], torch.ones(128, 128))
    assert torch.equal(weight.dequantize()(5), weight.codes[5].float() * scales)


def test_fp8_refuses_widths_that_split_a_block():
    with pytest.raises(ValueError, match="128"):
        replace(FP8, intermediate=704)


@pytest.mark.parametrize("work", [FP8, BF16])
def test_a_projection_about_doubles_its_input(work):
    matrix = random_layer(work, "cpu").w1.dequantize()(0)
    assert matrix.norm(dim=1).mean().item() == pytest.approx(2, rel=0.2)


@pytest.mark.parametrize("work", [FP8, BF16, replace(BF16, bias=True)])
def test_the_reference_is_the_layer_token_by_token(work):
    layer, batch = random_layer(work, "cpu"), random_batches(work, 5, "cpu")[0]

    def project(weight, expert, x):
        return weight.dequantize()(expert) @ x + (weight.bias[expert] if work.bias else 0)

    want = torch.zeros(5, work.hidden)
    for out, x, ids, weights in zip(want, *batch):
        for expert, weight in zip(ids, weights):
            gate, up = project(layer.w1, expert, x.float()).chunk(2)
            out += weight * project(layer.w2, expert, torch.nn.functional.silu(gate) * up)
    torch.testing.assert_close(reference(layer, [batch])[0], want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("work", "expert_bytes"), [(FP8, 3 * (384 * 256 + 3 * 2 * 4)), (BF16, 3 * 384 * 256 * 2)]
)
def test_the_floor_counts_weights_and_their_scales(work, expert_bytes):
    ids = torch.tensor([[0, 1], [1, 7]], dtype=torch.int32)
    found = floor(work, [Batch(torch.zeros(2, 384), ids, torch.ones(2, 2))], 1.0, 1.0)
    assert found["memory_us"] == 3 * expert_bytes + 2 * 2 * 384 * 2
    assert found["compute_us"] == 4 * 2 * (3 * 384 * 256)


@pytest.mark.parametrize(
    ("variant", "whole", "row"),
    [
        ("default", 0.01, 0.03),
        ("a8-first", 0.01, 0.03),
        ("tuned-sum16", 0.03, 0.05),
        ("default-a8", 0.07, 0.12),
    ],
)
def test_a_variants_ending_sets_its_limits(variant, whole, row):
    assert not is_wrong({"rel_l2": whole, "worst_row": row}, FP8, variant)
    assert is_wrong({"rel_l2": whole + 1e-4, "worst_row": row}, FP8, variant)
    assert is_wrong({"rel_l2": whole, "worst_row": row + 1e-4}, FP8, variant)


def test_fp8_activations_pass_only_as_a8_and_misplaced_scales_never():
    layer, batch = random_layer(FP8, "cpu"), random_batches(FP8, 40, "cpu")[0]

    def found(layer_run):
        (got,) = reference(layer_run, [batch], "fp8-128")
        return errors([got.bfloat16()], reference(layer, [batch]))

    assert not is_wrong(found(layer), FP8, "default-a8")
    assert is_wrong(found(layer), FP8, "default") and is_wrong(found(layer), FP8, "tuned-sum16")
    shifted = replace(layer.w2, scales=layer.w2.scales.roll(1, 2))
    assert is_wrong(found(Layer(FP8, layer.w1, shifted)), FP8, "default-a8")


def test_a_variant_that_cannot_be_prepared_fails_when_it_is_called():
    variants = or_failing("default-a8", lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        variants["default-a8"](None, None, None)
