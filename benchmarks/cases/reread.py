"""Gets from pool to pool into a slot that the reader has just read, beside a copy on one thread."""

import itertools
import math
import time

import numpy as np

from benchmarks.harness import memory, routes
from benchmarks.harness.case import Case, Plan, Record, rates, verdict
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.party import Party
from benchmarks.harness.routes import Pairing
from benchmarks.harness.worker import Crew
from benchmarks.harness.workloads import EMBEDDING, MIB, TENSOR, TENSORS, Move

MIN_RATIO = 1


class Source(Party):
    def offer(self, size: int) -> None:
        """Two items that differ in every word, so that each get can be checked with no clearing between."""
        both = np.asarray(self.node.empty(2 * size, "uint8"))
        memory.fill(both)
        for at in 0, size:
            self.node.put(str(at), both[at : at + size], copy=False, readers=10**9, ttl=math.inf)


class Reader(Party):
    def prepare(self, peer: str, size: int) -> None:
        self._peer, self._size = peer, size
        self._starts = {is_get: itertools.cycle([0, size]) for is_get in (False, True)}
        self._both, self._out = memory.ordinary(2 * size), memory.ordinary(size)
        memory.fill(self._both)
        self._slots: set[int] = set()

    def copy_and_read(self, is_get: bool) -> tuple[int, float]:
        """Copies twice to one place, and reads all that arrived after each. Only the second copy counts."""
        for at in itertools.islice(self._starts[is_get], 2):
            started = time.perf_counter()
            if is_get:
                arrived = np.asarray(self.node.get(self._peer, str(at)))
            else:
                np.copyto(arrived := self._out, self._both[at : at + self._size])
            seconds = time.perf_counter() - started
            checked = memory.check(arrived, [Move(at, 0, self._size)])
            self._slots.add(arrived.ctypes.data)
            del arrived
        if len(self._slots) > 2:
            raise BenchmarkError("the gets did not all land in the same part of the pool")
        return checked, seconds


def _measure(crew: Crew, plan: Plan, pairing: Pairing, key: str) -> Record:
    (workload,) = (each for each in TENSORS if each.key == key)
    size = min(workload.size, plan.memory // 2)
    source, reader = (crew.start(each, {**pairing.options, "pool": 3 * size}) for each in (Source, Reader))
    source.offer(size)
    reader.prepare(source.address(), size)
    get, plain = rates([True, False], reader.copy_and_read, 3 * plan.rounds, plan.passes)
    reader.confirm(pairing.pool_route)
    figures = {"gb_per_second": get, "memcpy_gb_per_second": plain, "ratio": get / plain}
    return {"label": f"{size / MIB:.4g} MiB", **figures, "is_judged": plan.is_full}


def _rows(record: Record) -> list[list[str]]:
    figures = (f"{record[name]:.2f}" for name in ("gb_per_second", "memcpy_gb_per_second", "ratio"))
    return [[*figures, verdict(record["ratio"] >= MIN_RATIO, record["is_judged"])]]


CASE = Case(
    "Pool to pool, just read",
    _measure,
    f"Gets from pool to pool, into a slot that the reader has just read. "
    f"The target is a ratio of {MIN_RATIO}:",
    ["Tensor", "GB/s", "NumPy's copy, GB/s", "Ratio", "Target"],
    _rows,
    [routes.HOST],
    [EMBEDDING.key, TENSOR.key],
)
