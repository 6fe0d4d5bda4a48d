"""Reads Towline's log, whose lines reach `logging` on the courier's thread, and so a little late."""

import logging
import threading

import pytest

from towline import _core


def await_the_courier():
    """Returns once each line that has been written so far has reached its handlers."""
    if any(thread.name == "towline-courier" for thread in threading.enumerate()):
        has_passed = threading.Event()
        _core.call_on_courier(has_passed.set)
        assert has_passed.wait(60), "the courier is stuck"


class Recorder(logging.Handler):
    """Has the `messages` that these loggers give from now on, for a process that `caplog` does not reach."""

    def __init__(self, *names, level=logging.WARNING):
        super().__init__(level)
        await_the_courier()
        self._messages = []
        for name in names:
            logging.getLogger(name).addHandler(self)

    @property
    def messages(self):
        await_the_courier()
        return self._messages

    def emit(self, record):
        self._messages.append(record.getMessage())


class _Delivered:
    def __init__(self, caplog):
        self._caplog = caplog

    def __getattr__(self, name):
        await_the_courier()
        return getattr(self._caplog, name)


@pytest.fixture
def caplog(caplog):
    """pytest's own, but never behind the log, and with no late lines of an earlier test."""
    await_the_courier()
    return _Delivered(caplog)
