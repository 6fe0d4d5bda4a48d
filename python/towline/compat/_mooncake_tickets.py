"""What Mooncake's scatter calls return."""

import contextlib
import enum
import operator
from collections.abc import Callable
from typing import Any

import towline
from towline import _core

_DAY_MS = 86_400_000


class ScatterTransferCompletionStatus(enum.IntEnum):
    COMPLETED = 0
    FAILED_DRAINED = -1
    COMPLETION_UNKNOWN = -2


COMPLETED, FAILED, UNKNOWN = ScatterTransferCompletionStatus


class ScatterTransferTicket:
    """Once the status is no longer COMPLETION_UNKNOWN, it stays, and no more bytes land."""

    def __init__(self, status: ScatterTransferCompletionStatus) -> None:
        self._status = status

    @property
    def status(self) -> ScatterTransferCompletionStatus:
        return self.drain(0)

    @property
    def drained(self) -> bool:
        return self.status is not UNKNOWN

    def drain(self, timeout_ms: int, /) -> ScatterTransferCompletionStatus:
        """Waits for the end. A wait that runs out leaves the transfer running."""
        if operator.index(timeout_ms) < 0:
            raise TypeError(f"the timeout is {timeout_ms} ms, not 0 or more")
        if self._status is UNKNOWN:
            self._wait(timeout_ms)
        return self._status

    def _wait(self, timeout_ms: int) -> None:
        """Sets the status if the transfer ends in time."""


class OpTicket(ScatterTransferTicket):
    """Dropping it stops the transfer. It holds `engine`, whose end would close the node."""

    def __init__(self, op: _core.Op, engine: object, complain: Callable[[object], None]) -> None:
        super().__init__(UNKNOWN)
        self._op, self._engine, self._complain = op, engine, complain
        self._is_unfenced = False

    def __del__(self) -> None:
        self._stop()

    def finish(self) -> None:
        """Waits for the end. An interrupt stops the transfer, as its caller never gets the ticket."""
        try:
            self._wait(_DAY_MS)
        finally:
            self._stop()

    def _wait(self, timeout_ms: int) -> None:
        try:
            self._op.result(timeout_ms / 1000 if timeout_ms < _DAY_MS else None, False)
        except towline.Pending:
            pass
        except towline.Unfenced as error:  # Bytes may still land, so the status stays.
            if not self._is_unfenced:
                self._complain(error)
            self._is_unfenced = True
        except towline.Error as error:
            self._status = FAILED
            self._complain(error)
        else:
            self._status = COMPLETED

    def _stop(self) -> None:
        if self._status is UNKNOWN:
            with contextlib.suppress(towline.Unavailable):  # In a forked child.
                self._op.cancel()


class VendorTicket(ScatterTransferTicket):
    """Mooncake's own, for a caller that compares its status with those that it imported from Towline."""

    def __init__(self, theirs: Any) -> None:
        super().__init__(ScatterTransferCompletionStatus[theirs.status.name])
        self._theirs = theirs

    def _wait(self, timeout_ms: int) -> None:
        self._status = ScatterTransferCompletionStatus[self._theirs.drain(timeout_ms).name]
