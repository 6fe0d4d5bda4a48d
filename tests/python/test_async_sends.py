"""`put_async`, `push_async` and `copied`."""

import asyncio

import pytest

import towline
from support import MIB, PATIENCE, pattern, same, wait_for_stats

pytestmark = pytest.mark.usefixtures("path")


@pytest.fixture(params=["put", "push"])
def calls(request, make_node, reader):
    """A node with a small pool, its call that sends without waiting, and the call that receives that."""
    source = make_node(pool="2MiB", receive_share=0)
    if request.param == "put":
        return source, source.put_async, lambda key: reader.get(source.address, key)
    return source, lambda *item, **options: source.push_async(reader.address, *item, **options), reader.take


def test_the_operation_covers_the_wait_for_room(calls):
    source, send, receive = calls
    hog, data = source.empty(2 * MIB, "uint8"), pattern(MIB)
    op = send("key", data)
    copied = op.copied()
    assert not copied.done()
    del hog
    assert copied.result(PATIENCE) is None
    data.fill(0)
    assert same(receive("key"), pattern(MIB))
    op.result(PATIENCE)
    assert op.copied().done()


def test_a_copy_that_fails_fails_both(calls):
    source, send, _ = calls
    _hog = source.empty(2 * MIB, "uint8")
    for op in send("late", pattern(MIB), timeout=0.05), send("large", pattern(3 * MIB)):
        for one in op.copied(), op, op.copied():
            with pytest.raises(towline.PoolFull):
                one.result(PATIENCE)


def test_a_task_that_gives_up_on_the_copy_cancels_the_call(calls):
    source, send, _ = calls
    _hog, op = source.empty(2 * MIB, "uint8"), send("key", pattern(MIB))

    async def wait():
        await asyncio.wait_for(op.copied(), 0.01)

    with pytest.raises(asyncio.TimeoutError):
        asyncio.run(wait())
    with pytest.raises(towline.Cancelled):
        op.result(0)
    assert source.stats()["pool_waiters"] == 0


def test_a_source_that_is_lent_is_free_only_at_the_end(source, reader):
    op = source.put_async("key", pattern(MIB), copy=False)
    reader.describe(source.address, "key")
    assert not op.copied().done()
    reader.get(source.address, "key")
    op.copied().result(PATIENCE)
    assert op.done()


def test_a_copy_stays_a_success_whatever_follows(source):
    op = source.put("key", pattern(MIB))
    assert not op.copied().cancel()
    assert op.cancel()
    assert op.copied().result(0) is None


def test_a_node_that_closes_finishes_a_push_that_it_is_still_copying(source, reader):
    op = source.push_async(reader.address, "key", pattern(16 * MIB))
    source.close(PATIENCE)
    assert op.result(0) == {reader.address: "copied"}


def test_a_put_that_waits_does_not_replace_a_later_one(make_node, reader):
    source = make_node(pool="2MiB", receive_share=0)
    hog = source.empty(2 * MIB, "uint8")
    earlier = source.put_async("key", pattern(MIB, 1))
    source.put_async("key", pattern(MIB, 2), copy=False)
    del hog
    with pytest.raises(towline.Expired, match="replaced"):
        earlier.result(5)
    wait_for_stats(source, pool_waiters=0)
    assert same(reader.get(source.address, "key"), pattern(MIB, 2))
