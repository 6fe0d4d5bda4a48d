"""The connector's half in a worker: its node, and what it makes known of its cache."""

import uuid

import msgspec
import torch
from vllm.config import KVTransferConfig
from vllm.distributed import parallel_state
from vllm.utils.network_utils import get_ip

import towline
from towline._adapting import open_node
from towline.integrations._counts import Tally
from towline.integrations.vllm._messages import log
from towline.integrations.vllm._origin import trace_if_vllm_does
from towline.integrations.vllm._ranks import gathered
from towline.integrations.vllm.kv._cache import Cache
from towline.integrations.vllm.kv._config import Config
from towline.integrations.vllm.kv._geometry import Geometry, Stage
from towline.integrations.vllm.kv._params import GEOMETRY_KEY
from towline.integrations.vllm.kv._receiver import Receiver
from towline.integrations.vllm.kv._sender import Sender


class Worker:
    def __init__(self, config: Config, tensors: dict[str, torch.Tensor], tally: Tally) -> None:
        trace_if_vllm_does(config.vllm)
        parallel = config.vllm.parallel_config
        ranks, stages = parallel.tensor_parallel_size, parallel.pipeline_parallel_size
        across = [parallel_state.get_tp_group()] if ranks > 1 else []
        along = [parallel_state.get_pp_group()] if stages > 1 else []
        rank, stage = (groups[0].rank_in_group if groups else 0 for groups in (across, along))
        self._node = _open(config, (parallel.data_parallel_index * stages + stage) * ranks + rank)
        cache = Cache(config, tensors)
        self._memory, self._is_registered = cache.memory(), False
        self.register()
        self.sender = Sender(self._node, cache, config, tally, rank == stage == 0)
        self.receiver = Receiver(self._node, cache, config, rank)
        own = Stage(
            gathered(self._node.address, across), {name: one.part for name, one in cache.views.items()}
        )
        self.geometry = Geometry(uuid.uuid4().hex, config.model, config.tokens_left_out, gathered(own, along))
        if config.produces and rank == stage == 0:
            described = msgspec.to_builtins(self.geometry)
            self._node.put(GEOMETRY_KEY, described, readers=None, ttl=None, copy=False)
            log.info("TowlineKVConnector's first rank listens on %s", self._node.address)

    def register(self) -> None:
        if not self._is_registered:
            self._node.register(self._memory)
        self._is_registered = True

    def unregister(self) -> None:
        if self._is_registered:
            self._node.unregister(self._memory)
        self._is_registered = False

    def close(self) -> None:
        self.sender.close()
        self._node.close(timeout=0)


def _open(config: Config, offset: int) -> towline.Node:
    """Nobody calls a decoder."""
    if not config.produces:
        return open_node(listen="127.0.0.1:0", **config.node_options)
    host, port = get_ip(), config.vllm.kv_transfer_config.kv_port
    try:
        return open_node(
            listen=(host, port and port + offset), host_from="VLLM_HOST_IP", **config.node_options
        )
    except towline.Unavailable as error:
        if port != KVTransferConfig.kv_port:
            raise
        # Several instances on one host need no settings, as an answer names its port.
        node = open_node(listen=(host, 0), host_from="VLLM_HOST_IP", **config.node_options)
        log.warning("This rank listens on %s, as vLLM's default kv_port is taken (%s)", node.address, error)
        return node
