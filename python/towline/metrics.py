"""The statistics of nodes as Prometheus metrics. docs/operations/monitoring.md lists them."""

import errno
import json
import os
import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, Protocol

import prometheus_client
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector as _Collector

from towline import _arguments, _core, _lifetime
from towline._errors import Unavailable

__all__ = ["Collector", "serve"]

# The metric's name, the key in `stats()`, the label of that key's entries if it has any, and the help.
_COUNTERS = (
    ("received_bytes", "bytes_received", "transport", "Payload of completed transfers to the node"),
    ("sent_bytes", "bytes_sent", "transport", "Payload of completed transfers from the node"),
    ("route_received_bytes", "bytes_by_route", "route", "The received payload, by the route that it took"),
    ("fallback_bytes", "bytes_by_fallback", "cause", "The received payload that took a slow path"),
    ("nic_received_bytes", "bytes_by_nic", "nic", "Bytes that the node has read over RDMA, by its own NIC"),
    ("relayed_bytes", "bytes_relayed", None, "The received payload that another rank passed on"),
    (
        "bypassed_hops",
        "hops_bypassed",
        None,
        "Pushes read from their sender because a relay was slow or lost",
    ),
    ("errors", "errors", "cause", "Operations that failed or were cancelled, by the name of the error"),
    ("failed_pushes", "pushes_failed", None, "Incoming pushes that failed, or that their sender gave up"),
    ("dropped_peers", "peers_dropped", None, "Peers dropped for silence or for breaking the protocol"),
    ("cache_hits", "cache_hits", None, "Lookups and incoming pushes whose content the node already had"),
    ("cache_misses", "cache_misses", None, "Lookups and incoming pushes whose content the node lacked"),
    ("cache_evictions", "evictions", None, "Items that were evicted or cleared from the cache"),
    ("store_reads", "store_reads", "result", "Peers' reads of a store, by whether it had the content"),
    ("rejected_connections", "connections_rejected", None, "Connections that never passed the handshake"),
    ("replaced_connections", "connections_replaced", None, "Data connections opened to replace lost ones"),
)
_GAUGES = (
    ("pool_bytes", "pool_bytes", None, "The size of the pool"),
    ("pool_used_bytes", "pool_bytes_used", None, "The part of the pool that cannot be evicted"),
    ("pool_largest_gap_bytes", "pool_largest_gap", None, "The largest item that fits in the pool now"),
    ("pool_waiters", "pool_waiters", None, "Calls that wait for room in the pool"),
    ("cache_bytes", "cache_bytes", None, "The size of the cached items that nothing uses"),
    ("cache_items", "cache_items", None, "The number of cached items that nothing uses"),
    ("registered_bytes", "registered_bytes", None, "The program's own memory that the node holds"),
    ("staging_bytes", "staging_bytes", None, "Rings and other buffers that payloads pass through"),
    ("open", "open", "kind", "Offers, leases, gets, pushes and the like that have not ended"),
    ("peers", "peers_by_transport", "transport", "Nodes with which the node has a session"),
    ("uptime_seconds", "uptime", None, "The time since the node started"),
)
_DURATIONS = (
    "operation_seconds",
    "durations",
    "operation",
    "A histogram of the time from a call to its success",
)
_OPEN = "offers", "leases", "waiting_readers", "gets", "pushes", "deliveries", "takes", "streams"
# `stats()` has these entries only once they occur. A series that starts above 0 hides that from `increase`.
_ZEROES = json.loads(_core.zero_stats())


class _Source(Protocol):
    def stats(self) -> dict[str, Any]: ...


class _Collects(Protocol):
    def collect(self) -> Iterable[Metric]: ...


_left_out: weakref.WeakSet[_Source] = weakref.WeakSet()


def leave_out(node: _Source) -> None:
    """For a node that carries only a connector's leases, whose calls would pass for transfers and errors."""
    _left_out.add(node)


class Collector(_Collector):
    """The metrics of nodes, for `prometheus_client.REGISTRY.register`.

    It covers the nodes or drop-in engines that it is given, or else every open node of this process. It reads
    their statistics at each scrape, and costs nothing in between.
    """

    def __init__(self, *sources: _Source) -> None:
        self._sources = sources

    def collect(self) -> Iterator[Metric]:
        """Yields each metric, with the series of all the nodes."""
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
        for source in self._sources or [node for node in _lifetime.nodes() if node not in _left_out]:
            stats = source.stats()
            if stats.get("incarnation"):  # Otherwise it has closed, or is an engine that has not started.
                peers = [peer["transport"] for peer in stats["peers"].values()]
                nodes[stats["address"]] = {
                    **stats,
                    **{key: _ZEROES[key] | stats[key] for key in ("bytes_by_route", "durations", "errors")},
                    "bytes_by_fallback": {cause: one["bytes"] for cause, one in stats["fallbacks"].items()},
                    "open": {kind: stats[kind] for kind in _OPEN},
                    "peers_by_transport": {name: peers.count(name) for name in stats["bytes_sent"]},
                }
        return nodes


class OwnProcess(_Collector):
    """All that this process has: the metrics of its nodes, and what its connectors count."""

    _others: ClassVar[list[weakref.ref[_Collects]]] = []

    @classmethod
    def add(cls, collector: _Collects) -> None:
        """Includes its metrics for as long as it exists."""
        cls._others.append(weakref.ref(collector))
        _lifetime.share_metrics()

    def collect(self) -> Iterator[Metric]:
        collectors = [Collector(), *filter(None, (other() for other in self._others))]
        return merged(family for collector in collectors for family in collector.collect())


def merged(families: Iterable[Metric]) -> Iterator[Metric]:
    """One family for each name, in which series with the same labels are added up."""
    firsts: dict[str, Metric] = {}
    totals: defaultdict[str, Counter[tuple[str, tuple[tuple[str, str], ...]]]] = defaultdict(Counter)
    for family in families:
        firsts.setdefault(family.name, family)
        for sample in family.samples:
            totals[family.name].update({(sample.name, tuple(sample.labels.items())): sample.value})
    for name, first in firsts.items():
        family = Metric(name, first.documentation, first.type)
        for (sample_name, labels), value in totals[name].items():
            family.add_sample(sample_name, dict(labels), value)
        yield family


os.register_at_fork(after_in_child=OwnProcess._others.clear)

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
            _served[key] = start_server(OwnProcess(), key[1])
        return _served[key]


def start_server(collector: _Collector, listen: str) -> str:
    """Serves `collector` on the first free port of `listen`, on a thread. Returns the "host:port"."""
    host, first, last = _core.parse_listen(listen)
    registry = prometheus_client.CollectorRegistry()
    registry.register(collector)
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
    ports, problem = (first, "the port is taken") if first == last else (f"{first}-{last}", "no port is free")
    raise Unavailable(
        f"cannot serve metrics on {_arguments.address((host, ports))}: {problem}",
        reason="out_of_resources",
        hint="each process needs one, so give a range such as :9400-9415",
    )
