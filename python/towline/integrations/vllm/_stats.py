"""What a step tells vLLM's periodic log line."""

import collections
from typing import Any

from vllm.distributed.ec_transfer.ec_connector.metrics import ECConnectorStats


class Counts:
    """The methods of either connector's statistics."""

    data: dict[str, Any]

    def reset(self) -> None:
        self.data = {}

    def aggregate(self, other: "Counts") -> "Counts":
        self.data = dict(collections.Counter(self.data) + collections.Counter(other.data))
        return self

    def reduce(self) -> dict[str, int]:
        return dict(sorted(self.data.items()))

    def is_empty(self) -> bool:
        return not self.data


class Stats(Counts, ECConnectorStats): ...  # type: ignore[misc]
