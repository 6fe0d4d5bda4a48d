"""Carries the workers' metrics to vLLM's /metrics, which another process serves.

vLLM may have several such processes, and gives each step's statistics to one of them. So counters and
histograms travel as increments, and arrive in the metric classes that vLLM sums over its processes.
"""

import math
import time
from collections.abc import Sequence
from typing import Any

from vllm.distributed.ec_transfer.ec_connector.metrics import ECConnectorPromMetrics

import towline
from towline.integrations.vllm._stats import Change
from towline.metrics import Collector

_SAMPLE_SECONDS = 1.0

_Series = tuple[str, tuple[tuple[str, str], ...]]


class Sampler:
    """A worker's end."""

    def __init__(self, node: towline.Node) -> None:
        self._collector = Collector(node)
        self._sampled_at = -math.inf
        self._values: dict[_Series, float] = {}
        self._gauges: dict[_Series, str] = {}

    def changes(self) -> list[Change]:
        """Those since the last sample. Most steps only read the clock."""
        now = time.monotonic()
        if now - self._sampled_at < _SAMPLE_SECONDS:
            return []
        self._sampled_at = now
        before, self._values = self._values, {}
        changes: list[Change] = []
        for metric in self._collector.collect():
            buckets: list[tuple[float, float]] = []
            for sample in metric.samples:
                series = sample.name, tuple(sample.labels.items())
                self._values[series] = sample.value
                growth = sample.value - before.get(series, 0)
                value: Any = growth
                if metric.type == "gauge":
                    self._gauges[series] = metric.documentation
                    value = sample.value
                elif metric.type == "histogram":  # Each series has its buckets, its count and then its sum.
                    if "le" in sample.labels:
                        buckets.append((float(sample.labels["le"]), growth))
                    if not sample.name.endswith("_sum"):
                        continue
                    value, buckets = (growth, buckets), []
                if growth or series not in before:
                    changes.append((metric.type, metric.name, metric.documentation, sample.labels, value))
        # A gauge leaves out a label that has nothing, such as the transport of a peer that has gone.
        for series in self._gauges.keys() - self._values.keys():
            changes.append(("gauge", series[0], self._gauges.pop(series), dict(series[1]), 0))
        return changes


class Relay:
    """The end in an API server. vLLM's prefix makes vLLM unregister these along with its own."""

    connector: str
    prefix: str
    # Those that show as 0 before anything is counted.
    counts: tuple[str, ...] = ()
    # From vLLM's base class.
    _counter_cls: type
    _gauge_cls: type
    _histogram_cls: type
    _labelnames: list[str]
    per_engine_labelvalues: dict[int, list[object]]

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._metrics: dict[str, Any] = {}
        for engine in self.per_engine_labelvalues:
            self.observe({"counts": dict.fromkeys(self.counts, 0), "changes": []}, engine)

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        for name, count in transfer_stats_data["counts"].items():
            text = f"{self.connector}'s count of {name}"
            self._series(self._counter_cls, f"towline_connector_{name}", text, engine_idx, {}).inc(count)
        for kind, name, text, labels, value in transfer_stats_data["changes"]:
            identity = name, text, engine_idx, labels
            if kind == "counter":
                self._series(self._counter_cls, *identity).inc(value)
            elif kind == "gauge":
                self._series(self._gauge_cls, *identity, multiprocess_mode="mostrecent").set(value)
            else:
                total, buckets = value
                bounds = [bound for bound, _ in buckets[:-1]]
                histogram = self._series(self._histogram_cls, *identity, buckets=bounds)
                for seconds in _observations(total, buckets):
                    histogram.observe(seconds)

    def _series(
        self, kind: Any, name: str, text: str, engine: int, labels: dict[str, str], **options: object
    ) -> Any:
        if name not in self._metrics:
            names = [*self._labelnames, *labels]
            shown = f"vllm:{self.prefix}{name.removeprefix('towline_')}"
            self._metrics[name] = kind(name=shown, documentation=text, labelnames=names, **options)
        return self._metrics[name].labels(*self.per_engine_labelvalues[engine], *labels.values())


class Metrics(Relay, ECConnectorPromMetrics):  # type: ignore[misc]
    connector, prefix = "TowlineECConnector", "towline_"


def _observations(total: float, buckets: Sequence[tuple[float, float]]) -> list[float]:
    """Times that have this sum and fill these cumulative buckets, as a histogram takes nothing else."""
    ranges: list[tuple[float, float]] = []
    low = 0.0
    for high, count in buckets:
        ranges += [(low, high if high < math.inf else low + total)] * (int(count) - len(ranges))
        low = high
    if not ranges:
        return []
    lows, highs = map(sum, zip(*ranges, strict=True))
    share = (total - lows) / (highs - lows)
    return [min(max(low + share * (high - low), math.nextafter(low, high)), high) for low, high in ranges]
