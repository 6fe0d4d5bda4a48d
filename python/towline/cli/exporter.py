"""The process behind `towline run --metrics`, which serves the metrics of the command's processes.

`towline run` becomes the command, so that signals and the exit status are the command's own. The exporter
therefore runs beside it, and is not its child, for which a command might wait.
"""

import contextlib
import os
import time
from typing import NoReturn

from towline import _core, metrics
from towline._errors import Error, InvalidArgument, Unavailable, about
from towline._process_tree import ProcessTree
from towline._text import printable

_POLL_SECONDS = 0.05
_READY = b"\0"


def start(listen: str) -> None:
    """Returns once the port is open. It stays open until this process, or what it becomes, has ended."""
    listen = printable(listen).strip()
    try:
        if _core.parse_listen(listen)[1] == 0:
            raise InvalidArgument(f"{listen!r} has no port for Prometheus to scrape; give one, as in :9400")
    except Error as error:
        raise about("--metrics", error) from None
    command = os.getpid()
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.setsid()  # A Ctrl-C is for the command, whose metrics stay until it has ended.
            if os.fork() == 0:
                _serve(listen, command, writing)
        finally:
            os._exit(0)
    os.close(writing)
    with contextlib.suppress(ChildProcessError):  # If SIGCHLD is ignored.
        os.waitpid(child, 0)
    with open(reading, "rb") as pipe:
        answer = pipe.read()
    if answer != _READY:
        raise Unavailable(f"--metrics: {answer.decode() or 'the exporter has died'}")


def _serve(listen: str, command: int, pipe: int) -> NoReturn:
    # Whoever reads the command's output, or another of its pipes, must not have to wait for this process.
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # That of the listing has been closed.
            if os.get_inheritable(descriptor):
                os.dup2(nowhere, descriptor)
    # Unlike the number, the open file never comes to mean another process.
    status = os.open(f"/proc/{command}/stat", os.O_RDONLY)
    with open(pipe, "wb") as answer:
        try:
            metrics.start_server(ProcessTree(command), listen)
        except Error as error:
            answer.write(error.detail.encode())
            raise
        answer.write(_READY)
    with contextlib.suppress(ProcessLookupError):
        while os.pread(status, 4096, 0).rpartition(b")")[2].split()[0] != b"Z":
            time.sleep(_POLL_SECONDS)
    os._exit(0)
