"""A node that walks through its own memory, for the cases that run Towline alone."""

import time
from collections.abc import Sequence

from benchmarks.harness import memory
from benchmarks.harness.party import Party
from benchmarks.harness.routes import Options
from benchmarks.harness.workloads import Move


class Walker(Party):
    def __init__(self, options: Options, size: int, is_source: bool) -> None:
        super().__init__(options)
        self.memory = memory.ordinary(size)
        if is_source:
            memory.fill(self.memory)

    def offer(self, moves: Sequence[Move], readers: int = 1) -> None:
        for source, _, size in moves:
            data = self.memory[source : source + size]
            self.offers.append(self.node.put(f"{source}+{size}", data, copy=False, readers=readers))

    def clear(self) -> None:
        self.memory.fill(0)

    def fetch(self, peer: str, moves: Sequence[Move]) -> float:
        """The seconds that it takes to get `moves`, one at a time."""
        outs = {f"{source}+{size}": self.memory[at : at + size] for source, at, size in moves}
        started = time.perf_counter()
        for key, out in outs.items():
            self.node.get(peer, key, out=out)
        return time.perf_counter() - started

    def check(self, moves: Sequence[Move], route: str) -> int:
        self.confirm(route)
        return memory.check(self.memory, moves)
