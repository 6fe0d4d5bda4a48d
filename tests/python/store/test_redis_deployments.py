"""Redis with replicas, as a cluster, and with limits of its own."""

import sys

import pytest
import torch

import towline
from store.entries import SHAPE, embedding, holds, log, put, wait_until_it_works
from store.servers import HOST, Link, Redis
from support import free_port, wait_until

pytestmark = pytest.mark.slow

ENTRIES = {str(seed): embedding(seed, (2, 8)) for seed in range(24)}
AT_ONCE = "--repl-diskless-sync-delay", 0


@pytest.fixture(autouse=True, params=["redis", "valkey"])
def _client_library(request, monkeypatch):
    Redis().client()  # Before its library is hidden.
    monkeypatch.setitem(sys.modules, "valkey" if request.param == "redis" else "redis", None)


@pytest.fixture
def start(request, tmp_path):
    def start(*options):
        server = Redis()
        request.addfinalizer(server.kill)
        folder = tmp_path / str(server.port)
        folder.mkdir()
        return server.start("--dir", folder, *AT_ONCE, *options)

    return start


@pytest.fixture
def start_cluster(start):
    """Three primaries, and then `spare` nodes without slots."""

    def start_cluster(spare=0):
        options = "--cluster-enabled", "yes", "--cluster-node-timeout", 1000
        nodes = [start(*options, "--cluster-port", free_port()) for _ in range(3 + spare)]
        for node, slots in zip(nodes, [(0, 5000), (5001, 10000), (10001, 16383)], strict=False):
            cluster(node, "ADDSLOTSRANGE", *slots)
        for epoch, node in enumerate(nodes, 1):
            cluster(node, "SET-CONFIG-EPOCH", epoch)
        for node in nodes[1:]:
            cluster(nodes[0], "MEET", HOST, node.port, node.client().config_get()["cluster-port"])
        for node in nodes:
            wait_until(lambda node=node: is_formed(node, len(nodes)), 0.05)
        return nodes

    return start_cluster


def cluster(node, *arguments):
    return node.client().execute_command("CLUSTER", *arguments)


def is_formed(node, count):
    known = cluster(node, "NODES")
    return b"state:ok" in cluster(node, "INFO") and (known.count(b"master"), b"handshake" in known) == (
        count,
        0,
    )


def has_caught_up(replica):
    return replica.client().info().get("master_link_status") == "up"


def holds_all(store, entries=ENTRIES):
    hits = store.load({name: tuple(one.shape) for name, one in entries.items()})
    assert all(torch.equal(one, entries[name]) for name, one in hits.items())
    return len(hits) == len(entries)


def put_all(store):
    return all(put(store, *entry) for entry in ENTRIES.items())


def test_an_address_that_moves_to_a_new_primary_is_followed(start, open_store, request, caplog):
    old, new = start(), start()
    address = Link(old.port)
    request.addfinalizer(address.close)
    store = open_store(old.url(address.port))
    wait_until_it_works(store, "before")

    # The old one never catches up, so a load that stayed there would miss.
    old.client().replicaof(HOST, 1)
    address.target = HOST, new.port
    assert put(store, "after", embedding())
    assert holds(store, "after", embedding())
    assert (store.stats()["errors"], log(caplog)) == (0, [])


@pytest.mark.parametrize(
    ("harm", "cure", "word"),
    [
        (f"REPLICAOF {HOST} 1", "REPLICAOF NO ONE", "replica"),
        ("CONFIG SET min-replicas-to-write 1", "CONFIG SET min-replicas-to-write 0", "NOREPLICAS"),
    ],
)
def test_a_server_that_takes_no_writes_is_not_available(start, open_store, caplog, harm, cure, word):
    server = start()
    store = open_store(server.url())
    assert put(store, "a", embedding())
    admin = server.client()
    admin.execute_command(*harm.split())
    assert not put(store, "b", embedding())
    assert "counts as a miss" in log(caplog)[0]
    assert word in log(caplog)[0]
    errors = store.stats()["errors"]
    wait_until(lambda: store.stats()["available"] or store.stats()["errors"] > errors + 1)
    assert not store.stats()["available"]
    assert holds(open_store(server.url()), "a", embedding()), "a client that only loads may use it"

    admin.execute_command(*cure.split())
    wait_until_it_works(store, "b")
    assert admin.dbsize() == 2


