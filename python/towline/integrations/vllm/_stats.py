"""Counts for vLLM's periodic log."""

import collections
import threading

from vllm.distributed.ec_transfer.ec_connector.metrics import ECConnectorStats


class Stats(ECConnectorStats):  # type: ignore[misc]
    data: dict[str, int]

    def reset(self) -> None:
        self.data = {}

    def aggregate(self, other: "Stats") -> "Stats":
        self.data = dict(collections.Counter(self.data) + collections.Counter(other.data))
        return self

    def reduce(self) -> dict[str, int]:
        return dict(sorted(self.data.items()))

    def is_empty(self) -> bool:
        return not self.data


class Tally:
    """Any thread may count."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts: collections.Counter[str] = collections.Counter()
        self._totals: dict[str, int] = {}

    def add(self, **counts: int) -> None:
        with self._lock:
            self._counts.update(counts)

    def follow(self, totals: dict[str, int]) -> None:
        """For counters that are kept elsewhere, and only grow."""
        self.add(**{name: total - self._totals.get(name, 0) for name, total in totals.items()})
        self._totals = totals

    def take(self) -> Stats | None:
        with self._lock:
            counts, self._counts = +self._counts, collections.Counter()
        return Stats(dict(counts)) if counts else None
