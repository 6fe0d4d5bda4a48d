"""What a file's header says of its tensors, whatever the format."""

import math

import msgspec

from towline import _core, _limits

_MAX_BYTES = 2**56


class BadFile(Exception):
    """Says what is wrong with a file, but not which file."""


class Stored(msgspec.Struct, frozen=True):
    """A tensor whose elements lie in row-major order from `offset` in its file."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int = 0
    swap: int = 0  # The width of the words whose bytes are in the opposite order to this machine's, or 0.

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * _core.item_size(self.dtype)


class Contents(msgspec.Struct, frozen=True):
    tensors: list[Stored]
    notes: list[str]  # Where the tensors differ from what a reader of the file would expect.


def checked_shape(extents: object, owner: str) -> tuple[int, ...]:
    if not isinstance(extents, list | tuple) or any(type(n) is not int or n < 0 for n in extents):
        raise BadFile(f"the shape of {owner} is not a list of whole numbers from 0 up")
    if len(extents) > _limits.DIMENSIONS:
        raise BadFile(f"{owner} has {len(extents)} dimensions; the limit is {_limits.DIMENSIONS}")
    if math.prod(max(extent, 1) for extent in extents) > _MAX_BYTES:
        raise BadFile(f"the shape of {owner} is too large for any memory")
    return tuple(extents)


def require_size(size: int, needed: int, part: str) -> None:
    if size < needed:
        raise BadFile(f"it is truncated: it has {size:,} bytes, and {part} would end at byte {needed:,}")
