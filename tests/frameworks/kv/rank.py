"""One worker of an instance: vLLM's cache and worker-side calls, around a model that only writes and checks.

A token's KV follows from its layer, its head and all tokens up to it. So any byte in a wrong place shows.
"""

import os
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import kv_transfer, parallel_state
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.worker.cpu.kv_connector import ActiveKVConnector
from vllm.v1.worker.utils import allocate_kv_cache

import towline
from harness import HOST, wait_for


class Work(NamedTuple):
    """One request's part of a step."""

    tokens: list
    blocks: tuple
    start: int
    end: int


class Rank:
    def __init__(self, config, cache_config, rank, port, kernel_block_size):
        parallel = config.parallel_config
        self._ranks, self._rank = parallel.tensor_parallel_size, rank % parallel.tensor_parallel_size
        self._heads = config.model_config.get_total_num_kv_heads()
        self._groups = cache_config.kv_cache_groups
        self._gate = None
        kernel_sizes = [kernel_block_size or group.block_size for group in self._groups]
        layout = KVCacheLayout[cache_config.kv_cache_layout]
        self._caches = allocate_kv_cache(cache_config, torch.device("cpu"), layout, kernel_sizes)
        with set_current_vllm_config(config):
            parallel_state.init_distributed_environment(
                parallel.world_size, rank, f"tcp://{HOST}:{port}", rank, backend="gloo"
            )
            parallel_state.initialize_model_parallel(
                self._ranks, parallel.pipeline_parallel_size, backend="gloo"
            )
            kv_transfer.ensure_kv_transfer_initialized(config, cache_config)
            self._runner = ActiveKVConnector(config, self._caches)
            self._connector = self._runner.kv_connector
            self._connector.on_kv_cache_ready()

    def handshake(self):
        return self._connector.get_handshake_metadata()

    @torch.inference_mode()
    def execute(self, plan, works):
        """The connector's output, and the requests whose context was not what the model had computed."""
        self._runner.pre_forward(plan)
        wrong = set()
        for number, (layer, group) in enumerate(self._layers() if works else ()):
            for name, work in works.items():
                reach = self._groups[group].sliding_window_reach
                context = range(max(work.start - reach, 0) if reach else 0, work.start)
                if not self._has(layer, work.blocks[group], work.tokens, context):
                    wrong.add(name)
                self._write(layer, work.blocks[group], work.tokens, range(work.start, work.end))
            self._connector.save_kv_layer(layer, self._caches[layer], None)
            if self._gate and self._gate[0] == number:
                wait_for(lambda: os.path.exists(self._gate[1]), "the gate")
        self._runner.finish_forward()
        return self._runner.post_forward(plan.finished_req_ids), wrong

    def halt_after_layer(self, number, until_file):
        self._gate = number, until_file

    def layers_with(self, tokens, blocks):
        return sum(
            self._has(layer, blocks[group], tokens, range(len(tokens))) for layer, group in self._layers()
        )

    def set_asleep(self, is_asleep):
        """Sleep discards the cache."""
        if not is_asleep:
            return self._connector.restore_kv_caches()
        self._connector.unregister_kv_caches()
        for cache in self._caches.values():
            cache.zero_()
        return None

    def act_as_on_a_gpu(self):
        """Takes the connector's branch for CUDA, with events that have always passed."""
        for name in "Event", "set_device":
            mock.patch(f"torch.cuda.{name}").start()
        with mock.patch("towline.integrations.vllm.kv._sender.is_cuda", return_value=True):
            sender = self._connector._worker.sender
            sender.__init__(sender._node, sender._cache, sender._config, sender._tally, sender._is_first)

    def fail_to_stop_copies(self):
        mock.patch(
            "towline._autograd._OpIntoTorch.result", side_effect=towline.Unfenced("the device is stuck")
        ).start()

    def node_stats(self):
        return self._connector._worker._node.stats()

    def close(self):
        kv_transfer.ensure_kv_transfer_shutdown()

    def _layers(self):
        groups = {layer: index for index, group in enumerate(self._groups) for layer in group.layer_names}
        return sorted(groups.items(), key=lambda entry: _number(entry[0]))

    def _slots(self, layer, blocks, positions):
        """The layer's words, and an index of the heads and contents at these positions."""
        cache = self._caches[layer].view(torch.int32).numpy()
        size = next(group.block_size for group in self._groups if layer in group.kv_cache_specs)
        at = np.asarray(positions, np.int64)
        slots = np.asarray(blocks, np.int64)[at // size] * size + at % size
        return cache, (slots // cache.shape[2], slice(None), slots % cache.shape[2])

    def _values(self, layer, tokens, positions):
        _, heads, _, width = self._caches[layer].view(torch.int32).shape
        # Ranks that outnumber the heads hold copies.
        own = self._rank * self._heads // self._ranks + np.arange(heads, dtype=np.int32)
        prefixes = np.cumsum(np.asarray(tokens) * (np.arange(len(tokens)) * 7919 + 1)).astype(np.int32)
        rest = (own[:, None] * 1009 + np.arange(width) + _number(layer) * 100003).astype(np.int32)
        return prefixes[positions.start : positions.stop, None, None] * 31 + rest

    def _has(self, layer, blocks, tokens, positions):
        cache, index = self._slots(layer, blocks, positions)
        return np.array_equal(cache[index], self._values(layer, tokens, positions))

    def _write(self, layer, blocks, tokens, positions):
        cache, index = self._slots(layer, blocks, positions)
        cache[index] = self._values(layer, tokens, positions)


def _number(layer):
    return int(layer.split(".")[2])
