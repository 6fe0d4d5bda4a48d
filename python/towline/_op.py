"""The handle on an operation under way."""

import contextlib
import threading
from collections.abc import Generator
from typing import Any

from towline import _arguments, _core, _nesting

_UNSET = object()


class Op:
    """A put or a get under way. Wait for it with `result()` or `await`. Dropping it cancels nothing.

    Once it has ended, Towline no longer uses its buffers, unless the error is `Unfenced`.
    """

    def __init__(
        self, node: object, core: _core.Op, *, is_get: bool, out: _nesting.Flat | None = None
    ) -> None:
        self._node = node  # An operation keeps its node open.
        self._core = core
        self._out = out
        self._value: object = _UNSET if is_get else None
        self._lock = threading.Lock()

    def done(self) -> bool:
        return self._core.done()

    def result(self, timeout: float | None = None) -> Any:
        """Waits for the end, and returns a get's data or raises the operation's error.

        Raises `Pending`, and ends nothing, if `timeout` runs out. Ctrl-C cancels the operation.
        """
        patience = None if timeout is None else _arguments.seconds(timeout, "timeout")
        metadata, tensors = self._core.result(patience, self._out is None and self._value is _UNSET)
        with self._lock:
            if self._value is _UNSET:
                self._value = _nesting.join(metadata, tensors, self._out)
            return self._value

    def cancel(self) -> bool:
        """Ends the operation, and returns once it has ended. False if it ended in another way."""
        return self._core.cancel()

    def __await__(self) -> Generator[Any, None, Any]:
        """Cancelling the task cancels the operation, so the task's buffers are free when it ends."""
        import asyncio  # noqa: PLC0415 - slow to import, and already loaded in a program that awaits.

        loop = asyncio.get_running_loop()
        ended = asyncio.Event()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(ended.set)

        if not self.done():
            self._core.on_done(wake)
            try:
                yield from ended.wait().__await__()
            except asyncio.CancelledError:
                self.cancel()
                raise
        return self.result()
