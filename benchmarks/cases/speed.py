"""Times the engines against each other, pass by pass, beside the machine's limits."""

import time
from collections.abc import Mapping, Sequence
from statistics import median

from benchmarks.cases import comparison
from benchmarks.engines import limits
from benchmarks.engines.lineup import CONTENDERS, Contender, Setup
from benchmarks.engines.side import EngineSide, introduce
from benchmarks.harness import memory, routes
from benchmarks.harness.case import Plan, Record, announce, attempt
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.samples import Figure, Sample
from benchmarks.harness.worker import Crew, Worker
from benchmarks.harness.workloads import Work, Workload, count_calls


class Side(EngineSide):
    def __init__(self, setup: Setup, size: int, is_source: bool) -> None:
        super().__init__(setup, size, is_source)
        self._is_source = is_source
        if is_source:
            memory.fill(self.engine.memory)

    def clear(self) -> None:
        # All of it, because clearing only the targets would leave them in the cache.
        self.engine.memory.fill(0)

    def prepare(self, work: Work) -> None:
        self._stats = self.engine.stats()
        super().prepare(work)

    def start(self) -> None:
        self._cpu_at_start = time.process_time()
        if self._is_source:
            self.offer()

    def drive_with_pauses(self, pause: float) -> float:
        """As if each call took as long as the median one, since a few are very slow to wake."""
        seconds = []
        for call in self.calls:
            time.sleep(pause)
            started = time.perf_counter()
            call()
            seconds.append(time.perf_counter() - started)
        return median(seconds) * len(seconds)

    def finish(self) -> float:
        """The CPU seconds of all threads since `start`."""
        self.engine.settle()
        return time.process_time() - self._cpu_at_start

    def check(self, work: Work) -> tuple[int, dict[str, int]]:
        """The bytes that were compared, and for Towline the routes by which they came."""
        checked = memory.check_work(self.engine.memory, work)
        setup, stats = self.engine.setup, self.engine.stats()
        if not setup.route:
            return checked, {}
        if {peer["encrypted"] for peer in stats["peers"].values()} != {setup.has_token}:
            raise BenchmarkError(f"the connection is {'plain' if setup.has_token else 'encrypted'}")
        return checked, routes.confirm(stats, setup.route, self._stats)


class _Pair:
    """The two processes of a setup. They start when they are first needed, and anew after a failure."""

    def __init__(self, contender: Contender, setup: Setup, plan: Plan, figures: Mapping[str, Figure]) -> None:
        self.contender, self.setup, self._plan, self._figures = contender, setup, plan, figures
        # Why the engine is missing, or fails before it is given any work.
        self.absence = ""
        self._crew = Crew()
        self._sides: list[Worker] = []

    def take_pass(self, workload: Workload, number: int) -> None:
        """Pass 0 is the warm-up. The others of a round make one sample."""
        figure, name = self._figures[workload.key], self.setup.name
        if self.setup.writes not in workload.writes or name in figure.errors or not self._start():
            return
        try:
            sample = self._run_pass(workload, number)
        except BenchmarkError as error:
            figure.errors[name] = str(error)
            self.stop()
            return
        if number == 0:
            self._sample = Sample()
        self._sample.add(sample)
        if number == self._plan.passes:
            figure.rounds[name].append(self._sample)
        # The peers poll while they are idle. Towline does not, and would take a frozen node for a dead one.
        for side in () if self.contender.is_ours else self._sides:
            side.freeze()

    def stop(self) -> None:
        self._crew.close()
        self._sides = []

    def _start(self) -> bool:
        if not (self._sides or self.absence):
            self._sides = destination, source = [
                self._crew.start(
                    Side, self.setup, self._plan.memory, is_source, variables=self.setup.variables
                )
                for is_source in (False, True)
            ]
            try:
                introduce(source, destination)
            except BenchmarkError as error:
                self.absence = f"{self.setup.name}: {error}"
                self.stop()
        return not self.absence

    def _run_pass(self, workload: Workload, number: int) -> Sample:
        work = workload.work(self._plan.memory, number)
        destination, source = self._sides
        for side in self._sides:
            side.thaw()
        if number:
            destination.clear()
        for side in self._sides:
            side.prepare(work)
        for side in self._sides:
            side.start()
        driver = source if self.setup.writes else destination
        seconds = driver.drive_with_pauses(workload.pause) if workload.pause else driver.drive()
        cpu_seconds = sum(side.finish() for side in self._sides)
        if number == 0:
            return Sample()
        checked, moved = destination.check(work)
        if self.setup.route and sum(moved.values()) != checked:
            raise BenchmarkError(f"bytes moved by {moved}, and not {checked} in all")
        return Sample(count_calls(work), checked, seconds, cpu_seconds, moved)


def _run_heat(pairs: list[_Pair], plan: Plan) -> None:
    """The pairs take turns pass by pass, so that all meet the same noise."""
    try:
        for workload in plan.workloads:
            for number in range(plan.passes + 1):
                for pair in pairs:
                    pair.take_pass(workload, number)
                # So that a drift in the machine's speed does not always favour the same engine.
                pairs.reverse()
    finally:
        for pair in pairs:
            pair.stop()


def measure(contenders: Sequence[Contender], plan: Plan) -> Record:
    figures = {
        each.key: {workload.key: Figure(each.is_ours) for workload in plan.workloads} for each in contenders
    }
    pairs = [_Pair(each, setup, plan, figures[each.key]) for each in contenders for setup in each.setups]
    arenas = [
        [pair for pair in pairs if pair.contender.arena == arena] for arena in (limits.TCP, limits.HOST)
    ]
    heats = [arena[at : at + plan.together] for arena in arenas for at in range(0, len(arena), plan.together)]
    meter = limits.Meter(plan)
    trouble: Record = {}
    for number in range(1, plan.rounds + 1):
        heading = f"Round {number} of {plan.rounds}"
        for heat in heats:
            announce(f"{heading}: {' '.join(dict.fromkeys(pair.contender.key for pair in heat))}")
            _run_heat(heat, plan)
        if limits.KEY in plan.engines and not trouble:
            announce(f"{heading}: the machine's limits")
            trouble = attempt(meter.take_turn)
        heats.reverse()

    absent = {pair.contender.key: pair.absence for pair in reversed(pairs) if pair.absence}
    engines: Record = {each.key: {"label": each.label} for each in contenders}
    for key, record in engines.items():
        if key in absent:
            record["error"] = absent[key]
        else:
            cells = {name: figure.record() for name, figure in figures[key].items()}
            record["workloads"] = {name: cell for name, cell in cells.items() if cell}
    return {
        "workloads": {workload.key: workload.label for workload in plan.workloads},
        "engines": engines,
        "limits": trouble or meter.records(),
    }


def run(plan: Plan) -> Record:
    record = measure([each for each in CONTENDERS if each.key in plan.engines], plan)
    return {**record, "is_judged": plan.is_full, "comparisons": comparison.records(record)}


tables = comparison.tables
