"""A link that is asked for more than it can carry in time finishes what it can."""

import contextlib

import numpy as np
import pytest

import towline
from support import KIB, MIB, PATIENCE, pattern, same, wait_until

SIZE = 32 * MIB
COUNT = 8
# The link takes 1.3 s for each. So it has time for five, but for none if it shares itself evenly.
LINK = "ip link set lo mtu 9000; tc qdisc add dev lo root tbf rate 200mbit burst 256kb latency 50ms"
TIMEOUT = 7.5


class Nodes:
    """Sources and readers in one process, and so on one link."""

    address = None

    def __init__(self, options):
        options = {"pool": 0, "transport": "tcp", "streams": 1, "threads": 1, "peer_timeout": 60} | options
        sources, readers = options.pop("sources"), options.pop("readers")
        self.sources = [towline.Node(**options) for _ in range(sources)]
        self.readers = [towline.Node(**options) for _ in range(readers)]
        self.data = pattern(SIZE)
        for source in self.sources:
            source.put("large", self.data, copy=False, readers=1000)
            source.put("small", self.data[: 256 * KIB], copy=False, readers=1000)

    def start(self, number, timeout):
        reader, source = self.readers[number % len(self.readers)], self.sources[number % len(self.sources)]
        return reader.get_async(source.address, "large", out=np.empty_like(self.data), timeout=timeout)

    def successes(self):
        count = 0
        for op in [self.start(number, TIMEOUT) for number in range(COUNT)]:
            with contextlib.suppress(towline.Timeout):
                count += same(op.result(), self.data)
        return count

    def bytes_ahead_of_a_small_get(self):
        """Those that were in flight when it began, and so came first."""
        reader, address, out = self.readers[0], self.sources[0].address, np.zeros_like(self.data)
        large = reader.get_async(address, "large", out=out, timeout=PATIENCE)
        wait_until(out[2 * MIB :][:KIB].any)
        small = np.zeros(256 * KIB, np.uint8)
        op = reader.get_async(address, "small", out=small, timeout=PATIENCE)
        before = np.count_nonzero(out[:: 4 * KIB])
        op.result()
        large.cancel()
        return (np.count_nonzero(out[:: 4 * KIB]) - before) * 4 * KIB

    def passed_by_a_small_get(self):
        ops = [self.start(number, PATIENCE) for number in range(COUNT)]
        self.readers[0].get(self.sources[0].address, "small", out=bytearray(256 * KIB), timeout=PATIENCE)
        return sum(not op.done() for op in ops)


@pytest.fixture
def host(site):
    host = site.host()
    host.run(LINK)
    return host


@pytest.mark.parametrize(
    ("sources", "readers"), [(1, 1), (COUNT, 1), (1, COUNT)], ids=["one pair", "many sources", "many readers"]
)
def test_the_oldest_transfers_finish(host, sources, readers):
    assert 0 < host.spawn(Nodes, sources=sources, readers=readers).successes() < COUNT


def test_on_a_slow_link_a_small_transfer_waits_behind_few_bytes(site):
    host = site.host()
    host.run(LINK.replace("200mbit", "40mbit"))
    assert host.spawn(Nodes, sources=1, readers=1).bytes_ahead_of_a_small_get() < 3 * MIB


def test_a_small_transfer_passes(host):
    assert host.spawn(Nodes, sources=1, readers=1).passed_by_a_small_get() >= COUNT - 2
