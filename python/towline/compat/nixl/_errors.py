"""NIXL's exceptions, and which of them stands for each of Towline's errors."""

import collections
import functools
import time

import towline
from towline._text import printable
from towline.compat._log import log


class nixlNotPostedError(Exception): ...


class nixlInvalidParamError(Exception): ...


class nixlBackendError(Exception): ...


class nixlNotFoundError(Exception): ...


class nixlMismatchError(Exception): ...


class nixlNotAllowedError(Exception): ...


class nixlRepostActiveError(Exception): ...


class nixlUnknownError(Exception): ...


class nixlNotSupportedError(Exception): ...


class nixlRemoteDisconnectError(Exception): ...


class nixlCancelledError(Exception): ...


class nixlNoTelemetryError(Exception): ...


_OUT_OF_REACH = "name_not_found", "nobody_listens", "unreachable", "no_answer", "foreign_peer"
_MOST_REPEATS, _QUIET_SECONDS = 20, 10


@functools.lru_cache(1)
def _repeats(period: int) -> collections.Counter[str]:
    return collections.Counter()


def complain(text: str) -> None:
    """One lost peer can fail thousands of transfers in the same words."""
    repeats = _repeats(int(time.monotonic() / _QUIET_SECONDS))
    repeats[text] += 1
    if (count := repeats[text]) <= _MOST_REPEATS:
        log.error(
            "%s%s", printable(text), " (further repeats are left out for a while)" * (count == _MOST_REPEATS)
        )


def logged(kind: type[Exception], cause: object) -> Exception:
    """Callers often catch NIXL's exceptions without showing them, as its own name no cause."""
    complain(f"{kind.__name__}: {cause}")
    return kind(printable(str(cause)))


def is_disconnect(error: towline.Error) -> bool:
    return isinstance(error, towline.PeerLost) or error.reason in _OUT_OF_REACH


def translated(error: towline.Error, agent: str = "") -> Exception:
    cause = f"with the agent {agent!r}, {error}" if agent else str(error)
    if error.reason == "lease_ended":
        cause += "; the peer may have deregistered that memory"
    if is_disconnect(error):
        return logged(nixlRemoteDisconnectError, cause)
    if error.reason == "not_registered":
        return logged(nixlNotFoundError, cause)
    if isinstance(error, towline.InvalidArgument) and error.reason != "memory_gone":
        return logged(nixlInvalidParamError, cause)
    return logged(nixlCancelledError if isinstance(error, towline.Cancelled) else nixlBackendError, cause)
