"""What a peer that freezes in mid-transfer costs the other peers of its node."""

import os
import signal
import time
from collections.abc import Sequence
from statistics import median

import towline
from benchmarks.harness import memory, routes
from benchmarks.harness.case import Case, Plan, Record, p99, verdict
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.routes import PAIRINGS, Options, Pairing
from benchmarks.harness.walker import Walker
from benchmarks.harness.worker import Crew, Worker
from benchmarks.harness.workloads import MIB, Move

MAX_RATIO = 2
SMALL_BYTES = 4096
BULK_BYTES = 256 << 10
STALLED_BYTES = 128 * MIB
CALLS = ("get, 4 KiB", "get, 256 KiB", "push, 256 KiB")
# Calls of each kind: for each condition, and in one turn.
TIMED = 3000
CALLS_PER_TURN = 200

_ATTEMPTS = 20
_STOP_SECONDS = 60
# Lets the server finish what it can do without the frozen peer.
_PAUSE_SECONDS = 0.1
_OTHERS = 4
_QUEUED = [f"queued {number}" for number in range(4)]
_POOL_BYTES = 2 * CALLS_PER_TURN * BULK_BYTES
_FOR_EVER = 10**9


class _Party(Walker):
    def __init__(self, options: Options, pool: int, size: int, out_bytes: int) -> None:
        # A peer that was dropped for its silence would no longer be in anybody's way.
        super().__init__({**options, "pool": pool, "peer_timeout": 600}, size, True)
        self._nodes = [self.node]
        self._out = memory.ordinary(out_bytes)
        self._checked = 0

    def checked(self, route: str) -> int:
        for node in self._nodes:
            routes.confirm(node.stats(), route)
        return self._checked

    def _check(self, received: memory.Bytes, source: int = 0) -> None:
        self._checked += memory.check(received, [Move(source, 0, received.size)])


class Server(_Party):
    def __init__(self, options: Options) -> None:
        super().__init__(options, _POOL_BYTES, STALLED_BYTES, STALLED_BYTES)
        for size in SMALL_BYTES, BULK_BYTES, STALLED_BYTES:
            self.node.put(str(size), self.memory[:size], copy=False, readers=_FOR_EVER, ttl=_FOR_EVER)

    def expect_stall(self) -> None:
        """Fills the pool, so that the queued pushes get their room only after their sender has frozen."""
        self._hog = self.node.empty(_POOL_BYTES, "uint8")
        self._out.fill(0)
        self._large = self.node.take_async("large", out=self._out, timeout=600)

    def free_pool(self) -> None:
        del self._hog

    def is_held(self) -> bool:
        stats = self.node.stats()
        return bool(stats["leases"] and stats["gets"] >= len(_QUEUED))

    def take_pushes(self, count: int) -> None:
        for number in range(count):
            self._check(self.node.take(str(number)).numpy(), number * SMALL_BYTES)

    def take_stalled(self) -> None:
        self._check(self._large.result())
        for key in _QUEUED:
            self._check(self.node.take(key).numpy())


class Others(_Party):
    """Nodes that take turns, with one call at a time."""

    def __init__(self, options: Options, server: str) -> None:
        super().__init__(options, 0, CALLS_PER_TURN * SMALL_BYTES + BULK_BYTES, BULK_BYTES)
        self._nodes += [towline.Node(**self.options) for _ in range(_OTHERS - 1)]
        self._server = server

    def time_calls(self, count: int) -> list[tuple[float, float, float]]:
        nodes = (self._nodes[number % _OTHERS] for number in range(count))
        return [
            (self._get(node, SMALL_BYTES), self._get(node, BULK_BYTES), self._push(node, number))
            for number, node in enumerate(nodes)
        ]

    def _get(self, node: towline.Node, size: int) -> float:
        out = self._out[:size]
        out.fill(0)
        started = time.perf_counter()
        node.get(self._server, str(size), out=out)
        seconds = time.perf_counter() - started
        self._check(out)
        return seconds

    def _push(self, node: towline.Node, number: int) -> float:
        item = self.memory[number * SMALL_BYTES :][:BULK_BYTES]
        started = time.perf_counter()
        node.push(self._server, str(number), item, copy=False).result()
        return time.perf_counter() - started


