"""How long small gets take while bulk gets run without a pause between the same two nodes."""

import itertools
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from benchmarks.harness.case import Case, Plan, Record, medians, p99, verdict
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.routes import Pairing
from benchmarks.harness.walker import Walker
from benchmarks.harness.worker import Crew
from benchmarks.harness.workloads import EMBEDDING, SMALL, TENSOR, Move

MAX_P99_MICROSECONDS = 2000

_CALLS = 1000
# The bulk offers are read again and again.
_READERS = 1_000_000
# Calls made back to back would crowd into the moments when they are fast, and so flatter the p99.
_PAUSE_SECONDS = 0.001


class Reader(Walker):
    """Reads small items on one thread, and bulk on another."""

    def fetch_both(self, peer: str, small: Sequence[Move], bulk: Sequence[Move]) -> tuple[list[float], float]:
        """The seconds of each small get, and the GB/s of the bulk meanwhile."""
        is_over = threading.Event()
        seconds = []
        with ThreadPoolExecutor(1) as executor:
            rate = executor.submit(self._fetch_until, is_over, peer, bulk)
            try:
                for move in small:
                    time.sleep(_PAUSE_SECONDS)
                    seconds.append(self.fetch(peer, [move]))
            finally:
                is_over.set()
            return seconds, rate.result()

    def _fetch_until(self, is_over: threading.Event, peer: str, bulk: Sequence[Move]) -> float:
        moves, count = itertools.cycle(bulk), 0
        started = time.perf_counter()
        while count == 0 or not is_over.is_set():
            self.fetch(peer, [next(moves)])
            count += 1
        seconds = time.perf_counter() - started
        # A short round may not have come to all that is checked.
        self.fetch(peer, bulk[count:])
        return count * bulk[0].size / 1e9 / seconds


def _measure(crew: Crew, plan: Plan, pairing: Pairing) -> Record:
    workload = TENSOR if TENSOR.size <= plan.memory else EMBEDDING
    if plan.memory < workload.size:
        raise BenchmarkError(f"{workload.label} does not fit in the memory")
    bulk = workload.moves(plan.memory)
    # The small items lie after the memory that the bulk walks through.
    starts = [plan.memory + index * SMALL.size for index in range(min(plan.calls, _CALLS))]
    small = [Move(at, at, SMALL.size) for at in starts]
    arguments = pairing.options, starts[-1] + SMALL.size
    source, reader = crew.start(Walker, *arguments, True), crew.start(Reader, *arguments, False)
    address = source.address()
    source.offer(bulk, _READERS)
    reader.fetch(address, bulk)
    rounds = []
    for _ in range(plan.rounds):
        reader.clear()
        source.offer(small)
        seconds, rate = reader.fetch_both(address, small, bulk)
        reader.check([*small, *bulk], pairing.route)
        times = [each * 1e6 for each in seconds]
        rounds.append((median(times), p99(times), max(times), rate))
    names = "median_microseconds", "p99_microseconds", "max_microseconds", "bulk_gb_per_second"
    is_judged = plan.is_full and len(small) == _CALLS
    return {**medians(names, rounds), "bulk": workload.label, "is_judged": is_judged}


def _rows(record: Record) -> list[list[str]]:
    times = (f"{record[f'{kind}_microseconds']:.0f}" for kind in ("median", "p99", "max"))
    outcome = verdict(record["p99_microseconds"] < MAX_P99_MICROSECONDS, record["is_judged"])
    return [[*times, record["bulk"], f"{record['bulk_gb_per_second']:.2f}", outcome]]


CASE = Case(
    "Beside bulk",
    _measure,
    f"Gets of {SMALL.label} beside bulk gets. The target is a p99 under {MAX_P99_MICROSECONDS:,} us:",
    ["Path", "Median, us", "p99, us", "Slowest, us", "Bulk", "Bulk, GB/s", "Target"],
    _rows,
)
