"""What is moved."""

from dataclasses import dataclass
from typing import NamedTuple

MIB = 1 << 20
_PAGE = 4096
_MAX_CALLS = 4096
_MEMORY_PER_CALL = 1024 * MIB // _MAX_CALLS


class Move(NamedTuple):
    """One call's bytes, as offsets into the memory of each side."""

    source: int
    destination: int
    size: int


class Draw(NamedTuple):
    """One call's pages: `listed` of the `slots` on each side, which `memory.draw` picks by `seed`."""

    page_bytes: int
    listed: int
    slots: int
    seed: int


# One pass.
Work = list[Move] | Draw


class Targets(NamedTuple):
    """The least multiples of the best peer's speed. With 0, the ratio is only reported."""

    host: float = 0
    tcp: float = 0
    # Against peers that do not encrypt.
    tls: float = 0
    # For the drop-in for NIXL, on one host and over TCP.
    nixl: float = 0


@dataclass(frozen=True)
class Workload:
    key: str
    label: str
    # Of a tensor, or of each page.
    size: int
    targets: Targets
    pages: int = 0
    # The seconds between two calls.
    pause: float = 0
    # Whether the engines that it is for write, or read.
    writes: tuple[bool, ...] = (False, True)

    @property
    def is_small(self) -> bool:
        """Small calls are judged by their time, and large ones by their rate."""
        return self.size == _PAGE and not self.pages

    def format(self, gb_per_second: float) -> str:
        if not self.is_small:
            return f"{gb_per_second:.{1 if gb_per_second >= 1 else 2}f} GB/s"
        microseconds = self.size / 1e3 / gb_per_second
        return f"{microseconds:.{0 if microseconds >= 10 else 1}f} µs"

    def moves(self, memory: int, number: int = 0) -> list[Move]:
        """A walk through `memory` bytes that touches no byte twice. Each `number` shifts it, if it can."""
        pages = -(-self.size // _PAGE)
        count = min(memory // _PAGE // pages, _MAX_CALLS)
        stride = memory // _PAGE // count
        starts = [(index * stride + number % (stride - pages + 1)) * _PAGE for index in range(count)]
        return [Move(start, starts[(index + 1) % count], self.size) for index, start in enumerate(starts)]

    def work(self, memory: int, number: int) -> Work:
        """The pass of that `number`. Pauses or a small memory mean fewer calls. Pages fill at most half."""
        if not self.pages:
            return self.moves(memory, number)[: memory // _MEMORY_PER_CALL : 8 if self.pause else 1]
        slots = memory // self.size
        return Draw(self.size, min(self.pages, slots // 2), slots, number)


def count_calls(work: Work) -> int:
    return 1 if isinstance(work, Draw) else len(work)


SMALL = Workload("4KiB", "4 KiB", 4096, Targets(1, 1, nixl=1))
# Servers seldom call back to back. A write must then wake its target, so it has no target of speed.
SPACED = (
    Workload(
        "4KiB-spaced-reads", "4 KiB reads, 1 ms apart", 4096, Targets(1, 1), pause=1e-3, writes=(False,)
    ),
    Workload("4KiB-spaced-writes", "4 KiB writes, 1 ms apart", 4096, Targets(), pause=1e-3, writes=(True,)),
)
# The embedding of a 1080p image in Qwen2.5-VL-7B: 2,691 tokens of 3,584 two-byte values.
EMBEDDING = Workload("18.4MiB", "18.4 MiB", 2691 * 3584 * 2, Targets(2, 2.5, 1.2, 2))
TENSOR = Workload("256MiB", "256 MiB", 256 * MIB, Targets(2, 2.5, 1.2, 2))
TENSORS = (SMALL, EMBEDDING, TENSOR)
PAGE_LISTS = (
    Workload("32KiB-pages", "16,384 x 32 KiB", 32 << 10, Targets(3, 4, 2, 3), pages=16_384),
    Workload("4KiB-pages", "40,960 x 4 KiB", 4 << 10, Targets(7, 8, 4, 6), pages=40_960),
)
BACK_TO_BACK = (*TENSORS, *PAGE_LISTS)
WORKLOADS = (SMALL, *SPACED, EMBEDDING, TENSOR, *PAGE_LISTS)
