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
    """Made by `Node.open_stream`. Leaving its `with` block closes it, and an exception there aborts it."""

    def __init__(self, node: object, core: _core.StreamWriter) -> None:
        self._node = node  # A stream keeps its node open.
        self._core = core
        self.op = Op(node, core.op())
        """Ends when all readers have read to the end. Cancelling it aborts the stream."""

    def write(self, data: object, *, copy: bool = True, timeout: float = 30) -> Op:
        """Adds a chunk, and waits up to `timeout` while the window is full. If it raises, it has added none.

        The result ends when `data` may change: at once with `copy`, and else once all have read it.
        """
        seconds = _arguments.seconds(timeout, "timeout")
        flat = _nesting.Flat(data, borrowed=False)
        core = self._core.write(flat.metadata(), flat.leaves, bool(copy), seconds)
        return DONE if core is None else Op(self._node, core)

    def write_async(self, data: object, *, copy: bool = True, timeout: float = 30) -> Op:
        """Starts a `write` and returns at once. Await the result before you change `data`.

        A failure that you have not seen by the next write or the close aborts the stream.
        """
        seconds = _arguments.seconds(timeout, "timeout")
        flat = _nesting.Flat(data, borrowed=False)
        return _Write(self, self._core.write_async(flat.metadata(), flat.leaves, bool(copy), seconds))

    def close(self) -> Op:
        """Ends the stream after the chunks so far, and returns `op` without waiting for it."""
        self._core.close()
        return self.op

    def abort(self, reason: object = "no reason was given") -> None:
        """Readers get `Cancelled` with `reason`. Returns once the memory of all chunks is free."""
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
    """Made by `Node.read_stream`. It serves `for` and `async for`, and closes when it is dropped."""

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
        """The next chunk, as `Node.get` would return it. Raises `EOFError` after the last.

        After any other error the chunk stays for the next read, unless the stream itself has failed.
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
        """Starts a `read` and returns at once. Reads get the chunks in the order of their calls."""
        flat, call, join = self._call(out, select, only, timeout)
        return _autograd.receiving(self, self._core.read_async(call), flat, join)

    def close(self) -> None:
        """Leaves the stream, and returns once the reads under way have ended."""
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
