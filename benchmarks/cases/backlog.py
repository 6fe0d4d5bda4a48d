"""What a push costs while few, and while many, deliveries wait untaken at its receiver."""

import time
from statistics import median

import numpy as np
from numpy.typing import NDArray

from benchmarks.harness import routes
from benchmarks.harness.case import Case, Plan, Record, verdict
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.party import Party
from benchmarks.harness.routes import Pairing
from benchmarks.harness.worker import Crew
from benchmarks.harness.workloads import MIB, SMALL

FEW = 100
MANY = 100_000
MAX_RATIO = 2

_WARM_UP = 50
_TIMED_PER_ROUND = 300
# Few enough that one call to a worker ends well within its deadline.
_BATCH = 10_000
_IN_FLIGHT = 256
_SPARE_POOL = 16 * MIB
_WORDS = np.arange(1, SMALL.size // 8 + 1, dtype=np.uint64)


def _item(number: int) -> NDArray[np.uint64]:
    """No two hold the same bytes."""
    return _WORDS + np.uint64(number * _WORDS.size)


class Sender(Party):
    _pushed = 0

    def push_many(self, receiver: str, count: int) -> None:
        numbers = range(self._pushed, self._pushed + count)
        for at in range(0, count, _IN_FLIGHT):
            self.offers = [self.node.push(receiver, str(n), _item(n)) for n in numbers[at : at + _IN_FLIGHT]]
            self.settle()
        self._pushed += count

    def time_push(self, receiver: str) -> float:
        key, item = str(self._pushed), _item(self._pushed)
        self._pushed += 1
        started = time.perf_counter()
        self.node.push(receiver, key, item).result()
        return time.perf_counter() - started


class Receiver(Party):
    _taken = 0

    def take_oldest(self, count: int) -> None:
        for number in range(self._taken, self._taken + count):
            if bytes(self.node.take(str(number))) != _item(number).tobytes():
                raise BenchmarkError(f"wrong bytes arrived in delivery {number}")
        self._taken += count

    def confirm_waiting(self, count: int) -> None:
        if (waiting := self.node.stats()["deliveries"]) != count:
            raise BenchmarkError(f"{waiting} deliveries were waiting, and not {count}")

    def checked(self, route: str) -> int:
        """The bytes taken, which must be all that arrived."""
        size = self._taken * SMALL.size
        if sum((moved := routes.confirm(self.node.stats(), route)).values()) != size:
            raise BenchmarkError(f"received {moved}, and not {size} bytes")
        return size


class _Pair:
    """A sender, and a receiver at which `count` deliveries wait."""

    def __init__(self, crew: Crew, pairing: Pairing, count: int, capacity: int) -> None:
        self._count, self._route = count, pairing.pool_route
        self._batches = [min(_BATCH, count - done) for done in range(0, count, _BATCH)]
        self._seconds: list[float] = []
        pool = capacity * SMALL.size + _SPARE_POOL
        self._receiver = crew.start(Receiver, {**pairing.options, "pool": pool, "delivery_ttl": 3600})
        self._sender = crew.start(Sender, {**pairing.options, "pool": _SPARE_POOL})
        self._address = self._receiver.address()
        for batch in self._batches:
            self._sender.push_many(self._address, batch)

    def step(self) -> None:
        self._seconds.append(self._sender.time_push(self._address))
        self._receiver.take_oldest(1)

    def finish(self) -> Record:
        self._receiver.confirm_waiting(self._count)
        for batch in self._batches:
            self._receiver.take_oldest(batch)
        return {
            "deliveries": self._count,
            "push_microseconds": median(self._seconds[_WARM_UP:]) * 1e6,
            "checked_bytes": self._receiver.checked(self._route),
        }


def _measure(crew: Crew, plan: Plan, pairing: Pairing) -> Record:
    # Each count has a pair of its own, so that the two can alternate and meet the same noise.
    pairs = [_Pair(crew, pairing, count, max(FEW, plan.deliveries)) for count in (FEW, plan.deliveries)]
    for _ in range(_WARM_UP + plan.rounds * _TIMED_PER_ROUND):
        for pair in pairs:
            pair.step()
    few, many = (pair.finish() for pair in pairs)
    ratio = many["push_microseconds"] / few["push_microseconds"]
    return {"few": few, "many": many, "ratio": ratio, "is_judged": plan.deliveries >= MANY}


def _rows(record: Record) -> list[list[str]]:
    both, ratio = (record["few"], record["many"]), record["ratio"]
    times = [f"{each['push_microseconds']:.0f} us with {each['deliveries']:,}" for each in both]
    return [[*times, f"{ratio:.2f}", verdict(ratio <= MAX_RATIO, record["is_judged"])]]


CASE = Case(
    "Deliveries outstanding",
    _measure,
    f"The median push of {SMALL.label}, by the deliveries outstanding. The target is "
    f"a ratio of at most {MAX_RATIO} between {MANY:,} and {FEW}:",
    ["Path", "With few", "With many", "Ratio", "Target"],
    _rows,
)
