"""The memory that tensors walk through, and the pattern that shows whether they arrived."""

import mmap
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.workloads import Draw, Move, Work

Bytes = NDArray[np.uint8]

_WORD = 8
_CHUNK = 256 << 10
# Odd, so that no two words of the pattern are equal and none is zero.
_MULTIPLIER = 0x9E3779B97F4A7C15
_FIRST_CHUNK = np.arange(1, _CHUNK // _WORD + 1, dtype=np.uint64) * np.uint64(_MULTIPLIER)


class Pages(NamedTuple):
    """Pages of `size` bytes, by their numbers on each side."""

    size: int
    sources: NDArray[np.int64]
    destinations: NDArray[np.int64]


def draw(work: Draw) -> Pages:
    """The same in every process, and for every engine."""
    random = np.random.default_rng(work.seed)
    sources, destinations = (random.permutation(work.slots)[: work.listed] for _ in range(2))
    return Pages(work.page_bytes, sources, destinations)


def ordinary(size: int, *, on_huge_pages: bool = False) -> Bytes:
    """Anonymous memory, which is touched. NumPy's own allocator would always ask for huge pages."""
    mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    mapping.madvise(mmap.MADV_HUGEPAGE if on_huge_pages else mmap.MADV_NOHUGEPAGE)
    memory = np.frombuffer(mapping, dtype=np.uint8)
    memory.fill(0)
    return memory


def fill(memory: Bytes) -> None:
    for at, chunk in _pattern(0, memory.size):
        memory[at : at + chunk.size] = chunk


def check_work(memory: Bytes, work: Work) -> int:
    return check_pages(memory, *draw(work)) if isinstance(work, Draw) else check(memory, work)


def check(memory: Bytes, moves: Sequence[Move]) -> int:
    """Compares every byte of `moves` with what `fill` put at its source, and returns their number."""
    checked = 0
    for move in moves:
        for at, expected in _pattern(move.source, move.size):
            start = move.destination + at
            arrived = memory[start : start + expected.size]
            if (arrived.view(np.uint64) != expected.view(np.uint64)).any():
                first = start + (arrived != expected).argmax()
                raise BenchmarkError(f"wrong bytes arrived, the first at offset {first}")
            checked += expected.size
    return checked


def check_pages(memory: Bytes, size: int, sources: NDArray[np.int64], destinations: NDArray[np.int64]) -> int:
    """As `check`, for pages of `size` bytes given by their numbers. All other pages must still be zero."""
    pages = memory.view(np.uint64).reshape(-1, size // _WORD)
    # A few at a time, so that the check adds little to the peak of the process's memory.
    step = _CHUNK // size
    for at in range(0, sources.size, step):
        shifts = sources[at : at + step].astype(np.uint64) * np.uint64(size // _WORD * _MULTIPLIER % 2**64)
        expected = _FIRST_CHUNK[: size // _WORD] + shifts[:, None]
        wrong = (pages[destinations[at : at + step]] != expected).any(axis=1)
        if wrong.any():
            raise BenchmarkError(f"wrong bytes arrived in page {destinations[at + wrong.argmax()]}")
    if np.count_nonzero(pages) * _WORD != sources.size * size:
        raise BenchmarkError("bytes arrived outside the pages that were named")
    return sources.size * size


def _pattern(offset: int, size: int) -> Iterator[tuple[int, Bytes]]:
    for at in range(0, size, _CHUNK):
        shift = np.uint64((offset + at) // _WORD * _MULTIPLIER % 2**64)
        yield at, (_FIRST_CHUNK[: min(size - at, _CHUNK) // _WORD] + shift).view(np.uint8)
