"""Reads the statistics of another node, or says what stands in the way."""

import concurrent.futures
import contextlib
import socket
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, TypeVar

import msgspec

import towline
from towline import _core

CURES = {
    "name": "Check the spelling of the name. In Kubernetes, a pod has its name only once it is ready.",
    "lookup": "The node was never contacted. Check that this host reaches the name servers in its "
    "/etc/resolv.conf, or use the node's IP address.",
    "refused": "Run 'towline top' on that host to list its nodes and their ports. If the node listens on "
    "loopback only, change the setting that gives its host, such as ec_ip for vLLM's encoder connector, "
    "or listen (TOWLINE_LISTEN) in a program of your own.",
    "unreachable": "Check the host and the route to it, and open the port in any firewall or network policy.",
    "silent": "Its socket is open, so the process may be frozen or overloaded, or be another program.",
    "mtu": "A switch, tunnel or overlay network between the hosts has a lower MTU than they have. Raise its "
    "MTU, or lower theirs to match with 'ip link set dev NAME mtu 1500'.",
    "http": "vLLM's API and Towline's metrics use HTTP, and a node listens on a port of its own. Run "
    "'towline top' with no address on that host to list its nodes and their ports.",
    "foreign": "Another program has that port. If it is NIXL or Mooncake, start it with 'towline run'.",
    "version": "Upgrade Towline at the older end.",
    "token": "Set TOWLINE_TOKEN for this command to the node's token, which may come from its connector's "
    "token setting. If the node has no token, run the command without one, as the node's user on its host.",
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
# The most that each further try may take, which only tells one cause of a failure from another.
_PROBE_SECONDS = 2
_MOST_AT_ONCE = 256

_Target = TypeVar("_Target")
_Found = TypeVar("_Found")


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
    group: str = ""


class Group(msgspec.Struct):
    group: str
    items: int
    bytes: int
    seconds: float


class Fallback(msgspec.Struct):
    bytes: int
    detail: str


class Durations(msgspec.Struct):
    buckets: dict[str, int]


class Stats(msgspec.Struct):
    """The part that the commands use. A later release may send more, and an earlier one less."""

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
    address_setting: str = ""
    groups: list[Group] = []
    fallbacks: dict[str, Fallback] = {}

    @property
    def slow_paths(self) -> dict[str, Fallback]:
        """The fallbacks that have occurred."""
        return {cause: one for cause, one in self.fallbacks.items() if one.bytes or one.detail}


class Reading(NamedTuple):
    stats: Stats
    everything: dict[str, Any]
    """All that the node has sent."""


class Obstacle(towline.Error):
    """`cause` is a key of `CURES`."""

    def __init__(self, cause: str, detail: str, cures: Mapping[str, str]) -> None:
        self.cause, self.cure = cause, cures[cause]
        super().__init__(f"{detail}. {self.cure}".strip())
        self.detail = detail

    @classmethod
    def of(cls, node: str, error: towline.Error, cures: Mapping[str, str] = CURES) -> "Obstacle":
        cause = _CAUSES.get(error.reason, "other")
        if cause == "name" and error.hint:  # The core has no hint for a name that is unknown.
            cause = "lookup"
        # The core's own hint is meant for a program's author.
        return cls(cause, f"{node}: {error.detail if cures[cause] else error}", cures)

    def to_json(self) -> dict[str, Any]:
        return {"ok": False, "cause": self.cause, "detail": self.detail, "cure": self.cure}


def inspect(
    address: str, timeout: float, token: str | None = None, cures: Mapping[str, str] = CURES
) -> Reading:
    """Raises `Obstacle`, or `InvalidArgument` for a wrong address or setting."""

    def read(patience: float, small_packets: bool = False) -> Reading:
        settings = {"peer_timeout": str(patience)} | ({"token": token} if token else {})
        return decode(_core.inspect(address, settings, small_packets))

    try:
        return read(timeout)
    except towline.InvalidArgument:
        raise
    except towline.Error as error:
        obstacle = Obstacle.of(address, error, cures)
    if obstacle.cause in ("silent", "foreign"):
        patience = min(timeout, _PROBE_SECONDS)
        answer = _answer_to_http(address, patience)
        if answer == b"HTTP":
            raise Obstacle("http", f"{address} is the port of an HTTP server, not of a Towline node", cures)
        # A node that runs turns that request away, and one that is frozen says nothing.
        if obstacle.cause == "silent" and answer is not None:
            with contextlib.suppress(towline.Error):
                read(patience, small_packets=True)
                detail = f"{address} answers in small packets, but full-sized ones never arrive"
                obstacle = Obstacle("mtu", detail, cures)
                return read(patience)  # It may only have been busy.
    raise obstacle


def decode(report: str) -> Reading:
    try:
        everything = msgspec.json.decode(report, type=dict[str, Any])
        return Reading(msgspec.convert(everything, Stats), everything)
    except (msgspec.DecodeError, RecursionError) as problem:
        raise towline.Refused(f"its statistics cannot be read: {problem}", reason="version") from None


def at_once(look: Callable[[_Target], _Found], targets: Collection[_Target]) -> list[_Found]:
    """Nodes that are silent then take one timeout between them."""
    pool = concurrent.futures.ThreadPoolExecutor(_MOST_AT_ONCE)
    try:
        return list(pool.map(look, targets))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _answer_to_http(address: str, patience: float) -> bytes | None:
    """Its first bytes, or None after silence.

    A handshake does not reveal every HTTP server: some wait for the end of a line, or send no status line.
    """
    host, port, _ = _core.parse_listen(address)
    try:
        with socket.create_connection((host, port), patience) as server:
            server.sendall(b"HEAD / HTTP/1.0\r\n\r\n")
            return server.recv(4)
    except ConnectionResetError:
        return b""
    except (OSError, UnicodeError):
        return None
