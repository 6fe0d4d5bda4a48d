"""A push to four ranks, each a process of its own, beside a push to one."""

import time
from collections.abc import Sequence

import numpy as np

from benchmarks.harness import memory
from benchmarks.harness.case import Case, Plan, Record, rates, verdict
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.party import Party
from benchmarks.harness.routes import Pairing
from benchmarks.harness.walker import Walker
from benchmarks.harness.worker import Crew
from benchmarks.harness.workloads import EMBEDDING, Move

RANKS = 4
MIN_RATIO = 0.8


class Sender(Walker):
    _passes = 0

    def push_all(self, ranks: Sequence[str], moves: Sequence[Move]) -> tuple[list[str], float]:
        """The keys, and the seconds until all ranks had all items."""
        self._passes += 1
        items = {f"{self._passes}-{at}": self.memory[at : at + size] for at, _, size in moves}
        started = time.perf_counter()
        for key, item in items.items():
            self.node.push(ranks, key, item, copy=False).result()
        return list(items), time.perf_counter() - started


class Rank(Party):
    def take_all(self, keys: Sequence[str], moves: Sequence[Move], route: str) -> int:
        self.confirm(route)
        checked = 0
        for key, move in zip(keys, moves, strict=True):
            # With no wait, so that nothing can arrive off the clock.
            item = np.asarray(self.node.take(key, timeout=0))
            checked += memory.check(item, [move._replace(destination=0)])
            # The next pass lands in the same part of the pool.
            item.fill(0)
        return checked


def _measure(crew: Crew, plan: Plan, pairing: Pairing) -> Record:
    if plan.memory < EMBEDDING.size:
        raise BenchmarkError(f"{EMBEDDING.label} does not fit in the memory")
    # Every other item, as each rank's pool holds a whole pass.
    moves = EMBEDDING.moves(plan.memory)[::2]
    rank_options = {**pairing.options, "pool": len(moves) * EMBEDDING.size * 5 // 4}
    sender = crew.start(Sender, pairing.options, plan.memory, True)
    ranks = [crew.start(Rank, rank_options) for _ in range(RANKS)]
    addresses = [rank.address() for rank in ranks]

    def run_pass(count: int) -> tuple[int, float]:
        keys, seconds = sender.push_all(addresses[:count], moves)
        for rank in ranks[:count]:
            rank.tell("take_all", keys, moves, pairing.route)
        return sum(rank.answer() for rank in ranks[:count]), seconds

    run_pass(RANKS)
    one, many = rates([1, RANKS], run_pass, plan.rounds, plan.passes)
    figures = {"one_gb_per_second": one, "many_gb_per_second": many, "ratio": many / one}
    return {**figures, "is_judged": plan.is_full}


def _rows(record: Record) -> list[list[str]]:
    figures = (f"{record[name]:.2f}" for name in ("one_gb_per_second", "many_gb_per_second", "ratio"))
    return [[*figures, verdict(record["ratio"] >= MIN_RATIO, record["is_judged"])]]


CASE = Case(
    "Push to ranks",
    _measure,
    f"Pushes of {EMBEDDING.label}, in GB/s summed over the ranks. The target is a ratio of {MIN_RATIO}:",
    ["Path", "To 1 rank", f"To {RANKS} ranks", "Ratio", "Target"],
    _rows,
)