@pytest.mark.parametrize("limit", ["proto-max-bulk-len", "client-query-buffer-limit"])
def test_an_entry_beyond_the_servers_limit_spoils_no_other(start, open_store, caplog, limit):
    server, large = start(f"--{limit}", "1mb"), embedding(shape=(2048, 1024))
    store = open_store(server.url())
    assert not put(store, "large", large)
    assert store.stats().items() >= {"errors": 1, "available": 1}.items()
    (line,) = log(caplog)
    assert "did not take" in line
    assert limit in line
    assert put(store, "small", embedding())
    server.client().config_set(limit, "8mb")
    assert put(store, "large", large)


def test_a_user_with_few_rights_is_enough(start, open_store):
    server = start()
    rights = "on", ">secret", "~embedding@*", "+ping", "+strlen", "+get", "+set"
    server.client().execute_command("ACL", "SETUSER", "encoder", *rights)
    store = open_store(f"redis://encoder:secret@{HOST}:{server.port}")
    assert put(store, "a", embedding())
    assert holds(store, "a", embedding())


def test_a_cluster_works_from_any_node_and_through_resharding(start_cluster, open_store, caplog):
    nodes = start_cluster()
    store = open_store(nodes[0].url())
    assert put_all(store)
    assert all(node.client().dbsize() for node in nodes)
    assert all(holds_all(open_store(node.url())) for node in nodes)

    source, target = nodes[:2]
    key = source.client().randomkey()
    name, slot = key.decode().rpartition(":")[2], cluster(source, "KEYSLOT", key)
    cluster(target, "SETSLOT", slot, "IMPORTING", cluster(source, "MYID"))
    cluster(source, "SETSLOT", slot, "MIGRATING", cluster(target, "MYID"))
    source.client().migrate(HOST, target.port, key, 0, 60_000)
    assert holds_all(store)
    assert put(store, name, ENTRIES[name])
    for node in reversed(nodes):
        cluster(node, "SETSLOT", slot, "NODE", cluster(target, "MYID"))
    assert holds_all(store)
    assert put_all(store)

    for node in nodes:
        node.client().config_set("proto-max-bulk-len", "1mb")
    assert log(caplog) == []
    assert not put(store, "large", embedding(shape=(2048, 1024)))
    assert store.stats().items() >= {"errors": 1, "available": 1}.items()


def test_a_user_that_may_not_see_the_cluster_is_told(start_cluster, open_store, caplog):
    node = start_cluster()[0]
    node.client().execute_command("ACL", "SETUSER", "encoder", "on", ">secret", "~*", "+@all", "-cluster")
    store = open_store(f"redis://encoder:secret@{HOST}:{node.port}")
    assert not put_all(store)
    assert "cluster, and its user may not run CLUSTER SLOTS" in log(caplog)[0]
    assert not store.stats()["available"]


def test_a_cluster_outlives_the_node_of_its_url(start_cluster, open_store, caplog):
    first, _, _, replica = start_cluster(spare=1)
    cluster(replica, "REPLICATE", cluster(first, "MYID"))
    replica.client().config_set("cluster-replica-no-failover", "yes")
    store = open_store(first.url())
    assert put_all(store)
    wait_until(lambda: has_caught_up(replica) and replica.client().dbsize() == first.client().dbsize())

    first.kill()
    assert not holds_all(store)
    assert "counts as a miss" in log(caplog)[0]
    wait_until(lambda: b"state:fail" in cluster(replica, "INFO"), 0.05)
    errors = store.stats()["errors"]
    wait_until(lambda: store.stats()["available"] or store.stats()["errors"] > errors + 1)
    assert not store.stats()["available"]

    cluster(replica, "FAILOVER", "TAKEOVER")
    wait_until(lambda: holds_all(store), 0.05)
    wait_until(lambda: put_all(store), 0.05)


def test_a_cluster_that_cannot_be_used_is_named(start, open_store, caplog):
    node = start("--cluster-enabled", "yes", "--cluster-port", free_port())
    store = open_store(node.url(), wait=False)
    wait_until(lambda: log(caplog))
    assert "cluster" in log(caplog)[0]
    assert not store.stats()["available"]


def test_sentinel_is_refused_by_name(open_store, request, tmp_path, caplog):
    with pytest.raises(towline.InvalidArgument, match="Sentinel"):
        open_store(f"redis+sentinel://{HOST}:1/name")
    sentinel, file = Redis(), tmp_path / "sentinel.conf"
    file.write_text(f"bind {HOST}\nport {sentinel.port}\n")
    program = sentinel.command()[0]
    sentinel.command = lambda: [program, file, "--sentinel"]
    request.addfinalizer(sentinel.kill)
    store = open_store(sentinel.start().url(), wait=False)
    assert store.load({"a": SHAPE}) == {}
    assert "Sentinel" in log(caplog)[0]
    assert not store.stats()["available"]
