"""Parts of items: scattered pages, NumPy-style selections, and the paths of some tensors."""

import dataclasses
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from towline import _arguments, _core, _frameworks, _limits
from towline._errors import InvalidArgument

_SLICE, _AT, _LIST, _ELLIPSIS = range(4)
_OPEN = -(2**63)
_FAR = 2**62

Index = tuple[int, int, int, int, list[int]]


@dataclasses.dataclass(frozen=True, slots=True)
class TensorSpec:
    """The description of one tensor, which `Node.describe` returns in its place.

    Attributes:
        shape: The tensor's shape.
        dtype: The name of its dtype, such as `"bfloat16"`.
        nbytes: Its size in bytes.
    """

    shape: tuple[int, ...]
    dtype: str
    nbytes: int


class Pages:
    """Scattered pages of one or more tensors, which `towline.pages` returns.

    Attributes:
        tensors (object): The tensors that were given to `towline.pages`.
    """

    def __init__(self, tensors: object, indices: object, dim: int) -> None:
        self.tensors = tensors
        self._list = _core.PageList(
            _as_words(indices) or _integers(indices, "indices"), _arguments.integer(dim, "dim")
        )


def pages(tensors: object, indices: object, dim: int = 0) -> Pages:
    """Names some slices of tensors, such as one request's blocks of a KV cache, without copying them.

    Use the result as the data of a put or a push, or as `out`, also inside other containers. A reader without
    `out` gets what `tensor.index_select(dim, indices)` would give. See [Pages](../guides/pages.md).

    Args:
        tensors: A tensor, or a list or dict of tensors that all use the same indices.
        indices: The pages' numbers, as a list, a range, or a one-dimensional array or tensor. They must not
            be negative, and a destination must not name a page twice.
        dim: The dimension along which the pages are numbered.

    Returns:
        The pages, in the order of `indices`.

    Raises:
        InvalidArgument: `indices` is not a sequence of integers.
    """
    return Pages(tensors, indices, dim)


def choice(select: object, only: Any) -> tuple[list[Index], list[tuple[str, list[Index]]] | None]:
    """The index for all tensors, and the paths to read with their own. None stands for all paths."""
    if select is None and only is None:
        return [], None
    parts: list[tuple[str, list[Index]]] = []
    if only is not None:
        names = only if isinstance(only, Iterable) and not isinstance(only, str | bytes) else [only]
        parts += [(_path(name), []) for name in _arguments.listed(names, _limits.TENSORS, "paths in only")]
    if isinstance(select, Mapping):
        entries = _arguments.listed(select.items(), _limits.TENSORS, "paths in select")
        parts += [(_path(name), [] if index is None else selection(index)) for name, index in entries]
        select = None
    elif only is None:
        return selection(select), None
    if not parts:
        raise InvalidArgument(
            f"{'select' if only is None else 'only'} is empty", hint="leave it out to read the whole item"
        )
    return [] if select is None else selection(select), parts


def _path(name: object) -> str:
    if isinstance(name, int) or _frameworks.is_numpy_scalar(name):
        return f"[{name}]"
    return _arguments.text(name, "each path in only or select")


def selection(select: object) -> list[Index]:
    indices: list[Index] = []
    # The core refuses a second list and an index too many, so the rest need not be unfolded.
    for entry in select[: _limits.DIMENSIONS + 2] if isinstance(select, tuple) else (select,):
        indices.append(_index(entry))
        if indices[-1][0] == _LIST and any(earlier[0] == _LIST for earlier in indices[:-1]):
            break
    return indices


def _index(entry: Any) -> Index:
    if entry is Ellipsis:
        return _ELLIPSIS, 0, 0, 1, []
    if isinstance(entry, slice):
        return _SLICE, _bound(entry.start, _OPEN), _bound(entry.stop, _OPEN), _bound(entry.step, 1), []
    if entry is None or isinstance(entry, bool):
        raise InvalidArgument(f"select takes slices, integers, one list and ..., not {entry!r}")
    _frameworks.check("select", entry)
    if isinstance(entry, list | tuple | range) or len(getattr(entry, "shape", ())) > 0:
        return _LIST, 0, 0, 1, _integers(entry, "the list in select")
    return _AT, _arguments.integer(entry, "an index in select"), 0, 1, []


def _bound(value: Any, default: int) -> int:
    if value is None:
        return default
    return _arguments.integer(
        max(-_FAR, min(value, _FAR)) if isinstance(value, int) else value, "a bound of a slice"
    )


def _as_words(values: Any) -> memoryview | None:
    """A plain NumPy array of 64-bit integers, which need not become a list."""
    numpy = sys.modules.get("numpy")
    if numpy is None or type(values) is not numpy.ndarray or values.dtype != numpy.int64:
        return None
    if (
        values.ndim != 1
        or values.size > _limits.PAGES
        or not (values.flags.c_contiguous and values.flags.aligned)
    ):
        return None
    _frameworks.check("indices", values)
    return memoryview(values)


def _integers(values: Any, name: str) -> list[int]:
    """A list, a range, or a one-dimensional array or tensor."""
    _frameworks.check(name, values)
    try:
        # A broadcast view takes no memory until it is listed.
        shape = getattr(values, "shape", ())
        if len(shape) > 1:
            raise InvalidArgument(f"{name} must hold integers in one dimension, not in {len(shape)}")
        if any(extent > _limits.PAGES for extent in shape):
            raise _arguments.too_many(f"pages in {name}", _limits.PAGES)
        given = values.tolist() if hasattr(values, "tolist") else values
        entries = _arguments.listed(given, _limits.PAGES, f"pages in {name}")
    except TypeError:
        raise InvalidArgument(f"{name} must be a sequence of integers, not {type(values).__name__}") from None
    kinds = set(map(type, entries))
    if any(kind.__name__ in ("bool", "bool_") for kind in kinds):
        raise InvalidArgument(f"{name} must hold integers, not a mask of booleans")
    if kinds == {int} and min(entries) > -_FAR and max(entries) < _FAR:
        return entries
    return [_arguments.integer(entry, f"each of {name}") for entry in entries]
