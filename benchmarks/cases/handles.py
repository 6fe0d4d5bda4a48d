"""How long a NIXL transfer of very many prepared pieces holds the thread that makes and posts it."""

import time
from typing import Any, NamedTuple

import numpy as np

from benchmarks.engines.nixl import import_api
from benchmarks.harness import memory
from benchmarks.harness.case import Case, Plan, Record, medians, verdict
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.worker import Crew

MAX_MILLISECONDS = 1

_LAYERS, _CHOSEN, _PAGE = 80, 1250, 256
_BLOCKS = 2 * _CHOSEN
_REPEATS = 3


class _Engine(NamedTuple):
    key: str
    label: str


class Side:
    def __init__(self, name: str, is_ours: bool) -> None:
        self._agent = import_api(is_ours).nixl_agent(name)
        self._cache = memory.ordinary(_LAYERS * _BLOCKS * _PAGE)
        memory.fill(self._cache)
        self._agent.register_memory([(self._cache.ctypes.data, self._cache.nbytes, 0, "")], "DRAM")
        self._random = np.random.default_rng(1)

    def introduction(self) -> tuple[bytes, int]:
        return self._agent.get_agent_metadata(), self._cache.ctypes.data

    def connect(self, introduction: tuple[bytes, int], kind: str) -> None:
        metadata, there = introduction
        peer = self._agent.add_remote_agent(metadata)
        self._lists = [self._prepare("", self._cache.ctypes.data, kind), self._prepare(peer, there, kind)]
        self._expected = self._cache.reshape(-1, _PAGE).copy()

    def read(self) -> tuple[float, float]:
        """The milliseconds that making the transfer takes, and those that posting it does."""
        layers, agent = np.arange(_LAYERS) * _BLOCKS, self._agent
        own, theirs = (
            np.add.outer(layers, self._random.permutation(_BLOCKS)[:_CHOSEN]).ravel().astype(np.int32)
            for _ in range(2)
        )
        started = time.perf_counter()
        handle = agent.make_prepped_xfer("READ", self._lists[0], own, self._lists[1], theirs, b"read")
        made = time.perf_counter()
        agent.transfer(handle)
        posted = time.perf_counter()
        while agent.check_xfer_state(handle) != "DONE":
            pass
        agent.release_xfer_handle(handle)
        if not np.array_equal(self._cache.reshape(-1, _PAGE)[own], self._expected[theirs]):
            raise BenchmarkError("a page has the wrong bytes")
        return (made - started) * 1e3, (posted - made) * 1e3

    def _prepare(self, name: str | bytes, base: int, kind: str) -> Any:
        if kind == "strided":
            rows = [(base + layer * _BLOCKS * _PAGE, _PAGE, 0, _PAGE, _BLOCKS) for layer in range(_LAYERS)]
            return self._agent.prep_xfer_dlist(name, np.array(rows, np.uint64), "DRAM")
        pages = [(base + page * _PAGE, _PAGE, 0) for page in range(_LAYERS * _BLOCKS)]
        return self._agent.prep_xfer_dlist(name, np.array(pages, np.uint64), "DRAM")


def _measure(crew: Crew, plan: Plan, engine: _Engine, kind: str) -> Record:
    is_ours = engine.key == "drop-in"
    reader, source = (crew.start(Side, name, is_ours) for name in ("reader", "source"))
    reader.connect(source.introduction(), kind)
    _, *rounds = (reader.read() for _ in range(1 + _REPEATS * plan.rounds))
    return {"kind": kind, "is_ours": is_ours, **medians(["making", "posting"], rounds)}


def _rows(record: Record) -> list[list[str]]:
    outcome = verdict(record["posting"] < MAX_MILLISECONDS) if record["is_ours"] else "-"
    return [[record["kind"], f"{record['making']:.2f}", f"{record['posting']:.2f}", outcome]]


CASE = Case(
    "NIXL's handles",
    _measure,
    f"{_LAYERS * _CHOSEN:,} prepared pieces. The target for posting is under {MAX_MILLISECONDS} ms:",
    ["Engine", "Lists", "make_prepped_xfer, ms", "transfer, ms", "Target"],
    _rows,
    pairings=[_Engine("drop-in", "Drop-in for NIXL"), _Engine("nixl", "NIXL")],
    kinds=["strided", "plain"],
)
