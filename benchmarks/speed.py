"""Gives the engines their turns, round by round, and reduces the rounds to one figure each."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from benchmarks.errors import BenchmarkError
from benchmarks.lineup import Contender, Setup
from benchmarks.worker import Worker
from benchmarks.workloads import Move, Workload


@dataclass(frozen=True)
class Plan:
    workloads: Sequence[Workload]
    memory: int
    rounds: int
    passes: int


@dataclass
class Sample:
    """The timed passes of one workload in one turn."""

    calls: int = 0
    checked_bytes: int = 0
    seconds: float = 0
    cpu_seconds: float = 0

    @property
    def gb_per_second(self) -> float:
        return self.checked_bytes / 1e9 / self.seconds

    @property
    def microseconds_per_call(self) -> float:
        return self.seconds * 1e6 / self.calls

    @property
    def cpu_seconds_per_gb(self) -> float:
        return self.cpu_seconds / (self.checked_bytes / 1e9)


@dataclass(frozen=True)
class Figure:
    """One workload of one contender: the rounds of each setup, by its name."""

    rounds: dict[str, list[Sample]]
    by_slowest: bool = False

    def median(self, setup: str) -> Sample:
        """The middle round by speed. Of an even number, the faster of the middle two."""
        samples = sorted(self.rounds[setup], key=lambda sample: sample.gb_per_second)
        return samples[len(samples) // 2]

    @property
    def counted_setup(self) -> str:
        return (min if self.by_slowest else max)(
            self.rounds, key=lambda setup: self.median(setup).gb_per_second
        )

    @property
    def counted(self) -> Sample:
        return self.median(self.counted_setup)

    @property
    def spread(self) -> float:
        """The gap between that setup's fastest and slowest rounds, as a share of its median."""
        rates = [sample.gb_per_second for sample in self.rounds[self.counted_setup]]
        return (max(rates) - min(rates)) / self.counted.gb_per_second


# A contender's figures by workload, or why it has none.
Outcome = dict[str, Figure] | BenchmarkError


def measure(
    contenders: Sequence[Contender], plan: Plan, announce: Callable[[str], None]
) -> dict[str, Outcome]:
    outcomes: dict[str, Outcome] = {
        contender.key: {
            workload.key: Figure(defaultdict(list), contender.by_slowest) for workload in plan.workloads
        }
        for contender in contenders
    }
    turns = [(contender, setup) for contender in contenders for setup in contender.setups]
    for number in range(1, plan.rounds + 1):
        for contender, setup in turns:
            figures = outcomes[contender.key]
            if isinstance(figures, BenchmarkError):
                continue
            announce(f"Round {number} of {plan.rounds}: {contender.label}, {setup.name}")
            try:
                for key, sample in take_turn(setup, plan).items():
                    figures[key].rounds[setup.name].append(sample)
            except BenchmarkError as error:
                outcomes[contender.key] = BenchmarkError(f"{setup.name}: {error}")
        # So that a drift in the machine's speed does not always favour the same engine.
        turns.reverse()
    return outcomes


def take_turn(setup: Setup, plan: Plan) -> dict[str, Sample]:
    """Runs every workload in processes that live only for this turn, as some engines poll while idle."""
    with (
        Worker("benchmarks.side:Side", setup, plan.memory, True, variables=setup.variables) as source,
        Worker("benchmarks.side:Side", setup, plan.memory, False, variables=setup.variables) as destination,
    ):
        source.call("connect", destination.call("introduction"))
        destination.call("connect", source.call("introduction"))
        driver = source if setup.writes else destination
        samples = {}
        for workload in plan.workloads:
            moves = workload.moves(plan.memory)
            _run_pass(source, destination, driver, moves)  # The warm-up.
            sample = samples[workload.key] = Sample()
            for _ in range(plan.passes):
                seconds, cpu_seconds = _run_pass(source, destination, driver, moves)
                sample.calls += len(moves)
                sample.seconds += seconds
                sample.cpu_seconds += cpu_seconds
                sample.checked_bytes += destination.call("check")
        return samples


def _run_pass(source: Worker, destination: Worker, driver: Worker, moves: list[Move]) -> tuple[float, float]:
    sides = destination, source
    for side in sides:
        side.call("prepare", moves)
    for side in sides:
        side.call("start")
    seconds = driver.call("drive")
    return seconds, sum(side.call("finish") for side in sides)
