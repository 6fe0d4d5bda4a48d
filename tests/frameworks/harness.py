"""What the drivers of all frameworks share. It imports no framework, as that takes many seconds."""

import hashlib
import itertools
import pathlib
import re
import time
import urllib.request
from typing import NamedTuple

HOST = "127.0.0.1"
PATIENCE = 600

# The namespace is ours alone, and the kernel hands out only higher ports.
_PORTS = itertools.cycle(range(10000, 32600, 200))


def fresh_port():
    """The first of 200 unused ports, as the frameworks derive further ones from it."""
    return next(_PORTS)


def wait_for(attempt, what, pause=0.02):
    """The first true result of `attempt`."""
    deadline = time.monotonic() + PATIENCE
    while not (result := attempt()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {PATIENCE} s for {what}")
        time.sleep(pause)
    return result


def loopback_bytes():
    """All that has crossed TCP in this namespace."""
    rows = map(str.split, pathlib.Path("/proc/net/dev").read_text().replace(":", " ").splitlines())
    return next(int(row[1]) for row in rows if row[0] == "lo")


def scrape(port):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        f"http://{HOST}:{port}/metrics"
    ) as page:
        return page.read().decode()


def metric(page, name, **labels):
    """The values of those series on a page of metrics that have these labels."""
    from prometheus_client.parser import text_string_to_metric_families

    samples = (sample for family in text_string_to_metric_families(page) for sample in family.samples)
    return [one.value for one in samples if one.name == name and labels.items() <= one.labels.items()]


def snippets(page, pattern):
    return re.findall(pattern, (pathlib.Path(__file__).parents[2] / "docs" / page).read_text(), re.DOTALL)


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
