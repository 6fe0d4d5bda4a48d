"""The thread that reads from a store, so that no caller waits beyond its deadline, and that reconnects."""

import collections
import contextlib
import enum
import logging
import math
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from towline.integrations.stores._backend import Backend, Rejected, Shape
from towline.integrations.stores._report import Report

_RETRY_SECONDS = 0.5
# A slow store answers `connect` and then stalls the next read, so each relapse doubles its rest.
_FIRST_REST_SECONDS = 0.25
_LONGEST_REST_SECONDS = 30
_RELAPSE_SECONDS = 60


class _State(enum.Enum):
    STARTING = enum.auto()
    UP = enum.auto()
    DOWN = enum.auto()
    CLOSED = enum.auto()


@dataclass
class _Request:
    wanted: Mapping[str, Shape]
    hits: dict[str, torch.Tensor] = field(default_factory=dict)
    ended: bool = False


class Reader:
    def __init__(self, backend: Backend, report: Report) -> None:
        self._backend = backend
        self._report = report
        self._changed = threading.Condition()
        self._state = _State.STARTING
        self._requests: collections.deque[_Request] = collections.deque()
        self._rest = _FIRST_REST_SECONDS
        self._failed_at = -math.inf
        self.thread = threading.Thread(target=self._run, name="towline-store-read", daemon=True)
        self.thread.start()

    @property
    def is_up(self) -> bool:
        return self._state is _State.UP

    @property
    def may_work(self) -> bool:
        return self._state in (_State.STARTING, _State.UP)

    def await_start(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._state is not _State.STARTING)

    def read(self, wanted: Mapping[str, Shape], timeout: float) -> dict[str, torch.Tensor]:
        """The hits that are complete after `timeout`. A store that is down costs no time."""
        request = _Request(wanted)
        with self._changed:
            if not self.may_work:
                return {}
            self._requests.append(request)
            self._changed.notify_all()
            in_time = self._changed.wait_for(lambda: request.ended, timeout)
            hits = dict(request.hits)
        if not in_time:
            self.fail("is too slow", f"a load took more than {timeout:g} s")
        return hits

    def fail(self, topic: str, cause: object) -> None:
        """Takes the store out of use until it answers again."""
        if self._is_closed():
            return
        self._report.error(f"{topic}, so all counts as a miss for now", cause)
        with self._changed:
            if self.may_work:
                now = time.monotonic()
                relapse = now - self._failed_at < _RELAPSE_SECONDS
                self._rest = min(2 * self._rest, _LONGEST_REST_SECONDS) if relapse else _FIRST_REST_SECONDS
                self._failed_at = now
                self._stop(_State.DOWN)

    def close(self) -> None:
        with self._changed:
            self._stop(_State.CLOSED)

    def _is_closed(self) -> bool:
        return self._state is _State.CLOSED

    def _stop(self, state: _State) -> None:
        self._state = state
        while self._requests:
            self._requests.pop().ended = True
        self._changed.notify_all()

    def _run(self) -> None:
        while self._connect():
            try:
                while self._serve_one():
                    pass
            except Exception as error:
                self.fail("has failed", error)
            self._sleep(self._rest)

    def _connect(self) -> bool:
        while not self._is_closed():
            try:
                self._backend.connect()
            except Exception as error:
                self.fail("cannot be reached", error)
                self._sleep(_RETRY_SECONDS)
                continue
            if self._state is _State.DOWN:
                self._report.say("answers again", "it is back in use", logging.INFO)
            with self._changed:
                if not self._is_closed():
                    self._state = _State.UP
                    self._changed.notify_all()
                    return True
        return False

    def _serve_one(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._requests or not self.is_up)
            if not self.is_up:
                return False
            request = self._requests[0]
        with contextlib.closing(self._backend.read(request.wanted)) as found:
            for key, value in found:
                if isinstance(value, Rejected):
                    self._report.error("has an entry that counts as a miss", f"{key!r}: {value}")
                    continue
                with self._changed:
                    if request.ended:
                        break
                    request.hits[key] = value
        with self._changed:
            if not request.ended:
                self._requests.popleft().ended = True
                self._changed.notify_all()
        return True

    def _sleep(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(self._is_closed, seconds)
