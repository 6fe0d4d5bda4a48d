"""The processes of a measurement. Each is a new Python, whose failures become lines of the report."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from benchmarks.harness.errors import BenchmarkError
from remote import CallFailed, Interpreter, Remote, RemoteError

# Left in the environment, these would make a row differ from its label.
_ENGINE_VARIABLES = ("TOWLINE_", "MC_", "UCX_", "NIXL_")


class Worker(Remote):
    def __init__(
        self, factory: Any, arguments: Sequence[object], start: Interpreter, patience: float
    ) -> None:
        assert start.output
        self._log = start.output.fileno()
        super().__init__(factory, arguments, start=start, patience=patience)

    def answer(self) -> Any:
        try:
            return super().answer()
        except RemoteError as failure:
            error = failure.original() if isinstance(failure, CallFailed) else failure
        if isinstance(error, BenchmarkError | RemoteError):
            message = str(error)
        else:
            kind = "not installed" if isinstance(error, ModuleNotFoundError) else type(error).__name__
            message = f"{kind}: {error}"
        tail = os.pread(self._log, 300, max(os.fstat(self._log).st_size - 300, 0))
        lines = tail.decode(errors="replace").strip().splitlines()
        raise BenchmarkError(f"{message} (last output: {lines[-1]})" if lines else message)


class Crew(contextlib.ExitStack):
    """Starts workers, and kills them at the end of its `with` block."""

    def start(
        self,
        factory: str | Callable[..., object],
        *arguments: object,
        variables: Mapping[str, str] | None = None,
        under: Sequence[str] = (),
        patience: float = 120,
    ) -> Worker:
        inherited = {
            name: text for name, text in os.environ.items() if not name.startswith(_ENGINE_VARIABLES)
        }
        # The threads of NumPy's BLAS spin for a while after they start.
        variables = {**inherited, "OPENBLAS_NUM_THREADS": "1", **(variables or {})}
        log = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115 - the crew closes it.
        worker = Worker(factory, arguments, Interpreter(variables, under, log), patience)
        self.enter_context(worker)
        return worker
