"""The statistics of nodes as Prometheus metrics. docs/operations/monitoring.md lists them."""

import errno
import os
import threading
from collections import Counter
from collections.abc import Iterator
from typing import Any, Protocol

import prometheus_client
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector as _Collector

from towline import _arguments, _core, _lifetime
from towline._errors import Error, Pending, Unavailable

__all__ = ["Collector", "serve"]

# The metric's name, the key in `stats()`, the label of that key's entries if it has any, and the help.
_COUNTERS = (
    ("received_bytes", "bytes_received", "transport", "Payload of completed transfers to the node"),
    ("sent_bytes", "bytes_sent", "transport", "Payload of completed transfers from the node"),
    ("route_received_bytes", "bytes_by_route", "route", "The bytes received, by how they moved"),
    ("nic_received_bytes", "bytes_by_nic", "nic", "All that the node has read over RDMA"),
    ("relayed_bytes", "bytes_relayed", None, "Payload of pushes that came from another rank"),
    ("errors", "errors", "cause", "Operations that failed, by the name of the error"),
    ("cache_hits", "cache_hits", None, "Requests for content that was resident or on its way"),
    ("cache_misses", "cache_misses", None, "Requests for content that was not"),
    ("cache_evictions", "evictions", None, "Items that were evicted or cleared"),
    ("rejected_connections", "connections_rejected", None, "Connections that never passed the handshake"),
    (
        "replaced_connections",
        "connections_replaced",
        None,
        "Data connections opened in the place of lost ones",
    ),
    (
        "bypassed_hops",
        "hops_bypassed",
        None,
        "Pushes read from their sender, as a relay was slow or unusable",
    ),
)
_GAUGES = (
    ("pool_bytes", "pool_bytes", None, "The size of the pool"),
    ("pool_used_bytes", "pool_bytes_used", None, "What cannot be evicted from the pool"),
    ("pool_largest_gap_bytes", "pool_largest_gap", None, "The largest item that fits in the pool"),
    ("pool_waiters", "pool_waiters", None, "Calls that wait for room in the pool"),
    ("cache_bytes", "cache_bytes", None, "Resident content that nothing refers to"),
    ("cache_items", "cache_items", None, "The number of those items"),
    ("registered_bytes", "registered_bytes", None, "Caller memory that the node holds"),
    ("staging_bytes", "staging_bytes", None, "Rings and other buffers that payloads pass through"),
    ("open", "open", "kind", "Offers, leases, gets, pushes and the like that have not ended"),
    ("peers", "peers_by_transport", "transport", "Nodes with which there is a session"),
    ("uptime_seconds", "uptime", None, "Since the node started"),
)
_DURATIONS = (
    "operation_seconds",
    "durations",
    "operation",
    "A histogram of the time from a call to its success",
)
_OPEN = "offers", "leases", "waiting_readers", "gets", "pushes", "deliveries", "takes", "streams"
# A series that starts at 1 hides its first error from `increase`.
_NO_ERRORS = {
    error.__name__: 0
    for error in Error.__subclasses__()
    if error.__module__ == "towline" and error is not Pending
}


class _Source(Protocol):
    def stats(self) -> dict[str, Any]: ...


class Collector(_Collector):
    """For `prometheus_client.REGISTRY.register`. It costs nothing between scrapes.

    It covers the nodes or drop-in engines that it is given, or else every open node of this process.
    """

    def __init__(self, *sources: _Source) -> None:
        self._sources = sources

    def collect(self) -> Iterator[Metric]:
        nodes = self._read()
        for family, rows in ((CounterMetricFamily, _COUNTERS), (GaugeMetricFamily, _GAUGES)):
            for name, key, label, text in rows:
                metric = family(f"towline_{name}", text, labels=["node", label] if label else ["node"])
                for address, stats in nodes.items():
                    for entry, value in stats[key].items() if label else [(None, stats[key])]:
                        metric.add_metric([address, entry] if label else [address], value)
                yield metric
        name, key, label, text = _DURATIONS
        durations = HistogramMetricFamily(f"towline_{name}", text, labels=["node", label])
        for address, stats in nodes.items():
            for operation, times in stats[key].items():
                durations.add_metric([address, operation], list(times["buckets"].items()), times["seconds"])
        yield durations

    def _read(self) -> dict[str, dict[str, Any]]:
        nodes = {}
        for source in self._sources or _lifetime.nodes():
            stats = source.stats()
            if stats.get("incarnation"):  # Otherwise it has closed, or is an engine that has not started.
                nodes[stats["address"]] = {
                    **stats,
                    "errors": _NO_ERRORS | stats["errors"],
                    "open": {kind: stats[kind] for kind in _OPEN},
                    "peers_by_transport": Counter(peer["transport"] for peer in stats["peers"].values()),
                }
        return nodes


_lock = threading.Lock()
_served: dict[tuple[int, str], str] = {}


def serve(listen: str | int | tuple[str, int]) -> str:
    """Serves the metrics of every node of this process over HTTP, until it exits. Returns the "host:port".

    `listen` is as for a node. Of a range of ports it takes the first that is free, so the processes of
    one pod can share a setting. A second call with the same `listen` starts nothing.
    """
    with _lock:
        key = os.getpid(), (str(listen) if isinstance(listen, int) else _arguments.address(listen)).strip()
        if key not in _served:
            _served[key] = _start(*_core.parse_listen(key[1]))
        return _served[key]


def _start(host: str, first: int, last: int) -> str:
    registry = prometheus_client.CollectorRegistry()
    registry.register(Collector())
    for port in range(first, last + 1):
        try:
            server, _ = prometheus_client.start_http_server(port, host, registry)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise Unavailable(
                    f"cannot serve metrics on {_arguments.address((host, port))}: {error.strerror}"
                ) from None
        else:
            return _arguments.address((host, server.server_port))
    ports = first if first == last else f"{first}-{last}"
    raise Unavailable(
        f"cannot serve metrics on {_arguments.address((host, ports))}: no port is free",
        reason="out_of_resources",
        hint="each process needs one, so give a range such as :9400-9415",
    )
