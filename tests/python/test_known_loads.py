"""After a known load, every series of every node has exactly the value that the load implies."""

import socket
from pathlib import Path

import numpy as np
import prometheus_client
import pytest

import series
import towline
import towline.metrics
from commands import running
from processes import Agent
from relay import Relay
from series import NODE, await_equal, calls, received, with_pool
from support import ALWAYS_ATTACH, KIB, MIB, pattern, wait_for_stats
from test_data_connections import DATA, cut
from test_data_connections import Path as RelayedPath
from test_direct_reads import direct_bytes

POOL = 32 * MIB
SHM = {"peers shm": 1}


def page_of(source):
    registry = prometheus_client.CollectorRegistry()
    registry.register(towline.metrics.Collector(source))
    return prometheus_client.generate_latest(registry).decode()


def expect(source, *parts, pool=POOL):
    """All series that `parts` do not name are 0."""
    expected = NODE | with_pool(pool)
    for part in parts:
        expected |= part
    address = source.stats()["address"]
    await_equal(lambda: series.of_node(page_of(source), address), expected)


def push_to_all(sender, ranks, addresses):
    push = sender.push(addresses, "key", pattern(4 * MIB), timeout=600)
    for rank in ranks:
        rank.take("key")
    push.result()


def test_each_metric_has_a_load_that_raises_it():
    loads = Path(__file__).read_text() + " ".join([*with_pool(0), *received(0, "", ""), *calls(get=0)])
    names = {family.name for family in towline.metrics.Collector().collect()}
    # The first needs a NIC, and tests/rdma compares its statistic with the bytes moved.
    others = {"towline_nic_received_bytes", "towline_uptime_seconds"}
    assert [name for name in names - others if name.removeprefix("towline_") not in loads] == []


def test_a_new_node_has_every_series_at_zero(source):
    expect(source)


@pytest.mark.parametrize(
    ("options", "transport", "route", "staging"),
    [
        ({}, "shm", "mapped", 0),
        ({"isolate": True, "streams": 1}, "shm", "ring", 3 * MIB),
        ({"transport": "tcp", "streams": 1}, "tcp", "stream", 0),
    ],
)
def test_gets_and_pushes(make_node, options, transport, route, staging):
    source, reader = make_node(**options), make_node(**options)
    for size in (100, MIB, 2 * MIB):
        offer = source.put("key", pattern(size))
        reader.get(source.address, "key")
        offer.result()
    for size in (10, 4 * MIB):
        push = source.push(reader.address, "key", pattern(size))
        reader.take("key")
        push.result()
    peers, size = {f"peers {transport}": 1}, 7 * MIB + 110
    sent = {f"sent_bytes_total {transport}": size, "staging_bytes": staging}
    expect(source, peers, sent, calls(put=3, push=2))
    routes = {f"route_received_bytes_total {route}": 7 * MIB, "route_received_bytes_total inline": 110}
    expect(reader, peers, routes, {f"received_bytes_total {transport}": size}, calls(get=3, take=2))


def test_a_part_counts_its_own_bytes_and_each_reader_counts(make_node):
    source, first, second = make_node(), make_node(), make_node()
    source.put("key", pattern(4 * MIB), readers=2)
    first.describe(source.address, "key")
    first.get(source.address, "key", select=np.s_[:MIB])
    second.get(source.address, "key")
    expect(source, {"peers shm": 2, "sent_bytes_total shm": 5 * MIB}, calls(put=1))
    expect(first, SHM, received(MIB, "shm", "mapped"), calls(get=1))


def test_a_slow_path(site):
    """Pods of one machine that share no folder."""
    options = {"listen": ":0", "token": "secret", "pool": POOL, "peer_timeout": 60}
    source, reader = (site.host(lan=f"10.0.0.{number}/24").spawn(Agent, **options) for number in (1, 2))
    source.offer("key", MIB)
    reader.read(source.address, "key")
    slow = {"fallback_bytes_total tcp_on_one_host": MIB, "peers tcp": 1}
    expect(reader, slow, received(MIB, "tcp", "stream"), calls(get=1))


