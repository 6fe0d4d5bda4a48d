"""What the first get from a new peer takes beyond the later ones, by the size of that peer's pool."""

import itertools
from statistics import median

import numpy as np

from benchmarks.harness import memory
from benchmarks.harness.case import Case, Plan, Record, medians, verdict
from benchmarks.harness.party import Party
from benchmarks.harness.routes import Pairing
from benchmarks.harness.walker import Walker
from benchmarks.harness.worker import Crew
from benchmarks.harness.workloads import EMBEDDING, MIB, SMALL, Move

MAX_EXTRA_MILLISECONDS = 5

_SMALL_POOL = 64 * MIB
_LATER = 3


class Source(Party):
    def offer(self, size: int, in_pool: bool) -> None:
        item = np.asarray(self.node.empty(size, "uint8")) if in_pool else memory.ordinary(size)
        memory.fill(item)
        self.offers.append(self.node.put(f"0+{size}", item, copy=False, readers=1 + _LATER))


class Reader(Walker):
    def fetch_cold(self, peer: str, size: int, route: str) -> float:
        # Every get reads the same item, so this drives it out of the cache.
        self.memory[:size] = 0
        self.memory[size:] += 1
        seconds = self.fetch(peer, [Move(0, 0, size)])
        self.check([Move(0, 0, size)], route)
        return seconds


def _measure(crew: Crew, plan: Plan, pairing: Pairing, kind: str) -> Record:
    pool = _SMALL_POOL if kind == "small" else max(4 * plan.memory, 2 * _SMALL_POOL)
    both = SMALL, EMBEDDING
    source = crew.start(Source, {**pairing.options, "pool": pool})
    address, cases = source.address(), {}
    for workload, in_pool in itertools.product(
        [each for each in both if each in plan.workloads] or both, (False, True)
    ):
        size, route = workload.size, pairing.pool_route if in_pool else pairing.route
        rounds = []
        for _ in range(plan.rounds):
            source.offer(size, in_pool)
            with crew.start(
                Reader, {**pairing.options, "pool": _SMALL_POOL}, size + plan.memory // 4, False
            ) as reader:
                first, *later = (reader.fetch_cold(address, size, route) * 1e3 for _ in range(1 + _LATER))
                source.settle()
            rounds.append((first, median(later), first - median(later)))
        cases[f"{workload.key}-{'pool' if in_pool else 'own'}"] = {
            "label": f"{workload.label}, {'in the pool' if in_pool else 'in own memory'}",
            **medians(["first_milliseconds", "later_milliseconds", "extra_milliseconds"], rounds),
        }
    return {"label": f"{pairing.label}, {pool // MIB:,} MiB", "cases": cases, "is_judged": plan.is_full}


def _rows(record: Record) -> list[list[str]]:
    return [
        [
            case["label"],
            *(f"{case[f'{kind}_milliseconds']:.2f}" for kind in ("first", "later", "extra")),
            verdict(case["extra_milliseconds"] < MAX_EXTRA_MILLISECONDS, record["is_judged"]),
        ]
        for case in record["cases"].values()
    ]


CASE = Case(
    "First get",
    _measure,
    f"The first and later gets from a new peer. The target is under {MAX_EXTRA_MILLISECONDS} ms more:",
    ["Path, and the source's pool", "Item", "First, ms", "Later, ms", "More, ms", "Target"],
    _rows,
    kinds=["small", "large"],
)
