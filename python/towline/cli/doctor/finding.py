"""The result of one check."""

from typing import Literal

import msgspec


class Finding(msgspec.Struct):
    name: str
    state: Literal["ok", "absent", "warning", "failed"]
    detail: str
    cure: str = ""
    cause: str = ""
    """For a failure at another node: a key of `inspection.CURES`, "advertised" or "path"."""


def sentence(hint: str | None) -> str:
    """An error's hint, as a cure."""
    return f"{hint[0].upper()}{hint[1:]}." if hint else ""
