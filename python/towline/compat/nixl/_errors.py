"""NIXL's exceptions, and which of them stands for each of Towline's errors."""

import towline
from towline._text import printable
from towline.compat._engine_node import log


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


def logged(kind: type[Exception], cause: object) -> Exception:
    """Callers often catch NIXL's exceptions without showing them, as its own name no cause."""
    text = printable(str(cause))
    log.error("%s: %s", kind.__name__, text)
    return kind(text)


def is_disconnect(error: towline.Error) -> bool:
    return isinstance(error, towline.PeerLost) or error.reason in _OUT_OF_REACH


def translated(error: towline.Error) -> Exception:
    if is_disconnect(error):
        return logged(nixlRemoteDisconnectError, error)
    if error.reason == "not_registered":
        return logged(nixlNotFoundError, error)
    if isinstance(error, towline.InvalidArgument) and error.reason != "memory_gone":
        return logged(nixlInvalidParamError, error)
    return logged(nixlCancelledError if isinstance(error, towline.Cancelled) else nixlBackendError, error)
