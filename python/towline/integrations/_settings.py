"""What every connector checks as it starts."""

import difflib
import importlib.metadata
import logging
import math
import os
from collections.abc import Iterable
from typing import Any

import towline

_log = logging.getLogger("towline")


def check_names(given: Iterable[str], valid: Iterable[str], owner: str) -> None:
    names = sorted(valid)
    for name in given:
        if name not in names:
            (nearest,) = difflib.get_close_matches(str(name).strip().lower(), names, n=1, cutoff=0)
            raise towline.InvalidArgument(
                f"{owner} has no setting {name!r}; the nearest is {nearest!r}, of {', '.join(names)}"
            )


def check_version(distribution: str, supported: str) -> None:
    """`supported` is the major and the minor number, as the frameworks change their contracts with each."""
    try:
        installed = importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        raise towline.Unavailable(
            f"this connector needs {distribution} {supported}, and none is installed"
        ) from None
    if installed.split(".")[:2] != supported.split("."):
        raise towline.Unavailable(
            f"this connector supports {distribution} {supported}, not {installed}; install that, or keep the "
            "Mooncake connector and start it with towline run"
        )


def open_node(**options: Any) -> towline.Node:
    """Like the connectors that these replace, it listens beyond loopback without a token, and warns."""
    try:
        return towline.Node(**options)
    except towline.InvalidArgument as error:
        is_chosen = options.get("allow_anonymous") is not None or os.environ.get("TOWLINE_ALLOW_ANONYMOUS")
        if is_chosen or "allow_anonymous" not in str(error):
            raise
    node = towline.Node(**{**options, "allow_anonymous": True})
    _log.warning(
        "any host that reaches %s can read and push tensors there; set the same TOWLINE_TOKEN on all peers, "
        "or TOWLINE_ALLOW_ANONYMOUS=1 on a trusted network",
        node.address,
    )
    return node


def seconds(value: object, name: str) -> float:
    try:
        number = float(str(value).strip().lower().removesuffix("s"))
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise towline.InvalidArgument(f"{name} must be a positive number of seconds, not {value!r}")
    return number
