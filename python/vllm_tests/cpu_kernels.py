"""A vLLM plugin that lets the CUDA wheel run engines on the CPU, whose C++ kernels it lacks.

They do what the tests' models need: dense causal attention, and greedy sampling.
"""

from unittest import mock

import torch
from torch.nn.functional import pad

KERNELS = {}


def kernel(function):
    KERNELS[function.__name__] = function
    return function


def layout(requests, starts):
    """For each token of a batch, its request's row in the batch and its offset in that request."""
    counts = starts[: len(requests) + 1].diff()
    rows = torch.repeat_interleave(counts.long())
    return rows, torch.arange(len(rows)) - starts[rows]


def known_tokens(requests, starts, computed, tokens, ahead):
    rows, offsets = layout(requests, starts)
    states = requests[rows].long()
    return tokens[states, (computed[states] + offsets + ahead).clamp(max=tokens.shape[1] - 1)]


@kernel
def gather_block_table_cpu(table, output, requests, *_):
    output[: len(requests)] = table.index_select(0, requests)


@kernel
def compute_slot_mapping_cpu(table, slots, requests, starts, positions, block, enabled, padding):
    slots[:] = padding
    if enabled:
        rows, _ = layout(requests, starts)
        own = positions[: len(rows)]
        slots[: len(rows)] = table[requests[rows].long(), own // block] * block + own % block


@kernel
def prepare_prefill_inputs_cpu(ids, _following, requests, starts, tokens, _lengths, computed):
    # Sampled tokens are recorded there too, so this serves decoding as well.
    known = known_tokens(requests, starts, computed, tokens, 0)
    ids[: len(known)] = known


@kernel
def get_prompt_logprobs_token_ids_cpu(count, starts, requests, computed, tokens):
    following = known_tokens(requests, starts, computed, tokens, 1).long()
    return pad(following, (0, count - len(following)))


@kernel
def prepare_pos_seq_lens_cpu(requests, starts, computed, positions, lengths):
    (rows, offsets), done = layout(requests, starts), computed[requests.long()]
    positions[: len(rows)] = done[rows] + offsets
    lengths[:] = pad(done + starts[: len(done) + 1].diff(), (0, len(lengths) - len(done)))


@kernel
def combine_sampled_and_draft_tokens_cpu(ids, requests, sampled, starts, lengths, prompts, *_):
    states, ends = requests.long(), starts[1 : len(requests) + 1].long() - 1
    decodes = lengths[: len(states)] > prompts[states]
    ids[ends[decodes]] = sampled[states[decodes]].flatten().to(ids.dtype)
    return ends


@kernel
def post_update_cpu(requests, computed, last, _bins, new, counts, rejected, starts, tokens, totals):
    states, has_token = requests.long(), counts > 0
    computed[states] += (starts[: len(states) + 1].diff() - rejected).to(computed.dtype)
    grown, chosen = states[has_token], new[has_token, 0]
    last.view(-1)[grown] = chosen.to(last.dtype)
    tokens[grown, totals[grown].long()] = chosen.to(tokens.dtype)
    totals[grown] += 1


@kernel
def gumbel_sample_cpu(logits, *_):
    return logits.argmax(1)


@kernel
def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slots, *_, **__):
    is_real, block = slots >= 0, key_cache.shape[2]
    for cache, new in ((key_cache, key), (value_cache, value)):
        by_slot = cache.transpose(1, 2)
        by_slot[slots[is_real] // block, slots[is_real] % block] = new[: len(slots)][is_real]


@kernel
def cpu_attention_with_kv_cache(*, query, output, key_cache, value_cache, s_aux, **given):
    starts, window = given["query_start_loc"].tolist(), given["sliding_window"]
    groups = key_cache.shape[1]
    for row, length in enumerate(given["seq_lens"].tolist()):
        own, positions = slice(starts[row], starts[row + 1]), torch.arange(length)
        blocks = given["block_table"][row, positions // key_cache.shape[2]].long()
        keys, values = (it[blocks, :, positions % it.shape[2]] for it in (key_cache, value_cache))
        queries = query[own].unflatten(1, (groups, -1))
        scores = torch.einsum("qghd,kgd->qghk", queries.float(), keys.float()) * given["scale"]
        age = (positions[length - len(queries) :, None] - positions)[:, None, None]
        is_seen = (age >= 0) & (age < window if window > 0 else True)
        powers = scores.where(is_seen, -torch.inf)
        total = powers.logsumexp(-1, keepdim=True)
        if s_aux is not None:
            total = total.logaddexp(s_aux.float().view(groups, -1, 1))
        mixed = torch.einsum("qghk,kgd->qghd", (powers - total).exp(), values.float())
        output[own] = mixed.flatten(1, 2)


def all_gatherv(communicator, tensors, dim=0, sizes=None):
    """Under data parallelism, ranks bring unequal numbers of tokens."""
    each = [None] * communicator.world_size
    torch.distributed.all_gather_object(each, tensors, communicator.cpu_group)
    return [torch.cat(parts, dim) for parts in zip(*each)]


def reduce_scatterv(communicator, tensor, dim=-1, sizes=None):
    total = tensor.float()
    torch.distributed.all_reduce(total, group=communicator.cpu_group)
    parts = total.split(sizes, dim) if sizes else total.chunk(communicator.world_size, dim)
    return parts[communicator.rank_in_group].to(tensor.dtype)


def install():
    from vllm import _cpu_ops
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
    from vllm.model_executor.layers import utils
    from vllm.platforms.cpu import CpuPlatform
    from vllm.utils import cpu_resource_utils

    def nothing(*_, **__):
        return None

    idle = dict.fromkeys(["apply_logit_bias_cpu", "cpu_attn_get_scheduler_metadata"], nothing)
    vars(_cpu_ops).update(KERNELS | idle)
    torch.ops._C.init_cpu_memory_env = utils.check_cpu_sgl_kernel = nothing
    CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = all_gatherv, reduce_scatterv
    # Data-parallel ranks would each ask for a NUMA node.
    cpu_resource_utils.get_visible_memory_node = lambda *_: [0]
    # On x86 vLLM asks for Triton, but its runner for other processors needs none.
    CpuPlatform.uses_standalone_cpu_model_runner = staticmethod(lambda: True)
    has_triton = mock.patch("vllm.triton_utils.HAS_TRITON", True)
    CpuPlatform.check_and_update_config = staticmethod(
        has_triton(CpuPlatform.check_and_update_config)
    )
