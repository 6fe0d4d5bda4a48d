"""An agent's node, its registered memory, and the peers that it knows."""

import collections
import contextlib
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import towline
from towline import _arguments, _core
from towline.compat._listening import listen
from towline.compat._regions import withdraw
from towline.compat.nixl import _errors, _metadata
from towline.compat.nixl._descs import Rows
from towline.compat.nixl._errors import logged, nixlBackendError, nixlInvalidParamError, nixlNotFoundError
from towline.compat.nixl._inbox import Inbox
from towline.compat.nixl._metadata import Peer, Regions

TIMEOUT_SECONDS = 60
_NOTIFICATION, _METADATA, _INVALIDATION = b"n", b"m", b"i"
_METADATA_KEY = "nixl/metadata"
_NOTHING = _core.PreparedTransfer.of_pieces(True, [], [], [])
_TICK_SECONDS, _DRAIN_SECONDS = 0.1, 1


class Directory:
    """Any thread may use it. None waits for a lock, as finalisers call it under locks of their own."""

    def __init__(self, name: str, listen_port: int | None) -> None:
        try:
            self.node = listen("nixl", "0.0.0.0", listen_port or 0)
        except towline.Error as error:
            raise logged(nixlBackendError, error) from None
        self.name, self.raw = name, self.node._core.raw()
        self.is_in_use = self._is_closed = False
        self._is_listening = listen_port is not None
        # The core knows its regions.
        self.own = Peer(name, self.node.address, self.node.stats()["incarnation"], None)
        self._peers: dict[str, Peer] = {}
        self._inbox = Inbox()
        self._notes: collections.deque[tuple[_core.Op, Peer | None]] = collections.deque()
        self._fetches: list[towline.Op] = []
        self._catching_up = threading.Lock()
        self._publishing = threading.RLock()  # A finaliser may deregister memory.
        self._published: towline.Op | None = None
        self._changes: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._on_change()
        threading.Thread(target=self._run, name="towline-nixl", daemon=True).start()

    def close(self) -> None:
        deadline = time.monotonic() + _DRAIN_SECONDS
        with contextlib.suppress(towline.Unavailable):  # In a forked child.
            while self._notes and time.monotonic() < deadline and not self._is_closed:
                self._catch_up()
                time.sleep(0.001)
        self._is_closed = True
        self.node.close(0)

    def register(self, rows: Rows) -> None:
        rows = rows[rows[:, 1] > 0]
        try:
            self.raw.expose(rows[:, 0].tolist(), rows[:, 1].tolist())
        except towline.Error as error:
            raise logged(nixlBackendError, error) from None
        self.is_in_use = True
        self._on_change()

    def deregister(self, rows: Rows) -> None:
        """Once it has returned or raised, no transfer touches those rows that were registered."""
        if errors := withdraw(self.raw, rows[rows[:, 1] > 0, :2].tolist(), self._on_change):
            is_absent = isinstance(errors[0], towline.NotFound)
            raise logged(nixlNotFoundError if is_absent else nixlBackendError, errors[0])

    def first_unregistered(self, peer: Peer, addresses: Rows, lengths: Rows) -> int | None:
        if peer.regions is None:
            return self.raw.first_unexposed(np.ascontiguousarray(addresses), np.ascontiguousarray(lengths))
        return peer.regions.first_outside(addresses, lengths)

    def check_registered(self, peer: Peer, addresses: Rows, lengths: Rows) -> None:
        if (at := self.first_unregistered(peer, addresses, lengths)) is not None:
            piece = f"descriptor {at} ({lengths[at]} bytes at {addresses[at]:#x})"
            raise logged(nixlNotFoundError, f"{piece} is not in the registered memory of {peer.name!r}")

    def metadata(self, rows: Rows | None = None) -> bytes:
        """Of those rows, or else of all that is registered."""
        if rows is not None:
            self.check_registered(self.own, rows[:, 0], rows[:, 1])
        self.is_in_use = True
        return self._encode(rows)

    def add(self, metadata: bytes) -> Peer:
        peer = _metadata.decode(metadata)
        if peer.name == self.name:
            cause = f"the metadata is that of {self.name!r}, which is this agent's name"
            raise logged(nixlInvalidParamError, cause)
        self.is_in_use = True
        known = self._peers.setdefault(peer.name, peer)
        if known.incarnation != peer.incarnation:
            self._peers[peer.name] = peer
        elif known is not peer:
            known.learn(peer)
        return peer

    def remove(self, name: str) -> None:
        self._peers.pop(name, None)

    def forget(self, peer: Peer) -> None:
        """Unless its successor has been added since."""
        if self._is_current(peer):
            self.remove(peer.name)

    def find(self, name: str) -> Peer | None:
        self._catch_up()
        return self.own if name == self.name else self._peers.get(name)

    def peer(self, name: str) -> Peer:
        if (found := self.find(name)) is None:
            cause = f"the agent {name!r} has not been added, or has been lost or removed"
            raise logged(nixlNotFoundError, cause)
        return found

    def check_current(self, peer: Peer) -> None:
        if peer is not self.own and not self._is_current(peer):
            raise logged(nixlNotFoundError, f"the agent {peer.name!r} has been lost, removed or replaced")

    def notify(self, peer: Peer, message: bytes | None) -> None:
        """Without a message, it only connects."""
        self._send(peer.address, _NOTIFICATION, message, peer)

    def notification(self, message: bytes) -> tuple[bytes, bytes]:
        """The note that follows a transfer."""
        return self._note(_NOTIFICATION, message)

    def take_notifications(self) -> dict[str, list[bytes]]:
        self._inbox.was_asked = True
        self._catch_up(takes_notes=True)
        return self._inbox.take()

    def send_metadata(self, host: str, port: int, metadata: bytes | None) -> None:
        """None has the listener there forget this agent."""
        kind = _METADATA if metadata else _INVALIDATION
        self._send(_arguments.address((host, port)), kind, metadata or b"", None)

    def fetch_metadata(self, host: str, port: int) -> None:
        try:
            self._fetches.append(self.node.get_async((host, port), _METADATA_KEY, timeout=TIMEOUT_SECONDS))
        except towline.Error as error:
            raise _errors.translated(error) from None

    def _encode(self, rows: Rows | None) -> bytes:
        if rows is None:
            rows = np.frombuffer(self.raw.exposed(), np.uint64).reshape(-1, 2)
        return _metadata.encode(self.own, Regions(rows))

    def _is_current(self, peer: Peer) -> bool:
        known = self._peers.get(peer.name)
        return known is not None and known.incarnation == peer.incarnation

    def _on_change(self) -> None:
        """A fetch waits until the listener's metadata is up to date."""
        if self._is_listening:
            with self._publishing:
                self._changes.put(None)
                if self._published:
                    self._published.cancel_async()

    def _run(self) -> None:
        """What has to happen although the program makes no call."""
        with contextlib.suppress(towline.Unavailable):  # The node has been closed.
            while not self._is_closed:
                with contextlib.suppress(queue.Empty):
                    self._changes.get(timeout=_TICK_SECONDS)
                    self._publish()
                self._catch_up()

    def _publish(self) -> None:
        while not self._changes.empty():
            self._changes.get()
        # Text is a plain value, and so needs no pool.
        text = self._encode(None).hex()
        with self._publishing:
            if self._changes.empty():
                self._published = self.node.put(_METADATA_KEY, text, readers=None, ttl=None)
        time.sleep(_TICK_SECONDS / 10)  # A program that registers for each request has many changes.

    def _note(self, kind: bytes, text: bytes) -> tuple[bytes, bytes]:
        """A note's name is its kind, and then the name of its sender."""
        return kind + self.name.encode(), text

    def _send(self, address: str, kind: bytes, text: bytes | None, peer: Peer | None) -> None:
        note = None if text is None else self._note(kind, text)
        try:
            sent = self.raw.start(address, peer.incarnation if peer else 0, _NOTHING, note, TIMEOUT_SECONDS)
        except towline.Error as error:
            raise _errors.translated(error) from None
        assert sent is not None
        self._notes.append((sent, peer))

    def _catch_up(self, takes_notes: bool = False) -> None:
        if not self._catching_up.acquire(blocking=False):
            return
        try:
            while self._notes and self._notes[0][0].done():
                sent, peer = self._notes.popleft()
                failure = f"a notification to {peer.name!r} was" if peer else "metadata was"
                self._finish(f"{failure} not delivered", peer, sent.result, None, False)
            for fetch in [fetch for fetch in self._fetches if fetch.done()]:
                self._fetches.remove(fetch)
                if found := self._finish("metadata was not fetched", None, fetch.result):
                    self._add_if_valid(bytes.fromhex(found))
            # For a program that takes them they stay in the core, whose bound refuses senders and loses none.
            if takes_notes or self._is_listening or not self._inbox.was_asked:
                self._take_notes()
        finally:
            self._catching_up.release()

    def _take_notes(self) -> None:
        for name, text in self.raw.take_notes():
            kind, sender = name[:1], name[1:].decode(errors="backslashreplace")
            if kind == _NOTIFICATION:
                self._inbox.add(sender, text)
            elif self._is_listening and kind == _METADATA:
                self._add_if_valid(text)
            elif self._is_listening:
                self.remove(sender)

    def _finish(self, failure: str, peer: Peer | None, result: Callable[..., Any], *arguments: object) -> Any:
        try:
            return result(*arguments)
        except towline.Error as error:
            _errors.complain(f"{failure}: {error}")
            if peer is not None and _errors.is_disconnect(error):
                self.forget(peer)
            return None

    def _add_if_valid(self, metadata: bytes) -> None:
        with contextlib.suppress(_errors.nixlMismatchError, nixlInvalidParamError):  # These have been logged.
            self.add(metadata)
