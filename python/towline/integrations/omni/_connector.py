"""vllm-omni's connector contract, over one node."""

import contextlib
import time
from collections.abc import Sequence
from typing import Any

from vllm_omni.distributed.omni_connectors.connectors.base import OmniConnectorBase

import towline
from towline import _arguments
from towline._addresses import split_host
from towline.integrations.omni import _payload
from towline.integrations.omni._config import Config
from towline.integrations.omni._health import Health, cause_of, let_warnings_through
from towline.integrations.omni._offers import Offers
from towline.integrations.omni._reader import Reader
from towline.integrations.omni._stage_node import StageNode

Metadata = dict[str, Any]


class TowlineConnector(OmniConnectorBase):  # type: ignore[misc]
    """Offers a stage's payloads, and fetches those of the stage before it. Any thread may call it."""

    supports_raw_data = True

    def __init__(self, config: dict[str, Any]) -> None:
        let_warnings_through()
        self.config = config  # Models read their own settings here.
        self._config = Config(config)
        self.stage_id = -1 if self._config.stage_id is None else self._config.stage_id
        self._health = Health()
        self._offers = Offers(self._health)
        self._reader = Reader(self._health, self._config.is_kv)
        self._senders: dict[int | None, tuple[str, int]] = {}
        self._stage_node = StageNode(self._config)

    def put(
        self, from_stage: str, to_stage: str, put_key: str, data: Any, *, readers: int | None = None
    ) -> tuple[bool, int, Metadata | None]:
        """Copies `data` into the pool, unless it is a tensor from `empty`. A failure is logged."""
        key = self._make_key(put_key, from_stage, to_stage)
        try:
            # A middle stage has the role of a receiver, and sends in its own name.
            if self._config.role == "receiver" and str(from_stage) != str(self._config.stage_id):
                raise towline.InvalidArgument(f"a receiver cannot put for stage {from_stage}")
            node = self._stage_node.listen(_number(from_stage))
            item, size = _payload.pack(data)
            op = node.put(
                key,
                item,
                readers=self._config.readers if readers is None else readers,
                ttl=self._config.ttl,
                copy=not isinstance(data, towline.Tensor),
                timeout=self._config.put_timeout,
                group=str(put_key),
            )
        except Exception as error:
            self._health.fails("put", cause_of(error), f"{key}: {error}")
            return False, 0, None
        self._offers.add(key, op)
        self._health.works("put")
        self._health.count("puts")
        self._health.count("bytes_put", size)
        host, port = split_host(node.address)
        return True, size, {"source_host": host, "source_port": port, "data_size": size}

    def get(
        self, from_stage: str, to_stage: str, get_key: str, metadata: Metadata | None = None
    ) -> tuple[Any, int] | None:
        """The payload and its size, or None at once. `health()` and the log tell why there was none."""
        key = self._make_key(get_key, from_stage, to_stage)
        sender = self._sender(from_stage, metadata)
        return self._reader.poll(self._stage_node.node, sender, key) if sender else None

    def get_with_deadline(
        self,
        from_stage: str,
        to_stage: str,
        get_key: str,
        metadata: Metadata | None = None,
        *,
        deadline: float,
    ) -> tuple[Any, int] | None:
        """Waits for the sender, the payload and the copy until `time.monotonic()` reaches `deadline`."""
        key = self._make_key(get_key, from_stage, to_stage)
        sender = self._sender(from_stage, metadata)
        seconds = deadline - time.monotonic()
        return (
            self._reader.wait(self._stage_node.node, sender, key, seconds) if sender and seconds > 0 else None
        )

    def update_sender_info(
        self, sender_host: str, sender_zmq_port: int, sender_rank: int | None = None
    ) -> None:
        """Sets the sender for gets whose metadata names none, or names only this `source_rank`."""
        self._senders[sender_rank] = sender_host, int(sender_zmq_port)

    def get_connection_info(self) -> dict[str, Any]:
        """What `update_sender_info` needs. A sender that does not know its stage yet takes it to be 0."""
        is_sender = self._config.role == "sender"
        host, port = split_host((self._stage_node.listen(0) if is_sender else self._stage_node.node).address)
        return {"host": host, "zmq_port": port, "rpc_port": port, "can_put": self._stage_node.is_listening}

    def empty(self, shape: int | Sequence[int], dtype: object) -> towline.Tensor:
        """A tensor in the pool, which `put` does not copy. Change it again only after `wait_until_free`."""
        return self._stage_node.node.empty(shape, dtype, timeout=self._config.put_timeout)

    def wait_until_free(self, from_stage: str, to_stage: str, put_key: str, timeout: float = 0) -> bool:
        """Whether the payload has been read, has expired or was cleaned up, within `timeout`."""
        return self._offers.wait(self._make_key(put_key, from_stage, to_stage), timeout)

    def cleanup(self, request_id: str, from_stage: str | None = None, to_stage: str | None = None) -> None:
        """Drops what was put under this key, for the given stages or else for all."""
        # Nothing can have been put under a key that the node refuses.
        with contextlib.suppress(towline.InvalidArgument, towline.Unavailable):
            if from_stage is None or to_stage is None:
                self._stage_node.node.cancel(group=str(request_id))
            else:
                self._stage_node.node.cancel(self._make_key(request_id, from_stage, to_stage))

    def reap_consumed(self) -> None:
        self._offers.sweep()

    def health(self) -> dict[str, Any]:
        if self._stage_node.is_closed:
            return {"status": "unhealthy", "error": "the connector is closed"}
        self._offers.reap()
        node = self._stage_node.node
        return {**self._health.report(), "address": node.address, "node": node.stats()}

    def close(self) -> None:
        # The base class also calls this on an object whose construction has failed.
        if hasattr(self, "_stage_node") and not self._stage_node.is_closed:
            self._stage_node.close()

    def _sender(self, from_stage: str, metadata: Metadata | None) -> str | None:
        named = metadata or {}
        if named.get("source_host") and named.get("source_port"):
            return _arguments.address((named["source_host"], named["source_port"]))
        sender = (
            self._senders.get(named.get("source_rank"))
            or self._senders.get(None)
            or self._stage_node.default_sender(_number(from_stage))
        )
        if sender is None:
            self._health.fails("get", "errors", "no sender is known; set sender_host and sender_zmq_port")
            return None
        return _arguments.address(sender)


def _number(stage: object) -> int:
    return int(str(stage)) if str(stage).isdecimal() else 0
