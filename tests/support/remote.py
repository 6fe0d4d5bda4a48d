"""An object in another process, which a test or a benchmark can command, freeze and kill.

This imports only the standard library, as it also runs in the frameworks' environments, and in processes
whose memory is measured.
"""

import contextlib
import ctypes
import functools
import multiprocessing
import os
import pickle
import pkgutil
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, Any, NamedTuple

_SIGNAL_AT_PARENTS_DEATH = 1
_PATIENCE = 120


class RemoteError(RuntimeError):
    """A call has no result."""


class ProcessEnded(RemoteError):
    pass


class CallFailed(RemoteError):
    """The text is the traceback. The exception stays pickled, as its class may take seconds to import."""

    def __init__(self, text: str, pickled: bytes) -> None:
        super().__init__(text)
        self._pickled = pickled

    def original(self) -> Exception:
        try:
            error: Exception = pickle.loads(self._pickled)
        except Exception:
            return RemoteError(str(self))
        return error


class Proxy:
    """Stands for the object that `serve` holds at the other end of a pipe.

    Its methods are called as if it were here. An attribute is read by calling it.
    """

    def __init__(self, pipe: Connection, patience: float = _PATIENCE) -> None:
        self._pipe, self._patience, self._call = pipe, patience, "the constructor"

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)

        def call(*arguments: object, **keywords: object) -> Any:
            self.tell(name, *arguments, **keywords)
            return self.answer()

        return call

    def tell(self, name: str, /, *arguments: object, **keywords: object) -> None:
        """Queues a call, even for a frozen process."""
        self._call = name
        with contextlib.suppress(ConnectionError):  # `answer` finds that the process has ended.
            self._pipe.send((name, arguments, keywords))

    def has_answered(self) -> bool:
        return self._pipe.poll()

    def answer(self) -> Any:
        """The result of the oldest call that has had no answer."""
        return self._receive()

    def _receive(self) -> Any:
        try:
            if not self._pipe.poll(self._patience):
                raise RemoteError(f"{self._call} did not return in {self._patience:g} s")
            result, failure = self._pipe.recv()
        except (EOFError, ConnectionError):
            raise ProcessEnded(f"a process {self._fate()} in {self._call}") from None
        if failure:
            raise CallFailed(*failure)
        return result

    def _fate(self) -> str:
        return "ended"


class Interpreter(NamedTuple):
    """A new Python, which is slower to start than a fork. By default it has the present environment."""

    variables: Mapping[str, str] | None = None
    # A program that runs it.
    under: Sequence[str] = ()
    output: IO[bytes] | None = None


class Remote(Proxy):
    """Holds `factory(*arguments, **keywords)` in a process of its own, which a `with` block ends.

    The factory may be given as "module:name", so that only that process imports it. The object is built in
    the background, so that several can start at once. `start` is "forkserver", "fork" or an `Interpreter`.
    `environment` is added once the process runs.
    """

    def __init__(
        self,
        factory: str | Callable[..., object],
        arguments: Sequence[object] = (),
        keywords: Mapping[str, object] | None = None,
        *,
        start: str | Interpreter = "forkserver",
        environment: Mapping[str, str] | None = None,
        patience: float = _PATIENCE,
    ) -> None:
        ours, theirs = multiprocessing.Pipe()
        super().__init__(ours, patience)
        self._is_built = False
        build = functools.partial(_build, factory, arguments, keywords or {}, environment or {})
        with theirs:
            if isinstance(start, Interpreter):
                descriptor = theirs.fileno()
                program = f"import sys; sys.path[:] = sys.argv[1:]; import remote; remote._main({descriptor})"
                self._process: Any = subprocess.Popen(
                    [*start.under, sys.executable, "-c", program, *sys.path],
                    env=start.variables,
                    stdin=subprocess.DEVNULL,
                    stdout=start.output,
                    stderr=start.output,
                    pass_fds=[descriptor],
                )
                ours.send(build)
            else:
                context: Any = multiprocessing.get_context(start)
                self._process = context.Process(target=_hold, args=(theirs, build), daemon=True)
                self._process.start()
        self.pid: int = self._process.pid

    def ready(self) -> None:
        """Waits for the constructor."""
        if not self._is_built:
            self._is_built = True
            try:
                self._receive()
            except RemoteError:
                self.kill()
                raise

    def answer(self) -> Any:
        self.ready()
        return self._receive()

    def freeze(self) -> None:
        freeze(self.pid)

    def thaw(self) -> None:
        os.kill(self.pid, signal.SIGCONT)

    def is_frozen(self) -> bool:
        return set(_thread_states(self.pid)) == {"T"}

    def is_asleep(self) -> bool:
        return set(_thread_states(self.pid)) == {"S"}

    def kill(self) -> None:
        self._process.kill()
        self._exit_status()

    def shut_down(self) -> int | None:
        """Calls the object's `close`, lets the process exit, and returns its status."""
        self.close()
        self._pipe.send(None)
        return self._exit_status()

    def __enter__(self) -> "Remote":
        return self

    def __exit__(self, *exception: object) -> None:
        self.kill()
        self._pipe.close()

    def _exit_status(self) -> int | None:
        if isinstance(self._process, subprocess.Popen):
            return self._process.wait(self._patience)
        self._process.join(self._patience)
        status: int | None = self._process.exitcode
        return status

    def _fate(self) -> str:
        self._process.kill()
        return f"ended with status {self._exit_status()}"


