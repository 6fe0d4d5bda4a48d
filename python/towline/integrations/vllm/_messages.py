"""What the scheduler's half and the workers' halves tell each other with each step."""

import logging
from dataclasses import dataclass, field
from typing import NamedTuple

from vllm.distributed.ec_transfer.ec_connector.base import ECConnectorMetadata, ECConnectorWorkerMetadata

from towline.integrations.vllm._origin import Origin

# Under vLLM's logger, which gives it vLLM's format and level.
log = logging.getLogger("vllm.towline")


class Send(NamedTuple):
    """An encoder output to make available, and with a `consumer` to push. `key` names its push and lease."""

    request: str
    identifier: str
    consumer: str | None
    key: str
    # Without a lease the output is merely cached.
    is_leased: bool
    origin: Origin


class Fetch(NamedTuple):
    """An output to get hold of: from a push under `key`, from an `encoder`, or else from the store."""

    content: str
    shape: tuple[int, int]
    key: str | None = None
    encoder: str | None = None
    origin: Origin = Origin()


class Arrival(NamedTuple):
    rank: int
    content: str
    shape: tuple[int, ...]
    dtype: str


class Failure(NamedTuple):
    content: str
    # None for a miss in the store, which is no trouble.
    cause: str | None


@dataclass
class Plan(ECConnectorMetadata):  # type: ignore[misc]
    """Workers carry these out in this order."""

    step: int = 0
    # vLLM has considered a request in this step, so it is neither paused nor asleep.
    is_awake: bool = False
    # A worker's own `reset` says less, as vLLM also calls that while it warms up.
    was_reset: bool = False
    # Both give the content for an identifier in vLLM's cache. The second only replaces what is there.
    loads: dict[str, str] = field(default_factory=dict)
    replacements: dict[str, str] = field(default_factory=dict)
    releases: list[str] = field(default_factory=list)
    # Contents of requests that have begun to run, which may leave the pool to make room.
    in_use: list[str] = field(default_factory=list)
    cancelled_keys: list[str] = field(default_factory=list)
    fetches: list[Fetch] = field(default_factory=list)
    # Contents that must not wait for room in the pool.
    urgent: list[str] = field(default_factory=list)
    sends: list[Send] = field(default_factory=list)
    aborted_requests: list[str] = field(default_factory=list)


@dataclass
class SendReport:
    """What has become of sends, by their keys. One rank makes it."""

    # Where consumers find this encoder. It is told once.
    address: str | None = None
    # With the version of the weights that made the output.
    sent: dict[str, str] = field(default_factory=dict)
    # The output does not exist yet.
    pending: list[str] = field(default_factory=list)
    # It can be neither pushed nor pulled.
    failed: list[str] = field(default_factory=list)
    # It takes no memory any more. Each send ends so.
    freed: list[str] = field(default_factory=list)


@dataclass
class Report(ECConnectorWorkerMetadata):  # type: ignore[misc]
    step: int
    sends: SendReport | None = None
    arrivals: list[Arrival] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)

    def aggregate(self, other: "Report") -> "Report":
        return Report(
            self.step,
            self.sends or other.sends,
            self.arrivals + other.arrivals,
            self.failures + other.failures,
        )