def test_a_take_that_need_not_wait_still_takes_time(source, reader):
    source.push(reader.address, "key", b"x").result()
    reader.take("key")
    assert reader.stats()["durations"]["take"]["seconds"] > 0


def test_a_stream(source, reader):
    with source.open_stream("key") as writer:
        chunks = reader.read_stream(source.address, "key")
        for size in (100, 200, MIB):
            writer.write(pattern(size))
            chunks.read()
        small = {"route_received_bytes_total inline": 300, "received_bytes_total shm": MIB + 300}
        got = received(MIB, "shm", "mapped") | small
        expect(reader, SHM, got, {"open streams": 1})
    assert list(chunks) == []
    chunks.close()
    expect(reader, SHM, got)
    expect(source, SHM, {"sent_bytes_total shm": MIB + 300})


def test_a_relayed_push(make_node):
    for _ in range(10):  # A busy machine may cost the hop.
        sender, ranks = make_node(transport="tcp", streams=1), [make_node(), make_node()]
        push_to_all(sender, ranks, [rank.address for rank in ranks])
        first, second = sorted(ranks, key=lambda rank: rank.stats()["bytes_relayed"])
        if not any(rank.stats()["hops_bypassed"] for rank in ranks):
            break
    direct, peers = received(4 * MIB, "tcp", "stream"), {"peers tcp": 1, "peers shm": 1}
    relayed = received(4 * MIB, "shm", "mapped") | {"relayed_bytes_total": 4 * MIB}
    expect(second, peers, relayed, calls(take=1))
    expect(first, peers, direct, {"sent_bytes_total shm": 4 * MIB}, calls(take=1))
    expect(sender, {"peers tcp": 2, "sent_bytes_total tcp": 4 * MIB}, calls(push=1))


def test_a_relay_that_cannot_be_reached(make_node, request):
    sender, *ranks = (make_node(transport="tcp", streams=1) for _ in range(3))
    is_open = True

    def forward(source, sink, _):
        if is_open:
            while data := source.recv(1 << 18):
                sink.sendall(data)
        cut([source, sink])

    addresses = []
    for rank in ranks:
        proxy = Relay(("127.0.0.1", int(rank.address.partition(":")[2])), forward)
        request.addfinalizer(proxy.close)
        addresses.append(f"127.0.0.1:{proxy.port}")
        push_to_all(sender, [rank], addresses[-1:])
    is_open = False  # To all but the sender, which is connected.
    push_to_all(sender, ranks, addresses)
    got = received(8 * MIB, "tcp", "stream") | calls(take=2) | {"peers tcp": 1}
    for bypassed, rank in enumerate(sorted(ranks, key=lambda rank: rank.stats()["hops_bypassed"])):
        # The proxy passes the other rank's connection on before it cuts it.
        expect(rank, got, {"bypassed_hops_total": bypassed, "rejected_connections_total": 1 - bypassed})


def test_failed_and_cancelled_calls_count_once_and_move_nothing(source, reader):
    failures = [
        (towline.NotFound, lambda: reader.get(source.address, "absent", timeout=0)),
        (towline.Timeout, lambda: reader.get(source.address, "absent", timeout=0.01)),
        (towline.Timeout, lambda: reader.take("absent", timeout=0.01)),
        (towline.InvalidArgument, lambda: reader.get(source.address, "key", out=bytearray(1))),
        (towline.PoolFull, lambda: reader.empty(2 * POOL, "uint8", timeout=0)),
        (towline.Expired, lambda: source.put("unread", pattern(MIB), ttl=0.01).result()),
    ]
    offer = source.put("key", pattern(MIB))
    for error, call in failures:
        with pytest.raises(error):
            call()
    waiting = reader.get_async(source.address, "absent")
    with pytest.raises(towline.Pending):  # Which is no failure.
        waiting.result(0)
    waiting.cancel()
    offer.cancel()
    errors = {"NotFound": 1, "Timeout": 2, "InvalidArgument": 1, "PoolFull": 1, "Cancelled": 1}
    expect(reader, SHM, {f"errors_total {cause}": count for cause, count in errors.items()})
    expect(source, SHM, {"errors_total Expired": 1, "errors_total Cancelled": 1})


