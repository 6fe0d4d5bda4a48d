"""The handle on an operation under way."""

import contextlib
import threading
from collections.abc import Callable, Coroutine, Generator
from typing import Any, NoReturn

from towline import _arguments, _core, _nesting
from towline._errors import Error, Refused, Unavailable


class Op(Coroutine[Any, Any, Any]):
    """An operation that is under way or has ended. Calls such as `Node.put` return one.

    Wait for it with `result()`, or with `await` in asyncio. Cancelling a task that awaits it cancels the
    operation, but dropping the `Op` cancels nothing.

    Once the operation has ended, Towline no longer uses its buffers, unless the error is `Unfenced`.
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
        """Returns whether the operation has ended, in success or in an error."""
        core = self._core
        return core is None or core.done()

    def result(self, timeout: float | None = None) -> Any:
        """Waits for the operation to end. Ctrl-C during the wait cancels the operation.

        Args:
            timeout: How long to wait, or `None` to wait until the operation ends.

        Returns:
            The item for a get, a take or a stream's read, `ranks()` for a push, and `None` for a put.

        Raises:
            Pending: `timeout` ran out. The operation goes on, so its buffers are still in use.
            Error: The operation has failed with this error.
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
        """Returns the outcome of a push at each rank, also after the push has failed.

        Returns:
            A dict by address. A value is `"copied"`, or `"shared"` if the rank needed no bytes from this
            push, or the error at that rank.

        Raises:
            Pending: The push has not ended yet.
        """
        core = self._core
        if core is not None:
            return core.ranks()
        return self._value if isinstance(self._value, dict) and not self._join else {}

    def readers(self) -> list[str]:
        """Returns the address of each node that has read all of a put or a stream so far.

        Each address appears once, shortly after that reader's own call has returned.
        """
        return [] if self._sending is None else self._sending.readers()

    def copied(self) -> "Op":
        """Returns an operation that ends when you may change the source of a put or a push.

        With `copy=True`, that is once the source has been copied into the pool. Otherwise it ends together
        with this operation, and with the same error. Cancelling it before it has ended cancels this operation
        too.
        """
        return self if self._sending is None else Op(self._node, self._sending.copied())

    def cancel(self) -> bool:
        """Cancels the operation, and returns once its buffers are free.

        Returns:
            `True` if the operation has ended in `Cancelled`, and `False` if it ended in another way.
        """
        core = self._core
        return core is not None and core.cancel()

    def cancel_async(self) -> None:
        """Starts to cancel the operation and returns at once. Its buffers are in use until it is done."""
        if (core := self._core) is not None:
            core.cancel_async()

    def set_ready(self, size: int) -> None:
        """Announces that more of a [growing item](data.md#growing-items) has been written.

        Args:
            size: How many bytes are now written, counted from the item's start. They must not change until
                the put has ended. A size that is not above the last one changes nothing, and a size past the
                end means the whole item.
        """
        if (core := self._core) is not None:
            core.set_ready(_arguments.size(size, "size"))

    def on_done(self, callback: Callable[[], object]) -> None:
        """Arranges for `callback` to be called once the operation has ended.

        Args:
            callback: A function without arguments, which must not block. It runs on a thread of Towline's, or
                at once on this thread if `result()` has already returned.
        """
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
        """Lets asyncio run the `Op` as a coroutine. Do not call it yourself."""
        if self.done():
            raise StopIteration(self.result())
        return self._wakeup()

    def throw(self, error: Any, *legacy: Any) -> NoReturn:
        """Lets asyncio cancel the operation when a task stops waiting for it. Do not call it yourself."""
        with contextlib.suppress(Unavailable):  # In a forked child.
            # A task that is only collected has cancelled nothing, and another may yet want the result.
            if not self.cancel() and not isinstance(error, GeneratorExit):
                self._give_back()
        raise error

    def close(self) -> None:
        """Does nothing, and exists because an `Op` is a coroutine. Use `cancel` to end an operation."""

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
