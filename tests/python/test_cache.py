"""The resident cache, and the events by which a scheduler follows it, on every path."""

import select

import numpy as np
import pytest

import towline
from support import MIB, PATIENCE, pattern, received, same, wait_for_stats

pytestmark = pytest.mark.usefixtures("path")
SIZE = 8 * MIB  # Four fill the pool.


@pytest.fixture
def deliver(source, reader):
    def deliver(seed):
        source.push(reader.address, "key", pattern(SIZE, seed), content=f"hash {seed}", copy=False).result()
        return reader.take("key")

    return deliver


def events(watch, count):
    found = []
    while len(found) < count:
        assert select.select([watch], [], [], PATIENCE)[0]
        found += watch.poll()
    return found


def test_resident_content_needs_no_copy(source, reader):
    assert reader.lookup("hash") is None
    for key, how in (("first", "copied"), ("second", "shared")):
        op = source.push(reader.address, key, {"states": pattern(SIZE), "for": key}, content="hash")
        assert op.result() == {reader.address: how}
    first, second = reader.take("first"), reader.take("second")
    assert (first["for"], second["for"], received(reader)) == ("first", "second", SIZE)
    assert first["states"].torch(shared=True).data_ptr() == second["states"].torch(shared=True).data_ptr()
    assert reader.stats()["pool_bytes_used"] == SIZE
    del first, second
    assert (reader.stats()["pool_bytes_used"], reader.stats()["cache_bytes"]) == (0, SIZE)
    assert same(reader.lookup("hash")["states"], pattern(SIZE))


def test_an_item_without_content_is_not_kept(source, reader):
    source.push(reader.address, "key", pattern(SIZE)).result()
    reader.take("key")
    assert (reader.stats()["pool_bytes_used"], reader.stats()["cache_bytes"]) == (0, 0)


def test_the_least_recently_used_goes_first_and_never_one_in_use(reader, deliver):
    watch = reader.watch()
    in_use = deliver(0)
    for seed in (1, 2, 3):
        deliver(seed)
    reader.lookup("hash 1")
    deliver(4)
    deliver(5)
    assert [event.content for event in watch.poll() if event.kind == "evicted"] == ["hash 2", "hash 3"]
    assert [seed for seed in range(6) if reader.lookup(f"hash {seed}")] == [0, 1, 4, 5]
    assert same(in_use, pattern(SIZE, 0))


def test_the_cache_yields_to_any_use_but_not_in_vain(reader, deliver):
    in_use = deliver(0)
    deliver(1)
    with pytest.raises(towline.PoolFull):
        reader.empty(4 * SIZE, "uint8", timeout=0)
    assert reader.stats()["evictions"] == 0
    reader.empty(3 * SIZE, "uint8", timeout=0)
    assert (reader.stats()["evictions"], reader.stats()["pool_bytes_used"]) == (1, in_use.nbytes)


def test_content_on_both_sides_of_a_tensor_yields_to_one_item(reader, deliver):
    tensors = [deliver(seed) for seed in range(4)]
    del tensors[::2]
    reader.empty(2 * SIZE, "uint8", timeout=0).numpy()[:] = 0
    assert reader.stats()["evictions"] == 2
    assert same(tensors[0], pattern(SIZE, 1))


def test_resident_content_is_read_only(source, reader, deliver, torch):
    for tensor in (deliver(0), reader.lookup("hash 0")):
        assert memoryview(tensor).readonly
        assert not np.from_dlpack(tensor).flags.writeable
        assert same(torch.from_dlpack(tensor), pattern(SIZE))
        with pytest.raises(towline.InvalidArgument, match="read-only"):
            reader.get(source.address, "key", out=tensor)


def test_clearing_forgets_even_what_is_in_use(reader, deliver):
    in_use = deliver(0)
    deliver(1)
    assert reader.clear_cache() == 2
    assert (reader.lookup("hash 0"), reader.lookup("hash 1")) == (None, None)
    deliver(0)
    assert received(reader) == 3 * SIZE
    assert same(in_use, pattern(SIZE, 0))
    del in_use
    assert (reader.stats()["pool_bytes_used"], reader.stats()["cache_items"]) == (0, 1)


