"""Agents of NIXL's drop-in, in this process or in one that a test can freeze and kill."""

import uuid

import numpy as np
import pytest

from engines import variables
from support import pattern, wait_until
from towline.compat.nixl import nixl_agent, nixl_agent_config


class NixlAgent(nixl_agent):
    """On loopback, and with what a test needs beside NIXL's methods."""

    def __init__(self, options):
        name, config = options.pop("name", str(uuid.uuid4())), options.pop("config", {})
        with pytest.MonkeyPatch.context() as patch:
            for variable, value in variables({"listen": "127.0.0.1", **options}).items():
                patch.setenv(variable, value)
            super().__init__(name, nixl_agent_config(**config))
        self.address = self.stats()["address"]
        self.arrays = {}

    def hold(self, array):
        """Registers the array, and returns its address."""
        self.arrays[array.ctypes.data] = array
        self.register_memory([(array.ctypes.data, array.nbytes, 0, "")], "DRAM")
        return array.ctypes.data

    def hold_pattern(self, size, seed=0):
        return self.hold(pattern(size, seed))

    def hold_zeros(self, size):
        return self.hold(np.zeros(size, np.uint8))

    def contents(self, address):
        self.stats()  # Shows ThreadSanitizer that a peer's write has ended.
        return self.arrays[address].copy()

    def meet(self, other):
        return self.add_remote_agent(other.get_agent_metadata())

    def request(self, operation, here, peer, there, size, message=b""):
        local, remote = (self.get_xfer_descs([(address, size, 0)], "DRAM") for address in (here, there))
        return self.initialize_xfer(operation, local, remote, peer, message)

    def finish(self, handle):
        wait_until(lambda: self.check_xfer_state(handle) == "DONE", pause=0.001)

    def run(self, handle, message=b""):
        assert self.transfer(handle, message) in ("DONE", "PROC")
        self.finish(handle)

    def await_notifs(self, count):
        wait_until(lambda: sum(map(len, self.update_notifs().values())) >= count)
        taken, self.notifs = self.notifs, {}
        return taken

    def close(self):
        self._close()
