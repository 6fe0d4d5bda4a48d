"""Mooncake, NIXL and the frameworks listen on every interface, so they may have only loopback."""

import fcntl
import socket
import struct

_SIOCGIFFLAGS = 0x8913
_IFF_UP = 1
_IFREQ = struct.Struct("16sH22x")


def require_loopback_only() -> None:
    # Some kernels put tunnel devices in every namespace, but leave them down.
    with socket.socket() as probe:
        others = [name for _, name in socket.if_nameindex() if name != "lo" and _is_up(probe, name)]
    if others:
        raise RuntimeError(f"the peers may run only on loopback, and these are up: {', '.join(others)}")


def _is_up(probe: socket.socket, name: str) -> bool:
    _, flags = _IFREQ.unpack(fcntl.ioctl(probe, _SIOCGIFFLAGS, _IFREQ.pack(name.encode(), 0)))
    return bool(flags & _IFF_UP)
