"""The errors. The core raises them by name."""


class Error(Exception):
    """The base class of all of Towline's errors.

    The message names the key, the peer and the cause, but its wording may change. Let your program act on the
    class and on the attributes, which also survive pickling.

    Attributes:
        reason: The cause, more exactly than the class gives it, such as `"token"`. It is one of [the
            reasons](errors.md#reasons), to which later releases may add.
        peer: The address of the other node, or `None` if the error concerns no peer.
        hint: What to do about the error, or `None` if that is not known. The message ends with it.
        detail: The message without the hint.
    """

    reason: str = "other"
    peer: str | None = None
    hint: str | None = None
    detail: str = ""

    def __init__(
        self, *args: object, reason: str = "other", peer: str | None = None, hint: str | None = None
    ) -> None:
        super().__init__(*args)
        self.reason, self.peer, self.hint, self.detail = reason, peer, hint or None, str(self)
        if hint:
            self.args = (f"{self.detail}; {hint}",)


class Timeout(Error, TimeoutError):
    """The operation's time limit has passed.

    The message says what was missing: the peer, the key or the end of the copy.
    """


class Cancelled(Error):
    """The operation was cancelled, by this node or by another, or its node has closed.

    A take also raises it when the sender gives up, and a stream's reader when the writer aborts.
    """


class Expired(Error):
    """An offer, a lease or a delivery ended before it had been read.

    The offer was withdrawn, was replaced or outlived its `ttl`, the sender ended this reader's lease, or
    nobody took the delivery within `delivery_ttl`.
    """


class NotFound(Error):
    """The key is absent, and the call did not wait for it because `timeout` was 0."""


class EndOfStream(NotFound, EOFError):
    """The stream has no further chunk."""


class PeerLost(Error):
    """The peer has died, has closed its node or was silent for `peer_timeout`.

    The next call to that peer connects again.
    """


class PoolFull(Error):
    """The pool had no room in time, or can never hold the item.

    The message gives the free bytes, the largest holders and any request that is waiting ahead.
    """


class Refused(Error):
    """The two nodes cannot talk to each other.

    The token is wrong or missing, the nodes have no wire version in common, or the program at that address is
    not Towline.
    """


class Unavailable(Error):
    """Something that the call needs is not available.

    That may be the transport that the settings name, a device, a port, memory or a registered type. It is
    also raised when the node is closed, and when this node or the peer has too many operations.
    """


class InvalidArgument(Error, ValueError):
    """The call is wrong.

    It has changed nothing, unless its memory was unmapped in the middle of the transfer.
    """


class Corrupt(Error):
    """With `checksum=True`, the destination differs from the source.

    The read does not count as one of the offer's `readers`, so you can repeat it.
    """


class Unfenced(Error):
    """A copy could not be stopped. This is the only error after which you must not reuse the buffer."""


class Pending(Error):
    """The timeout of `Op.result` has run out. The operation goes on, and still uses its buffers."""


def about(subject: str, error: Error) -> Error:
    """The same error, with a message that starts with `subject`."""
    return type(error)(f"{subject}: {error.detail}", reason=error.reason, peer=error.peer, hint=error.hint)
