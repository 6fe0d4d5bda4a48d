"""How much of a rate-limited link between two network namespaces bulk gets fill, beside a plain socket."""

import socket
import time
from collections.abc import Sequence
from typing import NamedTuple

from benchmarks.harness.case import Case, Plan, Record, rates, verdict
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.host import Host, address_of, join
from benchmarks.harness.worker import Crew
from benchmarks.harness.workloads import EMBEDDING, TENSOR, Move

MIN_SHARE = 0.95
# That of a new veth pair.
MTU = 1500
# The limiter makes up for a pause only as far as its burst, so that is small.
BURST_BYTES = 256 << 10

# The limiter counts whole Ethernet frames. Of a full one, IPv4 and TCP with timestamps take 52 bytes.
_FRAME_OVER_PAYLOAD = (MTU + 14) / (MTU - 52)
_PASS_SECONDS = 0.5


class Rate(NamedTuple):
    key: str
    label: str
    gigabits: int


class End(Host):
    def listen_plainly(self) -> tuple[str, int]:
        self._listener = socket.create_server((address_of(1), 0))
        return address_of(1), self._listener.getsockname()[1]

    def connect_plainly(self, address: tuple[str, int]) -> None:
        self._adopt(socket.create_connection(address))

    def accept_plainly(self) -> None:
        self._adopt(self._listener.accept()[0])

    def _adopt(self, plain: socket.socket) -> None:
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._plain = plain

    def send_plainly(self, moves: Sequence[Move]) -> None:
        for source, _, size in moves:
            self._plain.recv(1)
            self._plain.sendall(self.memory[source : source + size].data)

    def fetch_plainly(self, moves: Sequence[Move]) -> float:
        """Asks for one tensor at a time, as gets do."""
        started = time.perf_counter()
        for _, at, size in moves:
            self._plain.sendall(b"?")
            self._plain.recv_into(self.memory[at : at + size].data, size, socket.MSG_WAITALL)
        return time.perf_counter() - started


def _measure(crew: Crew, plan: Plan, rate: Rate) -> Record:
    workloads = [each for each in (EMBEDDING, TENSOR) if each in plan.workloads and each.size <= plan.memory]
    if not workloads:
        raise BenchmarkError(f"it takes {EMBEDDING.key} or {TENSOR.key}, and the memory for it")
    source, reader, gigabits = crew.start(End), crew.start(End), rate.gigabits
    # Without a token there is no TLS. Only the other end can reach these namespaces.
    options = {"allow_anonymous": True, "transport": "tcp", "pool": 0}
    limit = f"root tbf rate {gigabits}gbit burst {BURST_BYTES} latency 20ms"
    address = join(source, reader, options, plan.memory, limit)
    reader.connect_plainly(source.listen_plainly())
    source.accept_plainly()

    def run_pass(is_plain: bool, moves: Sequence[Move]) -> tuple[int, float]:
        reader.clear()
        if is_plain:
            source.tell("send_plainly", moves)
            seconds = reader.fetch_plainly(moves)
            source.answer()
        else:
            source.offer(moves)
            seconds = reader.fetch(address, moves)
            source.settle()
        # The burst that an idle link starts with is not to the sender's credit.
        return reader.check(moves, "stream"), seconds + BURST_BYTES * 8 / (gigabits * 1e9)

    # Connects, and opens the windows.
    for is_plain in False, True:
        run_pass(is_plain, EMBEDDING.moves(plan.memory)[:1])
    record: Record = {"workloads": {}, "is_judged": plan.is_full}
    for workload in workloads:
        count = max(int(gigabits * 1e9 / 8 * _PASS_SECONDS / workload.size), 1)
        moves = tuple(workload.moves(plan.memory)[:count])
        found = rates([(False, moves), (True, moves)], lambda case: run_pass(*case), plan.rounds, 1)
        ours, plain = (each * 8 / gigabits for each in found)
        record["workloads"][workload.key] = {
            "label": workload.label,
            "payload_share": ours,
            "share": ours * _FRAME_OVER_PAYLOAD,
            "plain_share": plain * _FRAME_OVER_PAYLOAD,
        }
    return record


def _rows(record: Record) -> list[list[str]]:
    return [
        [
            each["label"],
            *(f"{each[name]:.1%}" for name in ("share", "plain_share", "payload_share")),
            verdict(each["share"] >= MIN_SHARE, record["is_judged"]),
        ]
        for each in record["workloads"].values()
    ]


CASE = Case(
    "Link",
    _measure,
    "The share of a link that gets fill, with the headers of Ethernet, IP and TCP. The target is "
    f"{MIN_SHARE:.0%}. The tensors alone can fill {1 / _FRAME_OVER_PAYLOAD:.1%}:",
    ["Link", "Tensor", "Towline", "Plain socket", "Towline's tensors alone", "Target"],
    _rows,
    [Rate(f"{each}Gbit", f"{each} Gbit/s", each) for each in (1, 10)],
)
