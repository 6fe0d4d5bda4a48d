"""Turns Mooncake's arrays, pages and ranges into pieces: addresses here, addresses there, and lengths."""

import array
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import towline

Numbers = NDArray[np.uint64]
Pieces = tuple[Numbers, Numbers, Numbers]
Rows = Sequence[Sequence[int]]


def of_arrays(buffers: Any, peer_buffer_addresses: Any, lengths: Any) -> Pieces:
    here, there, sizes = _columns(
        buffers=buffers, peer_buffer_addresses=peer_buffer_addresses, lengths=lengths
    )
    return here, there, sizes


def of_pages(src_pages: Any, dst_pages: Any, fields: Any) -> Pieces:
    """Every pair of pages in every field. As with Mooncake, "src" is this side, for reads too."""
    own, theirs = _columns(src_pages=src_pages, dst_pages=dst_pages)
    table = _unsigned("fields", fields)
    if table.ndim != 2 or table.shape[1] != 5:
        raise TypeError(
            f"fields has the shape {table.shape}, and needs rows of five: "
            "the local base and stride, the peer's base and stride, and the length"
        )
    base, stride, peer_base, peer_stride, length = table.T
    if not length.all():
        raise towline.InvalidArgument(f"row {length.argmin()} of fields has the length 0")
    return (
        _grid("src_pages", own, base, stride),
        _grid("dst_pages", theirs, peer_base, peer_stride),
        np.repeat(length, len(own)),
    )


def of_ranges(
    local_bases: Sequence[int],
    local_capacities: Sequence[int],
    remote_bases: Sequence[int],
    remote_capacities: Sequence[int],
    local_offsets: Rows,
    remote_offsets: Rows,
    lengths: Rows,
) -> Pieces:
    """A range is an allocation on each side, with fragments that must lie within both."""
    rows = local_offsets, remote_offsets, lengths
    counts = [len(one) for one in (local_bases, local_capacities, remote_bases, remote_capacities, *rows)]
    if len(set(counts)) > 1:
        raise towline.InvalidArgument(f"the seven lists need one entry for each range, and have {counts}")
    fragments = np.array([list(map(len, one)) for one in rows], np.intp)
    if (uneven := np.flatnonzero((fragments != fragments[0]).any(axis=0))).size:
        raise towline.InvalidArgument(
            f"range {uneven[0]} has unequal numbers of local offsets, remote offsets and lengths: "
            f"{fragments[:, uneven[0]].tolist()}"
        )
    ranges = np.repeat(np.arange(len(lengths)), fragments[0])
    own, theirs, sizes = (_integers(itertools.chain.from_iterable(one)) for one in rows)

    def place(side: str, bases: Sequence[int], capacities: Sequence[int], offsets: Numbers) -> Numbers:
        base, capacity = _integers(bases)[ranges], _integers(capacities)[ranges]
        outside = (offsets > capacity) | (sizes > capacity - offsets) | (offsets > ~base)
        if outside.any():
            at = outside.argmax()
            raise towline.InvalidArgument(
                f"{sizes[at]} bytes at the offset {offsets[at]} reach outside the {side} allocation of "
                f"range {ranges[at]}, which has {capacity[at]} bytes at {int(base[at]):#x}"
            )
        return base + offsets

    return (
        place("local", local_bases, local_capacities, own),
        place("remote", remote_bases, remote_capacities, theirs),
        sizes,
    )


def _grid(name: str, pages: Numbers, bases: Numbers, strides: Numbers) -> Numbers:
    last = pages.max(initial=0)
    if last and (strides > ~bases // last).any():
        raise towline.InvalidArgument(f"page {last} of {name} lies outside any memory")
    return (bases[:, None] + strides[:, None] * pages).ravel()


def _columns(**given: Any) -> list[Numbers]:
    columns = {name: _unsigned(name, one) for name, one in given.items()}
    for name, column in columns.items():
        if column.ndim != 1:
            raise TypeError(f"{name} has {column.ndim} dimensions, and needs one")
    sizes = {name: len(column) for name, column in columns.items()}
    if len(set(sizes.values())) > 1:
        raise towline.InvalidArgument(f"the arrays have unequal lengths: {sizes}")
    return [np.ascontiguousarray(column) for column in columns.values()]


def _unsigned(name: str, given: Any) -> Numbers:
    """A view, as the core takes uint64 without looking at each element."""
    try:
        numbers = np.asarray(memoryview(given))
    except TypeError:
        raise TypeError(f"{name} is a {type(given).__name__}, not an array of int64 or uint64") from None
    if numbers.dtype not in (np.int64, np.uint64):
        raise TypeError(f"{name} is an array of {numbers.dtype}, not of int64 or uint64")
    if numbers.dtype == np.int64 and numbers.min(initial=0) < 0:
        raise towline.InvalidArgument(f"{name} holds the negative number {numbers.min()}")
    return numbers.view(np.uint64)


def _integers(given: Iterable[int]) -> Numbers:
    try:
        # NumPy's own conversion would round a float.
        return np.frombuffer(array.array("Q", iter(given)), np.uint64)
    except (OverflowError, TypeError):
        raise TypeError(
            "addresses, capacities, offsets and lengths are integers from 0 to 2**64 - 1"
        ) from None
