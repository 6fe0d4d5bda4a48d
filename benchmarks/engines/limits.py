"""The machine's limits: the same walks as the engines', by bare copies and system calls."""

import ctypes
import itertools
import os
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from benchmarks.harness import machine, memory
from benchmarks.harness.case import Plan, Record
from benchmarks.harness.samples import Figure, Sample
from benchmarks.harness.worker import Crew
from benchmarks.harness.workloads import MIB, Draw, Work, Workload, count_calls

# Among the engines.
KEY = "limits"

TCP, HOST, POOL = "tcp", "host", "pool"
LABELS = {TCP: "Limit, TCP", HOST: "Limit, one host", POOL: "Limit, pool to pool"}

# The methods of limits.cpp that may set each limit. Those for bulk have the bytes of their best chunk.
_SMALL_METHODS = {TCP: ["polled TCP"], HOST: ["polled memory", "process_vm_readv"], POOL: ["memcpy"]}
_BULK_METHODS = {
    TCP: {"send": MIB // 4, "splice": 4 * MIB, "splice and buffer": MIB},
    HOST: {"process_vm_readv": MIB, "ring": MIB // 4, "woven ring": MIB // 4},
    POOL: {"memcpy": MIB, "streaming stores": MIB, "woven streaming stores": MIB},
}


class _Trial(NamedTuple):
    method: str
    threads: int
    chunk_bytes: int


def _trials(limit: str, workload: Workload) -> list[_Trial]:
    if workload.pause:
        return []
    if workload.is_small:
        return [_Trial(method, 1, workload.size) for method in _SMALL_METHODS[limit]]
    cores = len(os.sched_getaffinity(0))
    return [_Trial(method, cores, size) for method, size in _BULK_METHODS[limit].items()]


def _pieces(work: Work, most_bytes: int) -> NDArray[np.int64]:
    """Rows of source, destination and size."""
    if isinstance(work, Draw):
        size, sources, destinations = memory.draw(work)
        return np.column_stack([sources * size, destinations * size, np.full(sources.size, size)])
    return np.array(
        [
            (source + at, destination + at, min(most_bytes, size - at))
            for source, destination, size in work
            for at in range(0, size, most_bytes)
        ]
    )


class Probe:
    def __init__(self, size: int) -> None:
        self._seconds = machine.load_library(Path(__file__).with_suffix(".cpp").read_text()).limit_seconds
        self._seconds.restype = ctypes.c_double
        self._seconds.argtypes = [ctypes.c_char_p, *[ctypes.c_size_t] * 6]
        # A node's pool lies on huge pages, and the callers' memory in this benchmark does not.
        self._memory = {
            is_pool: [memory.ordinary(size, on_huge_pages=is_pool) for _ in range(2)]
            for is_pool in (False, True)
        }
        for source, _ in self._memory.values():
            memory.fill(source)

    def time(self, limit: str, trial: _Trial, work: Work) -> Sample:
        source, destination = self._memory[limit == POOL]
        pieces = _pieces(work, trial.chunk_bytes)
        addresses = (each.ctypes.data for each in (source, destination, pieces))
        destination.fill(0)
        cpu_at_start = time.process_time()
        seconds = self._seconds(
            trial.method.encode(), trial.threads, trial.chunk_bytes, *addresses, len(pieces)
        )
        cpu_seconds = time.process_time() - cpu_at_start
        return Sample(count_calls(work), memory.check_work(destination, work), seconds, cpu_seconds)


class Meter:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._figures: dict[str, dict[str, Figure]] = defaultdict(
            lambda: defaultdict(lambda: Figure(by_fastest_round=True))
        )

    def take_turn(self, crew: Crew) -> Record:
        """A workload's passes lie far apart, as the machine's speed drifts within seconds."""
        probe = crew.start(Probe, self._plan.memory)
        for _, workload, limit in itertools.product(
            range(self._plan.passes + 1), self._plan.workloads, LABELS
        ):
            for number, trial in enumerate(_trials(limit, workload), 1):
                sample = probe.time(limit, trial, workload.work(self._plan.memory, number))
                self._figures[limit][workload.key].rounds[trial.method].append(sample)
        return {}

    def records(self) -> Record:
        return {
            limit: {"label": LABELS[limit], "workloads": {key: each.record() for key, each in row.items()}}
            for limit, row in self._figures.items()
        }
