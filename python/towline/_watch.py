"""Following what happens at this node or at others."""

import math
from typing import Literal, NamedTuple

from towline import _arguments, _core
from towline._errors import Error


class Event(NamedTuple):
    """Something that has happened to a delivery, a cached item or a node. `Watch.poll` returns these.

    Attributes:
        kind: `"ready"` when a delivery can be taken, and `"failed"` when it has failed, expired or been
            cancelled. `"evicted"` when an item has left the cache. `"peer-lost"` when a node has gone or
            cannot be reached. `"overflow"` when events were dropped because nobody polled.
        address: The node where it happened, or the node that was lost.
        key: The delivery's key, or `None`.
        group: The delivery's group, or `None`.
        content: The item's content id, or `None`.
        error: The cause of a failure or a loss, or `None`.
    """

    kind: Literal["ready", "failed", "evicted", "peer-lost", "overflow"]
    address: str
    key: str | None
    group: str | None
    content: str | None
    error: Error | None


class Watch:
    """A subscription to events, which `Node.watch` returns.

    It ends when you close it, leave its `with` block or drop it.
    """

    def __init__(self, node: object, core: _core.Watch) -> None:
        self._node = node  # A watch keeps its node open.
        self._core = core

    def poll(self, timeout: float | None = 0) -> list[Event]:
        """Returns the events that have happened since the last call.

        Args:
            timeout: How long to wait if there is no event yet, or `None` for no limit.

        Returns:
            The events, oldest first. The list is empty if none came in time.
        """
        patience = math.inf if timeout is None else _arguments.seconds(timeout, "timeout")
        return [Event(*fields) for fields in self._core.poll(patience)]

    def fileno(self) -> int:
        """Returns a file descriptor that is readable while `poll` would not wait.

        Use it with `select`, epoll or asyncio's `add_reader`.
        """
        return self._core.fileno()

    def close(self) -> None:
        """Ends the subscription."""
        self._core.close()

    def __enter__(self) -> "Watch":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
