"""Sizes as docs/settings.md writes them."""

import re

from towline import InvalidArgument

_SIZE = re.compile(r"(\d{1,19}(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(i?b?)|b?)")


def parse_size(value: object, name: str, *, kilo: int = 1000) -> int:
    """`kilo` is the base of kB to TB."""
    match = _SIZE.fullmatch(str(value).strip().lower().replace("_", ""))
    if match is None:
        raise InvalidArgument(f"{name}: {value!r} is not a size; write bytes, or a unit as in 256MiB")
    number, letter, rest = match.groups()
    power = "kmgt".index(letter) + 1 if letter else 0
    return int(float(number) * (kilo if rest == "b" else 1024) ** power)
