"""The notifications that an agent has received, and that its program has not taken."""

import collections

from towline._adapting import warn_once
from towline.compat._log import log

_MOST, _MOST_BYTES = 65536, 64 << 20


class Inbox:
    """One thread at a time adds, and any may take. Past its bounds it drops the oldest."""

    def __init__(self) -> None:
        self.was_asked = False
        # Each has the bytes that were added before it.
        self._queue: collections.deque[tuple[int, str, bytes]] = collections.deque()
        self._added = 0

    def add(self, sender: str, message: bytes) -> None:
        self._queue.append((self._added, sender, message))
        self._added += len(message)
        try:
            while len(self._queue) > _MOST or self._added - self._queue[0][0] > _MOST_BYTES:
                self._queue.popleft()
                # Ray, for one, sends a notification with each read and never takes any.
                if self.was_asked:
                    warn_once("Notifications come faster than they are taken, so the oldest are dropped", log)
        except IndexError:  # Another thread has taken them.
            return

    def take(self) -> dict[str, list[bytes]]:
        taken: dict[str, list[bytes]] = {}
        while self._queue:
            try:
                _, sender, message = self._queue.popleft()
            except IndexError:
                break
            taken.setdefault(sender, []).append(message)
        return taken
