"""Splits nested data into named tensors and a description of the rest, which is the item's metadata."""

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
from msgspec.msgpack import Ext

from towline import _arguments, _core, _frameworks, _limits, _types
from towline._codecs import Codec
from towline._errors import InvalidArgument
from towline._pages import Pages
from towline._text import printable
from towline._tree import BYTES, PLAIN, PREFIX, TENSOR, TUPLE_MARK, TYPED
from towline._types import TENSOR_TYPES

_LONE_TENSOR = Ext(TENSOR, b"")
_NUMBERS = PLAIN - {str}
_WORTH_SHARING = 256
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
        if type(data) in TENSOR_TYPES:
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
        # The values of registered types around the current one. Each is a level, but no step of the path.
        self._typed_levels = 0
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
            return PREFIX + msgspec.msgpack.encode(self._tree)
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
        if type(value) in TENSOR_TYPES:
            return self._leaf(value, path, pages)
        if isinstance(value, Pages):
            if pages is not None:
                raise InvalidArgument("pages cannot be made of other pages")
            return self._walk(value.tensors, path, value._list)
        codec = _types.codec_of(type(value))
        if codec is not None or isinstance(value, list | tuple | Mapping):
            return self._container(value, codec, path, pages)
        if isinstance(value, None | int | float | str) and not _frameworks.is_numpy_scalar(value):
            return self._counted(_plain(value))
        return self._leaf(value, path, pages)

    def _leaf(self, value: object, path: tuple[str, ...], pages: _core.PageList | None) -> object:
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
        if len(TENSOR_TYPES) < _MOST_TENSOR_TYPES:
            TENSOR_TYPES.add(type(value))
        return Ext(BYTES if isinstance(value, bytes) else TENSOR, name.encode())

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

    def _container(
        self, value: Any, codec: Codec | None, path: tuple[str, ...], pages: _core.PageList | None
    ) -> object:
        depth = len(path) + self._typed_levels
        if depth >= _limits.DEPTH:
            raise InvalidArgument(f"the data is nested more than {_limits.DEPTH} deep, or contains itself")
        if known := self._shared.get((id(value), depth)):
            self._count(known[2])
            return known[1]
        size, tensors = self._size, len(self.leaves)
        self._count(len(value if codec is None else codec.name))
        tree: object
        if codec is not None:
            tree = self._typed(value, codec, path, pages)
        elif isinstance(value, list | tuple):
            parts = self._elements(value, path, pages)
            tree = [TUPLE_MARK, *parts] if isinstance(value, tuple) else parts
        elif type(value) is not dict and hasattr(type(value), "toarray"):  # One of SciPy's is a dict.
            _core.refuse("/".join(path), type(value), "would lose its shape; send its .toarray()", False)
        else:
            entries = ((self._counted(_key(key)), part) for key, part in self._entries(value))
            tree = {key: self._walk(part, (*path, _step(key)), pages) for key, part in entries}
        if self._size - size >= _WORTH_SHARING and len(self.leaves) == tensors:
            self._shared[id(value), depth] = value, tree, self._size - size
        return tree

    def _typed(
        self, value: object, codec: Codec, path: tuple[str, ...], pages: _core.PageList | None
    ) -> object:
        try:
            label, data = "" if self._is_out else codec.label(value), codec.flatten(value)
        except Exception as error:  # The class's own code may raise anything.
            problem = f"cannot be flattened: {type(error).__name__}: {printable(str(error))}"
            _core.refuse("/".join(path), type(value), problem, False)
        self._typed_levels += 1
        tree = self._walk(data, path, pages)
        self._typed_levels -= 1
        return [Ext(TYPED, label.encode()), tree]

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
            part if type(part) in PLAIN else self._walk(part, (*path, f"[{index}]"), pages)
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
    if type(value) in PLAIN:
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
