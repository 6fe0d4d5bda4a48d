"""The standard streams of a command, which may be closed, full, or a terminal that has hung up."""

import errno
import io
import logging
import os
import signal
import sys
from typing import Any, TextIO


class OutputLost(Exception):
    """Standard output takes no more. It is no OSError, which argparse and rich would handle their own way."""

    def __init__(self, error: OSError, is_terminal: bool) -> None:
        super().__init__(f"cannot write the output: {error.strerror}")
        self.signal: int | None = None
        """The one that ends other commands in this case, without a word."""
        if error.errno == errno.EPIPE:
            self.signal = signal.SIGPIPE
        elif error.errno == errno.EIO and is_terminal:
            self.signal = signal.SIGHUP


class _ErrorFile(io.FileIO):
    """Drops what it cannot write, so that nothing is left to fail again as Python exits."""

    def __init__(self, descriptor: int) -> None:
        super().__init__(descriptor, "w", closefd=False)
        self._is_terminal = super().isatty()

    def isatty(self) -> bool:
        """Also after a hang-up. Otherwise rich would stop drawing, and no write would reveal it."""
        return self._is_terminal

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            self._on_failure(error)
            return len(data)

    def _on_failure(self, error: OSError) -> None:
        """There is nowhere to report it."""


class _OutputFile(_ErrorFile):
    _has_failed = False

    def _on_failure(self, error: OSError) -> None:
        if not self._has_failed:
            self._has_failed = True
            raise OutputLost(error, self.isatty())


def guard() -> None:
    """From here on the first failed write to standard output raises `OutputLost`, and no other does."""
    # Otherwise a socket would get a closed stream's number, and with it all that is printed. Writes still
    # fail, and a command that this process becomes finds the stream closed.
    while (descriptor := os.open(os.devnull, os.O_RDONLY)) <= 2:
        pass
    os.close(descriptor)
    if sys.stdout is sys.__stdout__:  # Or else a caller of `main` has put its own there.
        sys.stdout = _text(_OutputFile(1), sys.stdout)
    if sys.stderr is sys.__stderr__:
        sys.stderr = _text(_ErrorFile(2), sys.stderr)


def start_serving(announcement: str) -> None:
    """Prints a server's one line. Its clients depend on neither its output nor its terminal."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        print(announcement, flush=True)
    except OutputLost as error:
        logging.getLogger("towline").warning("%s; it would say: %s", error, announcement)


def _text(file: io.FileIO, original: TextIO | None) -> TextIO:
    return io.TextIOWrapper(
        io.BufferedWriter(file),
        encoding=original.encoding if original else "utf-8",
        errors="backslashreplace",  # The locale may lack a name's characters.
        line_buffering=file.isatty() or file.fileno() == 2,
    )
