"""A large read between two processes, caught in mid-transfer."""

import functools
import time

import pytest

import towline
from processes import Buffer
from support import EMULATED, MIB, pattern, same, wait_until

SIZE = (24 if EMULATED else 128) * MIB
# Enough chunks to pass through every data connection.
SMALL = (8 if EMULATED else 16) * MIB
CANARY = 0xEE


class Missed(Exception):
    """The transfer got too far before the fault, so this run shows nothing."""


def until_caught(test):
    """Repeats a test until its fault has really come in mid-transfer."""

    @functools.wraps(test)
    def repeat(*arguments, **keywords):
        for _ in range(10):
            try:
                return test(*arguments, **keywords)
            except Missed:
                continue
        pytest.fail("the transfer ran to its end each time")

    return repeat


class Flight:
    """Starts a read of "big", and freezes the reader while most of the bytes are still to come."""

    def __init__(self, spawn, *, source=None, reader=None, put=None, get=None):
        self.source = spawn(**{"pool": 3 * SIZE, **(source or {})})
        self.reader = spawn(**(reader or {}))
        self.reader.watch()
        self.buffer = Buffer(SIZE)
        self.source.offer("big", SIZE, **{"copy": False, **(put or {})})
        self.exchange()
        self.reader.start(self.source.address, "big", self.buffer, **(get or {}))
        wait_until(lambda: self.buffer.array[0] or self.reader.done("big"), pause=0)
        self.reader.freeze()
        if self.buffer.array[SIZE // 2] or not self.buffer.array[0]:
            self.reader.kill()
            self.source.kill()
            raise Missed

    def exchange(self):
        """A whole read between the same two nodes. It follows whatever is left in their connections."""
        self.source.offer("small", SMALL, seed=9, copy=False)
        assert same(self.reader.read(self.source.address, "small"), pattern(SMALL, 9))
        self.source.result("small")

    def ends_in(self, error, match=None):
        """The read must fail so, unless it has outrun the fault, and then it must be exact."""
        try:
            self.reader.result("big")
        except towline.Error:
            with pytest.raises(error, match=match):
                raise
        else:
            assert self.is_exact()
            raise Missed

    def is_exact(self):
        return same(self.buffer.array, pattern(SIZE))

    def reuse_destination(self):
        """Writes canaries from the end, which a copy that wrongly goes on has yet to reach."""
        if self.buffer.array[-1]:
            raise Missed
        for part in reversed(self.buffer.array.reshape(-1, MIB)):
            part[:] = CANARY

    def stall(self, path):
        """Freezes the source. If that stops the read, lets the reader ask for chunks that come late."""
        self.source.freeze()
        if path.needs_the_source:
            self.reader.thaw()
            time.sleep(0.1)

    def destination_is_untouched(self):
        return self.buffer.array.min() == self.buffer.array.max() == CANARY
