"""One node with very many peers, each a real node. A few processes hold them."""

import contextlib
import itertools

import pytest

import towline
from crowd import BULK, SIZE, Crowd, Server
from endless import ROUTES
from support import ALWAYS_ATTACH, MIB, wait_for_stats, wait_until

pytestmark = pytest.mark.slow

# A large server's default, whatever this machine's would be.
STREAMS = 4
PEER = {"kind": Crowd, "pool": 4 * SIZE, "streams": STREAMS, "threads": 1}
BULK_ROUTES = {"shm": {"mapped", "attach"}, "ring": {"ring"}, "tcp": {"stream"}}
# As docs/operations/deployment.md has them, for a peer that reads, pushes and is read.
DESCRIPTORS_PER_PEER = {"shm": 2, "ring": 2 + 3 * STREAMS, "tcp": 2 + 3 * STREAMS}
WORKERS = 2


def await_holdings(server, expected):
    with contextlib.suppress(AssertionError):
        wait_until(lambda: server.holdings() == expected)
    assert server.holdings() == expected
    assert server.stacks() < 32, "the C library keeps a few for later"


@pytest.mark.parametrize("route", ROUTES)
def test_one_node_serves_256_peers_at_once(spawn, route):
    peers = 256
    server = spawn(kind=Server, pool="256MiB", streams=STREAMS, threads=WORKERS, **ROUTES[route])
    crowds = [spawn(**PEER, **ROUTES[route]) for _ in range(4)]
    before, addresses = server.holdings(), {}
    for first, crowd in enumerate(crowds):
        numbers = range(first, peers, len(crowds))
        addresses.update(zip(numbers, crowd.open(numbers), strict=True))

    # Three transfers for each peer queue up, and are let go together.
    server.fill_pool()
    for crowd in crowds:
        crowd.start(server.address)
    server.start_reads(addresses)
    wait_for_stats(server, waiting_readers=peers, pool_waiters=2 * peers, sessions=2 * peers)
    for crowd in crowds:
        crowd.freeze()
    server.free_pool()
    server.offer_items(addresses)
    assert server.stats()["leases"] == peers
    assert server.stats()["gets"] >= peers
    # Distance and load put many handshakes under way at once. Here all of them are.
    for side in crowds, [server]:
        server.freeze()
        for each in side:
            each.thaw()
        for each in side:
            wait_until(each.is_asleep)
        for each in crowds:
            each.freeze()
    assert server.stats()["connections_rejected"] == 0
    for crowd in crowds:
        crowd.thaw()
    for each in server, *crowds:
        each.finish()

    stats, held = server.stats(), server.holdings()
    assert (stats["errors"], stats["connections_rejected"], stats["sessions"]) == ({}, 0, 2 * peers)
    assert stats["bytes_by_route"].keys() == BULK_ROUTES[route]
    assert sum(stats["bytes_by_route"].values()) == 2 * peers * SIZE
    assert held["threads"] - before["threads"] <= WORKERS
    assert held["descriptors"] - before["descriptors"] <= peers * DESCRIPTORS_PER_PEER[route] + 2 * WORKERS
    for crowd in crowds:
        crowd.close()
    await_holdings(server, before)


@pytest.mark.parametrize("route", ["ring", "tcp"])
def test_one_node_serves_1024_readers_with_the_threads_that_it_has_for_8(spawn, route):
    server = spawn(kind=Server, threads=4, **ROUTES[route])
    server.offer("bulk", BULK, readers=10**9, copy=False)
    crowds, threads = [], []
    for processes, each in (1, 8), (4, 254):
        for _ in range(processes):
            crowds.append(spawn(**PEER | {"pool": 0, "streams": 2}, **ROUTES[route]))
            crowds[-1].open(range(each))
        for crowd in crowds:
            crowd.tell("read_in_bulk", server.address)
        assert all([crowd.answer() for crowd in crowds])  # noqa: C419 - each must be heard.
        threads.append(server.thread_names())
    stats = server.stats()
    assert threads[0] == threads[1]
    assert (stats["sessions"], stats["errors"], stats["connections_rejected"]) == (1024, {}, 0)
    assert stats["staging_bytes"] <= 256 * MIB


def visit(server, crowd, count, *, is_killed, streams):
    """Each peer exchanges three items, and then leaves in the middle of more work."""
    addresses = dict(enumerate(crowd.open(range(count))))
    crowd.start(server.address)
    server.start_reads(addresses)
    server.offer_items(addresses)
    server.finish()
    crowd.finish()

    server.fill_pool()
    crowd.linger(server.address)
    wait_for_stats(server, waiting_readers=count, leases=count, pool_waiters=count)
    if streams:
        server.start_endless_take()
        crowd.stream(server.address)
        server.await_endless_bytes()
    if not is_killed:
        crowd.close()
    crowd.kill()
    if streams:
        with pytest.raises((towline.PeerLost, towline.Cancelled, towline.Expired)):
            server.result("endless")
    wait_for_stats(server, sessions=0)
    server.free_pool()


def test_2000_short_lived_peers_leave_nothing_behind(spawn, monkeypatch):
    peers, together = 2000, 50
    with monkeypatch.context() as patch:
        patch.setenv("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0")  # What threads cache counts as in use.
        server = spawn(kind=Server, afresh=True, pool="64MiB", streams=STREAMS, **ALWAYS_ATTACH)
    server.offer_for_good(3 * SIZE)
    ways = list(itertools.product(ROUTES.values(), (False, True)))

    def visits(count):
        for number, (options, is_killed) in zip(range(count), itertools.cycle(ways)):
            visit(server, spawn(**PEER, **options), together, is_killed=is_killed, streams=number < len(ways))

    def levels():
        counters = {"bytes_sent", "bytes_received", "bytes_by_route", "errors", "connections_rejected"}
        counters |= {"uptime", "durations"}
        return {name: level for name, level in server.stats().items() if name not in counters}

    holdings, stats = server.holdings(), levels()
    # Tables and caches grow to their working size.
    visits(len(ways))
    await_holdings(server, holdings)
    heap = server.heap_bytes()

    visits(peers // together)
    await_holdings(server, holdings)
    assert levels() == stats
    assert server.heap_bytes() - heap < peers * 32, "less than the smallest allocation for each peer"
