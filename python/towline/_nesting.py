"""Joins named tensors and the description that `Flat` has made into nested data again.

Decoding builds plain values and the types that this process has registered, so nothing from a peer is
executed.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import msgspec
from msgspec.msgpack import Ext

from towline import _limits, _types
from towline._errors import Refused, Unavailable
from towline._flat import Flat as Flat
from towline._refilling import Typed, refill
from towline._tree import BYTES, PLAIN, PREFIX, TENSOR, TUPLE_MARK, TYPED

Join: TypeAlias = Callable[[bytes, Mapping[str, Any], Flat | None], Any]
_Restore: TypeAlias = Callable[[str, object], object]


def join_part(metadata: bytes, tensors: Mapping[str, Any], out: Flat | None) -> Any:
    """For a read of only some tensors."""
    return join(metadata, tensors, out, is_part=True)


def join(metadata: bytes, tensors: Mapping[str, Any], out: Flat | None, is_part: bool = False) -> Any:
    """The data that the sender put. With `out`, that object itself, holding the sender's plain values.

    Only a malformed description raises `Refused`, after which the item is dropped. Other errors leave it.
    """
    if out is not None:
        if not metadata or not metadata.startswith(PREFIX):
            return out.data
        return refill(out.data, _described(metadata, out.tensors, _deferred, is_part), set())
    if not metadata and tensors.keys() == {""}:
        return tensors[""]
    if metadata.startswith(PREFIX):
        return _described(metadata, tensors, _rebuilt, is_part)
    # A sender in C++, with names and metadata of its own.
    return {**tensors, "__metadata__": metadata} if metadata else dict(tensors)


def outline(metadata: bytes, specs: Mapping[str, object]) -> object:
    """The nesting with a spec for each tensor or `bytes`, and the flattened data for each registered type."""
    if metadata.startswith(PREFIX):
        return _described(metadata, specs, _flattened, False)
    return join(metadata, specs, None)


def _rebuilt(label: str, data: object) -> object:
    return _types.codec_for(label).rebuild(data)


def _deferred(label: str, data: object) -> object:
    return Typed(_types.codec_for(label), data)


def _flattened(label: str, data: object) -> object:
    if label in _types.OF_TORCH and "torch" in sys.modules:
        with contextlib.suppress(Unavailable):
            return _rebuilt(label, data)
    return data


def _described(metadata: bytes, tensors: Mapping[str, Any], restore: _Restore, is_part: bool) -> object:
    try:
        tree = _decode(memoryview(metadata)[len(PREFIX) :])
        if is_part:
            _prune(tree, tensors, _limits.DEPTH)
        return _build(tree, dict(tensors), restore, _limits.DEPTH)
    except (msgspec.DecodeError, KeyError, OverflowError, RecursionError, TypeError, ValueError) as error:
        raise Refused(
            f"the peer's description of the item is malformed: {error!r:.300}", reason="malformed"
        ) from None


def _decode(packed: memoryview) -> object:
    # The decoder allocates a list for the length that it claims, so first see that its elements are there.
    msgspec.msgpack.decode(packed, type=msgspec.Raw)
    return msgspec.msgpack.decode(packed)


def _label(tree: Any) -> str | None:
    """The name of the type, if that is what `tree` holds."""
    is_typed = type(tree) is list and len(tree) == 2 and type(tree[0]) is Ext and tree[0].code == TYPED
    return bytes(tree[0].data).decode() if is_typed else None


def _names(tree: Any, depth: int) -> Iterator[str]:
    if isinstance(tree, Ext) and tree.code in (TENSOR, BYTES):
        yield bytes(tree.data).decode()
    elif isinstance(tree, dict | list) and depth > 0:
        for part in tree.values() if isinstance(tree, dict) else tree:
            yield from _names(part, depth - 1)


def _prune(tree: Any, tensors: Mapping[str, Any], depth: int, is_fixed: bool = False) -> bool:
    """Whether only absent tensors are under `tree`, or it is a value of a type with none that was read.

    Such entries leave a dict unless it `is_fixed`, and otherwise become None.
    """
    if isinstance(tree, Ext):
        return tree.code in (TENSOR, BYTES) and bytes(tree.data).decode() not in tensors
    if not isinstance(tree, dict | list) or depth == 0:
        return False
    if (label := _label(tree)) is not None:
        names = set() if _types.is_mapping(label) else set(_names(tree[1], depth - 1))
        is_unread = bool(names) and tensors.keys().isdisjoint(names)
        return is_unread or _prune(tree[1], tensors, depth - 1, not _types.is_mapping(label))
    entries = tree.items() if isinstance(tree, dict) else enumerate(tree)
    absent = [place for place, part in entries if _prune(part, tensors, depth - 1)]
    is_gone = 0 < len(absent) == len(tree) - (isinstance(tree, list) and tree[:1] == [TUPLE_MARK])
    for place in absent:
        if isinstance(tree, dict) and not is_fixed:
            del tree[place]
        else:
            tree[place] = None
    return is_gone


def _build(tree: Any, unused: dict[str, Any], restore: _Restore, depth: int) -> object:
    """Works in place, and uses each tensor once, so that a short description cannot take much memory."""
    if isinstance(tree, Ext):
        if tree.code not in (TENSOR, BYTES):
            raise ValueError(f"it has a mark of kind {tree.code} in the place of a value")
        tensor = unused.pop(bytes(tree.data).decode())
        return bytes(tensor) if tree.code == BYTES and restore is _rebuilt else tensor
    if not isinstance(tree, dict | list):
        return tree
    if depth == 0:
        raise ValueError(f"it is nested more than {_limits.DEPTH} deep")
    if (label := _label(tree)) is not None:
        return restore(label, _build(tree[1], unused, restore, depth - 1))
    is_tuple = isinstance(tree, list) and tree[:1] == [TUPLE_MARK]
    if is_tuple:
        del tree[0]
    for place, part in tree.items() if isinstance(tree, dict) else enumerate(tree):
        if type(part) not in PLAIN:
            tree[place] = _build(part, unused, restore, depth - 1)
    return tuple(tree) if is_tuple else tree
