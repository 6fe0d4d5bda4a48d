"""The ways between two nodes, and proof that the bytes took the one that a row is named for."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from benchmarks.harness.errors import BenchmarkError

Options = Mapping[str, Any]

# Between the callers' own memory on one host, the engine is free to choose.
ONE_HOST = "attach or ring"


class Pairing(NamedTuple):
    key: str
    label: str
    options: Options
    # The routes that bulk data takes from the caller's memory, and from the pool.
    route: str
    pool_route: str


TCP = Pairing("tcp", "TCP", {"transport": "tcp"}, "stream", "stream")
HOST = Pairing("host", "One host", {}, ONE_HOST, "mapped")
PAIRINGS = (TCP, HOST, Pairing("ring", "Shared ring", {"isolate": True}, "ring", "ring"))


class Encryption(NamedTuple):
    """For nodes in namespaces of their own, which nothing else can reach."""

    key: str
    label: str
    options: Options


ENCRYPTIONS = (
    Encryption("tcp", "TCP", {"token": "benchmark", "encrypt": False}),
    Encryption("tls", "TLS", {"token": "benchmark"}),
)


def confirm(stats: Options, route: str, before: Options | None = None) -> dict[str, int]:
    """The bytes that a node has received by each route, in all or since the statistics `before`.

    `route` is a key of `stats()["bytes_by_route"]`, or several joined by " or ". Small items may go inline.
    """
    moved, received = (
        dict(Counter[str](stats[name]) - Counter(before[name] if before else ()))
        for name in ("bytes_by_route", "bytes_received")
    )
    if moved.keys() - {"inline", *route.split(" or ")}:
        reasons = "; ".join(peer["reason"] for peer in stats["peers"].values())
        raise BenchmarkError(f"bytes moved by {moved}, and not by {route}: {reasons}")
    # `inline` is a route of every transport.
    transport = {"stream": "tcp", "cuda_ipc": "cuda_ipc", "cuda_staged": "cuda_ipc"}.get(route, "shm")
    if received.keys() - {transport}:
        raise BenchmarkError(f"received {received}, and not all over {transport}")
    return moved
