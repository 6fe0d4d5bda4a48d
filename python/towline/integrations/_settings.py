"""What every connector checks as it starts."""

import contextlib
import difflib
import importlib.metadata
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from towline import InvalidArgument, Unavailable, _arguments, _core
from towline._adapting import warn_once

# A connector derives these from its framework's settings.
_DECIDED = ("listen", "address_setting", "pool", "device", "ranks", "ranks_later", "store")
NODE_OPTIONS = tuple(name for name, *_ in _core.settings(False) if name not in _DECIDED)
_KEEP_MOONCAKE = "install that, or keep the Mooncake connector and start it with towline run"


def suggestion(name: object, valid: Iterable[str]) -> str:
    """A hint. Empty if no valid name is near."""
    near = difflib.get_close_matches(str(name).strip().lower(), valid, n=1)
    return f"did you mean {near[0]!r}?" if near else ""


def checked(given: Mapping[str, Any], own: Iterable[str], owner: str) -> dict[str, Any]:
    """The settings that are not None. Each must be one of the connector's `own`, or an option of a node."""
    names = sorted([*own, *NODE_OPTIONS])
    for name in given:
        if name not in names:
            hint = suggestion(name, names) or f"it has {', '.join(names)}"
            raise InvalidArgument(f"{owner} has no setting {name!r}", reason="bad_setting", hint=hint)
    return {name: value for name, value in given.items() if value is not None}


def picked(given: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: given[name] for name in names if name in given}


@contextlib.contextmanager
def written_for(distribution: str, *releases: str, hint: str = _KEEP_MOONCAKE) -> Iterator[None]:
    """Surrounds a connector's imports, which on another version fail with a message about its internals.

    `releases` ascend, and have the major and the minor number, as contracts may change with each.
    """
    supported = " or ".join(releases)
    try:
        installed = importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        raise Unavailable(f"this connector needs {distribution} {supported}, and none is installed") from None
    mismatch = Unavailable(
        f"this connector supports {distribution} {supported}, not {installed}",
        reason="version",
        hint=hint,
    )
    if _release(installed) < _release(releases[0]):
        raise mismatch
    is_newer = _release(installed) > _release(releases[-1])
    try:
        yield
    except ImportError as error:
        if is_newer:
            raise mismatch from error
        raise
    if is_newer:
        warn_once(f"this connector is tested with {distribution} {supported}, and runs on {installed}")


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


@contextlib.contextmanager
def pool_set_by(setting: str) -> Iterator[None]:
    """A node that lacks memory advises its own variable, which the framework's setting overrides."""
    try:
        yield
    except Unavailable as error:
        if error.reason != "too_large":
            raise
        hint = f"lower {setting}, or leave the process more memory"
        raise Unavailable(error.detail, reason=error.reason, hint=hint) from None


def seconds(value: object, name: str) -> float:
    with contextlib.suppress(InvalidArgument):
        number = _core.parse_seconds(_arguments.text(str(value).strip(), name))
        if 0 < number < math.inf:
            return number
    raise InvalidArgument(f"{name} must be a positive number of seconds, not {value!r}", reason="bad_setting")


def size(value: object, name: str) -> int:
    return _arguments.size(str(value).strip(), name)
