"""Following what happens at this node or at others."""

import math
from typing import Literal, NamedTuple

from towline import _arguments, _core
from towline._errors import Error


class Event(NamedTuple):
    kind: Literal["ready", "failed", "evicted", "peer-lost", "overflow"]
    address: str
    """The node where it happened, or that was lost."""
    key: str | None
    group: str | None
    content: str | None
    error: Error | None
    """The cause of a failure or a loss."""


class Watch:
    """A stream of events, made by `Node.watch`. It ends when it is closed or dropped."""

    def __init__(self, node: object, core: _core.Watch) -> None:
        self._node = node  # A watch keeps its node open.
        self._core = core

    def poll(self, timeout: float | None = 0) -> list[Event]:
        """The events since the last call. Waits up to `timeout` for the first; None has no limit."""
        patience = math.inf if timeout is None else _arguments.seconds(timeout, "timeout")
        return [Event(*fields) for fields in self._core.poll(patience)]

    def fileno(self) -> int:
        """For select, epoll or asyncio's `add_reader`: readable while `poll` would not wait."""
        return self._core.fileno()

    def close(self) -> None:
        self._core.close()

    def __enter__(self) -> "Watch":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
