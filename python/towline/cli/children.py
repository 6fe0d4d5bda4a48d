"""The processes that commands start, and the private nodes that they and their parents use."""

import contextlib
import multiprocessing.connection
import os
import queue
import secrets
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

import towline
from towline._text import printable

# The `peer_timeout` of a node that must not give up on a dial: a probe of RDMA takes seconds to fail.
DIAL_SECONDS = 15

_Reply = TypeVar("_Reply")
_EXIT_SECONDS = 2


class Parent:
    """A child's line to its command. The child exits when it closes, as it does if the command is killed."""

    def __init__(self, descriptor: int) -> None:
        self.at_exit = contextlib.ExitStack()
        self._connection = multiprocessing.connection.Connection(descriptor)
        self._requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        # On a thread of its own, so that the end is noticed in the middle of a request too.
        threading.Thread(target=self._listen, daemon=True).start()

    def receive(self, expected: Any) -> Any:
        return msgspec.msgpack.decode(self._requests.get(), type=expected)

    def reply(self, reply: object, error: str = "") -> None:
        """With `error`, which names a class in `towline`, the reply is its message."""
        with contextlib.suppress(OSError):  # The other end has closed, so this process is about to exit.
            self._connection.send_bytes(msgspec.msgpack.encode((error, reply)))

    def _listen(self) -> None:
        try:
            with self.at_exit, contextlib.suppress(EOFError, OSError):
                while True:
                    self._requests.put(self._connection.recv_bytes())
        finally:
            os._exit(0)


def _run(program: Callable[[Parent], None], descriptor: int) -> None:
    parent = Parent(descriptor)
    try:
        program(parent)
    except towline.Error as error:
        parent.reply(printable(str(error)), type(error).__name__)
        threading.Event().wait()  # Until the command has read that, and closes the line.


class Child:
    """A new Python that runs `program`. Its role is for messages, and for `ps` to show."""

    def __init__(self, role: str, program: Callable[[Parent], None]) -> None:
        self.role = role
        self.connection, theirs = multiprocessing.connection.Pipe()
        # With this process's import path, so that no file in the current directory stands in for a module.
        code = (
            f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import _run; "
            f"from {program.__module__} import {program.__name__} as main; _run(main, {theirs.fileno()})"
        )
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-c", code, role, *sys.path],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=2,  # By its number, so that the child gets the stand-in for a closed one too.
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # So that Ctrl-C reaches only this process, which ends the other.
            )

    def __str__(self) -> str:
        return f"{self.role} (pid {self.process.pid})"

    def reap(self, patience: float) -> int:
        try:
            return self.process.wait(patience)
        except subprocess.TimeoutExpired:
            self.process.kill()
            return self.process.wait()

    def loss(self) -> towline.PeerLost:
        status = self.reap(_EXIT_SECONDS)
        if status >= 0:
            return towline.PeerLost(f"{self} exited with status {status}")
        return towline.PeerLost(f"{self} was ended by signal {-status} ({signal.strsignal(-status)})")


class Crew:
    """The children of a command, none of which outlives it."""

    def __init__(self) -> None:
        self._children: list[Child] = []

    def start(self, role: str, program: Callable[[Parent], None]) -> Child:
        self._children.append(Child(role, program))
        return self._children[-1]

    def ask(self, child: Child, request: object, expected: type[_Reply], patience: float = 120) -> _Reply:
        """Waits for the reply. Raises the child's error, or `PeerLost` as soon as any child has died.

        The default patience is longer than any deadline in a child, so it only catches one that is frozen.
        """
        try:
            child.connection.send_bytes(msgspec.msgpack.encode(request))
            ready = multiprocessing.connection.wait([each.connection for each in self._children], patience)
            if not ready:
                raise towline.Timeout(f"{child} did not answer for {patience} s", reason="no_answer")
            for other in self._children:
                # A child speaks only when asked, so this is the end of its connection.
                if other is not child and other.connection in ready:
                    raise other.loss()
            error, reply = msgspec.msgpack.decode(child.connection.recv_bytes(), type=tuple[str, msgspec.Raw])
        except (EOFError, ConnectionError):
            raise child.loss() from None
        if error:
            raise getattr(towline, error)(f"{child.role}: {msgspec.msgpack.decode(reply)}")
        return msgspec.msgpack.decode(reply, type=expected)

    def close(self) -> None:
        for child in self._children:
            child.connection.close()
        deadline = time.monotonic() + _EXIT_SECONDS
        for child in self._children:
            child.reap(max(0, deadline - time.monotonic()))


def on_loopback() -> dict[str, Any]:
    """Keeps a command's node from taking the place of the one that the variables are meant for."""
    return {"listen": "127.0.0.1:0", "advertise": "", "ranks": [], "ranks_later": False, "store": False}


def private() -> dict[str, Any]:
    """The same for nodes that talk only to each other. Their token keeps all others out."""
    return {**on_loopback(), "token": secrets.token_hex(16)}