def test_a_scheduler_follows_a_rank_in_another_process(source, spawn, make_node):
    rank = spawn(pool=SIZE)
    source.push(rank.address, "early", pattern(SIZE), content="hash", group="request").result()
    scheduler = make_node(pool=0)
    with scheduler.watch(rank.address) as watch:
        assert watch.poll() == [towline.Event("ready", rank.address, "early", "request", "hash", None)]
        assert not select.select([watch], [], [], 0)[0]
        scheduler.cancel(group="request", at=rank.address)
        source.push(rank.address, "later", pattern(SIZE)).result()
        failed, evicted, ready = events(watch, 3)
        rank.kill()
        (lost,) = events(watch, 1)
        assert (failed.kind, failed.key, type(failed.error)) == ("failed", "early", towline.Cancelled)
        assert (evicted.kind, evicted.content, ready.kind, ready.key) == ("evicted", "hash", "ready", "later")
        assert (lost.kind, lost.address, type(lost.error)) == ("peer-lost", rank.address, towline.PeerLost)

        wait_for_stats(source, sessions=0)
        spawn(listen=rank.address)
        source.push(rank.address, "after the restart", b"x").result()
        assert [event.key for event in events(watch, 1)] == ["after the restart"]
    with pytest.raises(towline.Unavailable, match="closed"):
        watch.poll(None)


def test_a_watch_covers_all_ranks(source, reader, make_node):
    other = make_node()
    reader.ranks = [reader.address, other.address]
    watch = make_node(pool=0).watch(reader.address)
    source.push(reader.address, "key", b"x").result()
    assert {event.address for event in events(watch, 2)} == set(reader.ranks)


def test_a_watch_follows_changes_of_the_ranks(source, make_node):
    directory, first, second = make_node(pool=0, ranks_later=True), make_node(), make_node()
    watch = make_node(pool=0).watch(directory.address)
    for rank in (first, second):
        source.push(rank.address, "key", b"x").result()
        directory.ranks = [rank.address]
        assert [(event.kind, event.address) for event in events(watch, 1)] == [("ready", rank.address)]
    for rank in (first, second):
        source.push(rank.address, "last", b"x").result()
    assert [event.address for event in events(watch, 1)] == [second.address]


def test_a_watch_says_why_it_cannot_follow(reader, make_node):
    with pytest.raises(towline.Refused, match="token"):
        make_node(token="secret").watch(reader.address)
    reader.close()
    (lost,) = make_node().watch(reader.address).poll()
    assert lost.kind == "peer-lost"
    assert "nobody listens" in str(lost.error)


class TestAStore:
    def test_it_serves_what_was_pushed_until_that_is_evicted(self, path, make_node, source, reader):
        store = make_node(store=True, pool=3 * MIB)

        def publish(number):
            source.push(store.address, f"c{number}", pattern(MIB, number), content=f"c{number}").result()
            wait_for_stats(store, deliveries=0, offers=0, pool_bytes_used=0)

        for number in range(3):
            publish(number)
        assert same(reader.get(store.address, "c0", timeout=0), pattern(MIB, 0))
        publish(3)
        with pytest.raises(towline.NotFound):
            reader.get(store.address, "c1", timeout=0)
        assert same(reader.get(store.address, "c0", select=slice(5, 9)), pattern(MIB, 0)[5:9])

    def test_a_read_holds_its_item_against_eviction(self, path, make_node):
        store, reader = make_node(store=True, pool=MIB), make_node(pool=MIB)
        store.keep("old", {"x": pattern(MIB), "plain": 1})
        blocker = reader.empty(MIB, "uint8")
        read = reader.get_async(store.address, "old")
        wait_for_stats(store, leases=1)
        with pytest.raises(towline.PoolFull, match='kept "old"'):
            store.keep("new", pattern(MIB, 1), timeout=0)
        del blocker
        assert same(read.result()["x"], pattern(MIB))
        assert read.result()["plain"] == 1
        assert same(store.keep("new", pattern(MIB, 1)), pattern(MIB, 1))
        assert store.lookup("old") is None

    def test_another_node_keeps_its_cache_to_itself(self, source, reader):
        source.keep("private", b"bytes")
        with pytest.raises(towline.NotFound):
            reader.get(source.address, "private", timeout=0)


def test_a_get_can_make_its_item_resident(path, source, reader):
    source.put("key", pattern(MIB), readers=2)
    first, second = (reader.get(source.address, "key", content="id") for _ in range(2))
    assert not first.numpy().flags.writeable
    del first, second
    wait_for_stats(reader, pool_bytes_used=0, cache_bytes=MIB)
    assert source.push(reader.address, "later", pattern(MIB), content="id").result() == {
        reader.address: "shared"
    }
    assert same(reader.take("later"), pattern(MIB))
    with pytest.raises(towline.InvalidArgument, match="cannot go with out"):
        reader.get(source.address, "key", content="id", out=bytearray(MIB))
