"""The scheduler's half at an encoder: which requests have room, and the answers that point to outputs."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vllm.distributed.ec_transfer.ec_connector.utils import (
    PlaceholderMetadataResolver,
    collect_ec_item_metadata,
)

from towline.integrations.vllm._config import Config
from towline.integrations.vllm._messages import Plan, Send, SendReport
from towline.integrations.vllm._origin import Origin
from towline.integrations.vllm._params import Handle, Lease, announced, consumer_of, part_of, withdraw

# A small output counts for more than its bytes, so that the number of leases has a bound too.
_MOST_LEASES = 4096
# vLLM's default limit on the items of a prompt.
_MOST_PARTS = 999


@dataclass
class _Output:
    send: Send
    size: int
    weights: str
    is_missing: bool = False
    # Its part of the answer, once there is one, and the placeholder metadata that belongs there.
    entry: dict[str, Any] | None = None
    metadata: object = None


class Outputs:
    def __init__(self, config: Config, plan: Callable[[], Plan]) -> None:
        self._config = config
        self._plan = plan
        self._resolver = PlaceholderMetadataResolver(config.vllm.model_config)
        # The first worker's, once it has reported them.
        self._address: str | None = None
        self._weights = ""
        self._by_request: dict[str, list[_Output]] = {}
        # By key, until the worker has freed them.
        self._outputs: dict[str, _Output] = {}
        self._held_bytes = 0
        # The client's request that was admitted last, and the indices of its parts so far.
        self._whole: str | None = None
        self._parts: set[str] = set()
        self._failed_requests: set[str] = set()

    def admit(self, request: Any) -> bool:
        """Reserves memory for the request's outputs. False if it must wait for consumers to take others."""
        name = request.request_id
        if name in self._by_request:
            return True
        is_leased = self._is_for_a_consumer(request)
        if self._address is None or (is_leased and not self._has_room_for(request)):
            return False
        outputs = self._by_request[name] = []
        indices = {feature.identifier: index for index, feature in enumerate(request.mm_features)}
        for identifier, index in indices.items():
            consumer = consumer_of(request) if is_leased else None
            send = Send(
                name, identifier, consumer, uuid.uuid4().hex, is_leased, Origin.of(request, self._config.vllm)
            )
            outputs.append(_Output(send, self._size(request, index) if is_leased else 0, self._weights))
            self._outputs[send.key] = outputs[-1]
            self._held_bytes += outputs[-1].size
            self._plan().sends.append(send)
        return True

    def on_finished(self, request: Any, aborted: bool) -> dict[str, Any] | None:
        outputs = self._by_request.pop(request.request_id, [])
        if outputs and aborted:
            self._plan().aborted_requests.append(request.request_id)
        if aborted or not outputs:
            return None
        entries: dict[str, Any] = collect_ec_item_metadata(request.mm_features, self._resolver)
        for output in outputs:
            output.entry = entries[output.send.identifier]
            output.metadata = entries[output.send.identifier]["metadata"]
            self._announce(output)
        return entries

    def on_report(self, report: SendReport) -> None:
        """vLLM ends a step's requests before it passes on the report, and sends their answers after."""
        self._address = report.address or self._address
        for key, weights in report.sent.items():
            self._weights = self._outputs[key].weights = weights
            self._amend(key, is_missing=False)
        # A push may fail after an abort has freed its output.
        failed = [key for key in report.failed if key in self._outputs]
        for key in report.pending + failed:
            self._amend(key, is_missing=True)
        for send in (self._outputs[key].send for key in failed):
            if send.is_leased and send.request in self._by_request:
                self._failed_requests.add(send.request)
        for key in report.freed:
            if output := self._outputs.pop(key, None):
                self._held_bytes -= output.size
                output.is_missing |= output.send.is_leased

    def take_failed_requests(self) -> set[str]:
        failed, self._failed_requests = self._failed_requests, set()
        return failed

    def _is_for_a_consumer(self, request: Any) -> bool:
        """Nobody comes for what an instance with both roles serves, or what a client has it store."""
        if not (self._config.consumes or self._config.has_store):
            return True
        return not announced(request) and bool(consumer_of(request) or part_of(request))

    def _has_room_for(self, request: Any) -> bool:
        """The request that crosses the bound gets in with all its parts, as none is taken before the last."""
        whole, index = part_of(request) or (None, "")
        # A client may give all its requests one id, and then the indices repeat or have no end.
        if whole is None or whole != self._whole or index in self._parts or len(self._parts) >= _MOST_PARTS:
            if self._held_bytes >= self._config.max_held_bytes:
                return False
            self._whole, self._parts = whole, set()
        self._parts.add(index)
        return True

    def _size(self, request: Any, index: int) -> int:
        model = self._config.vllm.model_config
        width = self._config.width(request.mm_features[index].modality) or model.get_hidden_size()
        size: int = request.get_num_encoder_embeds(index) * width * model.dtype.itemsize
        return max(size, self._config.max_held_bytes // _MOST_LEASES)

    def _amend(self, key: str, is_missing: bool) -> None:
        output = self._outputs[key]
        was_missing, output.is_missing = output.is_missing, is_missing
        if not (was_missing and is_missing):  # Else the answer may be on its way.
            self._announce(output)

    def _announce(self, output: _Output) -> None:
        send, entry = output.send, output.entry
        if entry is None:
            return
        if output.is_missing:
            return withdraw(entry)
        # An output without a lease may be evicted, so a proxy must leave the media in the request.
        entry["metadata"] = output.metadata if send.is_leased else {}
        Handle(
            str(self._address),
            send.consumer and send.key,
            self._config.width(entry["modality"]),
            self._config.vllm.model_config.get_hidden_size(),
            Lease(send.key, self._config.lease_seconds) if send.is_leased else None,
            output.weights,
        ).add_to(entry)
