"""One process of a pair of engines."""

import gc
import pkgutil
import time
from typing import Any

from benchmarks.engines.base import Call, Engine
from benchmarks.engines.lineup import Setup
from benchmarks.harness import memory
from benchmarks.harness.worker import Worker
from benchmarks.harness.workloads import Draw, Work


class EngineSide:
    def __init__(self, setup: Setup, size: int, is_source: bool, gpu: int = 0) -> None:
        self.engine: Engine = pkgutil.resolve_name(setup.adapter)(setup, size, is_source == setup.writes, gpu)
        self.calls: list[Call] = []
        # The benchmark's own lists would set off collections inside the timed part.
        gc.disable()

    def introduction(self) -> object:
        return self.engine.introduction()

    def connect(self, introduction: Any) -> None:
        self.engine.connect(introduction)

    def prepare(self, work: Work) -> None:
        """Does all that a pass allows before its clocks start."""
        self._batch = batch = memory.draw(work) if isinstance(work, Draw) else work
        if self.engine.drives:
            self.calls = (
                self.engine.calls(batch) if isinstance(batch, list) else [self.engine.call_for_pages(batch)]
            )

    def offer(self) -> None:
        batch = self._batch
        self.engine.offer(batch) if isinstance(batch, list) else self.engine.offer_pages(batch)

    def drive(self) -> float:
        """The seconds that all calls take."""
        started = time.perf_counter()
        for call in self.calls:
            call()
        return time.perf_counter() - started


def introduce(source: Worker, destination: Worker) -> None:
    source.connect(destination.introduction())
    destination.connect(source.introduction())