class Sick(_Party):
    def freeze_in_mid_transfer(self, server: str) -> None:
        """Returns once the process has been resumed, and all has arrived."""
        node = self.node
        items = dict.fromkeys(_QUEUED, self.memory[:BULK_BYTES]) | {"large": self.memory}
        self._out.fill(0)
        with node.watch(server):
            ops = [node.push(server, key, item, copy=False, timeout=600) for key, item in items.items()]
            ops.append(node.get_async(server, str(STALLED_BYTES), out=self._out, timeout=600))
            while not (self._out[0] or ops[-1].done()):
                os.sched_yield()
            os.kill(os.getpid(), signal.SIGSTOP)
            for op in ops:
                op.result()
        self._check(self._out)


class _Condition:
    """The others' calls while the peer is frozen, or while it is not."""

    def __init__(self) -> None:
        self._seconds: list[Sequence[float]] = []
        self._cpu_seconds = 0.0

    def take_turn(self, server: Worker, others: Worker, count: int) -> None:
        before = server.cpu_seconds()
        self._seconds += others.time_calls(count)
        self._cpu_seconds += server.cpu_seconds() - before
        server.take_pushes(count)

    def record(self) -> Record:
        by_call = dict(zip(CALLS, zip(*self._seconds, strict=True), strict=True))
        return {
            "calls": len(self._seconds),
            "median_microseconds": {call: median(times) * 1e6 for call, times in by_call.items()},
            "p99_microseconds": {call: p99(times) * 1e6 for call, times in by_call.items()},
            "server_cpu_seconds": self._cpu_seconds,
        }


def _measure(crew: Crew, plan: Plan, pairing: Pairing) -> Record:
    """Turns with and without the frozen peer alternate on one server, so that both meet the same noise."""
    server = crew.start(Server, pairing.options)
    others = crew.start(Others, pairing.options, server.address())
    sick = crew.start(Sick, pairing.options, 0, STALLED_BYTES, STALLED_BYTES)
    without, beside = _Condition(), _Condition()
    turns = [min(CALLS_PER_TURN, plan.calls - done) for done in range(0, plan.calls, CALLS_PER_TURN)]
    _Condition().take_turn(server, others, turns[0])
    for count in turns:
        _freeze(server, sick)
        beside.take_turn(server, others, count)
        if not server.is_held():
            raise BenchmarkError("the frozen peer lost its lease or its pushes during the turn")
        _thaw(server, sick)
        time.sleep(_PAUSE_SECONDS)
        without.take_turn(server, others, count)
    healthy, frozen = without.record(), beside.record()
    return {
        "healthy": healthy,
        "frozen": frozen,
        "checked_bytes": sum(each.checked(pairing.route) for each in (server, others, sick)),
        "ratios": {
            call: frozen["p99_microseconds"][call] / healthy["p99_microseconds"][call] for call in CALLS
        },
        "is_judged": plan.calls >= TIMED,
    }


def _freeze(server: Worker, sick: Worker) -> None:
    for _ in range(_ATTEMPTS):
        server.expect_stall()
        sick.tell("freeze_in_mid_transfer", server.address())
        deadline = time.monotonic() + _STOP_SECONDS
        while not sick.is_frozen():
            if time.monotonic() > deadline:
                sick.answer()  # It has failed, or hangs.
            time.sleep(0.001)
        server.free_pool()
        time.sleep(_PAUSE_SECONDS)
        if server.is_held():
            return
        _thaw(server, sick)
    raise BenchmarkError("the peer's transfers ended each time before it froze")


def _thaw(server: Worker, sick: Worker) -> None:
    sick.thaw()
    sick.answer()
    server.take_stalled()


def _row(record: Record, call: str) -> list[str]:
    both, ratio = (record["healthy"], record["frozen"]), record["ratios"][call]
    times = [
        " / ".join(f"{each[f'{kind}_microseconds'][call]:.0f}" for each in both) for kind in ("median", "p99")
    ]
    cpu = " / ".join(f"{each['server_cpu_seconds']:.2f}" for each in both)
    return [call, *times, f"{ratio:.2f}", cpu, verdict(ratio < MAX_RATIO, record["is_judged"])]


CASE = Case(
    "Frozen peer",
    _measure,
    f"The other peers' calls, without and with a frozen peer. "
    f"The target is a ratio under {MAX_RATIO} at p99:",
    ["Path", "Call", "Median, us", "p99, us", "Ratio", "Server's CPU, s", "Target"],
    lambda record: [_row(record, call) for call in CALLS],
    PAIRINGS,
)
