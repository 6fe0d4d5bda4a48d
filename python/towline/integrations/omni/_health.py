"""Keeps apart what `get` and `put` must report alike, for the log and for `health()`."""

import logging
import math
import threading
import time
from typing import Any

import towline
from towline._text import printable

log = logging.getLogger("towline.omni")

_COUNTERS = """puts gets bytes_put bytes_got not_ready withdrawn timeouts unreachable peer_lost refused
    pool_full errors expired_unread"""
_CAUSES: dict[type[BaseException], str] = {
    towline.NotFound: "not_ready",
    towline.Expired: "withdrawn",
    towline.Cancelled: "withdrawn",
    towline.Timeout: "timeouts",
    towline.PeerLost: "peer_lost",
    towline.Refused: "refused",
    towline.PoolFull: "pool_full",
}
# Callers poll every millisecond, so a problem that lasts is logged only this often. One that has not recurred
# for this long is forgotten, as nobody may call that sender again.
_PROBLEM_SECONDS = 60
# Some senders listen only from their first put, and their receivers poll before that.
_GRACE_SECONDS = 60


def let_warnings_through() -> None:
    """A stage's root logger has the level ERROR and no handler, which would hide why a request stalls."""
    ours = logging.getLogger("towline")
    if not (ours.level or logging.root.handlers) and logging.root.level > logging.WARNING:
        ours.setLevel(logging.WARNING)


def cause_of(error: Exception) -> str:
    return _CAUSES.get(type(error), "errors")


class Health:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counters = dict.fromkeys(_COUNTERS.split(), 0)
        # By what fails: its cause, the error's text, and when it was last logged and last seen.
        self._problems: dict[str, tuple[str, str, float, float]] = {}
        # Until when each may be unreachable without being a problem. An answer ends that.
        self._grace_ends: dict[str, float] = {}

    def count(self, name: str, amount: int = 1) -> None:
        with self._lock:
            self._counters[name] += amount

    def works(self, subject: str) -> None:
        with self._lock:
            self._grace_ends[subject] = -math.inf
            problem = self._problems.pop(subject, None)
        if problem:
            log.info("%s works again", printable(subject))

    def fails(self, subject: str, cause: str, error: object) -> None:
        now, text = time.monotonic(), printable(str(error))
        with self._lock:
            self._counters[cause] += 1
            if cause != "unreachable":
                self._grace_ends[subject] = -math.inf
            elif now < self._grace_ends.setdefault(subject, now + _GRACE_SECONDS):
                return
            earlier, _, logged, _ = self._problems.get(subject, ("", "", 0, 0))
            is_news = cause != earlier or now - logged > _PROBLEM_SECONDS
            self._problems[subject] = cause, text, now if is_news else logged, now
        if is_news:
            log.warning("%s failed (%s): %s", printable(subject), cause, text)

    def expired(self, count: int, first: str) -> None:
        self.count("expired_unread", count)
        subject = "a payload" if count == 1 else f"{count} payloads"
        log.warning("%s expired unread: %s", subject, printable(first))

    def report(self) -> dict[str, Any]:
        with self._lock:
            oldest = time.monotonic() - _PROBLEM_SECONDS
            self._problems = {subject: each for subject, each in self._problems.items() if each[3] > oldest}
            problems = {
                printable(subject): f"{cause}: {text}"
                for subject, (cause, text, *_) in self._problems.items()
            }
            return {"status": "degraded" if problems else "healthy", "problems": problems, **self._counters}
