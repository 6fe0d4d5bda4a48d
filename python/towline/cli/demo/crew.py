"""Starts the demo's worker processes, talks to them, and sees that none outlives the demo."""

import multiprocessing.connection
import signal
import subprocess
import time
from typing import TypeVar

import msgspec

import towline
from towline.cli import children
from towline.cli.demo import messages

_Reply = TypeVar("_Reply", bound=messages.Message)

# Longer than any deadline in a worker, so it only catches one that is frozen.
_REPLY_SECONDS = 120
_EXIT_SECONDS = 2


class Member:
    def __init__(self, role: str) -> None:
        self.role = role
        self.connection, theirs = multiprocessing.connection.Pipe()
        with theirs:
            self.process = children.start(
                "towline.cli.demo.worker",
                "serve",
                role,
                str(theirs.fileno()),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )

    def __str__(self) -> str:
        return f"{self.role} (pid {self.process.pid})"

    def loss(self) -> towline.PeerLost:
        status = children.reap(self.process, _EXIT_SECONDS)
        if status >= 0:
            return towline.PeerLost(f"{self} exited with status {status}")
        return towline.PeerLost(f"{self} was ended by signal {-status} ({signal.strsignal(-status)})")


class Crew:
    def __init__(self) -> None:
        self._members: list[Member] = []
        self._decoder = msgspec.msgpack.Decoder(messages.Reply)

    def hire(self, role: str) -> Member:
        self._members.append(Member(role))
        return self._members[-1]

    def ask(self, member: Member, request: messages.Request, expected: type[_Reply]) -> _Reply:
        """Waits for the reply. Raises the worker's error, or `PeerLost` as soon as any worker has died."""
        try:
            member.connection.send_bytes(msgspec.msgpack.encode(request))
            ready = multiprocessing.connection.wait([m.connection for m in self._members], _REPLY_SECONDS)
            if not ready:
                raise towline.Timeout(f"{member} did not answer for {_REPLY_SECONDS} s", reason="no_answer")
            for other in self._members:
                # A worker speaks only when asked, so this is the end of its connection.
                if other is not member and other.connection in ready:
                    raise other.loss()
            data = member.connection.recv_bytes()
        except (EOFError, ConnectionError):
            raise member.loss() from None
        reply = self._decoder.decode(data)
        if isinstance(reply, messages.Failed):
            raise getattr(towline, reply.error)(f"{member.role}: {reply.cause}")
        assert isinstance(reply, expected)
        return reply

    def close(self) -> None:
        for member in self._members:
            member.connection.close()
        deadline = time.monotonic() + _EXIT_SECONDS
        for member in self._members:
            children.reap(member.process, max(0, deadline - time.monotonic()))