def test_a_lost_peer_and_a_stranger(spawn, make_node, reader):
    doomed, guarded = spawn(), make_node(token="secret")
    waiting = reader.get_async(doomed.address, "key")
    wait_for_stats(doomed, waiting_readers=1)
    doomed.kill()
    with pytest.raises(towline.PeerLost):
        waiting.result()
    with pytest.raises(towline.Refused):
        reader.get(guarded.address, "key")
    expect(reader, {"errors_total PeerLost": 1, "errors_total Refused": 1})
    expect(guarded, {"rejected_connections_total": 1})


def test_a_push_that_finds_no_room(source, reader):
    ballast = reader.empty(POOL, "uint8")
    with pytest.raises(towline.PoolFull):
        source.push(reader.address, "key", pattern(MIB), timeout=0).result()
    del ballast
    expect(reader, SHM, {"failed_pushes_total": 1})


def test_a_frozen_peer(spawn, make_node):
    node, frozen = make_node(peer_timeout=2), spawn()
    waiting = node.get_async(frozen.address, "key")
    wait_for_stats(frozen, waiting_readers=1)
    frozen.freeze()
    with pytest.raises(towline.PeerLost):
        waiting.result()
    expect(node, {"errors_total PeerLost": 1, "dropped_peers_total": 1})


def test_what_is_under_way(source, reader):
    own = pattern(MIB)
    growing = source.put("growing", own, copy=False, ready=0)
    source.put("copied", pattern(2 * MIB))
    source.push(reader.address, "untaken", pattern(4 * MIB)).result()
    waits = [
        reader.get_async(source.address, "growing"),
        reader.get_async(source.address, "absent"),
        reader.take_async("absent"),
    ]
    wait_for_stats(source, leases=1)
    waits.append(source.push(reader.address, "too late", pattern(30 * MIB), copy=False))
    expect(
        source,
        SHM,
        with_pool(POOL, 2 * MIB),
        {"open offers": 2, "open leases": 1, "open waiting_readers": 1, "open pushes": 1},
        {"registered_bytes": 31 * MIB, "sent_bytes_total shm": 4 * MIB},
        calls(push=1),
    )
    expect(
        reader,
        SHM,
        with_pool(POOL, 5 * MIB),
        {"open gets": 2, "open takes": 1, "open deliveries": 2, "pool_waiters": 1},
        received(4 * MIB, "shm", "mapped"),
    )
    for op in (growing, *waits):
        op.cancel()


def test_new_content_misses_and_only_repeated_content_hits(source, reader):
    for content in "aabca":
        push = source.push(reader.address, "key", pattern(MIB), content=content)
        reader.take("key")
        push.result()
    assert (reader.lookup("b") is None, reader.lookup("d") is None) == (False, True)
    moved = received(3 * MIB, "shm", "mapped") | calls(take=5)
    requests = {"cache_hits_total": 3, "cache_misses_total": 4}
    expect(reader, SHM, moved, requests, {"cache_items": 3, "cache_bytes": 3 * MIB})
    expect(source, SHM, {"sent_bytes_total shm": 3 * MIB}, calls(push=5))
    reader.clear_cache()
    expect(reader, SHM, moved, requests, {"cache_evictions_total": 3})


