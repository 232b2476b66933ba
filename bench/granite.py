"""Takes a released model from its name to generated text, as it is and quantized.

For each format it prints the KL divergence from transformers in FP32, with scales searched and
with plain rounding, and then with 8-bit activations. It fails if the search is worse.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Final

import torch
from huggingface_hub import snapshot_download
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from nibble_moe.transformers import from_pretrained

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
#: Each format, with the file that declares it.
FORMATS = {
    "NvFp4": None,
    "MxInt4": None,
    "Bell": Path(__file__).parents[1] / "examples/formats/bell.moe",
}
#: Weights that are also tried with each of these activations.
WITH_ACTIVATIONS = ("Fp8Block", "MxFp8", "MxFp4", "NvFp4", "MxInt4")
ACTIVATIONS: Final = ("bf16", "fp8", "mxfp8")
QUESTION = "Why is the sky blue?"
TEXT = (
    "A lock lets a boat climb a hill. It is a chamber with a gate at each end, built where a canal "
    "changes level. A boat going up enters through the lower gate, which is then closed behind it. "
    "The keeper opens the paddles in the upper gate, and water flows in until the chamber is as "
    "high as the canal above. Only then can the upper gate be opened, because even a small "
    "difference in level presses on it with a force of several tonnes. No pump is needed, but "
    "every passage sends a chamber of water downhill, so the highest stretch of a canal must be "
    "fed by a river or a reservoir. In dry summers the companies made boats wait and share a lock, "
    "and some built side ponds that saved half of the water for the next use. When the railways "
    "came, most of the trade in coal, grain and timber left the canals within fifty years. Many "
    "were filled in or left to the reeds. Those that remain now carry holidaymakers, who work the "
    "gates by hand just as the boatmen did two centuries ago, and seldom go faster than a horse "
    "can walk."
)


class Judge:
    """Compares models' predictions for `TEXT` with those of transformers' own, in FP32."""

    def __init__(self, folder: str) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(folder)
        self._tokens: Tensor = self._tokenizer(TEXT, return_tensors="pt").input_ids
        reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self._expected = self._predictions(reference)

    def divergence(self, model: Any) -> Tensor:
        """KL(reference ‖ model) in nats, at each position."""
        each = self._expected.exp() * (self._expected - self._predictions(model))
        return each.sum(dim=1)

    def answer(self, model: Any) -> str:
        prompt = self._tokenizer.apply_chat_template(
            [{"role": "user", "content": QUESTION}], add_generation_prompt=True, return_tensors="pt"
        ).to(model.device)
        tokens = model.generate(**prompt, max_new_tokens=16, do_sample=False)
        return str(self._tokenizer.decode(tokens[0, prompt.input_ids.shape[1] :]))

    @torch.no_grad()
    def _predictions(self, model: Any) -> Tensor:
        logits: Tensor = model(self._tokens.to(model.device)).logits[0]
        return logits.cpu().double().log_softmax(dim=1)


def quantize(weights: str, declaration: Path | None, output: Path) -> None:
    command = [sys.executable, "-m", "nibble_moe", "quantize", MODEL, "--weights", weights]
    if declaration is not None:
        command += ["--declaration", str(declaration)]
    subprocess.run([*command, "--output", str(output)], check=True)


def print_table(columns: Sequence[str], rows: Mapping[str, Sequence[Tensor]]) -> None:
    # The first token has no context, and can outweigh a difference between all the others.
    print("\nMean KL divergence from transformers in FP32, and the same without the first token")
    print(f"{'':12}" + "".join(f"{column:>18}" for column in columns))
    for label, row in rows.items():
        print(f"{label:12}" + "".join(f"{it.mean():11.4f}{it[1:].mean():7.4f}" for it in row))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    device = parser.parse_args().device
    judge = Judge(snapshot_download(MODEL))

    def tried(label: str, model: Any) -> Tensor:
        print(f"{label}: {QUESTION} {judge.answer(model)!r}", flush=True)
        return judge.divergence(model)

    released = tried("As released", from_pretrained(MODEL, device_map=device))
    results = {}
    for weights, declaration in FORMATS.items():
        with tempfile.TemporaryDirectory() as parent:
            folder = Path(parent) / weights
            quantize(weights, declaration, folder)
            searched = tried(weights, from_pretrained(folder, device_map=device))
        plain = judge.divergence(
            from_pretrained(
                MODEL, device_map=device, quantize=weights, declaration=declaration, search=False
            )
        )
        results[weights] = searched, plain

    print_table(["searched", "plain"], {"As released": (released,), **results})

    by_activations = {}
    for weights in WITH_ACTIVATIONS:
        with tempfile.TemporaryDirectory() as parent:
            folder = Path(parent) / weights
            quantize(weights, None, folder)
            by_activations[weights] = [
                judge.divergence(from_pretrained(folder, device_map=device, activations=it))
                for it in ACTIVATIONS
            ]
    print_table(ACTIVATIONS, by_activations)

    worse = [it for it, (searched, plain) in results.items() if not searched.mean() <= plain.mean()]
    if worse:
        sys.exit(f"searching for scales did worse than plain rounding in {', '.join(worse)}")


if __name__ == "__main__":
    main()
