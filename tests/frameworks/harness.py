"""What the drivers of all frameworks share. It imports no framework, as that takes many seconds."""

import hashlib
import itertools
import pathlib
import time
from typing import NamedTuple

HOST = "127.0.0.1"
PATIENCE = 600

# The namespace is ours alone, and the kernel hands out only higher ports.
_PORTS = itertools.count(10000, 200)


def fresh_port():
    """The first of 200 unused ports, as the frameworks derive further ones from it."""
    return next(_PORTS)


def wait_for(attempt, what):
    """The first true result of `attempt`."""
    deadline = time.monotonic() + PATIENCE
    while not (result := attempt()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {PATIENCE} s for {what}")
        time.sleep(0.05)
    return result


def loopback_bytes():
    """All that has crossed TCP in this namespace."""
    rows = map(str.split, pathlib.Path("/proc/net/dev").read_text().replace(":", " ").splitlines())
    return next(int(row[1]) for row in rows if row[0] == "lo")


class Digest(NamedTuple):
    """Stands for a tensor in a process that has no torch."""

    dtype: str
    shape: tuple
    size: int
    sha256: str

    @classmethod
    def of(cls, tensor):
        import torch

        raw = tensor.contiguous().view(torch.uint8).numpy()
        return cls(str(tensor.dtype), tuple(tensor.shape), raw.size, hashlib.sha256(raw).hexdigest())
