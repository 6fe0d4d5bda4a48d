"""A push under a key that has not been taken shares its bytes, or raises."""

import numpy as np
import pytest

import towline
from support import KIB, MIB, pattern, received, same, wait_for_stats, wait_until

pytestmark = pytest.mark.usefixtures("path")
SIZE = 2 * MIB
DATA = pattern(SIZE)


def changed(data):
    other = data.copy()
    other[-1] ^= 1
    return other


def refuses(op):
    with pytest.raises(towline.InvalidArgument, match="not been taken: the bytes differ"):
        op.result()


@pytest.mark.parametrize("size", [1, KIB, SIZE])
@pytest.mark.parametrize("options", [{}, {"store": True}, {"checksum": True}], ids=str)
def test_a_ready_delivery_keeps_its_bytes(source, make_node, size, options):
    rank, data = make_node(**options), pattern(size)
    source.push(rank.address, "key", data).result()
    for copy in (True, False):
        refuses(source.push(rank.address, "key", changed(data), copy=copy))
        assert source.push(rank.address, "key", data, copy=copy).result() == {rank.address: "shared"}
    assert received(rank) == size
    assert same(rank.take("key", timeout=0), data)
    wait_for_stats(rank, deliveries=0, pool_bytes_used=0, gets=0)
    source.push(rank.address, "key", changed(data)).result()
    assert same(rank.take("key"), changed(data))


def test_strides_make_no_difference(source, reader):
    columns = DATA.reshape(1024, -1).T
    source.push(reader.address, "key", columns.copy()).result()
    assert source.push(reader.address, "key", columns, copy=False).result() == {reader.address: "shared"}


@pytest.mark.parametrize("taker", ["later", "waiting", "into out"])
@pytest.mark.parametrize("state", ["waiting", "filling"])
def test_the_first_push_wins_before_it_is_ready(spawn, source, make_node, state, taker):
    rank, first, out = make_node(pool=SIZE), spawn(), np.zeros_like(DATA)
    source.push(rank.address, "the older session", b"x").result()
    rank.take("the older session")
    wait_for_stats(rank, pool_bytes_used=0)
    hogs = [rank.empty(SIZE, "uint8")]
    first.push(rank.address, "key", SIZE, copy=False, timeout=600)
    wait_until(lambda: rank.status("key") == "waiting")
    first.freeze()

    def make_room():
        take = None if taker == "later" else rank.take_async("key", out=out if taker == "into out" else None)
        hogs.clear()
        assert rank.status("key") == "filling"
        return take

    take = make_room() if state == "filling" else None
    other, repeat = (source.push(rank.address, "key", data, copy=False) for data in (changed(DATA), DATA))
    source.cancel("a message behind both", at=rank.address)
    take = make_room() if state == "waiting" else take
    first.thaw()

    assert same(take.result() if take else (first.result("key"), rank.take("key"))[1], DATA)
    refuses(other)
    assert repeat.result() == {rank.address: "shared"}
    assert first.ranks("key") == {rank.address: "copied"}
    del take
    wait_for_stats(rank, deliveries=0, pool_bytes_used=0, gets=0)


@pytest.mark.parametrize("into_out", [False, True])
def test_other_bytes_are_delivered_if_the_first_push_fails(spawn, source, make_node, into_out):
    rank, first = make_node(pool=SIZE), spawn()
    hog = rank.empty(SIZE, "uint8")
    first.push(rank.address, "key", SIZE, copy=False, timeout=600)
    wait_until(lambda: rank.status("key") == "waiting")
    first.freeze()
    if into_out:
        rank.take_async("key", out=np.zeros_like(DATA))
    del hog
    second = source.push(rank.address, "key", changed(DATA))
    source.cancel("a message behind it", at=rank.address)
    first.kill()
    assert second.result() == {rank.address: "copied"}
    assert same(rank.take("key"), changed(DATA))


def test_a_restarted_sender_cannot_make_ranks_diverge(spawn, source, make_node):
    quick, slow = make_node(), make_node()
    addresses, old = [quick.address, slow.address], spawn()
    old.push(addresses, "request-0", SIZE)
    old.result("request-0")
    old.kill()
    quick.take("request-0")
    waiting = quick.take_async("request-0")
    op = source.push(addresses, "request-0", changed(DATA))
    refuses(op)
    assert type(op.ranks()[slow.address]) is towline.InvalidArgument
    with pytest.raises(towline.Cancelled, match="the bytes differ"):
        waiting.result()
    assert source.push(addresses, "request-0", DATA).result() == {
        quick.address: "copied",
        slow.address: "shared",
    }
    assert all(same(rank.take("request-0"), DATA) for rank in (quick, slow))


def test_a_closing_rank_fails_a_push_that_nobody_could_take(spawn, make_node):
    rank, sender = make_node(pool=SIZE), spawn()
    hog = rank.empty(SIZE, "uint8")
    sender.push(rank.address, "key", SIZE, copy=False, timeout=600)
    wait_until(lambda: rank.status("key") == "waiting")
    sender.freeze()
    del hog
    rank.close(timeout=600)
    sender.thaw()
    with pytest.raises((towline.Unavailable, towline.PeerLost)):
        sender.result("key")


def test_a_part_is_never_cached_as_the_whole(source, reader):
    source.put("key", DATA)
    for select in (np.s_[:100], np.s_[::2], np.s_[..., 1:], 0, [0]):
        with pytest.raises(towline.InvalidArgument, match="content names a whole item"):
            reader.get(source.address, "key", select=select, content="hash")
    assert reader.lookup("hash") is None
    reader.get(source.address, "key", select=np.s_[..., :], content="hash")
    assert same(reader.lookup("hash"), DATA)
