"""An object in a fresh process of its own, whose methods are called with a deadline."""

import contextlib
import ctypes
import importlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks.errors import BenchmarkError

_ROOT = Path(__file__).resolve().parent.parent
_PR_SET_PDEATHSIG = 1
# Left in the environment, these would make a row differ from its label.
_ENGINE_VARIABLES = ("TOWLINE_", "MC_", "UCX_", "NIXL_")


def load(name: str) -> Any:
    """The object that "module:attribute" names."""
    module, _, attribute = name.partition(":")
    return getattr(importlib.import_module(module), attribute)


class Worker:
    """Holds `load(factory)(*arguments)`. Leaving the `with` block kills the process."""

    def __init__(
        self, factory: str, *arguments: object, variables: Mapping[str, str], patience: float = 120
    ) -> None:
        self._patience = patience
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - closed in __exit__.
        self._pipe, far_end = Pipe()
        inherited = {
            name: text for name, text in os.environ.items() if not name.startswith(_ENGINE_VARIABLES)
        }
        with far_end:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.worker", str(far_end.fileno())],
                cwd=_ROOT,
                # The threads of NumPy's BLAS spin for a while after they start.
                env={**inherited, "OPENBLAS_NUM_THREADS": "1", **variables},
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[far_end.fileno()],
            )
        self._pipe.send((factory, arguments))

    def call(self, method: str, *arguments: object) -> Any:
        self.start(method, *arguments)
        return self.answer()

    def start(self, method: str, *arguments: object) -> None:
        self._method = method
        with contextlib.suppress(ConnectionError):  # `answer` finds that the process has ended.
            self._pipe.send((method, arguments))

    def answer(self) -> Any:
        method = self._method
        try:
            if not self._pipe.poll(self._patience):
                raise self._error(f"{method} did not return in {self._patience:g} s")
            failure, value = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.kill()
            raise self._error(f"a process ended with status {self._process.wait()} in {method}") from None
        if failure:
            raise self._error(failure)
        return value

    def await_stop(self) -> None:
        """For a call that stops its own process."""
        deadline = time.monotonic() + self._patience
        while not os.waitid(os.P_PID, self._process.pid, os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT):
            if self._pipe.poll(0.001) or time.monotonic() > deadline:
                self.answer()
                raise self._error(f"{self._method} did not stop its process")

    def resume(self) -> None:
        self._process.send_signal(signal.SIGCONT)

    def _error(self, message: str) -> BenchmarkError:
        size = os.fstat(self._log.fileno()).st_size
        tail = os.pread(self._log.fileno(), 300, max(size - 300, 0)).decode(errors="replace").strip()
        return BenchmarkError(f"{message} (last output: {tail.splitlines()[-1]})" if tail else message)

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.kill()
        self._process.wait()
        self._pipe.close()
        self._log.close()


def _serve(pipe: Connection) -> None:
    """Answers calls until one fails. If the object cannot be built, the first call is told why."""
    try:
        factory, arguments = pipe.recv()
        held = load(factory)(*arguments)
        while True:
            method, arguments = pipe.recv()
            pipe.send((None, getattr(held, method)(*arguments)))
    except BenchmarkError as error:
        failure = str(error)
    except ModuleNotFoundError as error:
        failure = f"not installed: {error}"
    except Exception as error:
        failure = f"{type(error).__name__}: {error}"
    pipe.send((failure, None))
    # Exiting now could break the pipe before the answer is read.
    while True:
        pipe.recv()


if __name__ == "__main__":
    # A process stuck inside an engine would not notice that its pipe has closed.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    _serve(Connection(int(sys.argv[1])))
