"""Compares `put` and `get` through TowlineConnector and through vllm-omni's connector for Mooncake."""

import argparse
import importlib.metadata
import statistics
import sys
from typing import Any, NamedTuple

from benchmarks.engines.lineup import CONTENDERS
from benchmarks.harness import machine, namespace, pages
from benchmarks.harness.case import MISSED, Table, verdict
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.worker import Crew, Worker
from benchmarks.harness.workloads import EMBEDDING, MIB


class Row(NamedTuple):
    label: str
    connector: str
    settings: dict[str, Any]
    route: str = ""
    # The least multiple of Mooncake's speed.
    target: float = 0


_MOONCAKE = Row("Mooncake, tuned", "MooncakeTransferEngineConnector", {})
_ROWS = (
    _MOONCAKE,
    Row("Towline, one host", "TowlineConnector", {}, "mapped", 3),
    Row("Towline, TCP", "TowlineConnector", {"transport": "tcp"}, "stream", 1.5),
)
# Plain "cpu" would pin Mooncake's pool, which takes a GPU's driver.
_SETTINGS = {"host": namespace.HOST, "from_stage": 0, "protocol": "tcp", "memory_pool_device": "cpu:0"}
_MEMORY = 512 * MIB

# For each row and round, the mean seconds of a put and of a get.
Times = dict[str, list[tuple[float, float]]]


def _measure(rounds: int) -> Times:
    (variables, *_) = (each.setups[0].variables for each in CONTENDERS if each.key == "mooncake")
    specs = {
        row.label: (row.connector, {**_SETTINGS, **row.settings, "zmq_port": 20000 + 100 * index})
        for index, row in enumerate(_ROWS)
    }
    times: Times = {row.label: [] for row in _ROWS}
    with Crew() as crew:
        sender, receiver = (
            crew.start(
                "benchmarks.cases.omni_stage:Stage", stage, specs, _MEMORY, variables=variables, patience=600
            )
            for stage in (0, 1)
        )
        for number in range(rounds + 1):
            turn = number % len(_ROWS)
            for row in _ROWS[turn:] + _ROWS[:turn]:
                times[row.label].append(_pass(sender, receiver, row.label, number))
        for row in _ROWS:
            if row.route:
                receiver.confirm_route(row.label, row.route)
    # The first round connects, and takes the pools' pages.
    return {label: each[1:] for label, each in times.items()}


def _pass(sender: Worker, receiver: Worker, label: str, number: int) -> tuple[float, float]:
    puts, gets = [], []
    for move in EMBEDDING.moves(_MEMORY):
        key = f"{number}-{move.source}"
        seconds, record = sender.put(label, key, move)
        puts.append(seconds)
        gets.append(receiver.get(label, key, move, record))
    return statistics.mean(puts), statistics.mean(gets)


def _table(times: Times) -> Table:
    theirs, rows = statistics.median(map(sum, times[_MOONCAKE.label])), []
    for row in _ROWS:
        puts, gets = zip(*times[row.label], strict=True)
        both = [put + get for put, get in times[row.label]]
        speed = theirs / statistics.median(both)
        medians = (f"{1e3 * statistics.median(each):.2f}" for each in (puts, gets, both))
        spread = f"{1e3 * min(both):.2f} to {1e3 * max(both):.2f}"
        outcome = f"{row.target:g}, {verdict(speed >= row.target)}" if row.target else ""
        rows.append([row.label, *medians, spread, f"{speed:.2f}", outcome])
    header = ["Connector", "`put`, ms", "`get`, ms", "Both, ms", "Range of the rounds", "Speed", "Target"]
    return Table(f"The median of {len(times[_MOONCAKE.label])} rounds of {EMBEDDING.label}.", header, rows)


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/benchmark omni", description=__doc__)
    parser.add_argument("--rounds", type=int, default=9, help="timed passes of each connector (default: 9)")
    pages.add_option(parser)
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    try:
        namespace.isolate()
        facts = {**machine.describe(), "vllm-omni": importlib.metadata.version("vllm-omni")}
        print(machine.in_one_line(facts), end="\n\n", flush=True)
        pages.report("omni", table := _table(_measure(options.rounds)), options.docs)
        return int(any(MISSED in row[-1] for row in table.rows))
    except BenchmarkError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
