"""The program that holds one Mooncake client. It runs by its path, so that it imports no torch.

Each line on its socket is a call in JSON, and gets one line back. Values pass through a shared buffer.
"""

import contextlib
import ctypes
import json
import mmap
import os
import select
import signal
import socket
import struct
import sys
import threading
from typing import Any

_UNMOUNT_SECONDS = 3
_PR_SET_PDEATHSIG = 1
_SO_ATTACH_FILTER = 26
# A socket filter in classic BPF, which unlike SO_BINDTODEVICE needs no privilege on any kernel.
_ONLY_LOOPBACK = (
    (0x20, 0, 0, -0x1000 + 28),  # Load the type of the packet's interface: SKF_AD_OFF + SKF_AD_HATYPE.
    (0x15, 0, 1, 772),  # If it is ARPHRD_LOOPBACK,
    (0x06, 0, 0, -1),  # keep the whole packet,
    (0x06, 0, 0, 0),  # and otherwise drop it.
)


class _Client:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._buffer: mmap.mmap | None = None
        self._address = 0
        self.store: Any = None

    def setup(self, arguments: dict[str, object], is_private: bool) -> Any:
        import mooncake.store  # noqa: PLC0415 - so that the parent hears why it does not load.

        self._replication = mooncake.store.ReplicateConfig()
        self._replication.data_type = mooncake.store.ObjectDataType.TENSOR
        store = mooncake.store.MooncakeDistributedStore()
        code = store.setup(**arguments)
        self.store = store
        if is_private:
            _shut_out_other_hosts()
        return code

    def exist(self, keys: list[str]) -> Any:
        return self.store.batch_is_exist(keys)

    def get(self, key: str, size: int) -> Any:
        return self.store.batch_get_into([key], [self._map(size)], [size])[0]

    def put(self, key: str, size: int) -> Any:
        return self.store.batch_put_from_multi_buffers(
            [key], [[self._map(size)]], [[size]], self._replication
        )[0]

    def remove(self, key: str) -> Any:
        return self.store.remove(key, force=True)  # This client's own get has leased it.

    def _map(self, size: int) -> int:
        if self._buffer is None or len(self._buffer) < size:
            if self._buffer is not None and (code := self.store.unregister_buffer(self._address)):
                raise RuntimeError(f"unregister_buffer gave {code}")
            self._buffer = mmap.mmap(self._descriptor, 0)
            self._address = ctypes.addressof(ctypes.c_char.from_buffer(self._buffer))
            if code := self.store.register_buffer(self._address, len(self._buffer)):
                raise RuntimeError(f"register_buffer gave {code}")
        return self._address


def _shut_out_other_hosts() -> None:
    """Mooncake listens on every interface whatever it is told, and lets any caller at its memory."""
    instructions = ctypes.create_string_buffer(b"".join(struct.pack("HBBi", *one) for one in _ONLY_LOOPBACK))
    program = struct.pack("HP", len(_ONLY_LOOPBACK), ctypes.addressof(instructions))
    for name in os.listdir("/proc/self/fd"):
        with contextlib.ExitStack() as stack:
            try:
                one = socket.socket(fileno=int(name))
                stack.callback(one.detach)
                is_listening = one.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
            except OSError:
                continue  # It is no socket, or has just been closed.
            if is_listening and one.family != socket.AF_UNIX:
                one.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, program)


def _end_with_parent(channel: socket.socket, client: _Client, parent: int) -> None:
    """A fork of the parent would keep the socket open, so watching that is not enough."""
    hangup = select.poll()
    hangup.register(channel, select.POLLRDHUP)
    while os.getppid() == parent and not hangup.poll(1000):
        pass
    if client.store is not None:
        # It withdraws the segment within 2 s, but holds the GIL for as long as the master is silent.
        signal.setitimer(signal.ITIMER_REAL, _UNMOUNT_SECONDS)
        client.store.close()
    os._exit(0)


def main(channel_descriptor: int, buffer_descriptor: int, parent: int) -> None:
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    channel = socket.socket(fileno=channel_descriptor)
    client = _Client(buffer_descriptor)
    threading.Thread(target=_end_with_parent, args=(channel, client, parent)).start()
    prctl = ctypes.CDLL(None).prctl
    for line in channel.makefile("rb"):
        name, *arguments = json.loads(line)
        # A call that holds the GIL stops the thread above, so meanwhile the kernel stands in for it.
        prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            break
        try:
            answer = {"result": getattr(client, name)(*arguments)}
        except Exception as error:
            answer = {"error": f"{type(error).__name__}: {error}"}
        prctl(_PR_SET_PDEATHSIG, 0)
        channel.sendall(json.dumps(answer).encode() + b"\n")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
