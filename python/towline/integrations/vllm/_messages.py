"""What the scheduler's half and the workers' halves tell each other with each step."""

import logging
from dataclasses import dataclass, field
from typing import NamedTuple

from vllm.distributed.ec_transfer.ec_connector.base import ECConnectorMetadata, ECConnectorWorkerMetadata

# Under vLLM's logger, which gives it vLLM's format and level.
log = logging.getLogger("vllm.towline")


class Send(NamedTuple):
    """An encoder output to make available, and with a `consumer` to push under `key`."""

    request: str
    identifier: str
    consumer: str | None
    key: str


class Fetch(NamedTuple):
    """An encoder output to get hold of, and the places to look: a push, an encoder, the store."""

    identifier: str
    key: str | None = None
    encoder: str | None = None
    stored_shape: tuple[int, int] | None = None


class Arrival(NamedTuple):
    rank: int
    identifier: str
    shape: tuple[int, ...]
    dtype: str


class Failure(NamedTuple):
    identifier: str
    # None for a miss in the store, which is no trouble.
    cause: str | None


@dataclass
class Plan(ECConnectorMetadata):  # type: ignore[misc]
    """Workers carry these out in this order."""

    step: int = 0
    # The weights have changed. A worker's own `reset` cannot tell, as vLLM also calls that while it warms up.
    drops_store: bool = False
    loads: list[str] = field(default_factory=list)
    releases: list[str] = field(default_factory=list)
    cancelled_keys: list[str] = field(default_factory=list)
    # No request has all that it needs, so waiting would free no room in the pool.
    is_stuck: bool = False
    fetches: list[Fetch] = field(default_factory=list)
    sends: list[Send] = field(default_factory=list)
    aborted_requests: list[str] = field(default_factory=list)

    def has_work(self) -> bool:
        return self != Plan(self.step)


@dataclass
class Report(ECConnectorWorkerMetadata):  # type: ignore[misc]
    step: int
    # Where consumers find this encoder. It is told once.
    address: str | None = None
    arrivals: list[Arrival] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)

    def aggregate(self, other: "Report") -> "Report":
        return Report(
            self.step,
            self.address or other.address,
            self.arrivals + other.arrivals,
            self.failures + other.failures,
        )
