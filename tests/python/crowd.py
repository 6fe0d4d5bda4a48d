"""Many real nodes in one process, as the peers of a server that a test watches."""

import ctypes
import gc
import os
import pathlib
import re
import resource

import numpy as np

import towline
from endless import Endless, offer
from processes import Agent
from support import KIB, MIB, PATIENCE, pattern, same

# Too large to travel inline.
SIZE = 128 * KIB
# Enough chunks for several connections.
BULK = 2 * MIB


def _allow_many_files():
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


class Crowd:
    """Its nodes have numbers, and so have the items that they send. No two items are alike."""

    address = None

    def __init__(self, options):
        _allow_many_files()
        self._options = options
        self._nodes = {}
        self._ops = []

    def open(self, numbers):
        """Returns their addresses."""
        self._nodes = {number: towline.Node(**self._options) for number in numbers}
        return [node.address for node in self._nodes.values()]

    def start(self, server):
        """Each node reads its item at the server, pushes one there, and offers one."""
        for number, node in self._nodes.items():
            self._ops += [
                (node.get_async(server, f"down {number}", timeout=PATIENCE), number),
                (node.push(server, f"pushed {number}", item("pushed", number), timeout=PATIENCE), None),
                (node.put("up", item("up", number), copy=False), None),
            ]

    def finish(self):
        for op, number in self._ops:
            received = op.result(PATIENCE)
            assert number is None or same(received, item("down", number))
        self._ops.clear()

    def read_in_bulk(self, server):
        """All nodes at once. True if each has the exact bytes."""
        outs, expected = np.zeros((len(self._nodes), BULK), np.uint8), pattern(BULK)
        reads = zip(self._nodes.values(), outs, strict=True)
        ops = [node.get_async(server, "bulk", out=out, timeout=PATIENCE) for node, out in reads]
        return all(same(op.result(), expected) for op in ops)

    def linger(self, server):
        """Leaves each kind of work open at the server: a wait for a key, a watch, a lease and a push."""
        for number, node in self._nodes.items():
            self._ops += [
                node.watch(server),
                node.get_async(server, "absent", timeout=PATIENCE),
                # The pool holds one such item, so the second read keeps its lease while it waits for room.
                *(node.get_async(server, "large", timeout=PATIENCE) for _ in range(2)),
                node.push(server, f"stuck {number}", pattern(SIZE), copy=False, timeout=PATIENCE),
            ]

    def stream(self, server):
        """Has one node copy in both directions until it is gone."""
        node, out = next(iter(self._nodes.values())), Endless()
        self._ops += [
            node.get_async(server, "endless", out=out.array, timeout=PATIENCE),
            node.push(server, "endless", Endless(filled=True).array, copy=False, timeout=PATIENCE),
        ]
        out.await_bytes()

    def close(self):
        self._ops.clear()
        while self._nodes:
            self._nodes.popitem()[1].close(timeout=0)


def item(kind, number):
    return pattern(SIZE, 3 * number + ["down", "up", "pushed"].index(kind))


class Server(Agent):
    def __init__(self, options):
        _allow_many_files()
        super().__init__(options)

    def start_reads(self, addresses):
        """`addresses` are by number."""
        self._reads = {n: self.node.get_async(at, "up", timeout=PATIENCE) for n, at in addresses.items()}

    def offer_items(self, numbers):
        self._offers = [self.node.put(f"down {number}", item("down", number)) for number in numbers]

    def finish(self):
        for number, read in self._reads.items():
            assert same(read.result(), item("up", number))
            assert same(self.node.take(f"pushed {number}", timeout=PATIENCE), item("pushed", number))
        for op in self._offers:
            op.result(PATIENCE)
        self._reads = self._offers = None

    def offer_for_good(self, size):
        self.offer("large", size, readers=10**9, copy=False)
        offer(self.node)
        self._out = Endless()

    def start_endless_take(self):
        self.ops["endless"] = self.node.take_async("endless", out=self._out.array, timeout=PATIENCE)

    def await_endless_bytes(self):
        self._out.await_bytes()

    def fill_pool(self):
        self._hog = self.node.empty(self.node.stats()["pool_largest_gap"], "uint8")

    def free_pool(self):
        self._hog = None

    def holdings(self):
        maps = pathlib.Path("/proc/self/maps").read_text()
        return {
            "descriptors": len(os.listdir("/proc/self/fd")),
            "threads": sum(name != "towline-copy" for name in _thread_names()),
            "shared mappings": maps.count("memfd:towline"),
        }

    def thread_names(self):
        return sorted(_thread_names())

    def stacks(self):
        """Those of threads that have ended too. Each has a guard page."""
        spans = re.findall(r"^(\w+)-(\w+) ---p", pathlib.Path("/proc/self/maps").read_text(), re.M)
        return sum(int(end, 16) - int(start, 16) == resource.getpagesize() for start, end in spans)

    def heap_bytes(self):
        """What is allocated, in all arenas. The resident size would also count what malloc keeps."""
        gc.collect()
        libc = ctypes.CDLL(None)
        libc.mallinfo2.restype = _MallocInfo
        info = libc.mallinfo2()
        return info.uordblks + info.hblkhd


class _MallocInfo(ctypes.Structure):
    _names = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = [(name, ctypes.c_size_t) for name in _names.split()]


def _thread_names():
    for thread in pathlib.Path("/proc/self/task").iterdir():
        try:
            yield (thread / "comm").read_text().strip()
        except OSError:
            continue  # The thread has ended.
