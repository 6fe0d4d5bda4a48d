"""Hosts as network namespaces on one switch, with a push to many of them beside a push to one."""

import time
from pathlib import Path
from statistics import median

from benchmarks.harness import memory
from benchmarks.harness.case import Case, Plan, Record, verdict
from benchmarks.harness.host import Host
from benchmarks.harness.namespace import configure, enter_own
from benchmarks.harness.routes import ENCRYPTIONS, Encryption
from benchmarks.harness.worker import Crew, Worker
from benchmarks.harness.workloads import MIB, Move

HOSTS = 8
RANKS = 4
SIZE = 128 * MIB
MAX_RATIO = 1.5
MAX_COPIES = 1.1
# All hosts share this machine's cores, which at this rate can still encrypt for each link at once.
MEGABITS = 500

_LIMIT = f"root tbf rate {MEGABITS}mbit burst 256k latency 20ms"


class Switch:
    def __init__(self) -> None:
        enter_own()
        configure("ip link add name lan up type bridge")

    def plug(self, process: int) -> None:
        configure(f"ip link add name port{process} master lan up type veth peer name wire netns {process}")
        configure(f"tc qdisc add dev port{process} {_LIMIT}")


class Station(Host):
    def push(self, addresses: list[str]) -> float:
        started = time.perf_counter()
        self.node.push(addresses, "weights", self.memory, copy=False, timeout=100).result()
        return time.perf_counter() - started

    def expect(self) -> None:
        self.clear()
        self.offers.append(self.node.take_async("weights", out=self.memory, timeout=100))

    def verify(self) -> int:
        self.settle()
        return memory.check(self.memory, [Move(0, 0, self.memory.size)])

    def carried(self) -> tuple[int, int]:
        """The bytes that its link has brought in, and sent."""
        counts = Path("/proc/self/net/dev").read_text().partition("wire:")[2].split()
        return int(counts[0]), int(counts[8])


def _lay_out(crew: Crew, count: int) -> list[tuple[Worker, int]]:
    switch, stations = crew.start(Switch), [crew.start(Station) for _ in range(count)]
    for number, station in enumerate(stations, 1):
        station.ready()
        switch.plug(station.pid)
        station.bring_up(number, _LIMIT)
    return [(station, number) for number, station in enumerate(stations, 1)]


def _measure(crew: Crew, plan: Plan, encryption: Encryption) -> Record:
    size, stations = min(SIZE, plan.memory), _lay_out(crew, 1 + HOSTS)
    stations += [(crew.start(Station, stations[1][0].pid), stations[1][1]) for _ in range(RANKS - 1)]
    addresses = {
        station: station.open(host, {**encryption.options, "pool": 0}, size, station is stations[0][0])
        for station, host in stations
    }
    sender, *ranks = addresses

    def run(chosen: list[Worker]) -> tuple[float, float, float]:
        """The seconds, and the copies that have left the sender and entered the first host."""
        for rank in chosen:
            rank.expect()
        (_, sent), (entered, _) = sender.carried(), ranks[0].carried()
        seconds = sender.push([addresses[rank] for rank in chosen])
        for rank in chosen:
            rank.verify()
        return seconds, (sender.carried()[1] - sent) / size, (ranks[0].carried()[0] - entered) / size

    groups = ranks[:1], ranks[:HOSTS], [ranks[0], *ranks[HOSTS:]]
    rounds = [[run(group) for group in groups] for _ in range(plan.rounds)]
    one, many, neighbours = (
        [median(figures) for figures in zip(*runs, strict=True)] for runs in zip(*rounds, strict=True)
    )
    return {
        "one_seconds": one[0],
        "many_seconds": many[0],
        "ratio": many[0] / one[0],
        "copies_sent": many[1] / one[1],
        "copies_entered": neighbours[2] / one[2],
        "is_judged": size == SIZE,
    }


def _rows(record: Record) -> list[list[str]]:
    names = "one_seconds", "many_seconds", "ratio", "copies_sent", "copies_entered"
    is_met = record["ratio"] < MAX_RATIO and record["copies_entered"] < MAX_COPIES
    return [[*(f"{record[name]:.2f}" for name in names), verdict(is_met, record["is_judged"])]]


CASE = Case(
    "Relay",
    _measure,
    f"A push of {SIZE // MIB} MiB over links of {MEGABITS} Mbit/s, in seconds. The targets are a ratio under "
    f"{MAX_RATIO}, and one copy into a host with {RANKS} ranks:",
    [
        "Traffic",
        "To 1 host",
        f"To {HOSTS} hosts",
        "Ratio",
        "Copies sent",
        f"Copies into {RANKS} ranks' host",
        "Target",
    ],
    _rows,
    ENCRYPTIONS,
)
