"""Turns the arguments of a call into the types that the core takes. The core checks their values."""

import ipaddress
import itertools
import math
import numbers
import operator
import reprlib
from collections.abc import Iterable
from typing import Any

from towline import _core, _frameworks, _limits
from towline._errors import InvalidArgument, about

# A union that is written in a call is built anew each time.
_SEQUENCES = tuple, list
_REALS = float, int, numbers.Real


class _Repr(reprlib.Repr):
    def repr_instance(self, value: object, level: int) -> str:
        """An array's own `repr` reads its memory, which may be gone."""
        is_array = hasattr(value, "__dlpack__") and not _frameworks.is_numpy_scalar(value)
        return f"a {type(value).__name__}" if is_array else super().repr_instance(value, level)


def shown(value: object) -> str:
    """A short `repr`, however large or deep the value is."""
    try:
        return _Repr().repr(value)
    except ValueError:  # It holds an integer of more digits than Python prints.
        return f"a huge {type(value).__name__}"


def listed(values: Iterable[Any], limit: int, name: str) -> list[Any]:
    """Stops counting past the limit, as a range or a generator may go on for ever."""
    entries = list(itertools.islice(values, limit + 1))
    if len(entries) > limit:
        raise too_many(name, limit)
    return entries


def too_many(name: str, limit: int) -> InvalidArgument:
    return InvalidArgument(f"there are too many {name}; the limit is {limit}", reason="limit")


def whole_number(digits: str) -> int | None:
    """None unless the text is only digits, and few enough for the core's integers."""
    return int(digits) if digits.isdecimal() and len(digits) <= 18 else None


def text(value: object, name: str) -> str:
    if not isinstance(value, str):
        raise InvalidArgument(f"{name} must be a str, not {type(value).__name__}")
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise InvalidArgument(f"{name} is not valid Unicode: {error}") from None
    return value


def optional(value: object, name: str) -> str:
    """For a name that may be left out, which the core writes as an empty one."""
    if value is None:
        return ""
    if value == "":
        raise InvalidArgument(f"the {name} is empty", hint="leave it out, or pass None")
    return text(value, name)


def address(value: object) -> str:
    """Takes "host:port", or (host, port) as sockets do."""
    if isinstance(value, _SEQUENCES) and len(value) == 2:
        host, port = _address_part(value[0]).strip().strip("[]"), _address_part(value[1])
        value = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    return text(value, "address")


def _address_part(part: object) -> str:
    return shown(part) if type(part) in (int, list, tuple, dict) else str(part)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def addresses(value: object) -> list[str]:
    """Takes one address, several joined by commas, or a collection."""
    if isinstance(value, str):
        return [part for part in text(value, "address").split(",") if part.strip()]
    is_pair = isinstance(value, tuple | list) and len(value) == 2 and isinstance(value[1], int)
    given = value if isinstance(value, Iterable) and not is_pair else [value]
    return [address(one) for one in listed(given, _limits.ADDRESSES, "addresses")]


def seconds(value: object, name: str) -> float:
    if not isinstance(value, _REALS):
        raise InvalidArgument(f"{name} must be a number of seconds, not {shown(value)}")
    try:
        return float(value)
    except OverflowError:
        return -math.inf if value < 0 else math.inf


def integer(value: Any, name: str) -> int:
    if type(value) is not int:
        _frameworks.check(name, value)
    try:
        number = operator.index(value)
    except TypeError:
        raise InvalidArgument(f"{name} must be an integer, not {shown(value)}") from None
    if abs(number) >= 2**63:
        raise InvalidArgument(f"{name} is too large: {shown(number)}")
    return number


def size(value: Any, name: str) -> int:
    """Takes a number of bytes, or text such as "64 MiB"."""
    if isinstance(value, str):
        try:
            return _core.parse_size(text(value, name))
        except InvalidArgument as error:
            raise about(name, error) from None
    if (number := integer(value, name)) < 0:
        raise InvalidArgument(f"{name} must be 0 or more bytes, not {number}")
    return number


def shape(value: Any) -> list[int]:
    _frameworks.check("shape", value)
    try:
        extents = listed(value, _limits.DIMENSIONS, "dimensions")
    except TypeError:
        extents = [value]
    return [integer(extent, "a dimension") for extent in extents]


def dtype(value: object) -> str:
    """Takes a name, a torch or NumPy dtype, or a NumPy scalar type."""
    return text(value.__name__ if isinstance(value, type) else str(value), "dtype")
