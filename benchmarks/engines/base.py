"""What the benchmark asks of an engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.engines.lineup import Setup
from benchmarks.harness.memory import Pages, ordinary
from benchmarks.harness.workloads import Move
from gpu_driver import Stream
from gpu_memory import ALLOCATORS, Array

Call = Callable[[], object]


class Engine(ABC):
    """One side of a pair. The side that `drives` makes the calls: the reader, or else the writer."""

    # Bytes, or an Array on a GPU.
    memory: Any

    def __init__(self, setup: Setup, size: int, drives: bool, gpu: int = 0) -> None:
        self.setup = setup
        self.drives = drives
        self.gpu = gpu
        self.open(size)

    def take_memory(self, size: int) -> None:
        """Sets `memory`, and `base` to its address."""
        if not self.setup.gpu_memory:
            self.memory = ordinary(size)
            self.base: int = self.memory.ctypes.data
            return
        # With a stream, each of Towline's calls pays for an event, as it does with a framework's tensor.
        self.memory = Array(ALLOCATORS[self.setup.gpu_memory](size, self.gpu), Stream(self.gpu))
        self.base = self.memory.address

    @abstractmethod
    def open(self, size: int) -> None:
        """Starts the engine, and sets `memory` to `size` bytes that it can use."""

    @abstractmethod
    def introduction(self) -> object:
        """What the other side's `connect` needs."""

    @abstractmethod
    def connect(self, introduction: Any) -> None: ...

    @abstractmethod
    def calls(self, moves: Sequence[Move]) -> list[Call]:
        """A blocking call for each move, with all done beforehand that the engine allows.

        Each is one Python function around the engine's own calls, so that all pay the same for it.
        """

    @abstractmethod
    def call_for_pages(self, pages: Pages) -> Call:
        """One such call for all of `pages`."""

    def offer(self, moves: Sequence[Move]) -> None:  # noqa: B027 - optional.
        """The source's work before a pass. It counts toward CPU time."""

    def offer_pages(self, pages: Pages) -> None:  # noqa: B027 - optional.
        """As `offer`."""

    def stats(self) -> Mapping[str, Any]:
        """Those of Towline's node."""
        return {}

    def settle(self) -> None:  # noqa: B027 - optional.
        """Either side's work after a pass. It counts toward CPU time."""

    def ends(self, move: Move) -> tuple[int, int]:
        """The driver's offset and the other side's."""
        return (move.source, move.destination) if self.setup.writes else (move.destination, move.source)

    def page_ends(self, pages: Pages) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """As `ends`, for each page."""
        sources, destinations = pages.sources * pages.size, pages.destinations * pages.size
        return (sources, destinations) if self.setup.writes else (destinations, sources)
