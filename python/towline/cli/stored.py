"""A tensor in a file, whatever the file's format."""

import math

import msgspec

from towline import _core


class Stored(msgspec.Struct, frozen=True):
    """A tensor whose elements lie in row-major order from `offset` in its file."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int = 0
    is_swapped: bool = False  # Whether its byte order is the opposite of this machine's.

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * _core.item_size(self.dtype)
