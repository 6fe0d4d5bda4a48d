"""Pushes, their reservations and their ranks, on every path."""

import asyncio
import concurrent.futures

import numpy as np
import pytest

import towline
from support import KIB, MIB, pattern, received, same, wait_for_stats, wait_until

pytestmark = pytest.mark.usefixtures("path")
DATA = pattern(2 * MIB)


@pytest.fixture
def ranks(make_node):
    """Two ranks of one receiver. The first knows them both."""
    nodes = [make_node(), make_node()]
    nodes[0].ranks = [node.address for node in nodes]
    return nodes


def fill(node):
    return node.empty(node.stats()["pool_bytes"], "uint8")


def wait_for_status(node, key, status):
    wait_until(lambda: node.status(key) == status)


@pytest.mark.parametrize("size", [0, KIB, 9 * MIB])
@pytest.mark.parametrize("copy", [True, False])
def test_one_address_reaches_every_rank(spawn, ranks, path, size, copy):
    sender = spawn()
    sender.push(ranks[0].address, "key", size, copy=copy)
    assert sender.ranks("key") == {rank.address: "copied" for rank in ranks}
    assert sender.stats()["pool_bytes_used"] == 0
    route = "inline" if size <= KIB else path.pool_route if copy else path.caller_route
    for rank in ranks:
        assert rank.status("key") == "ready"
        assert same(rank.take("key", timeout=0), pattern(size))
        assert rank.status("key") == "taken"
        stats = rank.stats()
        assert (stats["bytes_by_route"], stats["bytes_received"][path.transport]) == ({route: size}, size)
        assert stats["pool_bytes_used"] == 0


def test_a_source_is_staged_once_for_all_ranks_and_may_be_strided(source, ranks):
    sent = {"states": pattern(4 * MIB).reshape(2048, 2048).T, "grid": (1, 2)}
    hog = fill(ranks[1])
    op = source.push(ranks[0].address, "key", sent)
    assert source.stats()["pool_bytes_used"] == 4 * MIB
    del hog
    op.result()
    for rank in ranks:
        taken = rank.take("key")
        assert same(taken["states"], sent["states"])
        assert taken["grid"] == (1, 2)


def test_a_rank_named_twice_or_by_two_names_gets_one_delivery(source, reader):
    alias = reader.address.replace("127.0.0.1", "localhost")
    assert len(source.push([reader.address, alias, reader.address], "key", DATA).result()) == 1
    assert received(reader) == DATA.size


def test_a_control_only_node_can_stand_for_the_ranks(source, make_node):
    rank = make_node()
    directory = make_node(pool=0, ranks=[rank.address])
    assert source.push(directory.address, "first", DATA).result() == {rank.address: "copied"}
    later = make_node()
    directory.ranks = [rank.address, later.address]
    wait_until(lambda: len(source.push(directory.address, "second", b"x").result()) == 2)
    assert directory.stats()["deliveries"] == 0


def test_senders_wait_for_ranks_that_are_named_later(source, make_node):
    first, second = make_node(ranks_later=True), make_node()
    op = source.push(first.address, "key", DATA)
    wait_for_stats(source, sessions=1)
    with pytest.raises(towline.Timeout, match="has not named its ranks"):
        source.push(first.address, "other", DATA, timeout=0.05).result()
    first.ranks = [first.address, second.address]
    assert op.result().keys() == set(first.ranks)


def test_the_sender_need_not_be_reachable(make_node, reader):
    make_node(advertise="127.0.0.1:1").push(reader.address, "key", DATA, copy=False).result()
    assert same(reader.take("key"), DATA)


def test_stages_start_in_any_order(source, make_node):
    early = make_node()
    early.close()
    with pytest.raises(towline.Timeout, match=f"{early.address}.*nobody listens"):
        source.push(early.address, "key", DATA, timeout=0).result()
    op = source.push(early.address, "key", DATA)
    taking = make_node(listen=early.address).take_async("key")
    assert same(taking.result(), DATA)
    assert op.result() == op.ranks() == {early.address: "copied"}


def test_take_consumes_and_takers_queue(source, reader):
    first, second = reader.take_async("key"), reader.take_async("key")
    source.push(reader.address, "key", b"one").result()
    assert bytes(first.result()) == b"one"
    with pytest.raises(towline.NotFound, match="taken"):
        reader.take("key", timeout=0)
    with pytest.raises(towline.Timeout, match="no delivery became ready"):
        reader.take("other", timeout=0.01)

    async def again():
        await source.push(reader.address, "key", b"two")
        return await second

    assert bytes(asyncio.run(again())) == b"two"


def test_a_waiting_out_needs_no_pool(source, make_node):
    receiver, out = make_node(pool=0), np.zeros_like(DATA)
    for content in (None, "hash"):
        out[:] = 0
        op = receiver.take_async("key", out=out)
        source.push(receiver.address, "key", DATA, content=content).result()
        assert op.result() is out
        assert same(out, DATA)


