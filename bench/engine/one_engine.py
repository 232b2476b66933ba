"""What is measured on one vLLM engine. Each has a process, in which these are called."""

from __future__ import annotations

import os
import random
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch

DECODED_TOKENS, GRAPH_REPLAYS, REPEATS = 256, 100, 3
#: Of the sequences whose logprobs are compared.
PROMPT_TOKENS, NEW_TOKENS = 48, 16

_llm: Any = None


def start(
    folder: Path, log: Path, environment: dict[str, str], options: dict[str, Any]
) -> dict[str, float]:
    """The seconds exclude importing vLLM, and every cache starts empty."""
    global _llm
    with log.open("w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    os.environ.update(environment)
    from vllm import LLM

    began = time.perf_counter()
    _llm = LLM(str(folder), **options)
    seconds = time.perf_counter() - began
    (counted,) = _llm.collective_rpc(lambda worker: worker.model_runner.model_memory_usage)
    return {"start_s": seconds, "weights_gib": counted / 2**30}


def _generate(batch: int, length: int, new: int, **wanted: int) -> Any:
    from vllm import SamplingParams

    draw, words = random.Random(batch), range(_llm.llm_engine.model_config.get_vocab_size())
    prompts = [{"prompt_token_ids": draw.choices(words, k=length)} for _ in range(batch)]
    greedy = SamplingParams(
        temperature=0, max_tokens=new, ignore_eos=True, detokenize=False, **wanted
    )
    return _llm.generate(prompts, greedy, use_tqdm=False)


def logprobs() -> tuple[list[list[int]], list[list[float]]]:
    """Sequences, and the logprob of each token but the first. The batches take other kernels."""
    sequences, found = [], []
    for batch in (7, 1):
        for answer in _generate(batch, PROMPT_TOKENS, NEW_TOKENS, logprobs=0, prompt_logprobs=0):
            tokens = [*answer.prompt_token_ids, *answer.outputs[0].token_ids]
            steps = [*answer.prompt_logprobs[1:], *answer.outputs[0].logprobs]
            sequences.append(tokens)
            found.append([step[token].logprob for step, token in zip(steps, tokens[1:])])
    return sequences, found


def _least_seconds(work: Callable[[], object]) -> float:
    def once() -> float:
        began = time.perf_counter()
        work()
        return time.perf_counter() - began

    once()
    return min(once() for _ in range(REPEATS))


def decoding(batch: int) -> dict[str, float]:
    """Tokens a second without the prompt's time, and the model's graph with no head or sampler."""
    short = _least_seconds(lambda: _generate(batch, 32, 8))
    long = _least_seconds(lambda: _generate(batch, 32, 8 + DECODED_TOKENS))
    found = {f"tokens_per_s_{batch}": batch * DECODED_TOKENS / (long - short)}
    replay = torch.cuda.CUDAGraph.replay
    with mock.patch.object(
        torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=replay
    ) as spy:
        _generate(batch, 32, 8 + DECODED_TOKENS)
    if spy.called:
        # The last steps may serve only the requests that joined late.
        (graph,) = spy.call_args_list[-DECODED_TOKENS // 2].args

        def replays() -> None:
            for _ in range(GRAPH_REPLAYS):
                graph.replay()
            torch.cuda.synchronize()

        found[f"graph_us_{batch}"] = _least_seconds(replays) / GRAPH_REPLAYS * 1e6
    return found


def first_token(length: int) -> dict[str, float]:
    return {"first_token_ms": _least_seconds(lambda: _generate(1, length, 1)) * 1e3}


def changes(first: Path, second: Path) -> dict[str, float]:
    """How far the logprobs are from those at the start after each step, under the same graphs."""
    expected = torch.tensor(logprobs()[1])

    def distance() -> float:
        return float((torch.tensor(logprobs()[1]) - expected).abs().max())

    def reload(folder: Path) -> None:
        _llm.collective_rpc("reload_weights", kwargs={"weights_path": str(folder)})

    reload(second)
    found = {"other_weights": distance()}
    reload(first)
    found["reloaded"] = distance()
    if _llm.llm_engine.model_config.enable_sleep_mode:
        free = torch.cuda.mem_get_info()[0]
        _llm.sleep(level=1)
        found["sleep_frees_gib"] = (torch.cuda.mem_get_info()[0] - free) / 2**30
        _llm.wake_up()
        found["slept"] = distance()
        _llm.sleep(level=2)
        _llm.wake_up(tags=["weights"])
        reload(first)
        _llm.wake_up(tags=["kv_cache"])
        found["slept_and_reloaded"] = distance()
    return found
