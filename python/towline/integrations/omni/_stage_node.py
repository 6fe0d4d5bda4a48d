"""A connector's node, and the port at which vllm-omni's orchestrator tells receivers to find it.

The port depends on the sending stage. vllm-omni does not tell a KV connector its stage, nor a receiving
stage whether it will send too. Such a connector moves to its port at its first `put`.
"""

import multiprocessing
import os
import secrets
import threading
import weakref
from typing import Any

from vllm_omni.distributed.omni_connectors.utils import kv_utils
from vllm_omni.distributed.omni_connectors.utils.initialization import compute_connector_zmq_port

import towline
from towline._adapting import open_node
from towline.integrations._settings import pool_set_by
from towline.integrations.omni._config import Config

_LOOPBACK = "127.0.0.1"
_HOST_FROM = "the connector's host setting"

# Reentrant, as a garbage collection may close a connector at any point.
_lock = threading.RLock()
_stage_nodes: "weakref.WeakSet[StageNode]" = weakref.WeakSet()


class StageNode:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._rank, self._replica = kv_utils.get_local_tp_rank(), kv_utils.get_omni_replica_id()
        self._claim: object = None
        self.is_closed = False
        self.node: towline.Node
        if config.role == "receiver":
            self.node = self._open((_LOOPBACK, 0))
        elif config.base_port == 0 or (self._stage() is not None and not self._is_beside_a_scheduler()):
            self.listen(0)
        else:
            # A wrong host still fails at the start.
            # The token keeps this node from warning that it has none.
            towline.Node(listen=(config.host, 0), pool=0, transport="tcp", token=secrets.token_hex()).close()
            # It may give way to another node, whose pool must then fit beside this one.
            self.node = self._open((_LOOPBACK, 0), prefault=False)

    @property
    def is_listening(self) -> bool:
        return self._claim is not None

    def listen(self, fallback_stage: int) -> towline.Node:
        """The node, on its port. One that it replaces closes when its last read has ended."""
        with _lock:
            if self.is_closed:
                raise towline.Unavailable("the connector is closed", reason="node_closed")
            if not self.is_listening:
                stage = self._stage()
                address = self._config.host, self._port(fallback_stage if stage is None else stage)
                claim = os.getpid(), address, self._config.node_options
                # A stage's scheduler and model runner each make a connector from the same settings.
                twins = [other.node for other in list(_stage_nodes) if other._claim == claim and address[1]]
                self.node = twins[0] if twins else self._open(address, host_from=_HOST_FROM)
                self._claim = claim
                _stage_nodes.add(self)
            return self.node

    def default_sender(self, stage: int) -> tuple[str, int] | None:
        """Where the settings put the sender. For KV, each request names it."""
        config = self._config
        host = config.sender_host or (_LOOPBACK if config.host in ("auto", "::") else config.host)
        if config.sender_port:
            return host, config.sender_port
        if config.is_kv or config.base_port == 0:
            return None
        port = compute_connector_zmq_port(config.base_port, purpose="request_forwarding", from_stage=stage)
        return host, port

    def close(self) -> None:
        with _lock:
            self.is_closed = True
            self._claim = None
            _stage_nodes.discard(self)
            is_shared = any(other.node is self.node for other in list(_stage_nodes))
        if not is_shared:
            self.node.close()

    def _stage(self) -> int | None:
        return self._config.from_stage if self._config.stage_id is None else self._config.stage_id

    def _port(self, stage: int) -> int:
        purpose = "kv_transfer" if self._config.is_kv else "request_forwarding"
        return self._config.base_port and int(
            compute_connector_zmq_port(
                self._config.base_port,
                purpose=purpose,
                from_stage=stage,
                local_rank=self._rank,
                replica_id=self._replica,
            )
        )

    def _is_beside_a_scheduler(self) -> bool:
        """Whether the scheduler may be in another process and want the same port. Only one of them sends."""
        is_worker = multiprocessing.current_process().name.startswith("VllmWorker")
        return not self._config.is_kv and (is_worker or kv_utils.get_tp_world_size() > 1)

    def _open(self, listen: tuple[str, int], **overrides: Any) -> towline.Node:
        with pool_set_by("memory_pool_size"):
            return open_node(listen=listen, **self._config.node_options | overrides)
