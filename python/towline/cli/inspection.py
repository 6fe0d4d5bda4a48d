"""Reads the statistics of another node, or says what stands in the way."""

from collections.abc import Mapping
from typing import Any

import msgspec

import towline
from towline import _core

CURES = {
    "name": "Check the name, and this machine's DNS. In Kubernetes, a pod has its name only once it is "
    "ready.",
    "refused": "Check the port, and that the node runs. It listens on loopback alone unless its listen "
    "(TOWLINE_LISTEN) is such as :7000.",
    "unreachable": "Check the host and the route to it, and open the port in any firewall or network policy.",
    "silent": "The port is open, but nothing answers. The process may be frozen, or be another program.",
    "foreign": "Another program has that port. If it is NIXL or Mooncake, start it with 'towline run'.",
    "version": "Upgrade Towline at the older end.",
    "token": "Give the node and this command the same TOWLINE_TOKEN. With none at either, run this as "
    "the node's user on the node's host.",
    "other": "",
}
# By an error's reason, the key of its cure.
_CAUSES = {
    "name_not_found": "name",
    "nobody_listens": "refused",
    "unreachable": "unreachable",
    "no_answer": "silent",
    "foreign_peer": "foreign",
    "version": "version",
    "token": "token",
    "stranger": "token",
}


class Peer(msgspec.Struct):
    transport: str
    reason: str
    encrypted: bool
    bytes_received: int
    bytes_sent: int
    leases: int
    bytes_leased: int


class Holder(msgspec.Struct):
    use: str
    key: str
    bytes: int
    seconds: float


class Durations(msgspec.Struct):
    buckets: dict[str, int]


class Stats(msgspec.Struct):
    """The part that the commands use. A later release may send more."""

    version: str
    address: str
    incarnation: int
    uptime: float
    ranks: list[str]
    open_to_anyone: bool
    pool_device: str
    pool_bytes: int
    pool_bytes_used: int
    pool_largest_gap: int
    pool_waiters: int
    pool_holders: list[Holder]
    cache_items: int
    cache_bytes: int
    cache_hits: int
    cache_misses: int
    offers: int
    waiting_readers: int
    gets: int
    pushes: int
    deliveries: int
    takes: int
    bytes_received: dict[str, int]
    bytes_sent: dict[str, int]
    errors: dict[str, int]
    durations: dict[str, Durations]
    peers: dict[str, Peer]


class Obstacle(towline.Error):
    """`cause` is a key of `CURES`."""

    def __init__(self, address: str, error: towline.Error, cures: Mapping[str, str]) -> None:
        self.cause = _CAUSES.get(error.reason, "other")
        self.cure = cures[self.cause]
        # The core's own hint is meant for a program's author.
        detail = f"{address}: {error.detail if self.cure else error}"
        super().__init__(f"{detail}. {self.cure}".strip(), reason=error.reason, peer=address)
        self.detail = detail

    def to_json(self) -> dict[str, Any]:
        return {"ok": False, "cause": self.cause, "detail": self.detail, "cure": self.cure}


def inspect(
    address: str, timeout: float, token: str | None = None, cures: Mapping[str, str] = CURES
) -> tuple[Stats, dict[str, Any]]:
    """Returns that part, and all that the node has sent."""
    settings = {"peer_timeout": str(timeout)} | ({"token": token} if token else {})
    try:
        report = _core.inspect(address, settings)
    except towline.InvalidArgument:
        raise
    except towline.Error as error:
        raise Obstacle(address, error, cures) from None
    try:
        everything = msgspec.json.decode(report, type=dict[str, Any])
        return msgspec.convert(everything, Stats), everything
    except msgspec.DecodeError as problem:
        unreadable = towline.Refused(f"its statistics cannot be read: {problem}", reason="version")
        raise Obstacle(address, unreadable, cures) from None
