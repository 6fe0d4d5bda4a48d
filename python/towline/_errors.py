"""The errors. The core raises them by name."""


class Error(Exception):
    """The base of all Towline errors. Act on the class and on `reason`, as the wording may change."""

    reason: str = "other"
    """The cause, more exactly than the class gives it, such as "token". Later releases may add some."""
    peer: str | None = None
    """The address of the other node, if the error concerns one."""
    hint: str | None = None
    """What to do about it, if that is known. The message ends with it."""
    detail: str = ""
    """The message without the hint."""

    def __init__(
        self, *args: object, reason: str = "other", peer: str | None = None, hint: str | None = None
    ) -> None:
        super().__init__(*args)
        self.reason, self.peer, self.hint, self.detail = reason, peer, hint or None, str(self)
        if hint:
            self.args = (f"{self.detail}; {hint}",)


class Timeout(Error, TimeoutError):
    """The operation's deadline passed."""


class Cancelled(Error):
    """The operation was cancelled, here or by another node, or its node closed."""


class Expired(Error):
    """The offer or the lease ended before the read did."""


class NotFound(Error):
    """The key is absent, and the call had `timeout=0`."""


class EndOfStream(NotFound, EOFError):
    """The stream has no further chunk."""


class PeerLost(Error):
    """The peer died, fell silent or closed."""


class PoolFull(Error):
    """The pool had no room by the deadline."""


class Refused(Error):
    """The token, the version or the protocol does not match."""


class Unavailable(Error):
    """A transport, a device or a resource cannot be had."""


class InvalidArgument(Error, ValueError):
    """The call is wrong, and changed nothing."""


class Corrupt(Error):
    """With `checksum=True`: the destination does not hold what the source had."""


class Unfenced(Error):
    """A copy could not be stopped. The only error that does not free the buffer."""


class Pending(Error):
    """A wait ran out. The operation goes on."""


def about(subject: str, error: Error) -> Error:
    """The same error, with a message that starts with `subject`."""
    return type(error)(f"{subject}: {error.detail}", reason=error.reason, peer=error.peer, hint=error.hint)
