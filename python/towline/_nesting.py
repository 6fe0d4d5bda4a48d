"""Splits nested data into named tensors and a description of the rest, and joins the two again.

The description is the item's metadata, and docs/wire-format.md specifies it. Decoding it builds plain values
only, so nothing from a peer is executed.
"""

from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any, TypeAlias

import msgspec
from msgspec.msgpack import Ext

from towline import _arguments, _core, _frameworks, _limits
from towline._errors import InvalidArgument, Refused
from towline._pages import Pages

_PREFIX = b"\xc1tree1"
_TENSOR, _BYTES, _TUPLE = 1, 2, 3
_TUPLE_MARK = Ext(_TUPLE, b"")
_LONE_TENSOR = Ext(_TENSOR, b"")
_PLAIN = frozenset({type(None), bool, int, float, str})
_NUMBERS = _PLAIN - {str}
_WORTH_SHARING = 256
# The first types that have turned out to be no containers and no plain values, which need not be asked again.
_TENSOR_TYPES: set[type] = set()
_MOST_TENSOR_TYPES = 16
_ESCAPES = str.maketrans({"%": "%25", "/": "%2F", "[": "%5B"})


class Flat:
    """The tensors of some data, by their paths in it, and the data with a mark in the place of each.

    Tensors that are `borrowed` are used in place. With `is_out`, entries that could be no destination are the
    caller's own, and are passed over. With `has_content`, ranks keep the tensors of an earlier push, so the
    bytes and NumPy scalars in a container go with the plain values instead.
    """

    def __init__(
        self, data: object, *, borrowed: bool, is_out: bool = False, has_content: bool = False
    ) -> None:
        self.data = data
        if type(data) in _TENSOR_TYPES:
            # Small calls take this way, so it does no more than one tensor needs.
            leaf, conversion = _frameworks.leaf("", data, None, borrowed)
            if conversion is None:
                self.tensors: dict[str, object] = {"": data}
                self.leaves: list[_frameworks.Leaf] = [leaf]
                self.torch_tensors: list[Any] = [] if leaf[5] is None else [data]
                self._tree: object = _LONE_TENSOR
                return
        self.tensors, self.leaves, self.torch_tensors = {}, [], []
        self._borrowed = borrowed
        self._is_out = is_out
        self._has_content = has_content
        self._conversions: dict[str, _frameworks.Conversion] = {}
        # No more than the core will count. Data that repeats its parts can unfold to any size.
        self._size = 0
        # Large containers without tensors, by id and depth: each itself, its tree and its size.
        self._shared: dict[tuple[int, int], tuple[object, object, int]] = {}
        try:
            self._tree = self._walk(data, (), None)
        except UnicodeEncodeError as error:
            raise InvalidArgument(f"a key in the data is not valid Unicode: {error}") from None
        if self._conversions:
            self._convert()

    def metadata(self) -> bytes:
        if isinstance(self._tree, Ext):
            return b""
        try:
            return _PREFIX + msgspec.msgpack.encode(self._tree)
        except (OverflowError, UnicodeEncodeError) as error:
            raise InvalidArgument(f"a plain value in the data cannot be sent: {error}") from None

    def fresh_leaves(self) -> list[_frameworks.Leaf]:
        """The same borrowed tensors once more, as a call uses up the DLPack capsules among the leaves."""
        return [
            _frameworks.leaf(name, self.tensors[name], pages, True)[0]
            for name, _, _, pages, *_ in self.leaves
        ]

    def _convert(self) -> None:
        """Copies the tensors that cannot be sent as they lie, once it is sure that none is refused."""
        exporters = _core.checked(self.metadata(), self.leaves)
        for index, (name, _, _, pages, kind, _, _) in enumerate(self.leaves):
            if conversion := self._conversions.get(name):
                self.leaves[index] = _frameworks.leaf(name, conversion(), pages, False)[0]
            else:
                self.leaves[index] = name, exporters[index], None, pages, kind, None, False

    def _walk(self, value: object, path: tuple[str, ...], pages: _core.PageList | None) -> object:
        if isinstance(value, Pages):
            if pages is not None:
                raise InvalidArgument("pages cannot be made of other pages")
            return self._walk(value.tensors, path, value._list)
        if isinstance(value, list | tuple | Mapping):
            return self._container(value, path, pages)
        if isinstance(value, None | int | float | str) and not _frameworks.is_numpy_scalar(value):
            return self._counted(_plain(value))
        name = "/".join(path)
        self._count(len(name))
        if path and pages is None and (self._is_out or self._has_content):
            is_value = isinstance(value, bytes) or _frameworks.is_numpy_scalar(value)
            if self._is_out and (is_value or not _frameworks.is_tensor(value)):
                return None
            if is_value:
                return self._own_value(name, value)
        if len(self.leaves) == _limits.TENSORS:
            raise _arguments.too_many("tensors in the data", _limits.TENSORS)
        self._add(name, value, pages)
        if len(_TENSOR_TYPES) < _MOST_TENSOR_TYPES:
            _TENSOR_TYPES.add(type(value))
        return Ext(_BYTES if isinstance(value, bytes) else _TENSOR, name.encode())

    def _add(self, name: str, tensor: object, pages: _core.PageList | None) -> None:
        self.tensors[name] = tensor
        leaf, conversion = _frameworks.leaf(name, tensor, pages, self._borrowed)
        self.leaves.append(leaf)
        if leaf[5] is not None:  # Only torch has a storage.
            self.torch_tensors.append(tensor)
        if conversion is not None:
            self._conversions[name] = conversion

    def _own_value(self, name: str, value: object) -> object:
        if not isinstance(value, bytes):
            return _frameworks.plain_number(name, value)
        self._size += len(value)
        if self._size > _limits.PLAIN_BYTES:
            problem = (
                "belongs to this delivery, not to its content, and takes the plain values past their limit "
                f"of {_limits.PLAIN_BYTES >> 20} MiB; wrap it in a memoryview if it is part of the content, "
                "or else push it without content"
            )
            _core.refuse(name, type(value), problem, False)
        return memoryview(value)

    def _container(self, value: Any, path: tuple[str, ...], pages: _core.PageList | None) -> object:
        if len(path) >= _limits.DEPTH:
            raise InvalidArgument(f"the data is nested more than {_limits.DEPTH} deep, or contains itself")
        if known := self._shared.get((id(value), len(path))):
            self._count(known[2])
            return known[1]
        size, tensors = self._size, len(self.leaves)
        self._count(len(value))
        tree: object
        if isinstance(value, list | tuple):
            parts = self._elements(value, path, pages)
            tree = [_TUPLE_MARK, *parts] if isinstance(value, tuple) else parts
        elif type(value) is not dict and hasattr(type(value), "toarray"):  # One of SciPy's is a dict.
            _core.refuse("/".join(path), type(value), "would lose its shape; send its .toarray()", False)
        else:
            entries = ((self._counted(_key(key)), part) for key, part in self._entries(value))
            tree = {key: self._walk(part, (*path, _step(key)), pages) for key, part in entries}
        if self._size - size >= _WORTH_SHARING and len(self.leaves) == tensors:
            self._shared[id(value), len(path)] = value, tree, self._size - size
        return tree

    def _entries(self, mapping: Mapping[Any, Any]) -> Iterable[tuple[Any, Any]]:
        """In an `out`, a key that no sender could have is the caller's own."""
        if not self._is_out:
            return mapping.items()
        return [entry for entry in mapping.items() if not isinstance(entry[0], tuple | bytes | frozenset)]

    def _elements(self, values: Any, path: tuple[str, ...], pages: _core.PageList | None) -> list[object]:
        if _NUMBERS.issuperset(map(type, values)):
            return list(values)
        self._count(sum([len(part) for part in values if type(part) is str]))
        return [
            part if type(part) in _PLAIN else self._walk(part, (*path, f"[{index}]"), pages)
            for index, part in enumerate(values)
        ]

    def _counted(self, plain: object) -> object:
        if type(plain) is str:
            self._count(len(plain))
        return plain

    def _count(self, size: int) -> None:
        self._size += size
        if self._size > _limits.PLAIN_BYTES:
            raise InvalidArgument(
                "the data's plain values and names are too large; the limit is "
                f"{_limits.PLAIN_BYTES >> 20} MiB, so send large values as tensors or bytes",
                reason="limit",
            )


