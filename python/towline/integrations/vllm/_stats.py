"""What a step tells vLLM's periodic log and its metrics."""

import collections
import threading
from typing import Any, TypeAlias, TypeVar

from vllm.distributed.ec_transfer.ec_connector.metrics import ECConnectorStats

# Of one of a node's metrics: the type, the name, the help, the labels, and the increment or a gauge's value.
Change: TypeAlias = tuple[str, str, str, dict[str, str], Any]


_Counts = TypeVar("_Counts", bound="Counts")


class Counts:
    """The methods of either connector's statistics. The log shows only the counts."""

    data: dict[str, Any]

    @classmethod
    def of(cls: "type[_Counts]", counts: dict[str, int], changes: list[Change]) -> "_Counts":
        made = cls()
        made.data = {"counts": counts, "changes": changes}
        return made

    def reset(self) -> None:
        self.data = {"counts": {}, "changes": []}

    def aggregate(self, other: "Counts") -> "Counts":
        counts = collections.Counter(self.data["counts"]) + collections.Counter(other.data["counts"])
        self.data = {"counts": dict(counts), "changes": self.data["changes"] + other.data["changes"]}
        return self

    def reduce(self) -> dict[str, int]:
        return dict(sorted(self.data["counts"].items()))

    def is_empty(self) -> bool:
        return not any(self.data.values())


class Stats(Counts, ECConnectorStats): ...  # type: ignore[misc]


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

    def take(self) -> dict[str, int]:
        with self._lock:
            counts, self._counts = +self._counts, collections.Counter()
        return dict(counts)
