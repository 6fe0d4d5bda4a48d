"""A Mooncake client in a process of its own.

Its calls may block or hold the GIL, and after a failure it may still write into their buffer. Killing the
process is the only way to stop that, and it frees the buffer too.
"""

import contextlib
import json
import logging
import mmap
import os
import socket
import subprocess
import sys
from pathlib import Path
from typing import Any

from towline import Unavailable
from towline.integrations.stores._report import log

_PROGRAM = Path(__file__).with_name("_mooncake_child.py")
# The master keeps them beside the values, which therefore stay as vLLM reads them.
_CHECKSUMS = {"MOONCAKE_STORE_CHECKSUM": "1"}


class Process:
    """One thread makes the calls. Any may end it."""

    def __init__(self) -> None:
        self._memory = os.fdopen(os.memfd_create("towline-store"), "r+b", buffering=0)
        self._buffer: mmap.mmap | None = None
        self._channel, theirs = socket.socketpair()
        descriptors = theirs.fileno(), self._memory.fileno()
        # Mooncake writes several lines for each start and for each failure.
        output = None if log.isEnabledFor(logging.DEBUG) else subprocess.DEVNULL
        with theirs:
            self._child = subprocess.Popen(
                [sys.executable, _PROGRAM, *map(str, (*descriptors, os.getpid()))],
                env={**_CHECKSUMS, **os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    @property
    def is_alive(self) -> bool:
        return self._child.poll() is None

    def buffer(self, size: int) -> memoryview:
        """The bytes that `get` fills and `put` reads."""
        if self._buffer is None or len(self._buffer) < size:
            self._memory.truncate(1 << size.bit_length())
            self._buffer = mmap.mmap(self._memory.fileno(), 0)
        return memoryview(self._buffer)[:size]

    def call(self, timeout: float, name: str, *arguments: object) -> Any:
        line = b""
        try:
            self._channel.settimeout(timeout)
            self._channel.sendall(json.dumps([name, *arguments]).encode() + b"\n", socket.MSG_NOSIGNAL)
            with self._channel.makefile("rb") as answers:
                line = answers.readline()
        except TimeoutError:
            raise Unavailable(f"Mooncake's {name} took more than {timeout:g} s", reason="no_answer") from None
        except ConnectionError:
            pass
        answer = json.loads(line) if line.endswith(b"\n") else {"error": "its process has ended"}
        if "error" in answer:
            raise Unavailable(f"Mooncake's {name} failed: {answer['error']}")
        return answer["result"]

    def end(self, grace: float = 0) -> None:
        with contextlib.suppress(OSError):
            self._channel.shutdown(socket.SHUT_RDWR)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(grace)
        self._child.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # It may be stuck in a driver.
            self._child.wait(1)
        self._channel.close()
        self._memory.close()
