"""What vLLM's connectors count, for their metrics and for vLLM's periodic log line."""

import collections
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from towline import metrics


class Table(NamedTuple):
    """The start of the metrics' names, and each count with its meaning."""

    prefix: str
    counts: dict[str, str]


ENCODER = Table(
    "vllm:towline_connector_",
    {
        "pushes": "Outputs that an encoder has pushed to a consumer",
        "bytes_pushed": "Bytes that those pushes copied, over all ranks. An output that a rank had adds none",
        "pushes_failed": "Outputs that an encoder could not send",
        "pushes_cancelled": "Pushes that were aborted, or gave way to a pull for lack of room",
        "leases_expired": "Outputs that an encoder kept for a consumer that never took them",
        "pool_overflows": "Outputs for which the encoder's pool had no room",
        "received": "Outputs that a consumer's rank has taken from a push",
        "pulled": "Outputs that a consumer's rank has pulled",
        "resident_hits": "Outputs that a rank needed and found in its own cache",
        "copies": "Outputs that a rank has copied out of its pool to make room",
        "evictions": "Outputs that were dropped from a rank's cache",
        "fallbacks": "Outputs that a consumer could not get, so that it encoded them or failed the request",
        "store_hits": "Outputs that were found in the shared store",
        "store_misses": "Outputs that were looked for in the shared store and not found",
        "store_errors": "Failures of the shared store",
        "store_published": "Outputs that were written to the shared store",
        "store_dropped": "Outputs that were meant for the shared store and not written",
    },
)
KV = Table(
    "vllm:towline_kv_connector_",
    {
        "offered": "Requests whose blocks a prefill instance has kept for a decode instance",
        "released": "Offers that ended because the decode instance had read the blocks or let them go",
        "unclaimed": "Offers that ended because no decode instance came within `claim_timeout`",
        "abandoned": "Offers that ended because the decode instance died, or exceeded `max_lease`",
        "loaded": "Requests whose blocks a decode instance has loaded",
        "failed": "Requests whose blocks a decode instance could not load",
    },
)
HELD_BLOCKS = "vllm:towline_kv_held_blocks", "Blocks that a prefill instance keeps for decode instances now"


class Tally:
    """Any thread may count. A scrape reads the totals at that moment, so it needs no step of the engine."""

    def __init__(self, table: Table, vllm_config: Any) -> None:
        self._table = table
        self._labels = {
            "model_name": str(vllm_config.model_config.served_model_name),
            "engine": str(vllm_config.parallel_config.data_parallel_index),
            # A sum over processes would fall when one does not answer, which Prometheus takes for a restart.
            "pid": str(os.getpid()),
        }
        self._lock = threading.Lock()
        self._counts = dict.fromkeys(table.counts, 0)
        self._followed: Callable[[], dict[str, int]] = dict
        self._gauges: list[tuple[str, str, Callable[[], int]]] = []
        self._taken: collections.Counter[str] = collections.Counter()
        metrics.OwnProcess.add(self)

    def add(self, **counts: int) -> None:
        with self._lock:
            for name, count in counts.items():
                self._counts[name] += count

    def follow(self, totals: Callable[[], dict[str, int]]) -> None:
        """For counts that are kept elsewhere, and only grow."""
        self._followed = totals

    def show(self, name: str, text: str, value: Callable[[], int]) -> None:
        """Adds a gauge to the metrics."""
        self._gauges.append((name, text, value))

    def take(self) -> dict[str, int]:
        """The counts that have grown since the last call, by how much."""
        before, self._taken = self._taken, collections.Counter(self._totals())
        return dict(self._taken - before)

    def collect(self) -> Iterator[Metric]:
        names, values = list(self._labels), list(self._labels.values())
        for name, total in self._totals().items():
            counter = CounterMetricFamily(self._table.prefix + name, self._table.counts[name], labels=names)
            counter.add_metric(values, total)
            yield counter
        for name, text, read in self._gauges:
            gauge = GaugeMetricFamily(name, text, labels=names)
            gauge.add_metric(values, read())
            yield gauge

    def _totals(self) -> dict[str, int]:
        followed = self._followed()
        with self._lock:
            return self._counts | followed
