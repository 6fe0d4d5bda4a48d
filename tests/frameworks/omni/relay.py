"""A TCP relay that stalls bulk data on its way back from a port, while small messages pass."""

import socket
import threading

from harness import HOST
from relay import Relay


class StallingRelay(Relay):
    def __init__(self, port, *, stall_after):
        self._stall_after = stall_after
        self._resumed = threading.Event()
        self.resume = self._resumed.set
        self.has_stalled = False
        super().__init__((HOST, port), self._forward)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.resume()
        self.close()

    def _forward(self, source, sink, _answers):
        passed = 0
        try:
            while data := source.recv(1 << 16):
                passed += len(data)
                if passed > self._stall_after:
                    self.has_stalled = True
                    self._resumed.wait()
                sink.sendall(data)
        finally:
            sink.shutdown(socket.SHUT_WR)
