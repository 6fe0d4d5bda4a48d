"""One process of a pair whose speed is measured."""

import gc
import time
from collections.abc import Sequence

from benchmarks import memory
from benchmarks.engines.base import Call, Engine
from benchmarks.lineup import Setup
from benchmarks.worker import load
from benchmarks.workloads import Move


class Side:
    def __init__(self, setup: Setup, size: int, is_source: bool) -> None:
        self._is_source = is_source
        self._engine: Engine = load(setup.adapter)(setup, size, drives=is_source == setup.writes)
        self._moves: Sequence[Move] = ()
        self._calls: list[Call] = []
        self._cpu_at_start = 0.0
        if is_source:
            memory.fill(self._engine.memory)
        # The benchmark's own lists would set off collections inside the timed part.
        gc.disable()

    def introduction(self) -> object:
        return self._engine.introduction()

    def connect(self, introduction: object) -> None:
        self._engine.connect(introduction)

    def prepare(self, moves: Sequence[Move]) -> None:
        self._moves = moves
        if not self._is_source:
            # All of it, because clearing only the targets would leave them in the cache.
            self._engine.memory.fill(0)
        if self._engine.drives:
            self._calls = self._engine.calls(moves)

    def start(self) -> None:
        self._cpu_at_start = time.process_time()
        if self._is_source:
            self._engine.offer(self._moves)

    def drive(self) -> float:
        started = time.perf_counter()
        for call in self._calls:
            call()
        return time.perf_counter() - started

    def finish(self) -> float:
        """The CPU seconds of all threads since `start`."""
        self._engine.settle()
        return time.process_time() - self._cpu_at_start

    def check(self) -> int:
        return memory.check(self._engine.memory, self._moves)
