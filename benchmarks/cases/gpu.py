"""Moves tensors between the GPU memory of two processes, beside NIXL and Mooncake where they are installed,
and beside a plain copy on the GPU as the limit. With torch, it does so again on a busy GPU."""

import argparse
import contextlib
import sys
import time
from collections.abc import Callable
from statistics import median
from typing import NamedTuple

from benchmarks.engines.lineup import GPU_NIXL, GPU_ROWS, GPU_TOWLINE, Setup
from benchmarks.engines.side import introduce
from benchmarks.harness import machine, namespace
from benchmarks.harness.case import verdict
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.gpu_side import PlainCopy, Side
from benchmarks.harness.worker import Crew
from benchmarks.harness.workloads import MIB, PAGE_LISTS, TENSOR, TENSORS, Draw, Work, count_calls
from gpu_driver import DriverError, device_name

LIMIT = "The limit: one contiguous copy in one process"
_MOST_CALLS = 128
_PATIENCE_SECONDS = 40


class Load(NamedTuple):
    label: str
    work: Work
    # Of one call.
    size: int
    is_small: bool = False
    # The least speeds that Towline is to have, as multiples of those of other rows.
    targets: tuple[tuple[str, float], ...] = ()

    def figure(self, seconds: float) -> str:
        return f"{seconds * 1e6:.1f} us" if self.is_small else f"{self.size / 1e9 / seconds:.2f} GB/s"


class Plan(NamedTuple):
    memory: int
    gpus: list[int]
    rounds: int
    is_busy: bool = False


def loads(memory: int) -> list[Load]:
    """Those that fit. A fifth of the pages are in no list, so that a write which strays can be seen."""
    found = []
    for each in (each for each in TENSORS if each.size <= memory):
        targets = ((GPU_NIXL, 1.0),) if each.is_small else ((LIMIT, 0.9),) if each is TENSOR else ()
        found.append(Load(each.label, each.moves(memory)[:_MOST_CALLS], each.size, each.is_small, targets))
    for each in PAGE_LISTS:
        slots = memory // each.size
        count = min(each.pages, slots * 4 // 5)
        work = Draw(page_bytes=each.size, slots=slots, listed=count, seed=1)
        label = f"{count:,} x {each.size >> 10} KiB"
        found.append(Load(label, work, count * each.size, targets=((LIMIT, 0.7), (GPU_NIXL, 3))))
    return found


def measure(setup: Setup, plan: Plan) -> list[float]:
    """For each load, the median seconds of a call. An untimed pass connects and maps. The destination is
    then cleared, and in the end each of its bytes is checked."""
    with Crew() as crew:
        source, destination = (
            crew.start(
                Side,
                setup,
                plan.memory,
                gpu,
                is_source,
                variables=setup.variables,
                patience=_PATIENCE_SECONDS,
            )
            for gpu, is_source in zip(plan.gpus, (True, False), strict=True)
        )
        introduce(source, destination)
        if plan.is_busy:
            destination.start_model()

        def one_pass(work: Work) -> float:
            source.prepare(work)
            destination.prepare(work)
            source.offer()
            seconds: float = (source if setup.writes else destination).drive() / count_calls(work)
            source.settle()
            destination.settle()
            return seconds

        def measure_load(load: Load) -> float:
            one_pass(load.work)
            destination.reset()
            seconds = _median_of(lambda: one_pass(load.work), plan.rounds)
            destination.check(load.work)
            return seconds

        return list(map(measure_load, loads(plan.memory)))


def _median_of(one_pass: Callable[[], float], rounds: int) -> float:
    """A slow engine gets fewer rounds, so that the whole run stays within minutes."""
    deadline, times = time.monotonic() + 0.5, [one_pass()]
    while len(times) < rounds and time.monotonic() < deadline:
        times.append(one_pass())
    return median(times)


def measure_limit(plan: Plan) -> list[float]:
    with Crew() as crew:
        copier = crew.start(PlainCopy, plan.memory, plan.gpus[1])
        if plan.is_busy:
            copier.start_model()
        return [
            median([copier.run(load.size) for _ in range(4 * plan.rounds)]) for load in loads(plan.memory)
        ]


def _print_table(plan: Plan, labels: list[str]) -> dict[str, list[float]]:
    columns, rows = loads(plan.memory), {LIMIT: measure_limit(plan)}
    title = "The reader's process runs a model" if plan.is_busy else "An idle GPU"
    print(f"\n| {title} | {' | '.join(load.label for load in columns)} |\n|---|{'--:|' * len(columns)}")
    for label in LIMIT, *labels:
        try:
            if label != LIMIT:
                rows[label] = list(
                    map(min, zip(*(measure(one, plan) for one in GPU_ROWS[label]), strict=True))
                )
            print(f"| {label} | {' | '.join(map(Load.figure, columns, rows[label]))} |", flush=True)
        except BenchmarkError as error:
            if GPU_ROWS[label][0].route:
                raise
            print(f"| {label} | {' '.join(str(error).split())} |", flush=True)
    return rows


def _print_targets(columns: list[Load], rows: dict[str, list[float]]) -> None:
    print()
    for at, load in enumerate(columns):
        for other, least in (target for target in load.targets if target[0] in rows):
            ratio, name = rows[other][at] / rows[GPU_TOWLINE][at], "the limit" if other == LIMIT else other
            print(
                f"{load.label}: {ratio:.2f} times {name}, for a target of {least}: {verdict(ratio >= least)}"
            )


def _report(plan: Plan, with_peers: bool) -> None:
    gpus = ", ".join(f"cuda:{gpu} ({device_name(gpu)})" for gpu in dict.fromkeys(plan.gpus))
    print(machine.in_one_line({"GPU": gpus, **machine.describe()}))
    labels = [label for label, setups in GPU_ROWS.items() if with_peers or setups[0].route]
    _print_targets(loads(plan.memory), _print_table(plan, labels))
    if not with_peers:
        return
    try:
        with Crew() as crew:
            crew.start(PlainCopy, 1, plan.gpus[1]).start_model()
    except BenchmarkError as error:
        print(f"\nA busy GPU needs a torch that can use it: {error}")
        return
    _print_table(plan._replace(is_busy=True), [GPU_TOWLINE, GPU_NIXL, "Mooncake, CUDA IPC"])


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cases.gpu", description=__doc__)
    parser.add_argument("--memory", type=int, default=640, help="MiB on each side (default: 640)")
    parser.add_argument("--rounds", type=int, default=5, help="timed passes of each load (default: 5)")
    parser.add_argument(
        "--devices", type=int, nargs=2, default=[0, 0], metavar=("FROM", "TO"), help="GPUs (default: 0 0)"
    )
    parser.add_argument("--no-peers", action="store_true", help="measure only Towline, on an idle GPU")
    options = parser.parse_args()
    if min(options.memory, options.rounds) < 1 or min(options.devices) < 0:
        parser.error("--memory and --rounds must be at least 1, and --devices at least 0")
    # Without a namespace the peers refuse to start, and their rows say so.
    with contextlib.suppress(BenchmarkError):
        namespace.isolate()
    try:
        _report(Plan(options.memory * MIB, options.devices, options.rounds), not options.no_peers)
    except (BenchmarkError, DriverError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
