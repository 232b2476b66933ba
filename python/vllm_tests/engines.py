"""Whole vLLM engines on the CPU, and how near their predictions are to transformers'."""

import contextlib
import gc

import torch

from nibble_moe.transformers import from_pretrained

VOCABULARY, STEPS = 100, 4
PROMPTS = torch.randint(8, 80, (3, 12), generator=torch.Generator().manual_seed(0)).tolist()
OPTIONS = {
    "quantization": "nibble_moe",
    "enforce_eager": True,
    "max_model_len": 64,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 64,
    "max_logprobs": VOCABULARY,
    "kv_cache_memory_bytes": 1 << 25,
    "gpu_memory_utilization": 0.05,
    "skip_tokenizer_init": True,
    "enable_prefix_caching": False,
    "compilation_config": {"mode": 0, "custom_ops": ["none"]},
}
# BF16 costs about 1%, and another model's experts over 50%. Where it tips a close choice of
# experts, that token and some after it are far off, so the worst quarter is not bounded.
TOLERANCE, QUANTILE = 0.03, 0.75


@contextlib.contextmanager
def started(folder, settings=None, **options):
    from vllm import LLM
    from vllm.distributed import cleanup_dist_env_and_memory

    from nibble_moe.vllm._internals.model import Served

    Served._has_served, llm = False, None
    additional = {"additional_config": {"nibble_moe": settings}} if settings else {}
    try:
        llm = LLM(str(folder), **OPTIONS | additional | options)
        yield llm
    finally:
        if llm is not None:
            llm.llm_engine.engine_core.shutdown()
        del llm
        gc.collect()
        cleanup_dist_env_and_memory()


def predictions(llm):
    """Each prompt with its greedy continuation, and every logprob after each token but the last."""
    from vllm import SamplingParams

    greedy = SamplingParams(
        temperature=0,
        max_tokens=STEPS,
        ignore_eos=True,
        detokenize=False,
        logprobs=VOCABULARY,
        prompt_logprobs=VOCABULARY,
    )
    answers = llm.generate([{"prompt_token_ids": it} for it in PROMPTS], greedy, use_tqdm=False)
    tokens = [[*it.prompt_token_ids, *it.outputs[0].token_ids] for it in answers]
    steps = [[*it.prompt_logprobs[1:], *it.outputs[0].logprobs] for it in answers]
    rows = [[[step[id].logprob for id in range(len(step))] for step in it] for it in steps]
    return torch.tensor(tokens), torch.tensor(rows)


@torch.no_grad()
def error(found, reference):
    """Relative to how much the logits of a position vary."""
    tokens, logprobs = found
    logits = reference(tokens[:, :-1]).logits.float()
    ours, theirs = (it - it.mean(-1, keepdim=True) for it in (logprobs, logits))
    return ((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)).quantile(QUANTILE).item()


def reference(folder, **options):
    return from_pretrained(folder, device_map="cpu", dtype=torch.float32, **options)


def check(llm, folder, **options):
    found = predictions(llm)
    assert error(found, reference(folder, **options)) < TOLERANCE
    return found


def same(first, second):
    return all(map(torch.equal, first, second))
