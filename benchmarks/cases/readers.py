"""The threads of a node that serves a few readers in bulk, and very many."""

import os
import time

from benchmarks.cases import growth
from benchmarks.harness.case import Case, Plan, Record, verdict
from benchmarks.harness.routes import PAIRINGS, Pairing
from benchmarks.harness.worker import Crew
from benchmarks.harness.workloads import MIB

FEW = 8
MANY = 1024

_ITEM_BYTES = MIB


class Server(growth.Side):
    def most_threads_until_read(self) -> int:
        most = self.threads()
        while self.offers:
            if self.offers[-1].done():
                self.offers.pop().result()
            else:
                time.sleep(0.001)
                most = max(most, self.threads())
        return max(most, self.threads())


def _serve(plan: Plan, pairing: Pairing, count: int) -> Record:
    with Crew() as crew:
        server, crowd = (
            crew.start(each, pairing.options, count, _ITEM_BYTES, 0) for each in (Server, growth.Crowd)
        )
        address, threads = server.address(), 0
        crowd.open_nodes()
        server.mark_level()
        # The first pass connects. In the later ones all readers begin together.
        for _ in range(1 + plan.passes):
            server.put_all()
            server.tell("most_threads_until_read")
            crowd.read(address)
            threads = max(threads, server.answer())
        return {
            "readers": count,
            "threads": threads,
            "descriptors": len(os.listdir(f"/proc/{server.pid}/fd")),
            "extra_bytes": server.peak_growth(),
            "checked_bytes": crowd.close_nodes(pairing.route),
        }


def _measure(_: Crew, plan: Plan, pairing: Pairing) -> Record:
    few, many = (_serve(plan, pairing, count) for count in (FEW, plan.readers))
    return {"few": few, "many": many, "is_judged": plan.readers >= MANY}


def _rows(record: Record) -> list[list[str]]:
    few, many = record["few"], record["many"]
    counts = (f"{few[name]:,} / {many[name]:,}" for name in ("readers", "threads", "descriptors"))
    extra = f"{few['extra_bytes'] / MIB:.1f} / {many['extra_bytes'] / MIB:.1f}"
    return [[*counts, extra, verdict(many["threads"] <= few["threads"], record["is_judged"])]]


CASE = Case(
    "Many readers",
    _measure,
    f"A node whose peers all read {_ITEM_BYTES // MIB} MiB at once. "
    f"The target is no more threads for {MANY:,} than for {FEW}:",
    ["Path", "Readers", "Threads", "Descriptors", "Extra memory, MiB", "Target"],
    _rows,
    PAIRINGS,
)
