"""Turns the arguments of a call into the types that the core takes. The core checks their values."""

import numbers
import operator
from collections.abc import Iterable
from typing import Any

from towline._errors import InvalidArgument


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
    if value == "":
        raise InvalidArgument(f"the {name} is empty; leave it out, or pass None")
    return "" if value is None else text(value, name)


def address(value: object) -> str:
    """Takes "host:port", or (host, port) as sockets do."""
    if isinstance(value, tuple | list) and len(value) == 2:
        host = str(value[0]).strip().strip("[]")
        value = f"[{host}]:{value[1]}" if ":" in host else f"{host}:{value[1]}"
    return text(value, "address")


def addresses(value: object) -> list[str]:
    """Takes one address, several joined by commas, or a collection."""
    if isinstance(value, str):
        return [part for part in text(value, "address").split(",") if part.strip()]
    is_pair = isinstance(value, tuple | list) and len(value) == 2 and isinstance(value[1], int)
    return [address(one) for one in (value if isinstance(value, Iterable) and not is_pair else [value])]


def seconds(value: object, name: str) -> float:
    if not isinstance(value, float | int | numbers.Real):
        raise InvalidArgument(f"{name} must be a number of seconds, not {value!r}")
    return float(value)


def integer(value: Any, name: str) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise InvalidArgument(f"{name} must be an integer, not {value!r}") from None
    if abs(number) >= 2**63:
        raise InvalidArgument(f"{name} is too large: {number}")
    return number


def shape(value: Any) -> list[int]:
    try:
        extents = list(value)
    except TypeError:
        extents = [value]
    return [integer(extent, "a dimension") for extent in extents]


def dtype(value: object) -> str:
    """Takes a name, a torch or NumPy dtype, or a NumPy scalar type."""
    return text(value.__name__ if isinstance(value, type) else str(value), "dtype")
