"""A transfer that is slower than the hardware allows gets one warning, and its bytes are counted."""

import logging
import pathlib
import resource

import pytest

from processes import Agent
from support import MIB, pattern, same, wait_until


class Listening(Agent):
    """Keeps the warnings of its process."""

    def __init__(self, options):
        self.lines = []
        handler = logging.Handler(logging.WARNING)
        handler.emit = lambda record: self.lines.append(record.getMessage())
        logging.getLogger("towline").addHandler(handler)
        super().__init__(options)

    def limit_address_space(self, room):
        used = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + room, used + room))

    def slow_paths(self):
        """The fallbacks that have bytes, once their warnings have been logged."""
        found = {kind: one for kind, one in self.node.stats()["fallbacks"].items() if one["bytes"]}
        wait_until(lambda: all(one["detail"] in self.lines for one in found.values()))
        assert len(self.lines) == len(found), self.lines
        return found


@pytest.fixture
def start(site):
    def start(host, **options):
        given = {"listen": ":0", "token": "secret", "pool": "16MiB", "peer_timeout": 60, **options}
        return host.spawn(Listening, **given)

    return start


def read_thrice(source, reader, size=MIB):
    for key in "abc":
        source.offer(key, size, copy=False)
        assert same(reader.read(source.address, key), pattern(size))


def test_pods_of_one_machine_that_use_tcp(site, start):
    source, reader = (start(site.host(lan=f"10.0.0.{number}/24")) for number in (1, 2))
    read_thrice(source, reader)
    assert not source.slow_paths()
    reader.push(source.address, "pushed", 2 * MIB)
    reader.result("pushed")
    for node, size in (reader, 3 * MIB), (source, 2 * MIB):
        ((kind, found),) = node.slow_paths().items()
        assert (kind, found["bytes"]) == ("tcp_on_one_host", size)
        assert "TOWLINE_SOCKET_DIR" in found["detail"]


@pytest.mark.parametrize("cure", ["socket_dir", "tcp at the source", "tcp at the reader"])
def test_their_cures_end_it(site, start, tmp_path, cure):
    shared = {"socket_dir": str(tmp_path)} if cure == "socket_dir" else {}
    source, reader = (
        start(site.host(lan=f"10.0.0.{number}/24"), transport="tcp" if end in cure else "auto", **shared)
        for number, end in ((1, "source"), (2, "reader"))
    )
    read_thrice(source, reader)
    assert not reader.slow_paths()


@pytest.mark.parametrize(
    ("source_options", "reader_options", "size", "counted"),
    [
        ({}, {}, MIB, 3 * MIB),
        ({}, {}, 3 * MIB, 0),
        ({"attach_limit": 0}, {}, MIB, 0),
        ({"isolate": True}, {}, MIB, 0),
        ({}, {"isolate": True}, MIB, 0),
    ],
)
def test_the_ring_in_the_place_of_attach(site, start, source_options, reader_options, size, counted):
    host = site.host(lan="10.0.0.1/24")
    source, reader = start(host, pod=True, **source_options), start(host, pod=True, **reader_options)
    read_thrice(source, reader, size)
    found = reader.slow_paths()
    assert {kind: one["bytes"] for kind, one in found.items()} == (
        {"extra_host_copy": counted} if counted else {}
    )
    assert not counted or "another PID namespace" in found["extra_host_copy"]["detail"]


def test_a_pool_that_cannot_be_mapped(site, start):
    host = site.host(lan="10.0.0.1/24")
    source, reader = start(host, pool="2GiB", prefault=False), start(host)
    reader.limit_address_space(1 << 30)
    source.offer("key", 4 * MIB)
    assert same(reader.read(source.address, "key"), pattern(4 * MIB))
    found = reader.slow_paths()["extra_host_copy"]
    assert (found["bytes"], "ulimit -v" in found["detail"]) == (4 * MIB, True)


def test_the_best_route_is_no_slow_path(source, reader, path):
    source.put("key", pattern(MIB))
    reader.get(source.address, "key")
    assert list(reader.stats()["fallbacks"].values()) == [{"bytes": 0, "detail": ""}] * 6
