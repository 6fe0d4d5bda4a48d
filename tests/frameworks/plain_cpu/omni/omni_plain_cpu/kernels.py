"""The few CPU kernels of vLLM that a dense model needs, in plain torch. They serve full causal attention."""

import itertools

import torch
from torch.nn.functional import scaled_dot_product_attention

from vllm import _custom_ops


def install():
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    torch.ops._C.silu_and_mul = None  # A layer looks it up, and then uses torch.
    torch.ops._C.compute_slot_mapping_kernel_impl = _map_slots
    _custom_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    _custom_ops.cpu_attn_reshape_and_cache = _store
    _custom_ops.cpu_attention_with_kv_cache = _attend


def _requests(starts):
    """The index of each request in a batch, and its rows."""
    return enumerate(itertools.starmap(slice, itertools.pairwise(starts.tolist())))


def _map_slots(starts, positions, block_table, slots, block_size):
    for request, rows in _requests(starts):
        blocks = block_table[request, positions[rows] // block_size]
        slots[rows] = blocks * block_size + positions[rows] % block_size


def _store(key, value, key_cache, value_cache, slots, *_, **__):
    """A cache is indexed by block, head, token and channel."""
    block_size = key_cache.shape[2]
    for new, cache in (key, key_cache), (value, value_cache):
        cache[slots // block_size, :, slots % block_size] = new[: len(slots)]


def _attend(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_):
    for request, rows in _requests(query_start_loc):
        length, new = int(seq_lens[request]), rows.stop - rows.start
        keys, values = (
            cache[block_table[request]].transpose(0, 1).flatten(1, 2)[:, :length].float()
            for cache in (key_cache, value_cache)
        )
        visible = torch.ones(new, length, dtype=torch.bool).tril(length - new)
        output[rows] = scaled_dot_product_attention(
            query[rows].transpose(0, 1).float(), keys, values, visible, scale=scale, enable_gqa=True
        ).transpose(0, 1)
