"""Every call that can wait, set up so that it does."""

import socket
import sys
import threading
import time
from pathlib import Path

import towline
from engines import Engine
from support import KIB, MIB, PATIENCE, wait_until

_LONG = 10 * PATIENCE
_OPTIONS = {"prefault": False, "peer_timeout": _LONG}

CALLS = {
    "get": lambda s: s.node.get(s.node.address, "absent", timeout=_LONG),
    "get while dialling": lambda s: s.node.get(s.mute, "key", timeout=_LONG),
    "get for room": lambda s: s.node.get(s.node.address, "offered", timeout=_LONG),
    "take": lambda s: s.node.take("absent", timeout=_LONG),
    "put for room": lambda s: s.node.put("key", s.data, timeout=_LONG),
    "push for room": lambda s: s.node.push(s.mute, "key", s.data, timeout=_LONG),
    "empty": lambda s: s.node.empty(1, "uint8", timeout=_LONG),
    "keep": lambda s: s.node.keep("content", s.data, timeout=_LONG),
    "result of a get": lambda s: s.node.get_async(s.node.address, "absent", timeout=_LONG).result(),
    "result of a take": lambda s: s.node.take_async("absent", timeout=_LONG).result(_LONG),
    "result of a put": lambda s: s.node.put("key", s.data, copy=False).result(),
    "result of a push": lambda s: s.push().result(),
    "cancel at": lambda s: s.node.cancel("key", at=s.mute, timeout=_LONG),
    "watch": lambda s: s.node.watch(s.mute),
    "poll": lambda s: s.node.watch().poll(None),
    "close": lambda s: (s.push(), s.node.close(_LONG)),
    "drop-in read": lambda s: s.engine.transfer_sync_read(s.mute, s.region, s.region, KIB),
    "drop-in write": lambda s: s.engine.transfer_sync_write(s.mute, s.region, s.region, KIB),
    "drop-in submit": lambda s: s.engine.transfer_submit_write(s.mute, s.region, s.region, KIB),
    "drop-in probe": lambda s: s.engine.send_probe(s.mute),
}


class Standstill:
    """A node whose pool is full, an engine, and the address of a port that accepts and never answers."""

    def __init__(self):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.mute = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.node = towline.Node(pool=MIB, **_OPTIONS)
        self.data = bytearray(128 * KIB)
        self._hog = self.node.empty(MIB, "uint8")
        self._offer = self.node.put("offered", self.data, copy=False)
        self.engine = Engine({**_OPTIONS, "MC_TRANSFER_TIMEOUT": _LONG})
        self.region = self.engine.hold_pattern(KIB)

    def push(self):
        return self.node.push(self.mute, "key", self.data, copy=False, timeout=_LONG)

    def work_under_way(self):
        kinds = "gets", "takes", "pushes", "offers", "pool_waiters"
        counts = {kind: self.node.stats()[kind] + self.engine.stats()[kind] for kind in kinds}
        counts["offers"] -= not self._offer.done()
        return {kind: count for kind, count in counts.items() if count}

    def close(self):
        self.node.close(timeout=0)
        self.engine.close()
        self._listener.close()


def await_sleep(thread):
    """Returns once `thread` stays asleep at one instruction inside the package."""

    def place():
        frame = sys._current_frames()[thread.ident]
        state = Path(f"/proc/self/task/{thread.native_id}/stat").read_text().rpartition(") ")[2][0]
        is_inside = frame.f_globals["__name__"].startswith("towline")
        return is_inside and state == "S" and (frame.f_code, frame.f_lasti)

    def stays():
        first = place()
        return first and all(time.sleep(0.01) or place() == first for _ in range(2))

    wait_until(stays)


def start_in_thread(call, *arguments):
    """The thread's `errors` lists the error in which the call has ended."""

    def run():
        try:
            call(*arguments)
        except towline.Error as error:
            thread.errors.append(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.errors = []
    thread.start()
    return thread
