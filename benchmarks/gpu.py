"""Moves tensors between the GPU memory of two processes, beside a plain copy on the GPU as the limit."""

import argparse
import sys
from statistics import median
from typing import Any, NamedTuple

from benchmarks import machine
from benchmarks.errors import BenchmarkError
from benchmarks.gpu_driver import device_name
from benchmarks.gpu_loads import Load, loads
from benchmarks.worker import Worker
from benchmarks.workloads import MIB


class Row(NamedTuple):
    label: str
    options: dict[str, Any]
    route: str


_ROWS = (
    Row("CUDA IPC", {"transport": "shm"}, "cuda_ipc"),
    Row("Staged, shared memory", {"transport": "shm", "isolate": True}, "ring"),
    Row("Staged, TCP", {"transport": "tcp"}, "stream"),
)


def measure(row: Row, memory: int, devices: list[int], rounds: int) -> list[float]:
    """For each load, the median seconds of a pass of `get`. Every byte of every pass is checked."""
    with (
        Worker("benchmarks.gpu_nodes:Source", row.options, memory, devices[0], variables={}) as source,
        Worker("benchmarks.gpu_nodes:Destination", row.options, memory, devices[1], variables={}) as reader,
    ):
        address = source.call("address")

        def one_pass(load: Load) -> float:
            source.call("offer", load)
            seconds: float = reader.call("fetch", address, load, row.route)
            source.call("settle")
            reader.call("check", load)
            return seconds

        # The first pass connects, maps the source and loads the kernel.
        return [median([one_pass(load) for _ in range(rounds + 1)][1:]) for load in loads(memory)]


def measure_limit(memory: int, device: int, rounds: int) -> list[float]:
    with Worker("benchmarks.gpu_nodes:PlainCopy", memory, device, variables={}) as copier:
        return [median([copier.call("time", load) for _ in range(rounds + 1)][1:]) for load in loads(memory)]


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
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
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
    except BenchmarkError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
