"""The handle on an operation under way."""

import contextlib
import threading
from collections.abc import Callable, Coroutine, Generator
from typing import Any, NoReturn

from towline import _arguments, _core, _nesting
from towline._errors import Error, Refused, Unavailable


class Op(Coroutine[Any, Any, Any]):
    """An operation under way. Wait for it with `result()` or `await`. Dropping it cancels nothing.

    Once it has ended, Towline no longer uses its buffers, unless the error is `Unfenced`.
    """

    def __init__(
        self,
        node: object,
        core: _core.Op | None,
        *,
        join: _nesting.Join | None = None,
        out: _nesting.Flat | None = None,
    ) -> None:
        self._node = node  # An operation keeps its node open.
        self._core = core  # None once the value is here, so that `out` is no longer pinned.
        self._sending = None if join else core
        self._join = join  # None unless it receives an item.
        self._out = out
        self._value: object = None
        self._is_given_back = False
        self._lock = threading.RLock()  # A signal handler or a finaliser may ask for the result too.

    def done(self) -> bool:
        core = self._core
        return core is None or core.done()

    def result(self, timeout: float | None = None) -> Any:
        """Waits for the end, and returns the data received or a push's `ranks()`, or raises the error.

        Raises `Pending`, and ends nothing, if `timeout` runs out. Ctrl-C cancels the operation.
        """
        patience = None if timeout is None else _arguments.seconds(timeout, "timeout")
        core = self._core
        if core is None:
            return self._value
        has_arrived = False
        try:
            metadata, tensors = core.result(patience, self._out is None)
            has_arrived = True
            with self._lock:
                if self._is_given_back:
                    core.result(0, False)  # Another thread was quicker, so this raises.
                if self._core is not None:
                    self._value = (
                        self._join(metadata, tensors, self._out) if self._join else core.ranks() or None
                    )
                self._core = None
        except BaseException as error:
            # The operation's own error leaves nothing to give back, and a malformed item is of use to nobody.
            if not isinstance(error, Refused if has_arrived else Error):
                self._give_back()
            raise
        return self._value

    def ranks(self) -> dict[str, str | Error]:
        """For a push that has ended, in success or not: "copied", "shared" or the error, by address."""
        core = self._core
        if core is not None:
            return core.ranks()
        return self._value if isinstance(self._value, dict) and not self._join else {}

    def readers(self) -> list[str]:
        """For a put or a stream: the address of each node that has read all of it so far."""
        return [] if self._sending is None else self._sending.readers()

    def copied(self) -> "Op":
        """For a put or a push: an operation that ends when its source may change.

        That is once the source is in the pool, or else with this operation. Cancelling it before then
        cancels this one.
        """
        return self if self._sending is None else Op(self._node, self._sending.copied())

    def cancel(self) -> bool:
        """Ends the operation, and returns once it has ended. False if it ended in another way."""
        core = self._core
        return core is not None and core.cancel()

    def cancel_async(self) -> None:
        """Starts that and returns at once. The buffers are free only when the operation is done."""
        if (core := self._core) is not None:
            core.cancel_async()

    def set_ready(self, size: int) -> None:
        """For a put with `ready`: the first `size` bytes of its tensors are written, and will not change."""
        if (core := self._core) is not None:
            core.set_ready(_arguments.size(size, "size"))

    def on_done(self, callback: Callable[[], object]) -> None:
        """Calls `callback` once the operation has ended, on another thread or this one. It must not block."""
        core = self._core
        if core is None:
            callback()
        else:
            core.on_done(callback)

    # An Op is a coroutine, not just awaitable, because asyncio wraps a mere awaitable in a coroutine of its
    # own, and a task that is cancelled before its first step would then never reach the operation.
    # It keeps no state between steps, so any number of tasks may wait for it.

    def __await__(self) -> Generator[Any, None, Any]:
        try:
            while not self.done():
                yield self._wakeup()
        except BaseException as error:
            self.throw(error)
        return self.result()

    def send(self, value: object, /) -> Any:
        if self.done():
            raise StopIteration(self.result())
        return self._wakeup()

    def throw(self, error: Any, *legacy: Any) -> NoReturn:
        """A task that stops waiting cancels the operation, so its buffers are free when it ends."""
        with contextlib.suppress(Unavailable):  # In a forked child.
            # A task that is only collected has cancelled nothing, and another may yet want the result.
            if not self.cancel() and not isinstance(error, GeneratorExit):
                self._give_back()
        raise error

    def close(self) -> None:
        """Does nothing: only `cancel` and a cancelled task end an operation early."""

    def _give_back(self) -> None:
        """If an item has arrived and nobody has been given it, leaves it for the next get or take."""
        if not self._join:
            return
        core = self._core
        with contextlib.suppress(Unavailable):  # In a forked child.
            if core is None or not core.done():
                return
            with self._lock:
                if self._core is not None:
                    self._is_given_back = True
                    core.give_back(None if self._out is None else self._out.fresh_leaves())

    def _wakeup(self) -> object:
        """What a task yields to sleep until the operation has ended."""
        import asyncio  # noqa: PLC0415 - slow to import, and already loaded in a program that awaits.

        loop = asyncio.get_running_loop()
        ended = loop.create_future()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(lambda: None if ended.done() else ended.set_result(None))

        self.on_done(wake)
        return next(ended.__await__())


DONE = Op(None, None)
"""For a call that has needed no operation."""