def test_an_out_takes_a_delivery_that_waits_for_room(source, reader):
    hog = fill(reader)
    op = source.push(reader.address, "key", DATA)
    wait_for_status(reader, "key", "waiting")
    assert same(reader.take("key", out=np.zeros_like(DATA)), DATA)
    op.result()
    assert reader.stats()["pool_bytes_used"] == hog.nbytes


@pytest.mark.parametrize("early", [True, False])
def test_a_wrong_take_leaves_the_delivery(source, reader, early):
    out = np.zeros(DATA.size, np.int8)
    if not early:
        source.push(reader.address, "key", DATA, content="hash").result()
    wrong = [reader.take_async("key", out=out), reader.take_async("key", content="another")]
    source.push(reader.address, "key", DATA, content="hash").result()
    for op, cause in zip(wrong, ["out has int8", 'content "hash", not "another"'], strict=True):
        with pytest.raises(towline.InvalidArgument, match=cause):
            op.result()
    assert not out.any()
    assert same(reader.take("key", content="hash"), DATA)


def test_a_repeat_is_idempotent_and_a_conflict_is_an_error(source, reader):
    ops = [source.push(reader.address, "key", DATA, content="hash") for _ in range(3)]
    assert sorted(op.result()[reader.address] for op in ops) == ["copied", "shared", "shared"]
    conflicts = [
        ("key", DATA, "another", 'its content is "hash"'),
        ("key", DATA[:100], "hash", r"uint8\[100\]"),
        ("key", DATA.view(np.int8), "hash", "int8"),
        ("new key", DATA[:100], "hash", "known with other tensors"),
    ]
    for key, data, content, cause in conflicts:
        with pytest.raises(towline.InvalidArgument, match=cause):
            source.push(reader.address, key, data, content=content).result()
    assert (received(reader), reader.stats()["deliveries"]) == (DATA.size, 1)
    assert same(reader.take("key"), DATA)


def test_what_nobody_takes_expires(source, make_node):
    receiver = make_node(delivery_ttl=0.1)
    source.push(receiver.address, "key", DATA).result()
    wait_for_stats(receiver, pool_bytes_used=0, deliveries=0)
    with pytest.raises(towline.Expired, match="delivery_ttl"):
        receiver.take("key")
    retry = receiver.take_async("key")
    source.push(receiver.address, "key", DATA).result()
    assert same(retry.result(), DATA)


def test_a_full_pool_makes_a_push_wait(source, reader):
    source.push(reader.address, "held", pattern(20 * MIB), copy=False).result()
    large = source.push(reader.address, "large", pattern(20 * MIB), copy=False)
    wait_for_status(reader, "large", "waiting")
    for timeout in (0, 0.5):
        with pytest.raises(towline.PoolFull, match=f'{reader.address}.*received "held"'):
            source.push(reader.address, "other", pattern(13 * MIB), timeout=timeout).result()
    reader.take("held")
    large.result()
    wait_for_stats(reader, deliveries=1, pool_bytes_used=20 * MIB, pool_waiters=0)


def test_a_failure_on_one_rank_releases_the_others(source, make_node):
    roomy, small = make_node(), make_node(pool="1MiB")
    op = source.push([roomy.address, small.address], "key", DATA, timeout=3600)
    with pytest.raises(towline.PoolFull, match=f"{small.address}.*larger than the whole pool"):
        op.result()
    assert {address: type(error) for address, error in op.ranks().items()} == {
        roomy.address: towline.Cancelled,
        small.address: towline.PoolFull,
    }
    wait_for_status(roomy, "key", "failed")
    assert (roomy.stats()["pool_bytes_used"], received(roomy)) == (0, 0)


def test_opposite_orders_never_deadlock(make_node):
    """Each rank has room for one item, and takes whichever key both have."""
    receivers = [make_node(pool="2MiB"), make_node(pool="2MiB")]
    orders = [[node.address for node in order] for order in (receivers, receivers[::-1])]
    senders = [make_node(), make_node()]
    for turn in range(20):
        hogs = [fill(node) for node in receivers]
        ops = {
            f"{turn}/{index}": senders[index].push(orders[index], f"{turn}/{index}", DATA, timeout=10)
            for index in (0, 1)
        }
        wait_until(lambda: sum(node.stats()["pool_waiters"] for node in receivers) == 2)
        hogs.clear()
        while ops:
            wait_until(lambda: any(op.done() for op in ops.values()), pause=0)  # noqa: B023
            key = next(key for key, op in ops.items() if op.done())
            ops.pop(key).result()
            assert all(same(node.take(key), DATA) for node in receivers)


def test_many_senders_and_ranks_in_small_pools(make_node):
    receivers = [make_node(pool="3MiB") for _ in range(3)]

    def run(index):
        sender = make_node()
        for turn in range(25):
            key, seed = f"{index}/{turn}", (index + turn) % 5
            sent = pattern(300 * KIB * (seed + 1), seed)
            sender.push(
                [node.address for node in receivers[index % 2 :]], key, sent, content=str(seed)
            ).result()
            assert all(same(node.take(key), sent) for node in receivers[index % 2 :])

    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        list(threads.map(run, range(4)))
    for node in receivers:
        wait_for_stats(node, pool_bytes_used=0, deliveries=0)


