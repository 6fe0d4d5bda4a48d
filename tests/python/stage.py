"""A process on one of a test's hosts, and the transfers that tests make between two of them."""

import contextlib
import logging
import os
import pathlib
import resource
import socket
import threading

import numpy as np

import towline
from engines import Engine
from logs import Recorder
from processes import Agent
from support import ALWAYS_ATTACH, MIB, PATIENCE, pattern, same

# Enough chunks for every stream.
SIZE = 6 * MIB
OPTIONS = {"pool": "32MiB", "prefault": False, "peer_timeout": 60, "token": "secret", "streams": 4}
OPTIONS |= ALWAYS_ATTACH


class Stage(Agent):
    """A process with a node, perhaps a drop-in engine too, and limits that a test sets."""

    def __init__(self, options):
        self._log = Recorder("towline", level=logging.NOTSET)
        super().__init__(options)
        self._options = options
        self._hoard = []

    def restart(self):
        self.node.close(0)
        self.node = towline.Node(**self._options)
        return self.node.address

    def squat(self, incarnation, hangs_up):
        """Takes the name of another node's Unix socket, and then says nothing to its callers."""
        self._squatter = socket.socket(socket.AF_UNIX)
        self._squatter.bind(f"\0towline-{incarnation:x}")
        self._squatter.listen()

        def hang_up():
            while True:
                self._squatter.accept()[0].close()

        if hangs_up:
            threading.Thread(target=hang_up, daemon=True).start()

    def log(self):
        return "\n".join(self._log.messages)

    def has_taken(self, key):
        return same(self.node.take(key, timeout=PATIENCE), pattern(SIZE))

    def start_engine(self, host, **options):
        """Returns its port, and the address of a region that holds zeros."""
        self.engine = Engine({**OPTIONS, "host": host, **options})
        self._region = np.zeros(SIZE, np.uint8)
        return self.engine.get_rpc_port(), self.engine.hold(self._region)

    def write(self, peer, address):
        return self.engine.transfer_sync_write(peer, self.engine.hold_pattern(SIZE), address, SIZE)

    def was_written(self):
        return same(self._region, pattern(SIZE))

    def engine_stats(self):
        return self.engine.stats()

    def leave_descriptors(self, count):
        """Lowers the limit to 256, and takes all but `count` of those."""
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        with contextlib.suppress(OSError):
            while True:
                self._hoard.append(os.dup(0))
        for _ in range(count):
            os.close(self._hoard.pop())

    def free_descriptors(self):
        while self._hoard:
            os.close(self._hoard.pop())

    def make_node(self, **options):
        self.other = towline.Node(**options)

    def take_memory(self, size):
        self._taken = np.ones(size, np.uint8)

    def threads(self):
        return [(task / "comm").read_text().strip() for task in pathlib.Path("/proc/self/task").iterdir()]


def start(host, **options):
    return host.spawn(Stage, **{**OPTIONS, **options})


def gets(caller, peer, address=None, timeout=PATIENCE, **options):
    peer.offer("got", SIZE, **{"copy": False, **options})
    return same(caller.read(address or peer.address, "got", timeout=timeout), pattern(SIZE))


def pushes(caller, peer, address=None, timeout=PATIENCE, **options):
    caller.push(address or peer.address, "pushed", SIZE, timeout=timeout, **{"copy": False, **options})
    caller.result("pushed")
    return peer.has_taken("pushed")


def writes(caller, peer, host, both=None, **options):
    """Through the drop-in, to an engine that peers know by `host`."""
    caller.start_engine("127.0.0.1", **(both or {}))
    port, region = peer.start_engine(host, **(both or {}), **options)
    assert caller.write(f"{host}:{port}", region) == 0, caller.log()
    return peer.was_written()


def routes(stage):
    return stage.stats()["bytes_by_route"]


def reason(stage):
    (peer,) = stage.stats()["peers"].values()
    return peer["reason"]
