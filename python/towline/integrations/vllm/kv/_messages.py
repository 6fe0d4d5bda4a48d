"""What the scheduler and the workers tell each other."""

from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1 import base

from towline.integrations.vllm._origin import Origin
from towline.integrations.vllm.kv._geometry import Geometry


@dataclass
class Offer:
    """Of blocks that this step completes. There is a list for each group of the cache."""

    id: str
    key: str
    blocks: list[list[int]]
    is_early: bool
    origin: Origin


@dataclass
class Span:
    """Blocks to fill, from those of an offer that lie just before its last `omitted`."""

    blocks: list[int]
    omitted: int


@dataclass
class Load:
    request: str
    key: str = ""
    # The prefiller's `Geometry` as MessagePack, which is cheap to pass on. Without it, the load has failed.
    geometry: bytes = b""
    spans: list[Span] = field(default_factory=list)
    is_early: bool = False
    origin: Origin = field(default_factory=Origin)


@dataclass
class Plan(base.KVConnectorMetadata):  # type: ignore[misc]
    offers: list[Offer] = field(default_factory=list)
    # The ids of offers whose blocks are free, and may be written in this very step.
    withdrawals: list[str] = field(default_factory=list)
    loads: list[Load] = field(default_factory=list)
    aborted_loads: list[str] = field(default_factory=list)


@dataclass
class Report(base.KVConnectorWorkerMetadata):  # type: ignore[misc]
    # The ids of offers that no decoder will read any more.
    ended: list[str]
    # Requests into whose blocks a copy may still land.
    unfenced: list[str]

    def aggregate(self, other: "Report") -> "Report":
        return Report(self.ended + other.ended, self.unfenced + other.unfenced)


@dataclass
class Handshake(base.KVConnectorHandshakeMetadata):  # type: ignore[misc]
    geometry: Geometry