def _plain(value: object) -> object:
    """Strips a subclass, such as an enum, down to the value that it holds."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, str):
        return str.__str__(value)
    return int(value) if isinstance(value, int) else float(value)  # type: ignore[arg-type]


def _key(key: Any) -> object:
    if _frameworks.is_numpy_scalar(key) and key.dtype.kind in "biuf":
        key = key.item()
    if not isinstance(key, None | int | float | str):
        raise InvalidArgument(
            f"a dict in the data has a key of type {type(key).__name__}", hint="use str or int"
        )
    if isinstance(key, int) and key.bit_length() > 64:
        raise InvalidArgument(f"a dict in the data has a key of more than 64 bits: {_arguments.shown(key)}")
    return _plain(key)


def _step(key: object) -> str:
    return key.translate(_ESCAPES) if isinstance(key, str) else f"[{key}]"


Join: TypeAlias = Callable[[bytes, Mapping[str, Any], Flat | None], Any]


def join_part(metadata: bytes, tensors: Mapping[str, Any], out: Flat | None) -> Any:
    """For a read of only some tensors."""
    return join(metadata, tensors, out, is_part=True)


def join(metadata: bytes, tensors: Mapping[str, Any], out: Flat | None, is_part: bool = False) -> Any:
    """The data that the sender put. With `out`, that object itself, holding the sender's plain values."""
    if out is not None and not metadata:
        return out.data
    if out is not None:
        tensors = out.tensors
    if metadata.startswith(_PREFIX):
        try:
            tree = _decode(memoryview(metadata)[len(_PREFIX) :])
            if is_part:
                _prune(tree, tensors, _limits.DEPTH)
            data = _build(tree, dict(tensors), out is None, _limits.DEPTH)
        except (msgspec.DecodeError, KeyError, OverflowError, RecursionError, TypeError, ValueError) as error:
            raise Refused(
                f"the peer's description of the item is malformed: {error!r:.300}", reason="malformed"
            ) from None
        return data if out is None else _refill(out.data, data, set())
    if out is not None:
        return out.data
    if not metadata and tensors.keys() == {""}:
        return tensors[""]
    # A sender in C++, with names and metadata of its own.
    return {**tensors, "__metadata__": metadata} if metadata else dict(tensors)


