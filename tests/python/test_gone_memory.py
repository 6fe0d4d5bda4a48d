"""Registered memory that its owner takes away fails the transfers that need it, and nothing else."""

import contextlib
import ctypes
import mmap
import os
import pathlib
import random
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

import towline
from support import KIB, MIB, PATIENCE, SANITIZED, memfd, pattern, run_script, same, with_helpers

libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_void_p
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
libc.mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
OPEN = mmap.PROT_READ | mmap.PROT_WRITE


class Memory:
    """Can lose its second half, so that a copy finds out in its middle."""

    # Far from where the kernel places mappings by itself, so that no other fills the hole.
    address = 0x5671_0000_0000

    def __init__(self, size):
        self.size, self.file = size, memfd("memory")
        self.half = self.address + size // 2, size // 2
        assert self.restore(flags=0) == self.address
        self.array = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(self.address))

    def restore(self, flags=0x10):  # MAP_FIXED
        os.ftruncate(self.file, self.size)
        return libc.mmap(self.address, self.size, OPEN, mmap.MAP_SHARED | flags, self.file, 0)

    def unmap(self):
        assert libc.munmap(*self.half) == 0

    def protect(self, rights=0):
        assert libc.mprotect(*self.half, rights) == 0

    def truncate(self):
        os.ftruncate(self.file, self.size // 2)

    def close(self):
        libc.munmap(self.address, self.size)
        os.close(self.file)


@pytest.mark.parametrize("size", [8 * KIB, 16 * MIB])
@pytest.mark.parametrize("checksum", [False, True])
@pytest.mark.parametrize("owner", ["caller", "target"])
def test_only_the_transfer_fails(path, make_engine, caplog, owner, checksum, size):
    engine, peer, other = make_engine(checksum=int(checksum)), make_engine(), pattern(size)
    with contextlib.closing(Memory(size)) as memory:
        mine, theirs = (memory.array, other) if owner == "caller" else (other, memory.array)
        ends = engine.hold(mine), peer.hold(theirs)
        events = engine._engine_node._node.watch()
        for lose in (memory.unmap, memory.protect, memory.truncate):
            for call in (engine.transfer_sync_write, engine.transfer_sync_read):
                lose()
                caplog.clear()
                assert call(peer.address, *ends, size) == -1
                assert "is gone: it was unmapped, protected or truncated" in caplog.text
                memory.restore()
                mine[:], theirs[:] = pattern(size, 1), pattern(size, 2)
                assert call(peer.address, *ends, size) == 0
                assert same(mine, theirs)
        assert "peer-lost" not in [event.kind for event in events.poll()]


def test_with_tls_too_only_the_transfer_fails(make_engine):
    """There the kernel does not copy, and so cannot report the fault."""
    engine, peer = (make_engine(transport="tcp", token="a secret") for _ in range(2))
    size = 16 * MIB
    with contextlib.closing(Memory(size)) as memory:
        mine = pattern(size)
        ends = engine.hold(mine), peer.hold(memory.array)
        for call in (engine.transfer_sync_write, engine.transfer_sync_read):
            memory.unmap()
            assert call(peer.address, *ends, size) == -1
            memory.restore()
            assert call(peer.address, *ends, size) == 0
            assert same(mine, memory.array)
        assert engine.stats()["peers"][peer.address]["encrypted"]


def test_memory_that_comes_and_goes_under_its_transfers(path, make_engine):
    engine, peer, size, stop = make_engine(), make_engine(), 4 * MIB, threading.Event()
    with contextlib.closing(Memory(size)) as memory:
        memory.array[:], here, statuses = pattern(size), np.zeros(size, np.uint8), []
        ends = engine.hold(here), peer.hold(memory.array)

        def flicker():
            while not stop.wait(random.uniform(0, 0.03)):
                memory.protect()
                stop.wait(0.001)
                memory.protect(OPEN)

        thread = threading.Thread(target=flicker)
        thread.start()
        try:
            while min(statuses.count(0), statuses.count(-1)) < 5:
                here[:] = 0
                statuses.append(engine.transfer_sync_read(peer.address, *ends, size))
                assert statuses[-1] == -1 or same(here, pattern(size))
        finally:
            stop.set()
            thread.join()


class TestBufferCalls:
    def test_do_not_read_the_map_of_the_process_each_time(self, make_engine):
        def reads():
            return int(pathlib.Path("/proc/thread-self/io").read_text().split("syscr:")[1].split()[0])

        engine, unregistered = make_engine(), np.zeros(8, np.uint8)
        for address in (engine.allocate_managed_buffer(8), unregistered.ctypes.data):
            engine.read_bytes_from_buffer(address, 8)
            before = reads()
            for turn in range(100):
                assert engine.write_bytes_to_buffer(address, b"%8d" % turn, 8) == 0
                assert engine.read_bytes_from_buffer(address, 8) == b"%8d" % turn
            assert reads() - before < 10

    def test_fail_on_memory_that_has_gone_since_the_last(self, make_engine):
        engine, size = make_engine(), 8 * KIB
        with contextlib.closing(Memory(size)) as memory:
            for lose in (memory.unmap, memory.protect, memory.truncate):
                assert engine.write_bytes_to_buffer(memory.address, bytes(size), size) == 0
                lose()
                assert engine.write_bytes_to_buffer(memory.address, bytes(size), size) == -1
                with pytest.raises(towline.InvalidArgument):
                    engine.read_bytes_from_buffer(memory.address, size)
                memory.restore()


def run_host(before, after, ending):
    """A program that survives a read of lost memory, and then runs `ending`."""
    code = f"""
        import ctypes, faulthandler, logging, os, resource, signal, time
        from engines import Engine
        from test_gone_memory import Memory, libc
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        logging.disable()
        {before}
        engine, peer, memory = Engine({{}}), Engine({{}}), Memory(8192)
        ends = engine.hold_pattern(8192), peer.hold(memory.array)
        assert engine.transfer_sync_write(peer.address, *ends, 8192) == 0
        {after}
        time.sleep(0.05)
        for lose in (memory.truncate, memory.unmap):
            lose()
            assert engine.transfer_sync_read(peer.address, *ends, 8192) == -1
        os.write(2, b"survived ")
        {ending}
    """
    done = subprocess.run(
        [sys.executable, "-c", with_helpers(code)], capture_output=True, text=True, timeout=PATIENCE
    )
    assert done.stderr.startswith("survived "), done.stderr
    return done.returncode, done.stderr.count("Fatal Python error")


@pytest.mark.skipif(SANITIZED, reason="a sanitizer reports the crashes itself")
class TestTheHostKeepsItsSignals:
    CRASH = "ctypes.string_at(8)"
    TRACE = "faulthandler.enable()"
    # As Abseil's does by default, this handler passes nothing on. The signal's number becomes the status.
    EXIT = "libc.signal(signal.SIGSEGV, libc._exit)"

    @pytest.mark.parametrize(
        ("before", "after", "ending", "expected"),
        [
            ("", "", CRASH, (-signal.SIGSEGV, 0)),
            ("", "", "os.kill(os.getpid(), signal.SIGBUS); time.sleep(9)", (-signal.SIGBUS, 0)),
            (TRACE, "", CRASH, (-signal.SIGSEGV, 1)),
            (TRACE, "faulthandler.disable()", CRASH, (-signal.SIGSEGV, 0)),
            (EXIT, TRACE, CRASH, (signal.SIGSEGV, 1)),
            ("", EXIT, CRASH, (signal.SIGSEGV, 0)),
            ("", "", "signal.raise_signal(signal.SIGURG)", (0, 0)),
            ("libc.signal(signal.SIGURG, libc._exit)", "", "time.sleep(1.1)", (0, 0)),
            ("", "libc.signal(signal.SIGURG, libc._exit)", "signal.raise_signal(23)", (signal.SIGURG, 0)),
        ],
    )
    def test_whenever_it_installs_its_handlers(self, before, after, ending, expected):
        assert run_host(before, after, ending) == expected

    def test_all_of_them_unless_it_names_memory_by_address(self):
        code = """
            import pathlib, signal, numpy as np, towline
            with towline.Node(pool="4MiB") as source, towline.Node(pool="4MiB") as reader:
                source.put("key", np.ones(1 << 20, np.uint8), copy=False)
                reader.get(source.address, "key")
                status = pathlib.Path("/proc/self/status").read_text()
            caught = int(status.split("SigCgt:")[1].split()[0], 16)
            assert not any(caught >> (one - 1) & 1 for one in (signal.SIGSEGV, signal.SIGBUS, signal.SIGURG))
        """
        assert run_script(code) == ""


def test_memory_that_only_its_own_process_can_read_goes_through_the_ring(make_node, spawn):
    """As a device's memory that is mapped into a process, for which secret memory stands in."""
    memfd_secret, size = 447, 256 * KIB
    if (descriptor := ctypes.CDLL(None).syscall(memfd_secret, 0)) < 0:
        pytest.skip("this kernel has no secret memory")
    with os.fdopen(descriptor, "r+b", buffering=0):
        os.ftruncate(descriptor, size)
        secret = np.frombuffer(mmap.mmap(descriptor, size), np.uint8)
    secret[:] = pattern(size)
    source, reader = make_node(transport="shm"), spawn(transport="shm")
    source.put("key", secret, copy=False)
    assert same(reader.read(source.address, "key"), pattern(size))
    assert reader.stats()["bytes_by_route"] == {"ring": size}
