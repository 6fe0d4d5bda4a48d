"""Nodes in real processes that a test can command, freeze and kill."""

import ctypes
import errno
import mmap
import multiprocessing
import os
import pathlib
import platform
import struct

import numpy as np

import remote
import towline
from support import PATIENCE, memfd, pattern, same, wait_until

multiprocessing.set_forkserver_preload(["numpy", "pytest", "towline", "engines"])


class Buffer:
    """Zeroed memory that the test and a remote node both see."""

    def __init__(self, size, link=None):
        descriptor = os.open(link, os.O_RDWR) if link else memfd("buffer")
        self._file = os.fdopen(descriptor, "r+b")
        self._file.truncate(size)
        self.array = np.frombuffer(mmap.mmap(descriptor, size), np.uint8)

    def fileno(self):
        return self._file.fileno()

    def __reduce__(self):
        return Buffer, (self.array.size, f"/proc/{os.getpid()}/fd/{self.fileno()}")


class Agent:
    """What a remote process can be told to do. It remembers each key's latest operation."""

    def __init__(self, options):
        # A NIC reaches only registered memory. The rest is copied, which would put its fence to no test.
        self.registers = options.pop("registers", options.get("transport") == "rdma")
        self.node = towline.Node(**options)
        self.address = self.node.address
        self.ops = {}
        self.sources = {}

    def offer(self, key, size, seed=0, **options):
        self.ops[key] = self.node.put(key, self._source(key, size, seed, options), **options)

    def push(self, addresses, key, size, **options):
        self.ops[key] = self.node.push(addresses, key, self._source(key, size, 0, options), **options)

    def ranks(self, key):
        return self.ops[key].result(PATIENCE)

    def failed_ranks(self, key):
        return {rank for rank, result in self.ops[key].ranks().items() if isinstance(result, towline.Error)}

    def start_take(self, key, buffer):
        self.ops[key] = self.node.take_async(key, out=self._lent(buffer.array))

    def has_content(self, content, size):
        return same(self.node.lookup(content), pattern(size))

    def overwrite(self, key):
        self.sources[key][:] = 0xAA

    def start(self, address, key, buffer=None, **options):
        out = buffer and self._lent(buffer.array)
        self.ops[key] = self.node.get_async(address, key, out=out, **options)

    def read(self, address, key, **options):
        return self.node.get(address, key, **options).numpy().copy()

    def result(self, key):
        self.ops[key].result(PATIENCE)

    def holds(self, key, size, seed):
        return same(self.ops[key].result(), pattern(size, seed))

    def forget(self, key):
        del self.ops[key]

    def done(self, key):
        return self.ops[key].done()

    def cancel(self, key):
        return self.ops[key].cancel()

    def watch(self):
        self.events = self.node.watch()

    def wait_for_a_lost_peer(self):
        """Counting sessions would not do: while a read drains, the node may already dial anew."""
        lost = []
        wait_until(
            lambda: lost.extend(e.address for e in self.events.poll() if e.kind == "peer-lost") or lost
        )
        return lost[0]

    def stats(self):
        return self.node.stats()

    def close(self, timeout):
        self.node.close(timeout)

    def forbid_attach(self):
        Agent.forbid("process_vm_readv")

    @staticmethod
    def forbid(call, first_argument=None):
        """Denies a system call to all threads, as a container's seccomp profile does."""
        numbers = {
            "x86_64": {"process_vm_readv": 310, "socket": 41, "seccomp": 317},
            "aarch64": {"process_vm_readv": 270, "socket": 198, "seccomp": 277},
        }[platform.machine()]
        load, jump_if_equal, give, seccomp = 0x20, 0x15, 0x06, numbers["seccomp"]
        further = [] if first_argument is None else [(load, 0, 0, 16), (jump_if_equal, 0, 1, first_argument)]
        steps = [
            (load, 0, 0, 0),
            (jump_if_equal, 0, 1 + len(further), numbers[call]),
            *further,
            (give, 0, 0, 0x50000 | errno.EPERM),
            (give, 0, 0, 0x7FFF0000),
        ]
        program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
        libc = ctypes.CDLL(None)
        no_new_privileges, filter_mode, all_threads = 38, 1, 1
        assert libc.prctl(no_new_privileges, 1, 0, 0, 0) == 0
        assert (
            libc.syscall(
                seccomp, filter_mode, all_threads, struct.pack("HP", len(steps), ctypes.addressof(program))
            )
            == 0
        )

    def _source(self, key, size, seed, options):
        self.sources[key] = pattern(size, seed)
        return self.sources[key] if options.get("copy", True) else self._lent(self.sources[key])

    def _lent(self, array):
        if self.registers:
            self.node.register(array)
        return array


class Remote(remote.Remote):
    """An `Agent`, or another `kind` that takes options and has an address. Its errors are raised here."""

    def __init__(self, kind=Agent, *, afresh=False, **options):
        """`afresh` starts a new interpreter, which is slower, but sees the present environment."""
        start = remote.Interpreter() if afresh else "forkserver"
        super().__init__(kind, [options], start=start, patience=2 * PATIENCE)
        self.address = self.address()

    def answer(self):
        try:
            return super().answer()
        except remote.CallFailed as failure:
            raise failure.original() from failure

    def pools_mapped(self):
        return pathlib.Path(f"/proc/{self.pid}/maps").read_text().count("memfd:towline-pool")
