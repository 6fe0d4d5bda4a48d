"""A TCP relay on loopback, for tests that spoil what passes between a client and a server."""

import contextlib
import socket
import threading


class Relay:
    """Runs `forward(source, sink, answers)` on a thread for each direction of each connection to `port`."""

    def __init__(self, target, forward):
        self.sockets, self._threads = [], []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.target = target
        self._start(self._accept, forward)

    def close(self):
        # A descriptor is closed only once no thread can use it. The first thread adds to both lists.
        _end([self._listener], self._threads[:1])
        _end(self.sockets, self._threads)

    def _start(self, work, *arguments):
        def run():
            with contextlib.suppress(OSError):
                work(*arguments)

        thread = threading.Thread(target=run, daemon=True)
        self._threads.append(thread)
        thread.start()

    def _accept(self, forward):
        while True:
            client, server = self._listener.accept()[0], socket.create_connection(self.target)
            self.sockets += client, server
            self._start(forward, client, server, False)
            self._start(forward, server, client, True)


def _end(sockets, threads):
    for one in sockets:
        with contextlib.suppress(OSError):
            one.shutdown(socket.SHUT_RDWR)
    for thread in threads:
        thread.join()
    for one in sockets:
        one.close()