def test_a_sender_cancels_its_unsent_pushes(source, ranks):
    hogs = [fill(rank) for rank in ranks]
    ops = [source.push(ranks[0].address, key, DATA, group="request") for key in "ab"]
    wait_until(lambda: sum(rank.stats()["deliveries"] for rank in ranks) >= 2)
    assert source.cancel(group="request") == 2
    for op in ops:
        with pytest.raises(towline.Cancelled):
            op.result(0)
    assert source.stats()["pool_bytes_used"] == 0
    for rank, hog in zip(ranks, hogs, strict=True):
        wait_for_stats(rank, deliveries=0, pool_waiters=0, pool_bytes_used=hog.nbytes)


@pytest.mark.parametrize("names", [{"key": "key"}, {"group": "request"}, {"key": "key", "group": "request"}])
@pytest.mark.parametrize("first", [True, False])
def test_a_scheduler_cancels_at_every_rank_before_or_after(source, ranks, make_node, names, first):
    if not first:
        source.push(ranks[0].address, "key", DATA, group="request").result()
    assert make_node(pool=0).cancel(**names, at=ranks[0].address) == (0 if first else 2)
    for rank in ranks:
        with pytest.raises(towline.Cancelled):
            source.push(rank.address, "key", DATA, group="request").result()
        with pytest.raises(towline.Cancelled):
            rank.take("key")
        assert (rank.status("key"), rank.stats()["pool_bytes_used"]) == ("cancelled", 0)
    source.push(ranks[0].address, "bystander", DATA, group="another").result()


def test_a_cancel_reaches_the_living_ranks(source, ranks):
    source.push(ranks[0].address, "key", DATA).result()
    ranks[1].close()
    with pytest.raises((towline.Timeout, towline.PeerLost), match=ranks[1].address):
        source.cancel("key", at=ranks[0].address, timeout=0.3)
    wait_for_status(ranks[0], "key", "cancelled")


def test_closing_flushes_pushes_within_its_deadline(source, make_node):
    roomy, full = make_node(), make_node()
    hog = fill(full)
    flushed = source.push(roomy.address, "key", DATA)
    source.close(timeout=60)
    flushed.result(0)
    assert same(roomy.take("key"), DATA)

    stuck = roomy.push(full.address, "key", DATA, timeout=3600)
    roomy.close(timeout=0.05)
    with pytest.raises(towline.Cancelled, match="closed"):
        stuck.result(0)
    wait_for_stats(full, deliveries=0, pool_bytes_used=hog.nbytes)


def test_a_receiver_that_closes_ends_what_waits_and_keeps_what_was_taken(source, reader):
    source.push(reader.address, "taken", pattern(32 * MIB), content="hash", copy=False).result()
    tensor = reader.take("taken")
    push, take = source.push(reader.address, "key", DATA), reader.take_async("other")
    wait_for_status(reader, "key", "waiting")
    reader.close()
    with pytest.raises(towline.Unavailable, match="closing"):
        push.result()
    with pytest.raises(towline.Cancelled):
        take.result(0)
    with pytest.raises(towline.Unavailable):
        reader.take("key")
    assert same(tensor, pattern(32 * MIB))


def test_wrong_arguments(source, reader):
    calls = [
        (lambda: source.push([], "key", DATA), "empty"),
        (lambda: source.push([reader.address, "nowhere"], "key", DATA), '"nowhere" is not an address'),
        (lambda: source.push(reader.address, "key", DATA, content=""), "content is empty"),
        (lambda: source.push(reader.address, "key", DATA, content=7), "content must be a str"),
        (lambda: source.cancel(at=reader.address), "a key, a group"),
        (lambda: source.cancel(group=""), "group is empty"),
        (lambda: source.take(""), "key is empty"),
        (lambda: towline.Node(ranks="a:1,b"), 'ranks: "b" is not an address'),
    ]
    for call, cause in calls:
        with pytest.raises(towline.InvalidArgument, match=cause):
            call()
    assert source.stats()["pool_bytes_used"] == 0


def test_each_item_of_a_group_has_its_own_result(source, make_node):
    large, small = make_node(), make_node(pool="4MiB")
    sizes = {"first": MIB, "too large": 5 * MIB, "third": MIB}
    first, failed, third = (
        source.push([large.address, small.address], key, pattern(size), group="request")
        for key, size in sizes.items()
    )
    assert first.result() == third.result() == {large.address: "copied", small.address: "copied"}
    with pytest.raises(towline.PoolFull, match=small.address):
        failed.result()
    for rank in (large, small):
        wait_for_stats(rank, deliveries=2, pool_bytes_used=2 * MIB)
