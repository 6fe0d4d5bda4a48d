"""Drop-in engines, in this process or in one that a test can freeze and kill."""

import ctypes
import mmap
import threading

import pytest

from flight import CANARY
from support import pattern, wait_for_stats, wait_until
from towline.compat.mooncake import TransferEngine

_FIXED_UNLESS_TAKEN = 0x100000


def variables(options):
    """An engine has no options, so they are set as its users would set them."""
    return {
        name if name.isupper() else f"TOWLINE_{name.upper()}": str(value)
        for name, value in options.items()
        if value is not None
    }


class Engine(TransferEngine):
    """Initialised, and with what a test needs beside Mooncake's methods."""

    def __init__(self, options):
        with pytest.MonkeyPatch.context() as patch:
            host = options.pop("host", "127.0.0.1")
            for name, value in variables(options).items():
                patch.setenv(name, value)
            super().__init__()
            assert self.initialize(host, "P2PHANDSHAKE", "tcp", "") == 0
        self.address = f"127.0.0.1:{self.get_rpc_port()}"
        self.kept = []

    def hold(self, array):
        """Registers the array, and returns its address."""
        self.kept.append(array)
        assert self.register_memory(array.ctypes.data, array.nbytes) == 0
        return array.ctypes.data

    def hold_pattern(self, size):
        return self.hold(pattern(size))

    def hold_buffer(self, buffer, at=None):
        """With `at`, another process can have the same address."""
        if at is None:
            return self.hold(buffer.array)
        place = ctypes.CDLL(None).mmap
        place.restype = ctypes.c_void_p
        place.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
        size, flags = buffer.array.size, mmap.MAP_SHARED | _FIXED_UNLESS_TAKEN
        assert place(at, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, buffer.fileno(), 0) == at
        assert self.register_memory(at, size) == 0
        return at

    def unregister_once_begun(self, address):
        """Then reuses the region, as its owner would. Returns whether the copy was unfinished."""
        (array,) = (array for array in self.kept if array.ctypes.data == address)
        wait_until(lambda: array[0], pause=0)
        assert self.unregister_memory(address) == 0
        unfinished = not array.min()
        array[:] = CANARY
        return unfinished

    def call_in_threads(self, count, name, *arguments):
        for _ in range(count):
            threading.Thread(target=getattr(self, name), args=arguments, daemon=True).start()

    def close(self):
        self._engine_node.close()


def give_up(engine, *batch_ids):
    """An unknown batch fails these at once, while their sessions last, as a deadline would later."""
    assert engine.get_batch_transfer_status([*batch_ids, 0]) == -1


def settle(engine, peer):
    """Returns once all that was left in the peer's connections and threads has run its course."""
    wait_until(lambda: engine.send_probe(peer.address) == 0)
    wait_for_stats(peer, gets=0, leases=0)
    wait_for_stats(engine, gets=0, pushes=0)
