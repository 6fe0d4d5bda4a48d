"""An agent's node, its registered memory, and the peers that it knows."""

import collections
import contextlib
import math
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

import towline
from towline import _arguments, _core
from towline._adapting import open_node
from towline.compat._engine_node import listen_address, log
from towline.compat._replace import announce
from towline.compat.nixl import _errors, _metadata
from towline.compat.nixl._descs import Rows
from towline.compat.nixl._errors import logged, nixlBackendError, nixlInvalidParamError, nixlNotFoundError
from towline.compat.nixl._metadata import Peer, Regions

TIMEOUT_SECONDS = 60
# A note's name is its kind, and then the name of its sender.
NOTIFICATION, _METADATA, _INVALIDATION = b"n", b"m", b"i"
_METADATA_KEY = "nixl/metadata"
_NOTHING = _core.PreparedTransfer.of_pieces(True, [], [], [])


class Directory:
    """Any thread may use it. What peers have sent takes effect in the next call that could tell."""

    def __init__(self, name: str, listen_port: int | None) -> None:
        try:
            self.node = open_node(listen=listen_address("0.0.0.0", listen_port or 0), pool=0, device="cpu")
        except towline.Error as error:
            raise logged(nixlBackendError, error) from None
        announce("nixl", self.node.address)
        self.name, self.raw = name, self.node._core.raw()
        self.is_in_use = False
        self._is_listening = listen_port is not None
        self._lock = threading.RLock()
        self._registered: collections.Counter[tuple[int, int]] = collections.Counter()
        self._incarnation: int = self.node.stats()["incarnation"]
        self._own: Peer | None = None
        self._peers: dict[str, Peer] = {}
        self._notifications: dict[str, list[bytes]] = {}
        self._notes: collections.deque[tuple[_core.Op, Peer | None]] = collections.deque()
        self._fetches: list[towline.Op] = []
        self._on_change()

    def register(self, rows: Rows) -> None:
        try:
            self.raw.expose(rows[:, 0].tolist(), rows[:, 1].tolist())
        except towline.Error as error:
            raise logged(nixlBackendError, error) from None
        with self._lock:
            self.is_in_use = True
            self._registered.update(map(tuple, rows[:, :2].tolist()))
            self._on_change()

    def deregister(self, rows: Rows) -> None:
        """All or nothing. Once it has returned, no transfer touches that memory."""
        wanted = collections.Counter(map(tuple, rows[:, :2].tolist()))
        with self._lock:
            for (address, length), count in wanted.items():
                if self._registered[address, length] < count:
                    raise logged(nixlNotFoundError, f"{length} bytes at {address:#x} are not registered")
            for region, count in wanted.items():
                self._registered[region] -= count
                if not self._registered[region]:
                    del self._registered[region]
            self._on_change()
        try:
            for fence in [self.raw.withdraw(*region) for region in wanted.elements()]:
                fence.result(None, False)
        except towline.Error as error:
            raise logged(nixlBackendError, error) from None

    def own(self) -> Peer:
        with self._lock:
            if self._own is None:
                self._own = self._with(np.array(list(self._registered), np.uint64).reshape(-1, 2))
            return self._own

    def metadata(self, rows: Rows | None = None) -> bytes:
        """Of those rows, or else of all that is registered."""
        if rows is not None and (missing := self.own().regions.first_outside(rows[:, 0], rows[:, 1])):
            raise logged(nixlNotFoundError, f"{missing} is not registered")
        self.is_in_use = True
        return _metadata.encode(self.own() if rows is None else self._with(rows))

    def add(self, metadata: bytes) -> Peer:
        peer = _metadata.decode(metadata)
        if peer.name == self.name:
            raise logged(
                nixlInvalidParamError, f"the metadata is that of {self.name!r}, which is this agent's name"
            )
        with self._lock:
            self.is_in_use = True
            known = self._peers.get(peer.name)
            if known is not None and known.incarnation == peer.incarnation:
                known.regions |= peer.regions
                return known
            self._peers[peer.name] = peer
        return peer

    def remove(self, name: str) -> None:
        self._peers.pop(name, None)

    def forget(self, peer: Peer) -> None:
        """Unless its successor has been added since."""
        with self._lock:
            if self._is_current(peer):
                self.remove(peer.name)

    def find(self, name: str) -> Peer | None:
        self._catch_up()
        return self.own() if name == self.name else self._peers.get(name)

    def peer(self, name: str) -> Peer:
        if (found := self.find(name)) is None:
            raise logged(
                nixlNotFoundError, f"the agent {name!r} has not been added, or has been lost or removed"
            )
        return found

    def check_current(self, peer: Peer) -> None:
        if not self._is_current(peer) and peer.incarnation != self._incarnation:
            raise logged(nixlNotFoundError, f"the agent {peer.name!r} has been lost, removed or replaced")

    def notify(self, peer: Peer, message: bytes | None) -> None:
        """Without a message, it only connects."""
        self._send(peer.address, NOTIFICATION, message, peer)

    def take_notifications(self) -> dict[str, list[bytes]]:
        with self._lock:
            self._catch_up()
            taken, self._notifications = self._notifications, {}
        return taken

    def send_metadata(self, host: str, port: int, metadata: bytes | None) -> None:
        """None has the listener there forget this agent."""
        self._send(
            _arguments.address((host, port)), _METADATA if metadata else _INVALIDATION, metadata or b"", None
        )

    def fetch_metadata(self, host: str, port: int) -> None:
        with self._lock:
            self._fetches.append(self.node.get_async((host, port), _METADATA_KEY, timeout=TIMEOUT_SECONDS))

    def _with(self, rows: Rows) -> Peer:
        return Peer(self.name, self.node.address, self._incarnation, Regions(rows))

    def _is_current(self, peer: Peer) -> bool:
        known = self._peers.get(peer.name)
        return known is not None and known.incarnation == peer.incarnation

    def _on_change(self) -> None:
        self._own = None
        if self._is_listening:
            # Text is a plain value, and so needs no pool.
            self.node.put(_METADATA_KEY, _metadata.encode(self.own()).hex(), readers=2**62, ttl=math.inf)

    def _send(self, address: str, kind: bytes, text: bytes | None, peer: Peer | None) -> None:
        note = None if text is None else (kind + self.name.encode(), text)
        try:
            sent = self.raw.start(address, peer.incarnation if peer else 0, _NOTHING, note, TIMEOUT_SECONDS)
        except towline.Error as error:
            raise _errors.translated(error) from None
        assert sent is not None
        self._notes.append((sent, peer))

    def _catch_up(self) -> None:
        with self._lock:
            while self._notes and self._notes[0][0].done():
                sent, peer = self._notes.popleft()
                self._finish("a notification was not delivered", peer, sent.result, None, False)
            for fetch in [fetch for fetch in self._fetches if fetch.done()]:
                self._fetches.remove(fetch)
                if found := self._finish("metadata was not fetched", None, fetch.result):
                    self._add_if_sound(bytes.fromhex(found))
            for name, text in self.raw.take_notes():
                kind, sender = name[:1], name[1:].decode(errors="backslashreplace")
                if kind == NOTIFICATION:
                    self._notifications.setdefault(sender, []).append(text)
                elif self._is_listening:
                    self._add_if_sound(text) if kind == _METADATA else self.remove(sender)

    def _finish(self, failure: str, peer: Peer | None, result: Callable[..., Any], *arguments: object) -> Any:
        try:
            return result(*arguments)
        except towline.Error as error:
            log.error("%s: %s", failure, error)
            if peer is not None and _errors.is_disconnect(error):
                self.forget(peer)
            return None

    def _add_if_sound(self, metadata: bytes) -> None:
        with contextlib.suppress(_errors.nixlMismatchError, nixlInvalidParamError):  # These have been logged.
            self.add(metadata)
