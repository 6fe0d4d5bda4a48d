"""What the cases share. Each measures, records and tabulates."""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple, TypeVar

from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.routes import HOST, TCP
from benchmarks.harness.worker import Crew
from benchmarks.harness.workloads import MIB, Workload

_Kind = TypeVar("_Kind")

# Plain data, as JSON holds it. It has figures and no verdicts, so that several runs can be merged.
Record = dict[str, Any]

FULL_MEMORY = 1024 * MIB
MET, MISSED, NOT_JUDGED = "met", "MISSED", "not judged"


@dataclass(frozen=True)
class Plan:
    workloads: Sequence[Workload]
    memory: int
    rounds: int
    passes: int
    engines: Sequence[str] = ()
    idle: float = 0
    deliveries: int = 0
    pages: int = 0
    calls: int = 0
    usual: float = 0
    readers: int = 0
    together: int = 1
    profiles: Path = Path()

    @property
    def is_full(self) -> bool:
        """Whether the memory is too large for a cache. Speeds are judged only then."""
        return self.memory >= FULL_MEMORY


class Table(NamedTuple):
    caption: str
    header: list[str]
    rows: list[list[str]]

    def markdown(self) -> str:
        header, *rows = (f"| {' | '.join(cells)} |" for cells in (self.header, *self.rows))
        return "\n".join([header, "|---|" + "--:|" * (len(self.header) - 1), *rows])


@dataclass(frozen=True)
class Case:
    """A measurement of Towline alone, with one table. Each row starts with a label, and ends in a verdict."""

    title: str
    # Takes a crew, the plan, one of `pairings`, and one of `kinds` if there are any.
    measure: Callable[..., Record]
    caption: str
    header: list[str]
    rows: Callable[[Record], list[list[str]]]
    # Each has a `key` and a `label`.
    pairings: Sequence[Any] = (TCP, HOST)
    kinds: Sequence[object] = ()

    def run(self, plan: Plan) -> Record:
        records = {}
        for pairing in self.pairings:
            for kind in [[each] for each in self.kinds] or [[]]:
                key = "-".join(map(str, [pairing.key, *kind]))
                announce(f"{self.title}: {key}")
                records[key] = {"label": pairing.label, **attempt(self.measure, plan, pairing, *kind)}
        return records

    def tables(self, records: Record) -> Iterator[Table]:
        failed = [["failed"] * (len(self.header) - 2) + ["not measured"]]
        rows = [
            [record["label"], *cells]
            for record in records.values()
            for cells in (failed if "error" in record else self.rows(record))
        ]
        yield Table(self.caption, self.header, rows)


def announce(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def attempt(measure: Callable[..., Record], *arguments: object) -> Record:
    """The record that `measure` returns, given a crew and `arguments`, or one that says why there is none."""
    try:
        with Crew() as crew:
            return measure(crew, *arguments)
    except BenchmarkError as error:
        return {"error": str(error)}


def verdict(is_met: bool, is_judged: bool = True) -> str:
    return (MET if is_met else MISSED) if is_judged else NOT_JUDGED


def p99(values: Sequence[float]) -> float:
    return sorted(values)[len(values) * 99 // 100]


def medians(names: Sequence[str], rounds: Sequence[Sequence[float]]) -> Record:
    """Each round has a figure for each name."""
    return dict(zip(names, map(median, zip(*rounds, strict=True)), strict=True))


def rates(
    kinds: Sequence[_Kind], run_pass: Callable[[_Kind], tuple[int, float]], rounds: int, passes: int
) -> list[float]:
    """Each kind's GB/s in its median round. `run_pass` returns the bytes that it checked, and its seconds."""
    found: dict[_Kind, list[float]] = {kind: [] for kind in kinds}
    order = list(kinds)
    for _ in range(rounds):
        for kind in order:
            sizes, seconds = zip(*(run_pass(kind) for _ in range(passes)), strict=True)
            found[kind].append(sum(sizes) / 1e9 / sum(seconds))
        order.reverse()
    return [median(found[kind]) for kind in kinds]
