"""The scheduler's half at an encoder: what to send, and the answer that tells a consumer where it is."""

import uuid
from collections.abc import Callable
from typing import Any

from vllm.distributed.ec_transfer.ec_connector.utils import (
    PlaceholderMetadataResolver,
    collect_ec_item_metadata,
)

from towline.integrations.vllm._config import Config
from towline.integrations.vllm._messages import Plan, Send
from towline.integrations.vllm._params import Handle, consumer_of


class Outputs:
    def __init__(self, config: Config, plan: Callable[[], Plan]) -> None:
        # The first worker's, once it has reported it.
        self.address: str | None = None
        self._widths = config.vllm.ec_transfer_config.mm_encoder_output_widths
        self._hidden_size = config.vllm.model_config.get_hidden_size()
        self._plan = plan
        self._resolver = PlaceholderMetadataResolver(config.vllm.model_config)
        self._sends: dict[str, list[Send]] = {}

    def on_new_request(self, request: Any) -> None:
        identifiers = dict.fromkeys(feature.identifier for feature in request.mm_features)
        sends = [Send(request.request_id, one, consumer_of(request), uuid.uuid4().hex) for one in identifiers]
        if sends:
            self._sends[request.request_id] = sends
            self._plan().sends.extend(sends)

    def on_finished(self, request: Any, aborted: bool) -> dict[str, Any] | None:
        sends = self._sends.pop(request.request_id, [])
        if sends and aborted:
            self._plan().aborted_requests.append(request.request_id)
        if aborted or not sends or self.address is None:
            return None
        entries: dict[str, Any] = collect_ec_item_metadata(request.mm_features, self._resolver)
        for send in sends:
            entry = entries[send.identifier]
            Handle(
                self.address,
                send.consumer and send.key,
                self._widths.get(entry["modality"]),
                self._hidden_size,
            ).add_to(entry)
        return entries