def test_a_store(source):
    with socket.create_server(("127.0.0.1", 0)) as finder:
        listen = f"127.0.0.1:{finder.getsockname()[1]}"
    with running(
        "store", "--listen", "127.0.0.1:0", "--pool", "8MiB", TOWLINE_METRICS_LISTEN=listen
    ) as store:
        address = store.stdout.readline().strip().removeprefix("towline://")
        with pytest.raises(towline.NotFound):
            source.get(address, "entry", timeout=0)
        source.push(address, "key", pattern(MIB), content="entry").result()
        for _ in range(2):
            source.get(address, "entry", timeout=0)
        expected = NODE | SHM | with_pool(8 * MIB) | received(MIB, "shm", "mapped")
        expected |= {"store_reads_total found": 2, "store_reads_total absent": 1, "cache_misses_total": 1}
        expected |= {"sent_bytes_total shm": 2 * MIB, "cache_items": 1, "cache_bytes": MIB}
        await_equal(lambda: series.of_node(series.scrape(listen), address), expected)


def test_a_stores_offers_are_neither_hits_nor_misses(make_node, reader):
    store = make_node(store=True)
    waiting = reader.get_async(store.address, "later")
    wait_for_stats(store, waiting_readers=1)
    for key in ("later", "now"):
        store.put(key, b"x")
    waiting.result()
    reader.get(store.address, "now", timeout=0)
    expect(store, SHM, {"sent_bytes_total shm": 2}, calls(put=2))


def test_a_data_connection_that_is_replaced(make_node):
    path = RelayedPath(make_node)
    try:
        path.get()
        cut(path.data_sockets)
        path.get()
        got = received(2 * DATA.size, "tcp", "stream") | calls(get=2)
        expect(path.caller, got, {"peers tcp": 1, "replaced_connections_total": 2})
    finally:
        path.relay.close()


def test_mooncakes_reads_and_writes_and_small_reads_that_need_no_peer(make_engine):
    # The owner learns of the latter with the next heartbeat.
    caller, owner = (make_engine(peer_timeout=6, **ALWAYS_ATTACH) for _ in range(2))
    here, there = caller.hold_pattern(MIB), owner.hold_pattern(MIB)
    small = 0
    while direct_bytes(caller) < 10 * KIB:
        assert caller.transfer_sync_read(owner.address, here, there, KIB) == 0
        small += 1
    assert caller.transfer_sync_read(owner.address, here, there, MIB) == 0
    for size in (100, MIB):
        assert caller.transfer_sync_write(owner.address, here, there, size) == 0
    assert caller.transfer_sync_read(owner.address, here, there + 1, MIB) == -1
    both, read = SHM | {"registered_bytes": MIB}, MIB + small * KIB
    expect(
        caller,
        both,
        {"route_received_bytes_total attach": MIB + 10 * KIB, "received_bytes_total shm": read},
        {"route_received_bytes_total inline": (small - 10) * KIB, "sent_bytes_total shm": MIB + 100},
        {"errors_total InvalidArgument": 1},
        calls(read=small + 1, write=2),
        pool=0,
    )
    expect(
        owner,
        both,
        {"route_received_bytes_total attach": MIB, "route_received_bytes_total inline": 100},
        {"received_bytes_total shm": MIB + 100, "sent_bytes_total shm": read},
        pool=0,
    )


def test_nixls_reads_and_writes(make_agent):
    caller, owner = make_agent(**ALWAYS_ATTACH), make_agent(**ALWAYS_ATTACH)
    here, there, peer = caller.hold_zeros(MIB), owner.hold_pattern(MIB), caller.meet(owner)
    read = caller.request("READ", here, peer, there, MIB)
    for handle in (read, read, caller.request("WRITE", here, peer, there, MIB, b"note")):
        caller.run(handle)
    caller.send_notif(peer, b"no payload")
    owner.await_notifs(2)
    both = SHM | {"registered_bytes": MIB}
    got = received(2 * MIB, "shm", "attach")
    expect(caller, both, got, {"sent_bytes_total shm": MIB}, calls(read=2, write=1), pool=0)
    expect(owner, both, received(MIB, "shm", "attach"), {"sent_bytes_total shm": 2 * MIB}, pool=0)
