"""How much of a rate-limited link between two network namespaces bulk gets fill, beside a plain socket."""

import socket
import time
from collections.abc import Sequence
from typing import NamedTuple

from benchmarks.harness.case import Case, Plan, Record, rates, verdict
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.namespace import configure, enter_own
from benchmarks.harness.walker import Walker
from benchmarks.harness.worker import Crew
from benchmarks.harness.workloads import EMBEDDING, TENSOR, Move

MIN_SHARE = 0.95
MTU = 1500
# The limiter makes up for a pause only as far as its burst, so that is small.
BURST_BYTES = 256 << 10

_HOSTS = ("10.0.0.1", "10.0.0.2")
# The limiter counts whole Ethernet frames. Of a full one, IPv4 and TCP with timestamps take 52 bytes.
_FRAME_OVER_PAYLOAD = (MTU + 14) / (MTU - 52)
_PASS_SECONDS = 0.5


class Rate(NamedTuple):
    key: str
    label: str
    gigabits: int


class End(Walker):
    """One end of the link. Its network namespace has no name, and ends with its process."""

    def __init__(self) -> None:
        """The node has to wait for its address, and starts in `open`."""
        enter_own()

    def lay_link(self, other_process: int) -> None:
        configure(f"ip link add name wire type veth peer name wire netns {other_process}")

    def open(self, host: str, gigabits: int, size: int, is_source: bool) -> tuple[str, int]:
        """The node's address, and the port for the plain socket."""
        configure(f"ip address add {host}/24 dev wire")
        configure(f"ip link set dev wire mtu {MTU} up")
        configure(f"tc qdisc add dev wire root tbf rate {gigabits}gbit burst {BURST_BYTES} latency 20ms")
        # Without a token there is no TLS. Only the other end can reach this namespace.
        options = {"listen": (host, 0), "allow_anonymous": True, "transport": "tcp", "pool": 0}
        super().__init__(options, size, is_source)
        self._listener = socket.create_server((host, 0))
        return self.node.address, self._listener.getsockname()[1]

    def connect_plainly(self, host: str, port: int) -> None:
        self._adopt(socket.create_connection((host, port)))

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
    reader.ready()
    source.lay_link(reader.pid)
    for end, host in zip((source, reader), _HOSTS, strict=True):
        end.tell("open", host, gigabits, plan.memory, end is source)
    (address, port), _ = source.answer(), reader.answer()
    reader.connect_plainly(_HOSTS[0], port)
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
