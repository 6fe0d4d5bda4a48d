"""vLLM's configuration and its plan of the cache, for a model that exists only as its layers' formats."""

import pathlib
from unittest import mock

from vllm.config import KVTransferConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.attention.backends.utils import resolve_kv_cache_layout
from vllm.v1.core import kv_cache_planning, kv_cache_utils
from vllm.v1.core.single_type_kv_cache_manager import (
    CircularBufferManager,
    FullAttentionManager,
    SlidingWindowManager,
)
from vllm.v1.kv_cache_interface import AttentionSpec, MLAAttentionSpec

MODEL = pathlib.Path(__file__).with_name("model")
WINDOW = 40


def configure(transfer, options):
    usual = {
        "dtype": "bfloat16",
        "max_model_len": 1024,
        "max_num_batched_tokens": 1024,
        "block_size": 16,
        "num_gpu_blocks_override": 256,
        "enable_prefix_caching": False,
    }
    arguments = EngineArgs(
        model=str(MODEL),
        skip_tokenizer_init=True,
        enforce_eager=True,
        disable_hybrid_kv_cache_manager=False,
        kv_transfer_config=KVTransferConfig(**transfer),
        **usual | options,
    )
    # On x86 vLLM demands triton-cpu, though no kernel runs here.
    with mock.patch("vllm.triton_utils.HAS_TRITON", True):
        return arguments.create_engine_config()


def plan_cache(config, attention, layout):
    """As the engine does: the scheduler's cache, those of the workers, and the sizes of blocks and hashes."""
    model, parallel = config.model_config, config.parallel_config
    count, stages = model.get_total_num_hidden_layers(), parallel.pipeline_parallel_size
    by_worker = [
        {
            f"model.layers.{number}.self_attn.attn": _layer(config, attention, number)
            for number in range(stage * count // stages, (stage + 1) * count // stages)
        }
        for stage in range(stages)
        for _ in range(parallel.tensor_parallel_size)
    ]
    resolve_kv_cache_layout(config, [[layout]], [layer for layers in by_worker for layer in layers.values()])
    groups = kv_cache_planning.get_global_kv_cache_groups(config, by_worker)
    scheduler, workers = kv_cache_planning.plan_kv_cache(
        config, by_worker, [1 << 32] * len(by_worker), groups
    )
    config.cache_config.num_gpu_blocks = scheduler.num_blocks
    sizes = kv_cache_utils.resolve_kv_cache_block_sizes(scheduler, config)
    alignment = kv_cache_utils.resolve_cache_hit_alignment_tokens(scheduler, config, *sizes)
    for cache in scheduler, *workers:
        cache.hash_block_size, cache.cache_hit_alignment_tokens = sizes[1], alignment
    return scheduler, workers, sizes


def _layer(config, attention, number):
    model = config.model_config
    shape = {"block_size": config.cache_config.block_size, "head_size": model.get_head_size()}
    if attention == "mla":
        return FullAttentionManager.layer_config(MLAAttentionSpec(**shape, num_kv_heads=1, dtype=model.dtype))
    padded = {"page_size_padded": 1 << 14} if attention == "padded" else {}
    heads = model.get_num_kv_heads(config.parallel_config)
    spec = AttentionSpec(**shape, **padded, num_kv_heads=heads, dtype=model.dtype)
    if attention == "sliding" or (attention == "hybrid" and number % 3):
        return SlidingWindowManager.layer_config(spec, sliding_window=WINDOW)
    return (CircularBufferManager if attention == "circular" else FullAttentionManager).layer_config(spec)
