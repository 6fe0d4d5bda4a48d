"""One process of a measurement on a GPU: an engine or a plain copy, and perhaps a model beside it."""

import gc
import importlib
import threading
import time

import numpy as np

from benchmarks.engines.lineup import Setup
from benchmarks.engines.side import EngineSide
from benchmarks.harness import memory, routes
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.workloads import Work
from gpu_driver import Stream, on
from gpu_memory import Allocation

_MATRIX_ROWS = 8192


class _OnGpu:
    def __init__(self, gpu: int) -> None:
        self._gpu = gpu
        # It stays, as a framework's does.
        self._context = on(gpu)
        self._context.__enter__()
        gc.disable()

    def start_model(self) -> None:
        """From now on the process multiplies matrices, which take every core of the GPU."""
        torch = importlib.import_module("torch")
        matrix = torch.ones(_MATRIX_ROWS, _MATRIX_ROWS, device=f"cuda:{self._gpu}", dtype=torch.bfloat16)
        product, stream = matrix @ matrix, torch.cuda.Stream(self._gpu)

        def multiply() -> None:
            with torch.cuda.stream(stream):
                while True:
                    for _ in range(20):
                        torch.mm(matrix, matrix, out=product)
                    stream.synchronize()

        threading.Thread(target=multiply, daemon=True).start()


class Side(_OnGpu, EngineSide):
    def __init__(self, setup: Setup, size: int, gpu: int, is_source: bool) -> None:
        _OnGpu.__init__(self, gpu)
        EngineSide.__init__(self, setup, size, is_source, gpu)
        self._memory = self.engine.memory.allocation
        self._contents = np.zeros(size, np.uint8)
        if is_source:
            memory.fill(self._contents)
        self.reset()

    def reset(self) -> None:
        self._memory.write(self._contents)

    def settle(self) -> None:
        self.engine.settle()
        if route := self.engine.setup.route:
            routes.confirm(self.engine.stats(), route)

    def check(self, work: Work) -> None:
        if memory.check_work(self._memory.read(), work) == 0:
            raise BenchmarkError("nothing was moved")


class PlainCopy(_OnGpu):
    def __init__(self, size: int, gpu: int) -> None:
        super().__init__(gpu)
        self._source, self._destination = (Allocation(size, gpu).address for _ in range(2))
        self._stream = Stream(gpu)

    def run(self, size: int) -> float:
        started = time.perf_counter()
        self._stream.copy(self._destination, self._source, size)
        self._stream.synchronize()
        return time.perf_counter() - started
