"""The instructions that one small get takes at the reader and at the source, as callgrind counts them."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from benchmarks.harness import machine, routes
from benchmarks.harness.case import Case, Plan, Record, verdict
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.routes import Pairing
from benchmarks.harness.walker import Walker
from benchmarks.harness.worker import Crew
from benchmarks.harness.workloads import MIB, SMALL, Move

MAX_AT_READER = 8000

_CALLS = 200
_BATCHES = 5
_SWITCHES = """
#include <valgrind/callgrind.h>
extern "C" void begin() { CALLGRIND_START_INSTRUMENTATION; CALLGRIND_ZERO_STATS; }
extern "C" void end() { CALLGRIND_DUMP_STATS; }
"""
# Callgrind counts each byte of a `rep movsb` as an instruction.
_NO_REP = ":".join(f"glibc.cpu.x86_rep_{each}_threshold={1 << 30}" for each in ("movsb", "stosb"))
_MOVES = [Move(at, at, SMALL.size) for at in range(0, _CALLS * SMALL.size, SMALL.size)]


class Side(Walker):
    def share_core(self, core: int) -> None:
        for thread in os.listdir("/proc/self/task"):
            os.sched_setaffinity(int(thread), [core])

    def load_switches(self) -> None:
        switches = machine.load_library(_SWITCHES)
        switches.begin.restype = switches.end.restype = None
        self.begin, self.end = switches.begin, switches.end

    def prepare(self) -> None:
        self.clear()
        self._outs = {f"{at}+{size}": self.memory[at : at + size] for at, _, size in _MOVES}

    def get_all(self, peer: str) -> None:
        for key, out in self._outs.items():
            self.node.get(peer, key, out=out)


def _count(profile: Path) -> Record:
    """What a dump of callgrind holds, for each get. Python's share includes its calls to the C library."""
    total = python = yields = 0
    in_python, callee, lines = False, {}, iter(profile.read_text().splitlines())
    for line in lines:
        name, _, value = line.partition("=")
        if name == "ob":
            in_python = "python" in Path(value).name and Path(value).parent.name != "towline"
        elif name in ("cob", "cfn"):
            callee[name] = Path(value).name
        elif name == "calls":
            # The next line has all that these calls took, which the callees also list themselves.
            cost = sum(map(int, next(lines).split()[1:]))
            python += cost * (in_python and callee.get("cob", "").startswith("libc."))
            yields += int(value.split()[0]) * (callee["cfn"] == "sched_yield")
            callee.clear()
        elif line[:1].isdigit():
            cost = sum(map(int, line.split()[1:]))
            total += cost
            python += cost * in_python
    counts = {"instructions": total - python, "python_instructions": python, "yields": yields}
    return {name: count / _CALLS for name, count in counts.items()}


def _measure(crew: Crew, plan: Plan, pairing: Pairing, role: str) -> Record:
    """One side runs under callgrind, and the other at full speed on the same core.

    So the other has answered by the time that this one has looked once or twice, and a wait has no long spin.
    """
    if not shutil.which("valgrind"):
        raise BenchmarkError("not installed: valgrind")
    dumps = Path(crew.enter_context(tempfile.TemporaryDirectory()))
    callgrind = [
        "valgrind",
        "--tool=callgrind",
        "--quiet",
        "--instr-atstart=no",
        f"--callgrind-out-file={dumps}/dump",
    ]
    callgrind += ["--compress-strings=no", "--compress-pos=no"]
    arguments = {**pairing.options, "pool": MIB, "peer_timeout": 600}, _CALLS * SMALL.size
    counted = crew.start(
        Side,
        *arguments,
        role == "source",
        under=callgrind,
        variables={"GLIBC_TUNABLES": _NO_REP},
        patience=600,
    )
    other = crew.start(Side, *arguments, role != "source")
    source, reader = (counted, other) if role == "source" else (other, counted)
    counted.load_switches()
    for side in counted, other:
        side.share_core(max(os.sched_getaffinity(0)))
    address = source.address()
    for _ in range(_BATCHES):
        source.offer(_MOVES)
        reader.prepare()
        counted.begin()
        reader.get_all(address)
        counted.end()
        source.settle()
        reader.check(_MOVES, pairing.route)

    counts = {dump: _count(dump) for dump in dumps.glob("dump.*")}
    cheapest = min(counts, key=lambda dump: counts[dump]["instructions"])
    plan.profiles.mkdir(parents=True, exist_ok=True)
    kept = Path(shutil.copy(cheapest, plan.profiles / f"{pairing.key}-{role}.callgrind"))
    with kept.with_suffix(".txt").open("w") as text:
        subprocess.run(["callgrind_annotate", "--threshold=99.9", "--auto=no", kept], stdout=text, check=True)
    return {"role": role, **counts[cheapest], "profile": str(kept.with_suffix(".txt"))}


def _rows(record: Record) -> list[list[str]]:
    counts = (f"{record[name]:,.0f}" for name in ("instructions", "python_instructions"))
    outcome = verdict(record["instructions"] <= MAX_AT_READER) if record["role"] == "reader" else ""
    return [[record["role"], *counts, f"{record['yields']:.1f}", record["profile"], outcome]]


CASE = Case(
    "Instructions",
    _measure,
    f"The instructions of one get of {SMALL.label}. "
    f"The target is at most {MAX_AT_READER:,} at the reader, beside Python's:",
    ["Path", "At the", "Instructions", "Python's", "Yields", f"Profile of {_CALLS} gets", "Target"],
    _rows,
    [routes.HOST],
    ["reader", "source"],
)
