"""The payloads that a connector has put, until they are read or have expired."""

import threading
import time

import towline
from towline._adapting import error_of
from towline.integrations.omni._health import Health

_SWEEP_SECONDS = 1


class Offers:
    def __init__(self, health: Health) -> None:
        self._health = health
        self._lock = threading.Lock()
        self._ops: dict[str, towline.Op] = {}
        self._reap_at = 0
        self._next_sweep = 0.0

    def add(self, key: str, op: towline.Op) -> None:
        with self._lock:
            self._ops[key] = op
            is_due = len(self._ops) > self._reap_at
        if is_due:
            self.reap()

    def wait(self, key: str, timeout: float) -> bool:
        op = self._ops.get(key)
        return op is None or not isinstance(error_of(op, timeout), towline.Pending | towline.Unfenced)

    def sweep(self) -> None:
        """Reaps now and then. The chunk adapter asks after each send, however long the backlog."""
        if (now := time.monotonic()) >= self._next_sweep:
            self._next_sweep = now + _SWEEP_SECONDS
            self.reap()

    def reap(self) -> None:
        """Forgets the offers that have ended, whose memory is already free, and reports the unread."""
        with self._lock:
            ended = [self._ops.pop(key) for key, op in list(self._ops.items()) if op.done()]
            # Doubling keeps the cost of a put constant under a backlog.
            self._reap_at = 2 * len(self._ops)
        if unread := [str(error) for error in map(error_of, ended) if isinstance(error, towline.Expired)]:
            self._health.expired(len(unread), unread[0])