def _decode(packed: memoryview) -> object:
    # The decoder allocates a list for the length that it claims, so first see that its elements are there.
    msgspec.msgpack.decode(packed, type=msgspec.Raw)
    return msgspec.msgpack.decode(packed)


def _prune(tree: object, tensors: Mapping[str, Any], depth: int) -> bool:
    """Whether only absent tensors are under `tree`. Such entries leave a dict, and become None in a list."""
    if isinstance(tree, Ext):
        return tree.code != _TUPLE and bytes(tree.data).decode() not in tensors
    if not isinstance(tree, dict | list) or depth == 0:
        return False
    entries = tree.items() if isinstance(tree, dict) else enumerate(tree)
    absent = [place for place, part in entries if _prune(part, tensors, depth - 1)]
    is_gone = 0 < len(absent) == len(tree) - (isinstance(tree, list) and tree[:1] == [_TUPLE_MARK])
    for place in absent:
        if isinstance(tree, dict):
            del tree[place]
        else:
            tree[place] = None
    return is_gone


def _build(tree: object, unused: dict[str, Any], restore_bytes: bool, depth: int) -> object:
    """Works in place, and uses each tensor once, so that a short description cannot take much memory."""
    if isinstance(tree, Ext):
        tensor = unused.pop(bytes(tree.data).decode())
        return bytes(tensor) if restore_bytes and tree.code == _BYTES else tensor
    if not isinstance(tree, dict | list):
        return tree
    if depth == 0:
        raise ValueError(f"it is nested more than {_limits.DEPTH} deep")
    is_tuple = isinstance(tree, list) and tree[:1] == [_TUPLE_MARK]
    if is_tuple:
        del tree[0]
    for place, part in tree.items() if isinstance(tree, dict) else enumerate(tree):
        if type(part) not in _PLAIN:
            tree[place] = _build(part, unused, restore_bytes, depth - 1)
    return tuple(tree) if is_tuple else tree


def _refill(old: object, new: object, seen: set[int]) -> object:
    """Makes the containers of `old` hold what those of `new` do, and a dict its other entries too.

    A tuple that must change is replaced, and so is a container that `seen` shows to be in use elsewhere.
    """
    if isinstance(new, dict | list):
        if id(old) in seen:
            return new
        seen.add(id(old))
    if isinstance(old, Pages):
        old.tensors = _refill(old.tensors, new, seen)
        return old
    if isinstance(old, Mapping) and isinstance(new, dict):
        entries = {key: _refill(old.get(key), part, seen) for key, part in new.items()}
        if not isinstance(old, MutableMapping):
            return {**old, **entries}
        for key, part in entries.items():
            old[key] = part
        return old
    if isinstance(old, list | tuple) and isinstance(new, list | tuple):
        parts = [*(_refill(*pair, seen) for pair in zip(old, new, strict=False)), *new[len(old) :]]
        if isinstance(old, list):
            old[:] = parts
        elif list(map(id, old)) != list(map(id, parts)):
            return tuple(parts)
        return old
    return old if type(new) in _PLAIN and type(old) is type(new) and _is_same(old, new) else new


def _is_same(old: object, new: object) -> bool:
    return old == new and (type(old) is not float or repr(old) == repr(new))  # 0.0 equals -0.0.
