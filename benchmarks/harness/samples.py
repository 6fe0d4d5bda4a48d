"""The timed passes of the speed table, and how their rounds become one figure."""

from collections import Counter, defaultdict
from dataclasses import asdict, dataclass, field
from statistics import median

from benchmarks.harness.case import Record


@dataclass
class Sample:
    """The timed passes of one workload in one round."""

    calls: int = 0
    checked_bytes: int = 0
    seconds: float = 0
    cpu_seconds: float = 0
    bytes_by_route: dict[str, int] = field(default_factory=dict)

    def add(self, other: "Sample") -> None:
        self.calls += other.calls
        self.checked_bytes += other.checked_bytes
        self.seconds += other.seconds
        self.cpu_seconds += other.cpu_seconds
        self.bytes_by_route = dict(Counter(self.bytes_by_route) + Counter(other.bytes_by_route))

    @property
    def gb_per_second(self) -> float:
        return self.checked_bytes / 1e9 / self.seconds

    @property
    def cpu_seconds_per_gb(self) -> float:
        return self.cpu_seconds / (self.checked_bytes / 1e9)


@dataclass
class Figure:
    """One cell of the table: the rounds of each setup, and why some have none."""

    by_worst: bool = False
    # For a limit, which noise can only lower.
    by_fastest_round: bool = False
    rounds: dict[str, list[Sample]] = field(default_factory=lambda: defaultdict(list))
    errors: dict[str, str] = field(default_factory=dict)

    def record(self) -> Record:
        """A peer keeps the rounds that it finished, but one failure leaves Towline without a figure."""
        failures = "; ".join(f"{setup}: {error}" for setup, error in self.errors.items())
        record: Record = {"error": failures} if failures else {}
        if not self.rounds or (failures and self.by_worst):
            return record
        ranked = {
            setup: sorted(samples, key=lambda sample: sample.gb_per_second)
            for setup, samples in self.rounds.items()
        }
        # Of an even number, the faster of the middle two.
        middles = {
            setup: samples[-1 if self.by_fastest_round else len(samples) // 2]
            for setup, samples in ranked.items()
        }
        setup = (min if self.by_worst else max)(middles, key=lambda name: middles[name].gb_per_second)
        counted, samples = middles[setup], ranked[setup]
        costs = [median(sample.cpu_seconds_per_gb for sample in each) for each in ranked.values()]
        return {
            **record,
            "setup": setup,
            "routes": " + ".join(sorted({route for sample in samples for route in sample.bytes_by_route})),
            "gb_per_second": counted.gb_per_second,
            "microseconds_per_call": counted.seconds * 1e6 / counted.calls,
            "microseconds_by_setup": {
                name: each.seconds * 1e6 / each.calls for name, each in middles.items()
            },
            "cpu_seconds_per_gb": (max if self.by_worst else min)(costs),
            "spread": (samples[-1].gb_per_second - samples[0].gb_per_second) / counted.gb_per_second,
            "rounds": {name: [asdict(sample) for sample in each] for name, each in self.rounds.items()},
        }