def freeze(pid: int) -> None:
    """Returns once all threads of the process have stopped."""
    os.kill(pid, signal.SIGSTOP)
    deadline = time.monotonic() + _PATIENCE
    while set(_thread_states(pid)) - {"T"}:
        if time.monotonic() > deadline:
            raise RemoteError(f"process {pid} does not stop")
        time.sleep(0)


def _thread_states(pid: int) -> Iterator[str]:
    for thread in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(OSError):  # The thread has ended.
            yield (thread / "stat").read_text().rpartition(") ")[2][0]


def serve(pipe: Connection, held: object) -> None:
    """Answers a `Proxy`. Between calls, a method `work` of the object is repeated while it returns true."""
    work = getattr(type(held), "work", None)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            try:
                while work and work(held) and not pipe.poll(0.002):
                    pass
            except Exception as error:
                _give_up(pipe, error)
            if not _answer_next(pipe, held):
                return


def _answer_next(pipe: Connection, held: object) -> bool:
    """A function of its own, so that no argument outlives its call and passes for a leak."""
    if (request := pipe.recv()) is None:
        return False
    name, arguments, keywords = request
    try:
        member = getattr(held, name)
        pipe.send((member(*arguments, **keywords) if callable(member) else member, None))
    except Exception as error:
        _send_failure(pipe, error)
    return True


def _send_failure(pipe: Connection, error: Exception) -> None:
    try:
        pickled = pickle.dumps(error)
    except Exception:
        pickled = b""
    pipe.send((None, ("".join(traceback.format_exception(error)), pickled)))


def _give_up(pipe: Connection, error: Exception) -> None:
    """Answers with the error from here on, as a forked process's output is not that of the current test."""
    while True:
        _send_failure(pipe, error)
        pipe.recv()


def _build(
    factory: str | Callable[..., object],
    arguments: Sequence[object],
    keywords: Mapping[str, object],
    environment: Mapping[str, str],
) -> object:
    os.environ.update(environment)
    return (pkgutil.resolve_name(factory) if isinstance(factory, str) else factory)(*arguments, **keywords)


def _hold(pipe: Connection, build: Callable[[], object]) -> None:
    # A process that is stuck in a call would not notice that its pipe has closed.
    ctypes.CDLL(None).prctl(_SIGNAL_AT_PARENTS_DEATH, ctypes.c_ulong(signal.SIGKILL))
    # The parent ends a daemon at its exit. But a daemon may start no process, and vLLM's engines do.
    multiprocessing.current_process().daemon = False
    with contextlib.suppress(EOFError, ConnectionError):
        try:
            held = build()
        except Exception as error:
            _give_up(pipe, error)
        pipe.send((None, None))
        serve(pipe, held)


def _main(descriptor: int) -> None:
    pipe = Connection(descriptor)
    _hold(pipe, lambda: pipe.recv()())
