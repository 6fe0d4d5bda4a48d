"""What is moved."""

from dataclasses import dataclass
from typing import NamedTuple

MIB = 1 << 20
_PAGE = 4096
_MAX_CALLS = 4096


class Move(NamedTuple):
    """One call's bytes, as offsets into the memory of each side."""

    source: int
    destination: int
    size: int


@dataclass(frozen=True)
class Workload:
    key: str
    label: str
    size: int
    # Small calls are judged by their time, and large ones by their rate.
    is_small: bool = False

    def moves(self, memory: int) -> list[Move]:
        """One pass: a walk through `memory` bytes that touches no byte twice."""
        pages = -(-self.size // _PAGE)
        count = min(memory // _PAGE // pages, _MAX_CALLS)
        stride = memory // _PAGE // count * _PAGE
        return [Move(index * stride, (index + 1) % count * stride, self.size) for index in range(count)]


WORKLOADS = (
    Workload("4KiB", "4 KiB", 4096, is_small=True),
    # The embedding of a 1080p image in Qwen2.5-VL-7B: 2,691 tokens of 3,584 two-byte values.
    Workload("18.4MiB", "18.4 MiB", 2691 * 3584 * 2),
    Workload("256MiB", "256 MiB", 256 * MIB),
)
