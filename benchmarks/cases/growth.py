"""How time and memory grow at ten times the usual items, pages and peers."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import towline
from benchmarks.cases import scatter
from benchmarks.harness import memory, routes
from benchmarks.harness.case import Case, Plan, Record, medians, verdict
from benchmarks.harness.routes import Options, Pairing
from benchmarks.harness.walker import Walker
from benchmarks.harness.worker import Crew
from benchmarks.harness.workloads import MIB, Move

FACTOR = 10
# Work that is exactly linear would miss a limit of FACTOR in every other run.
MAX_RATIO = 1.25 * FACTOR
ITEM_BYTES = 4096
PEER_BYTES = 1 << 20

_PATIENCE = 100
_FIGURES = ("seconds", "cpu_seconds", "extra_bytes")
# Python's own allocator keeps a free arena, in which much of a small run's memory would go unseen.
_VARIABLES = {"PYTHONMALLOC": "malloc"}


def _wait(ops: list[towline.Op]) -> list[Any]:
    return [op.result() for op in ops]


def _check(items: Sequence[memory.Bytes]) -> int:
    return sum(memory.check(item, [Move(at * item.size, 0, item.size)]) for at, item in enumerate(items))


class Side(Walker):
    """A process with `count` items of `size` bytes, no two alike, and a pool for `pooled` times as much."""

    def __init__(self, options: Options, count: int, size: int, pooled: int) -> None:
        super().__init__(
            {**options, "peer_timeout": _PATIENCE, "pool": pooled * count * size}, count * size, True
        )
        self._items = {str(number): item for number, item in enumerate(self.memory.reshape(count, size))}
        self._batches: list[list[towline.Tensor]] = []

    def put_all(self) -> None:
        self.offers = [self.node.put(key, item, copy=False) for key, item in self._items.items()]

    def get_all(self, source: str) -> None:
        self._batches.append(
            _wait([self.node.get_async(source, key, timeout=_PATIENCE) for key in self._items])
        )

    def push_all(self, receiver: str) -> None:
        self.settle()
        items = self._items.items()
        _wait([self.node.push(receiver, key, item, copy=False, timeout=_PATIENCE) for key, item in items])

    def take_all(self) -> None:
        self._batches.append([self.node.take(key) for key in self._items])

    def check_all(self, route: str) -> int:
        self.confirm(route)
        batches, self._batches = self._batches, []
        return sum(_check([tensor.numpy() for tensor in batch]) for batch in batches)

    def await_solitude(self) -> None:
        while self.node.stats()["sessions"]:
            time.sleep(0.01)
        time.sleep(0.1)  # For what they held to be freed.


class Crowd(Side):
    """Each peer is a node of its own, with one item and one destination."""

    def open_nodes(self) -> None:
        outs = memory.ordinary(self.memory.size).reshape(len(self._items), -1)
        self._outs = dict(zip(self._items, outs, strict=True))
        self._nodes = {key: towline.Node(**self.options) for key in self._items}

    def read(self, server: str, *, and_push: bool = False) -> None:
        ops = []
        for key, node in self._nodes.items():
            ops.append(node.get_async(server, key, out=self._outs[key], timeout=_PATIENCE))
            if and_push:
                ops.append(node.push(server, key, self._items[key], copy=False, timeout=_PATIENCE))
        _wait(ops)

    def close_nodes(self, route: str) -> int:
        """Returns the bytes that were read and checked."""
        while self._nodes:
            with self._nodes.popitem()[1] as node:
                routes.confirm(node.stats(), route)
        return _check(list(self._outs.values()))


class _Load(ABC):
    """Two processes that can do `count` units of work again and again. Only `run` is on the clock."""

    usual: ClassVar[int]

    def __init__(self, crew: Crew, pairing: Pairing, count: int) -> None:
        self._count, self.route = count, pairing.route
        self.first, self.second = self._both = [
            crew.start(factory, pairing.options, *arguments, variables=_VARIABLES)
            for factory, *arguments in self.sides(count)
        ]
        self.addresses = [side.address() for side in self._both]
        self._rounds: list[tuple[float, float, int]] = []
        self._checked = 0

    @abstractmethod
    def sides(self, count: int) -> list[tuple[Any, ...]]:
        """The class of each process, and its arguments after the options."""

    def prepare(self) -> None:  # noqa: B027 - optional.
        pass

    @abstractmethod
    def run(self) -> None: ...

    @abstractmethod
    def check(self) -> int: ...

    def round(self) -> None:
        self.prepare()
        for side in self._both:
            side.mark_level()
        cpu, started = sum(side.cpu_seconds() for side in self._both), time.perf_counter()
        self.run()
        seconds, cpu = time.perf_counter() - started, sum(side.cpu_seconds() for side in self._both) - cpu
        self._rounds.append((seconds, cpu, sum(side.peak_growth() for side in self._both)))
        self._checked += self.check()

    def warm_up(self) -> None:
        """A first round takes more memory than later ones, which reuse some."""
        self.prepare()
        self.run()
        self.check()

    def record(self) -> Record:
        """Of both processes together."""
        return {"count": self._count, **medians(_FIGURES, self._rounds), "checked_bytes": self._checked}


class _Items(_Load):
    usual = 5_000

    def sides(self, count: int) -> list[tuple[Any, ...]]:
        return [(Side, count, ITEM_BYTES, 0), (Side, count, ITEM_BYTES, 2)]

    def run(self) -> None:
        self.first.put_all()
        self.second.get_all(self.addresses[0])
        self.first.push_all(self.addresses[1])
        self.second.take_all()

    def check(self) -> int:
        return int(self.second.check_all(self.route))


class _Pages(_Load):
    usual = 40_960

    def sides(self, count: int) -> list[tuple[Any, ...]]:
        return [(scatter.Side, 1, count, True), (scatter.Side, 1, count, False)]

    def prepare(self) -> None:
        self.second.clear()

    def run(self) -> None:
        self.first.offer_pages()
        self.second.fetch_pages(self.addresses[0])
        self.first.settle()

    def check(self) -> int:
        return int(self.second.check_pages(self.route))


class _Peers(_Load):
    usual = 32

    def sides(self, count: int) -> list[tuple[Any, ...]]:
        return [(Side, count, PEER_BYTES, 1), (Crowd, count, PEER_BYTES, 0)]

    def prepare(self) -> None:
        self.second.open_nodes()
        self.first.await_solitude()
        self.first.put_all()

    def run(self) -> None:
        self.second.read(self.addresses[0], and_push=True)

    def check(self) -> int:
        self.first.take_all()
        return int(self.first.check_all(self.route) + self.second.close_nodes(self.route))


_LOADS: Mapping[str, type[_Load]] = {"items": _Items, "pages": _Pages, "peers": _Peers}


def _measure(crew: Crew, plan: Plan, pairing: Pairing, load: str) -> Record:
    usual = math.ceil(plan.usual * _LOADS[load].usual)
    short, long = (_LOADS[load](crew, pairing, count) for count in (usual, FACTOR * usual))
    for each in short, long:
        each.warm_up()
    # The short run is the noisier, so it comes on both sides of each long one.
    short.round()
    for _ in range(plan.rounds):
        long.round()
        short.round()
    few, many = short.record(), long.record()
    # A tiny run may not grow by a single page.
    ratios = {name: many[name] / (few[name] or 1) for name in _FIGURES}
    return {"load": load, "few": few, "many": many, "ratios": ratios, "is_judged": plan.usual >= 1}


def _rows(record: Record) -> list[list[str]]:
    few, many, ratios = record["few"], record["many"], record["ratios"]
    figures = [
        f"{few[name] / unit:.{digits}f} / {many[name] / unit:.{digits}f} ({ratios[name]:.1f})"
        for name, unit, digits in (("seconds", 1, 3), ("cpu_seconds", 1, 3), ("extra_bytes", MIB, 1))
    ]
    outcome = verdict(max(ratios.values()) <= MAX_RATIO, record["is_judged"])
    return [[f"{few['count']:,} / {many['count']:,} {record['load']}", *figures, outcome]]


CASE = Case(
    "Growth",
    _measure,
    f"The usual work and {FACTOR} times as much, with the ratio. The target is {FACTOR}, "
    f"and up to {MAX_RATIO:g} passes for noise:",
    ["Path", "Work", "Time, s", "CPU, s", "Memory, MiB", "Target"],
    _rows,
    kinds=list(_LOADS),
)
