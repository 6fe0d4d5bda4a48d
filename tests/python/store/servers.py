"""The three real servers, on loopback, and a link that can be made slow."""

import functools
import os
import pathlib
import signal
import socket
import subprocess
import sys
import time

import towline
from relay import Relay
from remote import freeze
from support import MIB, PATIENCE, free_port, wait_until

HOST = "127.0.0.1"
CAPACITY = 32 * MIB


@functools.cache
def _redis():
    """Only the slow tests have it, and some of them hide it from the store."""
    import redis

    return redis


def overwrite(pid, stretch):
    """Zeroes `stretch` wherever it lies in a child process's larger mappings, as faulty memory might."""
    count = 0
    with open(f"/proc/{pid}/mem", "r+b", buffering=0) as memory:
        for line in pathlib.Path(f"/proc/{pid}/maps").read_text().splitlines():
            start, end = (int(number, 16) for number in line.split()[0].split("-"))
            if line.split()[1].startswith("rw") and end - start >= CAPACITY:
                offset = os.pread(memory.fileno(), min(end - start, 4 * CAPACITY), start).find(stretch)
                count += offset >= 0 and os.pwrite(memory.fileno(), bytes(len(stretch)), start + offset)
    assert count


class Server:
    query = ""

    def __init__(self):
        self.port = free_port()
        self.process = None

    def url(self, port=None):
        return f"{self.scheme}://{HOST}:{port or self.port}{self.query}"

    def start(self, *options):
        self.process = subprocess.Popen([*self.command(), *map(str, options)], stdout=subprocess.DEVNULL)
        wait_until(self._listens)
        return self

    def freeze(self):
        freeze(self.process.pid)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def _listens(self):
        assert self.process.poll() is None, "the server has ended"
        with socket.socket() as probe:
            return probe.connect_ex((HOST, self.port)) == 0


class Towline(Server):
    scheme = "towline"

    def command(self):
        return [
            sys.executable,
            "-m",
            "towline",
            "store",
            f"--listen={HOST}:{self.port}",
            f"--pool={CAPACITY}",
        ]

    def plant(self, key, value):
        with towline.Node(pool=0) as node:
            node.push((HOST, self.port), key, value, content=key, copy=False).result(PATIENCE)

    def spoil(self, store, key, stretch):
        overwrite(self.process.pid, stretch)


class Redis(Server):
    scheme = "redis"

    def command(self):
        program = os.environ.get("REDIS_SERVER", "redis-server")
        return [program, "--bind", HOST, "--port", str(self.port), "--save", "", "--maxmemory", str(CAPACITY)]

    def client(self):
        return _redis().Redis(HOST, self.port, protocol=2)

    def plant(self, key, value):
        self.client().set(key, value)

    def spoil(self, store, key, stretch):
        self.plant(key, self.client().get(key).replace(stretch, bytes(len(stretch))))


class Mooncake(Server):
    scheme = "mooncake"
    query = f"?global_segment_size={CAPACITY}"

    def command(self):
        program = pathlib.Path(sys.executable).with_name("mooncake_master")
        ports = f"--rpc_port={self.port}", f"--metrics_port={free_port()}"
        patience = "--client_ttl=3600", "--default_kv_lease_ttl=3600000"
        return [program, f"--rpc_address={HOST}", *ports, *patience]

    def plant(self, key, value):
        """Into the segment of a store that is up."""
        code = f"""if True:
            import os, sys, mooncake.store
            store = mooncake.store.MooncakeDistributedStore()
            store.setup("{HOST}", "P2PHANDSHAKE", 0, 16 << 20, "tcp", "", "{HOST}:{self.port}")
            os._exit(store.put(sys.argv[1], sys.stdin.buffer.read()))
        """
        subprocess.run([sys.executable, "-c", code, key], input=value, check=True, timeout=PATIENCE)

    def spoil(self, store, key, stretch):
        overwrite(store._backend._processes["keeper"]._child.pid, stretch)


class Link(Relay):
    """Forwards to a port. While `is_slow`, answers come a byte at a time, so no socket's timeout runs out."""

    def __init__(self, target):
        self.is_slow = False
        self._silent = set()
        super().__init__((HOST, target), self._forward)

    def silence(self):
        """Loses all on the connections that exist, as when a host has vanished."""
        self._silent = set(self.sockets)

    def _forward(self, source, sink, answers):
        while data := source.recv(MIB):
            while data and answers and self.is_slow:
                data = data[sink.send(data[:1]) :]
                time.sleep(0.2)
            if sink not in self._silent:
                sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)
