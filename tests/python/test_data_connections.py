"""Data connections that a proxy, a NAT or a firewall drops are replaced, and no call fails."""

import contextlib
import socket

import numpy as np
import pytest

import towline
from relay import Relay
from support import MIB, PATIENCE, pattern, same, wait_for_stats, wait_until

DATA = pattern(12 * MIB)


class Path:
    """Two nodes, of which the caller reaches the other through a relay that a test can spoil."""

    def __init__(self, make_node, **options):
        options |= {"transport": "tcp", "streams": 2}
        self.caller, self.callee = make_node(**options), make_node(**options)
        host, port = self.callee.address.split(":")
        self.relay = Relay((host, int(port)), self._forward)
        self.address = f"127.0.0.1:{self.relay.port}"
        self.silenced = set()
        # A data connection is cut once it has carried that many bytes in one direction.
        self.lifetime = float("inf")
        # So many new connections are closed at once.
        self.refusals = 0

    def _forward(self, source, sink, is_answer):
        if self.refusals and not is_answer:
            self.refusals -= 1
            cut([source, sink])
        carried = 0
        while (data := source.recv(1 << 18)) and (carried < self.lifetime or source not in self.data_sockets):
            carried += len(data)
            if source not in self.silenced:
                sink.sendall(data)
        if source not in self.silenced:
            cut([source, sink])

    @property
    def data_sockets(self):
        return self.relay.sockets[2:]

    def get(self):
        self.callee.put("key", DATA, copy=False)
        assert same(self.caller.get(self.address, "key", out=np.zeros_like(DATA), timeout=PATIENCE), DATA)
        return self.caller

    def push(self):
        op = self.caller.push(self.address, "key", DATA, copy=False, timeout=PATIENCE)
        op.result()
        assert same(self.callee.take("key"), DATA)
        return self.callee


def cut(sockets):
    for one in sockets:
        with contextlib.suppress(OSError):
            one.shutdown(socket.SHUT_RDWR)


@pytest.fixture(params=[None, "secret"], ids=["plain", "tls"])
def make_path(request, make_node):
    def make(**options):
        path = Path(make_node, token=request.param, **options)
        request.addfinalizer(path.relay.close)
        return path

    return make


both_ways = pytest.mark.parametrize("move", [Path.get, Path.push], ids=["get", "push"])


@both_ways
def test_those_that_were_closed_while_idle(make_path, move, caplog):
    path = make_path()
    assert move(path).stats()["connections_replaced"] == 0
    cut(path.data_sockets)
    stats = move(path).stats()
    assert stats["connections_replaced"] > 0
    assert (stats["errors"], stats["sessions"]) == ({}, 1)
    wait_until(lambda: "has replaced its data connections to" in caplog.text)


@both_ways
def test_those_that_break_in_mid_chunk_again_and_again(make_path, move):
    path = make_path()
    path.lifetime = 3 * MIB // 2
    assert move(path).stats()["connections_replaced"] >= 3


@both_ways
def test_those_of_a_proxy_that_turns_new_ones_away_for_a_moment(make_path, move):
    path = make_path()
    move(path)
    path.refusals = 2 * 3
    cut(path.data_sockets)
    assert move(path).stats()["errors"] == {}
    assert path.refusals == 0


@both_ways
def test_those_that_fall_silent(make_path, move):
    path = make_path(peer_timeout=2)
    move(path)
    path.silenced.update(path.data_sockets)
    stats = move(path).stats()
    assert stats["connections_replaced"] > 0
    assert stats["errors"] == {}


@both_ways
def test_a_path_that_carries_no_chunk_ends_the_session(make_path, move):
    path = make_path()
    path.lifetime = MIB // 8
    with pytest.raises(towline.PeerLost, match="a data connection failed"):
        move(path)
    wait_for_stats(path.callee, sessions=0, leases=0)


def test_a_peer_that_closes_is_not_said_to_be_replaced(make_path):
    path = make_path()
    path.get()
    path.callee.close()
    wait_for_stats(path.caller, sessions=0)
    assert path.caller.stats()["connections_replaced"] == 0
