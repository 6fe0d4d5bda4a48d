"""The marks in the description of nested data, which docs/internals/wire-format.md specifies."""

from msgspec.msgpack import Ext

PREFIX = b"\xc1tree1"
TENSOR, BYTES, TUPLE, TYPED = 1, 2, 3, 4
TUPLE_MARK = Ext(TUPLE, b"")
PLAIN = frozenset({type(None), bool, int, float, str})
