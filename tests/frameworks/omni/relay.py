"""A TCP relay that stalls bulk data on its way back from a port, while small messages pass."""

import contextlib
import socket
import threading

from harness import HOST


class Relay:
    def __init__(self, target, *, stall_after):
        self._target, self._stall_after = target, stall_after
        self._listener = socket.create_server((HOST, 0))
        self._resumed = threading.Event()
        self.resume = self._resumed.set
        self.port = self._listener.getsockname()[1]
        self.has_stalled = False

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.resume()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                far = socket.create_connection((HOST, self._target))
                for ends in (near, far), (far, near):
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink):
        passed = 0
        with source, contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                passed += len(data)
                if passed > self._stall_after:
                    self.has_stalled = True
                    self._resumed.wait()
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)
