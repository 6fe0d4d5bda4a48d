"""The two ends of a stream of chunks."""

import contextlib
from collections.abc import Iterable
from types import TracebackType
from typing import Any, NoReturn

from towline import _arguments, _autograd, _core, _nesting, _pages
from towline._errors import EndOfStream, Error, Unavailable
from towline._op import DONE, Op

_ABSENT = object()
# Chunks that are already here need no wait, so other tasks get a turn after so many.
_CHUNKS_IN_A_TURN = 32


class _Write(Op):
    def __init__(self, writer: "StreamWriter", core: _core.Op) -> None:
        super().__init__(writer, core)
        self._writer = writer

    def throw(self, error: Any, *legacy: Any) -> NoReturn:
        """A write that raises has added nothing, so its writer may repeat it. That must not add it twice."""
        with contextlib.suppress(Error):
            if not isinstance(error, GeneratorExit) and not self.cancel():
                self.result()
                self._writer.abort("a task was cancelled just after its write had added the chunk")
        super().throw(error)


class StreamWriter:
    """The writing end of a stream, which `Node.open_stream` returns.

    Use it in a `with` or `async with` block. Leaving the block closes the stream, and an exception in the
    block aborts it. Dropping an open writer aborts the stream too.

    Attributes:
        op (Op): Ends when all readers have read the stream to its end. Cancelling it aborts the stream.
    """

    def __init__(self, node: object, core: _core.StreamWriter) -> None:
        self._node = node  # A stream keeps its node open.
        self._core = core
        self.op = Op(node, core.op())

    def write(self, data: object, *, copy: bool = True, timeout: float = 30) -> Op:
        """Adds a chunk to the stream, and waits while the window is full.

        A write that raises has added nothing, so you may repeat it.

        Args:
            data: The chunk, which is any data that `Node.put` takes.
            copy: If true, the call copies `data`. If false, readers copy straight from `data`.
            timeout: How long to wait for the readers to catch up, and for room in the pool.

        Returns:
            An operation that ends when you may change `data`. With `copy=True` it has already ended. With
            `copy=False` it ends once all readers have read the chunk.

        Raises:
            Timeout: The window was still full at the time limit.
            PoolFull: The pool had no room in time.
            Error: The stream is closed or aborted, or has lost all its readers.
        """
        seconds = _arguments.seconds(timeout, "timeout")
        flat = _nesting.Flat(data, borrowed=False)
        core = self._core.write(flat.metadata(), flat.leaves, bool(copy), seconds)
        return DONE if core is None else Op(self._node, core)

    def write_async(self, data: object, *, copy: bool = True, timeout: float = 30) -> Op:
        """Starts a `write`, with the same arguments, and returns at once.

        A stream never has a gap. So if this write fails, and you write again or close before its result has
        told you so, the stream is aborted.

        Returns:
            An operation that ends when you may change `data`. Await it, so that slow readers hold the writer
            back.
        """
        seconds = _arguments.seconds(timeout, "timeout")
        flat = _nesting.Flat(data, borrowed=False)
        return _Write(self, self._core.write_async(flat.metadata(), flat.leaves, bool(copy), seconds))

    def close(self) -> Op:
        """Ends the stream after the chunks that have been written. It does not wait for the readers.

        Returns:
            The writer's `op`. A process that is about to exit should wait for it.
        """
        self._core.close()
        return self.op

    def abort(self, reason: object = "no reason was given") -> None:
        """Ends the stream with an error, and returns once the memory of all its chunks is free.

        Args:
            reason: The text that readers get in their `Cancelled` error.
        """
        self._core.abort(str(reason).encode(errors="backslashreplace").decode())

    def __enter__(self) -> "StreamWriter":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if kind is None:
            self.close()
            return
        with contextlib.suppress(Unavailable):  # In a forked child.
            self.abort(f"{kind.__name__}: {error}".removesuffix(": "))

    async def __aenter__(self) -> "StreamWriter":
        return self

    async def __aexit__(self, *exception: Any) -> None:
        self.__exit__(*exception)


class StreamReader:
    """The reading end of a stream, which `Node.read_stream` returns.

    Iterate over it with `for` or `async for` to get the chunks in order. It closes when you leave its `with`
    or `async with` block, or drop it.
    """

    def __init__(self, node: object, core: _core.StreamReader, timeout: float) -> None:
        self._node = node
        self._core = core
        self._timeout = timeout
        self._chunks_in_this_turn = 0

    def read(
        self,
        *,
        out: object = None,
        select: object = None,
        only: str | Iterable[str] | None = None,
        timeout: float | None = None,
    ) -> Any:
        """Waits for the next chunk and returns it.

        If the call fails while the stream itself is intact, the chunk stays for the next read.

        Args:
            out: Your own tensors to receive into, as for `Node.get`.
            select: The part to read of each tensor, as for `Node.get`.
            only: The paths to read, as for `Node.get`.
            timeout: How long to wait. The default is the `timeout` of `Node.read_stream`.

        Returns:
            The chunk, as `Node.get` returns an item.

        Raises:
            EndOfStream: The last chunk has already been read. This error is also an `EOFError`.
            Timeout: No chunk came in time.
            NotFound: `timeout` is 0, and this node knows of no further chunk yet.
            Cancelled: The writer has aborted the stream.
            PeerLost: The writer died, closed its node or fell silent.
        """
        if out is None and select is None and only is None and timeout is None:
            chunk = self._core.try_read(_nesting.join, _ABSENT)
            if chunk is not _ABSENT:
                return chunk
        flat, call, join = self._call(out, select, only, timeout)
        if flat is not None and flat.torch_tensors:
            return _autograd.received(flat, self._core.read, call, join, flat)
        return self._core.read(call, join, flat)

    def read_async(
        self,
        *,
        out: object = None,
        select: object = None,
        only: str | Iterable[str] | None = None,
        timeout: float | None = None,
    ) -> Op:
        """Starts a `read`, with the same arguments, and returns at once.

        Returns:
            An operation whose result is the chunk. Reads get the chunks in the order of their calls.
        """
        flat, call, join = self._call(out, select, only, timeout)
        return _autograd.receiving(self, self._core.read_async(call), flat, join)

    def close(self) -> None:
        """Leaves the stream, and returns once the reads that were under way have ended."""
        self._core.close()

    def _call(
        self, out: object, select: object, only: object, timeout: float | None
    ) -> tuple[_nesting.Flat | None, tuple[object, ...], _nesting.Join]:
        flat = None if out is None else _nesting.Flat(out, borrowed=True, is_out=True)
        seconds = self._timeout if timeout is None else _arguments.seconds(timeout, "timeout")
        selection, parts = _pages.choice(select, only)
        join = _nesting.join if parts is None else _nesting.join_part
        return flat, (seconds, flat and flat.leaves, selection, parts), join

    def __iter__(self) -> "StreamReader":
        return self

    def __next__(self) -> Any:
        try:
            return self.read()
        except EndOfStream:
            raise StopIteration from None

    def __aiter__(self) -> "StreamReader":
        return self

    async def __anext__(self) -> Any:
        self._chunks_in_this_turn += 1
        if self._chunks_in_this_turn > _CHUNKS_IN_A_TURN:
            import asyncio  # noqa: PLC0415 - slow to import, and already loaded in a program that awaits.

            self._chunks_in_this_turn = 0
            await asyncio.sleep(0)
        chunk = self._core.try_read(_nesting.join, _ABSENT)
        try:
            return await self.read_async() if chunk is _ABSENT else chunk
        except EndOfStream:
            raise StopAsyncIteration from None

    def __enter__(self) -> "StreamReader":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> "StreamReader":
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()
