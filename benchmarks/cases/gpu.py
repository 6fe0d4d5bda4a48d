"""Moves tensors between the GPU memory of two processes, beside a plain copy on the GPU as the limit."""

import argparse
import importlib
import sys
import time
from statistics import median
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import towline
from benchmarks.harness import machine, memory
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.party import Party
from benchmarks.harness.routes import Options
from benchmarks.harness.worker import Crew
from benchmarks.harness.workloads import MIB, PAGE_LISTS, TENSORS, Move
from gpu_driver import DriverError, Stream, device_name
from gpu_memory import Allocation, Array

_SOURCE_SEED, _DESTINATION_SEED = 1, 2
_MAX_CALLS = 128


class Load(NamedTuple):
    """One pass: a call for each of `moves`. With `page_bytes`, one call whose bytes are scattered pages."""

    label: str
    moves: list[Move]
    page_bytes: int = 0
    is_small: bool = False

    def figure(self, seconds: float) -> str:
        each = seconds / len(self.moves)
        return f"{each * 1e6:.1f} us" if self.is_small else f"{self.moves[0].size / 1e9 / each:.2f} GB/s"


def loads(memory: int) -> list[Load]:
    """Those that fit. A fifth of the pages are in no list, so that a write which strays can be seen."""
    found = [
        Load(each.label, each.moves(memory)[:_MAX_CALLS], is_small=each.is_small)
        for each in TENSORS
        if each.size <= memory
    ]
    for each in PAGE_LISTS:
        size = each.size
        count = min(each.pages, memory // size * 4 // 5)
        found.append(Load(f"{count:,} x {size >> 10} KiB", [Move(0, 0, count * size)], size))
    return found


class _Side(Party):
    """Its memory is registered, as a KV cache would be."""

    def __init__(self, options: Options, size: int, device: int) -> None:
        self._memory = Allocation(size, device)
        # With a stream, each call pays for an event, as it does with a framework's tensor.
        self._array = Array(self._memory, Stream(device))
        super().__init__({**options, "pool": 0})
        self.node.register(self._array)

    def _choose(self, load: Load, seed: int) -> NDArray[np.int64]:
        slots = self._memory.size // load.page_bytes
        return np.random.default_rng(seed).permutation(slots)[: load.moves[0].size // load.page_bytes]

    def _tensors(self, load: Load, starts: list[int], seed: int) -> list[object]:
        if not load.page_bytes:
            return [self._array[start : start + load.moves[0].size] for start in starts]
        slots = self._array.view(np.uint8, (self._memory.size // load.page_bytes, load.page_bytes))
        return [towline.pages(slots, self._choose(load, seed))]


class Source(_Side):
    def __init__(self, options: Options, size: int, device: int) -> None:
        super().__init__(options, size, device)
        contents = np.empty(size, np.uint8)
        memory.fill(contents)
        self._memory.write(contents)

    def offer(self, load: Load) -> None:
        tensors = self._tensors(load, [move.source for move in load.moves], _SOURCE_SEED)
        self.offers = [self.node.put(str(key), each, copy=False) for key, each in enumerate(tensors)]


class Destination(_Side):
    def fetch(self, peer: str, load: Load, route: str) -> float:
        self._memory.write(np.zeros(self._memory.size, np.uint8))
        tensors = self._tensors(load, [move.destination for move in load.moves], _DESTINATION_SEED)
        started = time.perf_counter()
        for key, out in enumerate(tensors):
            self.node.get(peer, str(key), out=out, timeout=100)
        seconds = time.perf_counter() - started
        self.confirm(route)
        return seconds

    def check(self, load: Load) -> int:
        if not load.page_bytes:
            return memory.check(self._memory.read(), load.moves)
        pages = self._choose(load, _SOURCE_SEED), self._choose(load, _DESTINATION_SEED)
        return memory.check_pages(self._memory.read(), load.page_bytes, *pages)


class PlainCopy:
    def __init__(self, size: int, device: int) -> None:
        self._source, self._destination = (Allocation(size, device).address for _ in range(2))
        self._stream = Stream(device)

    def time(self, load: Load) -> float:
        started = time.perf_counter()
        for move in load.moves:
            self._stream.copy(self._destination + move.destination, self._source + move.source, move.size)
            self._stream.synchronize()
        return time.perf_counter() - started


class Row(NamedTuple):
    label: str
    options: Options
    route: str


_ROWS = (
    Row("CUDA IPC", {"transport": "shm"}, "cuda_ipc"),
    Row("Staged, shared memory", {"transport": "shm", "isolate": True}, "ring"),
    Row("Staged, TCP", {"transport": "tcp"}, "stream"),
)


def measure(row: Row, memory: int, devices: list[int], rounds: int) -> list[float]:
    """For each load, the median seconds of a pass of `get`. Every byte of every pass is checked."""
    with Crew() as crew:
        source = crew.start(Source, row.options, memory, devices[0])
        reader = crew.start(Destination, row.options, memory, devices[1])
        address = source.address()

        def one_pass(load: Load) -> float:
            source.offer(load)
            seconds: float = reader.fetch(address, load, row.route)
            source.settle()
            reader.check(load)
            return seconds

        # The first pass connects, maps the source and loads the kernel.
        return [median([one_pass(load) for _ in range(rounds + 1)][1:]) for load in loads(memory)]


def measure_limit(memory: int, device: int, rounds: int) -> list[float]:
    with Crew() as crew:
        copier = crew.start(PlainCopy, memory, device)
        return [median([copier.time(load) for _ in range(rounds + 1)][1:]) for load in loads(memory)]


def _report(memory: int, devices: list[int], rounds: int) -> None:
    gpus = ", ".join(f"cuda:{device} ({device_name(device)})" for device in dict.fromkeys(devices))
    facts = {"GPU": gpus, **machine.describe()}
    print("; ".join(f"{name}: {value}" for name, value in facts.items()))
    columns = loads(memory)
    print(f"\n| GPU to GPU | {' | '.join(load.label for load in columns)} |\n|---|{'--:|' * len(columns)}")

    def show(label: str, seconds: list[float]) -> None:
        print(f"| {label} | {' | '.join(map(Load.figure, columns, seconds))} |", flush=True)

    show("The limit: one contiguous copy in one process", measure_limit(memory, devices[1], rounds))
    for row in _ROWS:
        show(row.label, measure(row, memory, devices, rounds))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cases.gpu", description=__doc__)
    parser.add_argument("--memory", type=int, default=640, help="MiB on each side (default: 640)")
    parser.add_argument("--rounds", type=int, default=5, help="timed passes of each load (default: 5)")
    parser.add_argument(
        "--devices", type=int, nargs=2, default=[0, 0], metavar=("FROM", "TO"), help="GPUs (default: 0 0)"
    )
    options = parser.parse_args()
    if min(options.memory, options.rounds) < 1 or min(options.devices) < 0:
        parser.error("--memory and --rounds must be at least 1, and --devices at least 0")
    try:
        _report(options.memory * MIB, options.devices, options.rounds)
    except (BenchmarkError, DriverError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    # Imported by its name, under which the workers look for its classes.
    sys.exit(importlib.import_module(__spec__.name).main())
