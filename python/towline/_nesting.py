"""Splits nested data into named tensors and a description of the rest, and joins the two again.

The description is the item's metadata, and docs/wire-format.md specifies it. Decoding it builds plain values
only, so nothing from a peer is executed.
"""

from collections.abc import Mapping, MutableMapping
from typing import Any

import msgspec
from msgspec.msgpack import Ext

from towline import _core, _frameworks
from towline._errors import InvalidArgument, Refused
from towline._pages import Pages

Leaf = tuple[str, object, str | None, _core.PageList | None]

_PREFIX = b"\xc1tree1"
_TENSOR, _BYTES, _TUPLE = 1, 2, 3
_TUPLE_MARK = Ext(_TUPLE, b"")
_PLAIN = frozenset({type(None), bool, int, float, str})
_MAX_DEPTH = 64
_ESCAPES = str.maketrans({"%": "%25", "/": "%2F", "[": "%5B"})


class Flat:
    """The tensors of some data, by their paths in it, and the data with a mark in the place of each."""

    def __init__(self, data: object, *, borrowed: bool) -> None:
        self.data = data
        self.tensors: dict[str, object] = {}
        self.leaves: list[Leaf] = []
        self._borrowed = borrowed
        try:
            self._tree = self._walk(data, (), None)
        except UnicodeEncodeError as error:
            raise InvalidArgument(f"a key in the data is not valid Unicode: {error}") from None

    def metadata(self) -> bytes:
        if isinstance(self._tree, Ext):
            return b""
        try:
            return _PREFIX + msgspec.msgpack.encode(self._tree)
        except (OverflowError, UnicodeEncodeError) as error:
            raise InvalidArgument(f"a plain value in the data cannot be sent: {error}") from None

    def _walk(self, value: object, path: tuple[str, ...], pages: _core.PageList | None) -> object:
        if isinstance(value, Pages):
            if pages is not None:
                raise InvalidArgument("pages cannot be made of other pages")
            return self._walk(value.tensors, path, value._list)
        if isinstance(value, Mapping | list | tuple) and len(path) >= _MAX_DEPTH:
            raise InvalidArgument(f"the data is nested more than {_MAX_DEPTH} deep, or contains itself")
        if isinstance(value, list | tuple):
            parts = [
                part if type(part) in _PLAIN else self._walk(part, (*path, f"[{index}]"), pages)
                for index, part in enumerate(value)
            ]
            return [_TUPLE_MARK, *parts] if isinstance(value, tuple) else parts
        if isinstance(value, Mapping):
            entries = ((_key(key), part) for key, part in value.items())
            return {key: self._walk(part, (*path, _step(key)), pages) for key, part in entries}
        if isinstance(value, None | int | float | str) and not _frameworks.is_numpy_scalar(value):
            return _plain(value)
        name = "/".join(path)
        self.tensors[name] = value
        self.leaves.append((name, *_frameworks.exporter(value, borrowed=self._borrowed), pages))
        return Ext(_BYTES if isinstance(value, bytes) else _TENSOR, name.encode())


def _plain(value: object) -> object:
    """Strips a subclass, such as an enum, down to the value that it holds."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, str):
        return str.__str__(value)
    return int(value) if isinstance(value, int) else float(value)  # type: ignore[arg-type]


def _key(key: Any) -> object:
    if _frameworks.is_numpy_scalar(key):
        key = key.item()
    if not isinstance(key, None | int | float | str):
        raise InvalidArgument(f"a dict in the data has a key of type {type(key).__name__}; use str or int")
    return _plain(key)


def _step(key: object) -> str:
    return key.translate(_ESCAPES) if isinstance(key, str) else f"[{key}]"


def join(metadata: bytes, tensors: Mapping[str, Any], out: Flat | None) -> Any:
    """The data that the sender put. With `out`, that object itself, holding the sender's plain values."""
    if out is not None:
        tensors = out.tensors
    if metadata.startswith(_PREFIX):
        try:
            data = _build(msgspec.msgpack.decode(metadata[len(_PREFIX) :]), tensors, out is None)
        except (msgspec.DecodeError, KeyError, RecursionError, ValueError) as error:
            raise Refused(f"the peer's description of the item is malformed: {error!r}") from None
        return data if out is None else _refill(out.data, data)
    if out is not None:
        return out.data
    if not metadata and tensors.keys() == {""}:
        return tensors[""]
    # A sender in C++, with names and metadata of its own.
    return {**tensors, "__metadata__": metadata} if metadata else dict(tensors)


def _build(tree: object, tensors: Mapping[str, Any], restore_bytes: bool) -> object:
    if isinstance(tree, Ext):
        tensor = tensors[bytes(tree.data).decode()]
        return bytes(tensor) if restore_bytes and tree.code == _BYTES else tensor
    if isinstance(tree, dict):
        return {key: _build(part, tensors, restore_bytes) for key, part in tree.items()}
    if not isinstance(tree, list):
        return tree
    is_tuple = tree[:1] == [_TUPLE_MARK]
    parts = [
        part if type(part) in _PLAIN else _build(part, tensors, restore_bytes) for part in tree[is_tuple:]
    ]
    return tuple(parts) if is_tuple else parts


def _refill(old: object, new: object) -> object:
    """Makes the containers of `old` hold what those of `new` do. A tuple that must change is replaced."""
    if isinstance(old, Pages):
        return old
    if isinstance(old, MutableMapping) and isinstance(new, dict):
        entries = {key: _refill(old.get(key), part) for key, part in new.items()}
        for stale in old.keys() - entries.keys():
            del old[stale]
        for key, part in entries.items():
            old[key] = part
        return old
    if isinstance(old, list | tuple) and isinstance(new, list | tuple):
        parts = [*map(_refill, old, new), *new[len(old) :]]
        if isinstance(old, list):
            old[:] = parts
        elif list(map(id, old)) != list(map(id, parts)):
            return tuple(parts)
        return old
    return old if type(new) in _PLAIN and type(old) is type(new) and old == new else new
