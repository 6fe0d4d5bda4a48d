"""Brings the metrics of a tree of processes to the one that serves them.

Each process that has metrics answers on an abstract Unix socket, and is asked at each scrape. So the values
are current also while an engine takes no steps, and a process that is killed leaves nothing behind.
"""

import contextlib
import json
import os
import re
import secrets
import select
import socket
import struct
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from prometheus_client.core import GaugeMetricFamily, Metric, Sample
from prometheus_client.registry import Collector

from towline import metrics
from towline._adapting import warn_once

_PREFIX = "towline-metrics/"
_NAME = re.compile(rf"@({_PREFIX}(\d+)/\w+)$".encode(), re.MULTILINE)
# For all processes together. Prometheus gives a scrape 10 s.
_ANSWER_SECONDS = 2
_UNANSWERED = "towline_unanswered_processes", "Processes that did not answer, whose series are missing"

_lock = threading.RLock()  # A signal handler or a finaliser may make a node too.
_listener: socket.socket | None = None


def answer_scrapes() -> None:
    """Lets processes of this user, and root, read this process's metrics until it exits."""
    global _listener
    with _lock:
        if _listener is not None:
            return
        try:
            listener = socket.socket(socket.AF_UNIX)
            # With a random end, no other user can take the name first.
            listener.bind(f"\0{_PREFIX}{os.getpid()}/{secrets.token_hex(8)}")
            listener.listen()
        except OSError as error:  # The transfers matter more.
            return warn_once(f"The metrics of this process cannot be served: {error}")
        _listener = listener
        threading.Thread(target=_answer, args=[listener], name="towline-metrics", daemon=True).start()


def _answer(listener: socket.socket) -> None:
    while True:
        try:
            with listener.accept()[0] as asker:
                if _credentials(asker)[1] in (0, os.geteuid()):
                    asker.settimeout(_ANSWER_SECONDS)
                    asker.sendall(_encode(metrics.OwnProcess().collect()))
                asker.shutdown(socket.SHUT_WR)  # A child that was forked meanwhile has the descriptor too.
        except OSError:  # The asker has given up, or descriptors are short.
            time.sleep(0.01)
        except Exception as error:  # This scrape goes unanswered, but the next may not.
            warn_once(f"The metrics of this process cannot be read: {error!r}")


def _forget_parent() -> None:
    global _lock, _listener
    if _listener is not None:
        _listener.close()
    _lock, _listener = threading.RLock(), None


class ProcessTree(Collector):
    """The metrics of the process `root` and of all its descendants."""

    def __init__(self, root: int) -> None:
        self._root = root
        self._lock = threading.Lock()
        # The requests that have had no answer in time, by the names of their sockets.
        self._overdue: dict[bytes, socket.socket] = {}

    def collect(self) -> Iterator[Metric]:
        with self._lock:
            families, unanswered = self._ask_all(), len(self._overdue)
        if families or unanswered:
            yield from metrics.merged(families)
            yield GaugeMetricFamily(*_UNANSWERED, unanswered)

    def _ask_all(self) -> list[Metric]:
        """vLLM collects on its event loop, so only the first scrape waits for a process that is frozen."""
        for name in [name for name, asker in self._overdue.items() if _has_input(asker)]:
            self._overdue.pop(name).close()
        names = set(_NAME.findall(Path("/proc/net/unix").read_bytes()))
        asked = {
            name: asker
            for name, pid in sorted(names)
            if name not in self._overdue
            and self._root in _lineage(int(pid))
            and (asker := _ask(name, int(pid)))
        }
        families: list[Metric] = []
        deadline = time.monotonic() + _ANSWER_SECONDS
        for name, asker in asked.items():
            try:
                families += _decode(_read(asker, deadline))
                asker.close()
            except (OSError, ValueError):
                self._overdue[name] = asker
        return families


def _ask(name: bytes, pid: int) -> socket.socket | None:
    """None if the process has exited, or the socket is not its own."""
    asker = socket.socket(socket.AF_UNIX)
    asker.setblocking(False)
    # Anyone can choose such a name, and containers that share a network share the names.
    if asker.connect_ex(b"\0" + name) == 0 and _credentials(asker)[0] == pid:
        return asker
    asker.close()
    return None


def _has_input(connection: socket.socket) -> bool:
    """Also if the other end has gone."""
    poller = select.poll()
    poller.register(connection, select.POLLIN)
    return bool(poller.poll(0))


def _lineage(pid: int) -> Iterator[int]:
    """The process and its ancestors, as far as they exist."""
    with contextlib.suppress(OSError):
        while pid:
            parent = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
            yield pid
            pid = parent


def _credentials(connection: socket.socket) -> tuple[int, int]:
    """The process and the user at the other end."""
    pid, user, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return pid, user


def _read(connection: socket.socket, deadline: float) -> bytes:
    """What has arrived is read also after the deadline, so a frozen process costs no other its series."""
    parts: list[bytes] = []
    while True:
        connection.settimeout(max(deadline - time.monotonic(), 0))
        if not (part := connection.recv(1 << 16)):
            return b"".join(parts)
        parts.append(part)


def _encode(families: Iterable[Metric]) -> bytes:
    return json.dumps(
        [[one.name, one.documentation, one.type, [sample[:3] for sample in one.samples]] for one in families]
    ).encode()


def _decode(answer: bytes) -> Iterator[Metric]:
    for name, text, kind, samples in json.loads(answer):
        family = Metric(name, text, kind)
        family.samples = [Sample(*sample) for sample in samples]
        yield family


os.register_at_fork(after_in_child=_forget_parent)
