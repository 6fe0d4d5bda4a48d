"""The processes that commands start, and the private nodes that they and their parents use."""

import contextlib
import logging
import multiprocessing.connection
import os
import queue
import secrets
import signal
import subprocess
import sys
import threading
import time
import typing
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import msgspec

import towline
from towline import _lifetime
from towline._text import printable

# The `peer_timeout` of a node that must not give up on a dial: a probe of RDMA takes seconds to fail.
DIAL_SECONDS = 15

_Request = TypeVar("_Request")
_Reply = TypeVar("_Reply")
_EXIT_SECONDS = 2


def _serve(answer: Callable[[Any], object], descriptor: int) -> None:
    """A child's whole life. A reply is a pair, whose first part is empty or names the class of an error."""
    connection = multiprocessing.connection.Connection(descriptor)
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    # On a thread of its own, so that the command's end is noticed in the middle of a request too.
    threading.Thread(target=_listen, args=(connection, requests), daemon=True).start()
    expected = typing.get_type_hints(answer)["request"]
    while True:
        try:
            reply = "", answer(msgspec.msgpack.decode(requests.get(), type=expected))
        except towline.Error as error:
            reply = type(error).__name__, printable(str(error))
        with contextlib.suppress(OSError):  # The other end has closed, so this process is about to exit.
            connection.send_bytes(msgspec.msgpack.encode(reply))


def _listen(connection: multiprocessing.connection.Connection, requests: queue.SimpleQueue[bytes]) -> None:
    """Ends the child when its connection closes, as that does even if the command is killed."""
    try:
        with contextlib.suppress(EOFError, OSError):
            while True:
                requests.put(connection.recv_bytes())
        signal.alarm(_EXIT_SECONDS)  # A node may be stuck in a driver.
        logging.disable()  # An offer that is left unread is no news to the command's user.
        for node in _lifetime.nodes():
            node.close(timeout=0)
    finally:
        os._exit(0)


class Child(Generic[_Request]):
    """A new Python that calls `answer` for each request. Its role is for messages, and for `ps` to show."""

    def __init__(self, role: str, answer: Callable[[_Request], object]) -> None:
        self.role = role
        self.connection, theirs = multiprocessing.connection.Pipe()
        # With this process's import path, so that no file in the current directory stands in for a module.
        code = (
            f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import _serve; "
            f"from {answer.__module__} import {answer.__name__} as answer; _serve(answer, {theirs.fileno()})"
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
    """The children of a command. They end with the `with` block, and none outlives the command."""

    def __init__(self) -> None:
        self._children: list[Child[Any]] = []

    def __enter__(self) -> "Crew":
        return self

    def __exit__(self, *_: object) -> None:
        for child in self._children:
            child.connection.close()
        deadline = time.monotonic() + _EXIT_SECONDS
        for child in self._children:
            child.reap(max(0, deadline - time.monotonic()))

    def start(self, role: str, answer: Callable[[_Request], object]) -> Child[_Request]:
        """`answer` is a function of a module. The annotation of its parameter `request` decodes each one."""
        self._children.append(Child(role, answer))
        return self._children[-1]

    def ask(
        self, child: Child[_Request], request: _Request, expected: type[_Reply], patience: float = 120
    ) -> _Reply:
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


def on_loopback() -> dict[str, Any]:
    """Keeps a command's node from taking the place of the one that the variables are meant for."""
    return {"listen": "127.0.0.1:0", "advertise": "", "ranks": [], "ranks_later": False, "store": False}


def private() -> dict[str, Any]:
    """The same for nodes that talk only to each other. Their token keeps all others out."""
    return {**on_loopback(), "token": secrets.token_hex(16)}
