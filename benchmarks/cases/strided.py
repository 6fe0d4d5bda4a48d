"""Slices of 256 bytes, as ranks of unequal tensor parallelism exchange them, beside contiguous bytes."""

import time
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from benchmarks.harness import memory
from benchmarks.harness.case import Case, Plan, Record, rates, verdict
from benchmarks.harness.routes import Pairing
from benchmarks.harness.walker import Walker
from benchmarks.harness.worker import Crew

SLICE_BYTES = 256
ROW_BYTES = 1024
MIN_RATIO = 0.5

_BLOCKS = 16
_SLICE = np.s_[:, SLICE_BYTES : 2 * SLICE_BYTES]


class Strides(NamedTuple):
    label: str
    strided_source: bool
    strided_destination: bool


_CONTIGUOUS = Strides("Contiguous", False, False)
_KINDS = {"gather": Strides("Source, by select", True, False), "scatter": Strides("Destination", False, True)}


class Slicer(Walker):
    """Either process. Its memory is blocks of rows, and a call moves the slices of one block."""

    def offer_blocks(self, strides: Strides) -> None:
        for key, block in enumerate(self._blocks()):
            data = block if strides.strided_source else _packed(block)
            self.offers.append(self.node.put(str(key), data, copy=False))

    def fetch_blocks(self, peer: str, strides: Strides) -> float:
        select = _SLICE if strides.strided_source else None
        outs = [block[_SLICE] if strides.strided_destination else _packed(block) for block in self._blocks()]
        started = time.perf_counter()
        for key, out in enumerate(outs):
            self.node.get(peer, str(key), select=select, out=out)
        return time.perf_counter() - started

    def check_blocks(self, strides: Strides, route: str) -> int:
        self.confirm(route)
        sources, destinations = (
            self._numbers(strides.strided_source),
            self._numbers(strides.strided_destination),
        )
        return memory.check_pages(self.memory, SLICE_BYTES, sources, destinations)

    def _blocks(self) -> memory.Bytes:
        return self.memory.reshape(_BLOCKS, -1, ROW_BYTES)

    def _numbers(self, is_strided: bool) -> NDArray[np.int64]:
        """The slices that a pass moves, if all of the memory is cut into slices and numbered."""
        rows, step = self._blocks().shape[1], ROW_BYTES // SLICE_BYTES
        within = np.arange(rows) * step + 1 if is_strided else np.arange(rows)
        return np.concatenate([block * rows * step + within for block in range(_BLOCKS)])


def _packed(block: memory.Bytes) -> memory.Bytes:
    """The start of `block`, in the shape of its slices."""
    return block.reshape(-1, SLICE_BYTES)[: len(block)]


def _measure(crew: Crew, plan: Plan, pairing: Pairing) -> Record:
    source, reader = (crew.start(Slicer, pairing.options, plan.memory, each) for each in (True, False))
    address = source.address()

    def run_pass(strides: Strides) -> tuple[int, float]:
        reader.clear()
        source.offer_blocks(strides)
        seconds = reader.fetch_blocks(address, strides)
        source.settle()
        return reader.check_blocks(strides, pairing.route), seconds

    kinds = [_CONTIGUOUS, *_KINDS.values()]
    for strides in kinds:
        run_pass(strides)
    contiguous, *strided = rates(kinds, run_pass, plan.rounds, plan.passes)
    figures = {
        key: {"gb_per_second": rate, "ratio": rate / contiguous}
        for key, rate in zip(_KINDS, strided, strict=True)
    }
    return {"contiguous_gb_per_second": contiguous, **figures, "is_judged": plan.is_full}


def _rows(record: Record) -> list[list[str]]:
    return [
        [
            strides.label,
            f"{record[key]['gb_per_second']:.2f}",
            f"{record['contiguous_gb_per_second']:.2f}",
            f"{record[key]['ratio']:.2f}",
            verdict(record[key]["ratio"] >= MIN_RATIO, record["is_judged"]),
        ]
        for key, strides in _KINDS.items()
    ]


CASE = Case(
    "Strided slices",
    _measure,
    f"Slices of {SLICE_BYTES} bytes in rows of {ROW_BYTES:,}. The target is {MIN_RATIO} of the "
    "contiguous speed:",
    ["Path", "Strided side", "GB/s", "Contiguous, GB/s", "Ratio", "Target"],
    _rows,
)
