"""A process with one node. It has a thread for each player, which does that player's jobs one at a time."""

import collections
import contextlib
import ctypes
import gc
import mmap
import os
import pathlib
import re
import sys
import threading
import time
from dataclasses import dataclass

import numpy as np

import towline
from cargo import BAY, spoil, strays
from remote import serve
from support import KIB

_FIXED_UNLESS_TAKEN = 0x100000
# So that a footprint has no memory that is free: threads cache none, and malloc_trim reaches all.
ENVIRONMENT = {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.arena_max=1"}
ACCOUNTS = [
    "pool_bytes_used",
    "pool_waiters",
    "registered_bytes",
    "offers",
    "leases",
    "waiting_readers",
    "gets",
    "pushes",
    "deliveries",
    "takes",
    "streams",
]


@dataclass(frozen=True)
class Plan:
    """An operation's deadline, and whether it is cancelled: by its "op", by its "key", or "at" its ranks."""

    timeout: float
    cancel: str = ""
    after: float = 0


@dataclass
class Ending:
    verb: str
    began: float
    deadline: float
    ended: float = 0
    # "done", or the name of the error.
    status: str = "done"
    message: str = ""
    # Whether it ended with its destination partly filled.
    is_torn: bool = False
    is_wrong: bool = False


@dataclass(frozen=True)
class Footprint:
    descriptors: int
    # By name.
    threads: dict
    # Of pools, rings and lease boards.
    mappings: int
    private_bytes: int
    # What malloc has handed out, which unlike the above does not depend on how it lies in pages.
    heap_bytes: int
    python_blocks: int

    def __str__(self):
        threads = sum(self.threads.values())
        memory = f"{self.private_bytes // KIB} KiB, heap {self.heap_bytes // KIB} KiB"
        return f"{self.descriptors} descriptors, {threads} threads, {memory}"


class Worker:
    def __init__(self, options):
        connections, arena, address = (options.pop(name) for name in ("connections", "arena", "at"))
        self._node = towline.Node(**options)
        self.address = self._node.address
        bays = _mapped_at(address, arena).reshape(-1, BAY)
        self._hands = [Hand(self._node, bay, options["max_lease"]) for bay in bays]
        for hand, connection in zip(self._hands, connections, strict=True):
            threading.Thread(target=serve, args=(connection, hand), daemon=True).start()

    def expose(self):
        for hand in self._hands:
            hand.expose()

    def let_go(self):
        for hand in self._hands:
            hand.withdraw()
            hand.release_slot()
        self._node.clear_cache()  # A cached item in several pieces has mappings of its own.

    def open_accounts(self):
        gc.collect()
        stats = self._node.stats()
        return {name: stats[name] for name in ACCOUNTS if stats[name]}

    def cancel(self, key):
        self._node.cancel(key)

    def stats(self):
        return self._node.stats()

    def footprint(self):
        # NumPy keeps a few freed blocks of each small size. Full, that cache cannot pass for a slow leak.
        for size in range(1, KIB):
            [np.empty(size, np.uint8) for _ in range(8)]
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        own = pathlib.Path("/proc/self")
        threads = collections.Counter()
        for thread in (own / "task").iterdir():
            with contextlib.suppress(OSError):  # It has ended.
                threads[(thread / "comm").read_text().strip()] += 1
        return Footprint(
            len(os.listdir(own / "fd")),
            dict(threads),
            (own / "maps").read_text().count("memfd:towline"),
            int(re.search(r"RssAnon:\s*(\d+)", (own / "status").read_text())[1]) * KIB,
            _heap_bytes(),
            sys.getallocatedblocks(),
        )


class Hand:
    """One player's jobs. Each reuses its memory as soon as its operation has a final status."""

    def __init__(self, node, bay, max_lease):
        self._node = node
        # What the drop-in engines call. They turn its errors into -1, and allow no deadline under 5 s.
        self._raw = node._core.raw()
        self._bay = bay
        self._max_lease = max_lease
        self._slot = None

    def put(self, key, cargo, place, copy, plan):
        def start(data):
            return self._node.put(key, data, copy=copy, ttl=plan.timeout, timeout=plan.timeout)

        # It may wait for room, then for a reader, who may then hold it.
        return self._send("put", start, 2 * plan.timeout + self._max_lease, key, cargo, place, copy, plan)

    def push(self, ranks, key, content, cargo, place, copy, plan):
        def start(data):
            return self._node.push(ranks, key, data, content=content, copy=copy, timeout=plan.timeout)

        return self._send("push", start, (1 + copy) * plan.timeout, key, cargo, place, copy, plan, ranks)

    def get(self, address, key, select, cargo, place, plan):
        call = self._node.get_async if plan.cancel else self._node.get

        def start(out):
            return call(address, key, select=select, out=out, timeout=plan.timeout)

        return self._receive("get", start, key, cargo.array[select or ...], place, plan)

    def take(self, key, content, cargo, place, plan):
        call = self._node.take_async if plan.cancel else self._node.take
        ending = self._receive(
            "take", lambda out: call(key, out=out, timeout=plan.timeout), key, cargo.array, place, plan
        )
        if content and (resident := self._node.lookup(content)) is not None:
            ending.is_wrong |= not np.array_equal(resident.numpy(), cargo.array)
        return ending

    def stream(self, key, readers, cargo, place, copy, plan):
        def start(_):
            with self._node.open_stream(key, readers=readers, window=16 * KIB, ttl=plan.timeout) as writer:
                for part in place.split():
                    writer.write(part.data(self._bay), copy=copy, timeout=plan.timeout)
            return writer.op

        allowed = plan.timeout + len(place.split()) * (plan.timeout + self._max_lease)
        return self._send("stream", start, allowed, key, cargo, place, copy, plan)

    def follow(self, address, key, cargo, place, plan):
        def start(_):
            with self._node.read_stream(address, key, timeout=plan.timeout) as chunks:
                for part in place.split():
                    self._await(chunks.read_async(out=part.data(self._bay)), key, plan, None)
                assert not list(chunks), "a chunk came twice"

        return self._receive("follow", start, key, cargo.array, place, plan)

    def write(self, address, there, cargo, place, plan):
        def start(_):
            return self._transfer(True, address, there, place, plan)

        return self._send("write", start, _raw_deadline(place, plan), None, cargo, place, False, plan)

    def read(self, address, there, cargo, place, plan):
        def start(_):
            return self._transfer(False, address, there, place, plan)

        return self._receive("read", start, None, cargo.array, place, plan)

    def expose(self):
        self._raw.expose([self._bay.ctypes.data], [BAY])

    def withdraw(self):
        self._raw.withdraw(self._bay.ctypes.data, BAY).result(None, False)

    def reclaim(self, after, cargo, place):
        """Takes the bay from under a peer. Returns whether it held the cargo then."""
        time.sleep(after)
        self.withdraw()
        is_whole = not place.is_partly_filled(self._bay) and np.array_equal(
            place.read(self._bay), cargo.array
        )
        place.spoil(self._bay)
        return is_whole

    def release_slot(self):
        slot, self._slot = self._slot, None
        late = 0 if slot is None else strays(slot)
        assert not late, f"{late} bytes landed in the pool after a final status"

    def _transfer(self, writes, address, there, place, plan):
        here, lengths = place.addresses(self._bay.ctypes.data), np.full(len(there), place.width, np.uint64)
        return towline.Op(
            self._node, self._raw.transfer_async(writes, address, here, there, lengths, plan.timeout)
        )

    def _send(self, verb, start, allowed, key, cargo, place, copy, plan, ranks=None):
        """Without a `place`, the source is in the pool if that has room."""
        if place:
            place.write(self._bay, cargo.array)
            source = place.data(self._bay)
        else:
            source = self._empty(cargo.array.shape)
            source = np.empty_like(cargo.array) if source is None else source
            source[:] = cargo.array

        def reuse():
            place.spoil(self._bay) if place else spoil(source)

        def begin():
            op = start(source)
            if copy:
                reuse()
            return op

        ending, _ = self._run(verb, begin, allowed, key, plan, ranks)
        reuse()
        return ending

    def _receive(self, verb, start, key, expected, place, plan):
        """Without a `place`, the destination is in the pool."""
        self.release_slot()
        allowed = _raw_deadline(place, plan) if verb == "read" else plan.timeout
        if verb == "follow":
            allowed *= len(place.split()) + 1
        ending, tensor = self._run(verb, lambda: start(place and place.data(self._bay)), allowed, key, plan)
        if ending.status == "done":
            ending.is_wrong = not np.array_equal(place.read(self._bay) if place else tensor.numpy(), expected)
        elif place:
            ending.is_torn = place.is_partly_filled(self._bay)
        else:
            # Most likely the slot that the failed operation has just given back.
            self._slot = self._empty(expected.shape)
            if self._slot is not None:
                spoil(self._slot)
        if place:
            place.spoil(self._bay)
        return ending

    def _run(self, verb, start, allowed, key, plan, ranks=None):
        began = time.monotonic()
        ending, value = Ending(verb, began, began + allowed), None
        try:
            value = start()
            if isinstance(value, towline.Op):
                value = self._await(value, key, plan, ranks)
        except towline.Error as error:
            ending.status, ending.message = type(error).__name__, str(error)
        ending.ended = time.monotonic()
        return ending, value

    def _await(self, op, key, plan, ranks):
        with contextlib.suppress(towline.Pending):
            return op.result(plan.after if plan.cancel else None)
        if plan.cancel == "at" and ranks:
            with contextlib.suppress(towline.Timeout, towline.PeerLost):
                self._node.cancel(key, at=ranks, timeout=plan.timeout)
        elif plan.cancel == "key" and key:
            self._node.cancel(key)
        else:
            op.cancel()
        return op.result()

    def _empty(self, shape):
        with contextlib.suppress(towline.PoolFull):
            return self._node.empty(shape, "uint8", timeout=0).numpy()
        return None


def _heap_bytes():
    class Mallinfo(ctypes.Structure):
        _fields_ = (("counts", ctypes.c_size_t * 10),)

    ask = ctypes.CDLL(None).mallinfo2
    ask.restype = Mallinfo
    mapped, in_arenas = (ask().counts[index] for index in (4, 7))
    return mapped + in_arenas


def _raw_deadline(place, plan):
    return plan.timeout + place.nbytes / 1e9


def _mapped_at(address, arena):
    place = ctypes.CDLL(None).mmap
    place.restype = ctypes.c_void_p
    place.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    size, flags = arena.array.size, mmap.MAP_SHARED | _FIXED_UNLESS_TAKEN
    assert place(address, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, arena.fileno(), 0) == address
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))
