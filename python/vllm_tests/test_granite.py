"""A released model, quantized by us and asked through vLLM's server. It downloads 2.7 GB."""

import os
import subprocess
import sys

import engines
import pytest
import servers
import torch
from transformers import AutoTokenizer

from nibble_moe import _native

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
CHAT = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.mark.slow
def test_granite_answers_a_chat_request(tmp_path):
    download = f"import huggingface_hub; huggingface_hub.snapshot_download({MODEL!r})"
    online = os.environ | {"HF_HUB_OFFLINE": "0"}
    subprocess.run([sys.executable, "-c", download], env=online, check=True)
    folder = tmp_path / "granite"
    arguments = [MODEL, "--weights", "NvFp4", "--no-search", "--output", str(folder)]
    assert _native.command(["nibble-moe", "quantize", *arguments]) == 0

    options = {"skip_tokenizer_init": False, "max_model_len": 128, "max_num_batched_tokens": 128}
    request = {"messages": CHAT, "temperature": 0, "max_tokens": 16, "return_token_ids": True}
    with servers.started(folder, tmp_path / "log", **options) as server:
        assert "24 x NvFp4" in (log := server.log.read_text()) and "top-k + router." in log
        answer = server.ask("/v1/chat/completions", request | {"logprobs": True})
    (choice,) = answer["choices"]
    assert "Paris" in choice["message"]["content"]

    prompt, reply = answer["prompt_token_ids"], choice["token_ids"]
    assert CHAT[0]["content"] in AutoTokenizer.from_pretrained(folder).decode(prompt)
    with torch.no_grad():
        logits = engines.reference(folder)(torch.tensor([prompt + reply[:-1]])).logits
    expected = logits[0, len(prompt) - 1 :].log_softmax(-1)
    found = torch.tensor([it["logprob"] for it in choice["logprobs"]["content"]])
    differences = (found - expected[range(len(reply)), reply]).abs()
    print(f"{choice['message']['content']!r}: {differences.mean():.4f}, {differences.max():.4f}")
    assert expected.argmax(-1).tolist() == reply
    # vLLM's logits are BF16, whose steps at their size are an eighth.
    assert differences.max() < 0.125
