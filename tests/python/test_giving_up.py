"""A caller that gives up on a get or a take leaves the item for the next one, however late that is."""

import asyncio
import contextlib
import signal
import sys
import threading
import time

import numpy as np
import pytest

import towline
from support import MIB, PATIENCE, pattern, same, wait_for_stats, wait_until
from towline import _nesting

DATA = pattern(MIB)


def block_until_done(op):
    """Holds up the loop, as other work would, so that the item arrives and no task has seen it."""
    wait_until(op.done)


async def wait(op):
    return await op


async def by_wait_for(op, send):
    """Before Python 3.12, wait_for may return the item though its time is up."""
    loop = asyncio.get_running_loop()
    loop.call_later(0.001, lambda: (send(), block_until_done(op)))
    loop.call_soon(time.sleep, 0.05)
    with contextlib.suppress(asyncio.TimeoutError):
        return await asyncio.wait_for(op, 0.01)


async def by_timeout(op, send):
    if sys.version_info < (3, 11):
        pytest.skip("asyncio.timeout came with Python 3.11")
    loop = asyncio.get_running_loop()
    with pytest.raises(TimeoutError):  # noqa: PT012
        async with asyncio.timeout(None) as limit:
            loop.call_soon(lambda: (send(), block_until_done(op)))
            limit.reschedule(loop.time())
            await op


async def by_task_group(op, send):
    if sys.version_info < (3, 11):
        pytest.skip("TaskGroup came with Python 3.11")
    with pytest.raises(Exception, match="TaskGroup"):  # noqa: PT012
        async with asyncio.TaskGroup() as group:
            group.create_task(wait(op))
            await asyncio.sleep(0)
            send()
            block_until_done(op)
            raise KeyError


async def by_cancel(op, send):
    task = asyncio.ensure_future(wait(op))
    await asyncio.sleep(0)
    send()
    block_until_done(op)
    task.cancel()
    await asyncio.wait([task])


async def before_the_first_step(op, send):
    send()
    block_until_done(op)
    task = asyncio.ensure_future(op)
    task.cancel()
    await asyncio.wait([task])


def give_up(op, send=lambda: None):
    asyncio.run(before_the_first_step(op, send))


class Calls:
    """The same calls for a put and its gets, and for a push and its takes."""

    def __init__(self, verb, source, reader):
        self.verb, self.source, self.reader = verb, source, reader
        self._arguments = (source.address, "key") if verb == "get" else ("key",)

    def send(self, data):
        if self.verb == "get":
            return self.source.put("key", data)
        return self.source.push(self.reader.address, "key", data)

    def start(self, **options):
        return getattr(self.reader, f"{self.verb}_async")(*self._arguments, **options)

    def receive(self, **options):
        return getattr(self.reader, self.verb)(*self._arguments, **options)

    def assert_nothing_is_left(self):
        with pytest.raises(towline.NotFound):
            self.receive(timeout=0)
        wait_for_stats(self.reader, deliveries=0, pool_bytes_used=0, registered_bytes=0)


@pytest.fixture(params=["get", "take"])
def calls(request, source, reader):
    return Calls(request.param, source, reader)


@pytest.mark.parametrize("into_out", [False, True])
@pytest.mark.parametrize("way", [by_wait_for, by_timeout, by_task_group, by_cancel, before_the_first_step])
def test_a_cancelled_task_leaves_its_item(calls, way, into_out):
    out = {"b": np.zeros(3, np.uint8), "a": np.zeros_like(DATA)} if into_out else None
    op, sending = calls.start(out=out), []
    item = asyncio.run(way(op, lambda: sending.append(calls.send({"a": DATA, "b": DATA[:3], "step": 7}))))
    sending[0].result()
    if item is None:
        with pytest.raises(towline.Cancelled):
            op.result()
        if into_out:
            out["a"][:] = 0
        item = calls.receive(timeout=0)
    assert (same(item["a"], DATA), same(item["b"], DATA[:3]), item["step"]) == (True, True, 7)
    del item, op
    calls.assert_nothing_is_left()


@pytest.mark.parametrize("verb", ["get", "take"])
def test_an_item_is_kept_without_a_pool_and_any_number_of_times(source, make_node, verb):
    calls = Calls(verb, source, make_node(pool=0))
    give_up(calls.start(out=np.zeros_like(DATA)), lambda: calls.send(DATA))
    give_up(calls.start())
    give_up(calls.start(out=np.zeros_like(DATA)))
    assert same(calls.receive(out=np.zeros_like(DATA)), DATA)
    calls.assert_nothing_is_left()


def test_an_item_is_kept_from_pages_of_torch(calls, torch):
    cache, sent = torch.zeros(8, 4), torch.rand(2, 4)
    give_up(calls.start(out=towline.pages(cache, [5, 1])), lambda: calls.send(sent))
    cache.zero_()
    assert torch.equal(calls.receive(timeout=0).torch(), sent)


@pytest.mark.parametrize("change", ["replaced", "removed"])
def test_an_item_is_kept_from_the_tensors_that_out_had_at_the_call(calls, change):
    out = {"a": np.zeros_like(DATA)}
    op = calls.start(out=out)
    out.pop("a") if change == "removed" else out.update(a=np.zeros_like(DATA))
    give_up(op, lambda: calls.send({"a": DATA}))
    assert same(calls.receive(timeout=0)["a"], DATA)


@pytest.mark.parametrize("into_out", [False, True])
def test_an_offer_for_anybody_is_read_anew(source, reader, into_out):
    op = reader.get_async(source.address, "weights", out=np.zeros(4) if into_out else None)
    give_up(op, lambda: source.put("weights", np.full(4, 1.0), readers=sys.maxsize))
    with pytest.raises(towline.Cancelled):
        op.result()
    source.put("weights", np.full(4, 2.0), readers=sys.maxsize)
    assert same(reader.get(source.address, "weights"), np.full(4, 2.0))
    wait_for_stats(reader, pool_bytes_used=0)


def test_items_of_one_key_keep_their_order(calls):
    ops = []
    for number in range(3):
        ops.append(calls.start())
        calls.send(np.full(4, number)).result()
        block_until_done(ops[-1])
    last = calls.send(np.full(4, 3))
    if calls.verb == "take":
        last.result()
    for op in ops[1], ops[2], ops[0]:
        give_up(op)
    assert [calls.receive().numpy()[0] for _ in range(4)] == [0, 1, 2, 3]


def test_an_item_that_was_collected_is_not_received_twice(calls):
    calls.send("once")
    op = calls.start()
    assert op.result() == "once"
    give_up(op)
    assert op.result() == "once"
    calls.assert_nothing_is_left()


def test_a_result_that_python_cannot_build_leaves_its_item(calls, monkeypatch):
    def fail(*parts):
        raise MemoryError

    calls.send(DATA)
    with monkeypatch.context() as patch:
        patch.setattr(_nesting, "join", fail)
        for out in (None, np.zeros_like(DATA)):
            with pytest.raises(MemoryError):
                calls.receive(out=out, timeout=5)
            with pytest.raises(MemoryError):
                calls.start(out=out, timeout=5).result()
    assert same(calls.receive(timeout=0), DATA)


@pytest.mark.parametrize("into_out", [False, True])
@pytest.mark.parametrize("blocking", [False, True])
def test_ctrl_c_leaves_an_item_that_arrives_with_it(calls, blocking, into_out):
    def interrupt(*frame):
        calls.send(DATA).result()
        wait_for_stats(calls.reader, gets=0, takes=0)
        raise KeyboardInterrupt

    def press():
        wait_until(lambda: sum(calls.reader.stats()[name] for name in ("gets", "takes")))
        wait_until(lambda: sys._current_frames()[main].f_code.co_name in ("get", "take", "result"))
        signal.pthread_kill(main, signal.SIGINT)

    main, out = threading.get_ident(), np.zeros_like(DATA) if into_out else None
    before, presser = signal.signal(signal.SIGINT, interrupt), threading.Thread(target=press)
    try:
        presser.start()
        with pytest.raises(KeyboardInterrupt):
            calls.receive(out=out) if blocking else calls.start(out=out).result()
    finally:
        presser.join()
        signal.signal(signal.SIGINT, before)
    assert same(calls.receive(timeout=0), DATA)


def test_only_the_same_read_has_the_item_of_a_get(source, reader, make_node):
    other = make_node()
    give_up(reader.get_async(source.address, "key", select=np.s_[:8]), lambda: source.put("key", DATA))
    for address, options in [
        (other.address, {"select": np.s_[:8]}),
        (source.address, {}),
        (source.address, {"select": np.s_[8:16]}),
        (source.address, {"select": np.s_[:8], "out": np.zeros(8, np.int8)}),
    ]:
        with pytest.raises(towline.NotFound):
            reader.get(address, "key", timeout=0, **options)
    source.close()
    wait_until(lambda: source.address not in reader.stats()["peers"])
    assert same(reader.get(source.address, "key", select=np.s_[:8], timeout=0), DATA[:8])


@pytest.mark.parametrize("has_met", [False, True])
def test_the_item_of_a_get_is_not_taken_for_that_of_a_restarted_source(source, reader, make_node, has_met):
    give_up(reader.get_async(source.address, "key"), lambda: source.put("key", b"old"))
    source.close()
    wait_for_stats(reader, peers={})
    successor = make_node(listen=source.address)
    if has_met:
        successor.put("other", b"")
        reader.get(source.address, "other")
    successor.put("key", b"new")
    assert bytes(reader.get(source.address, "key")) == b"new"


def test_a_delivery_that_is_left_is_like_any_other(source, reader):
    watch = reader.watch()
    give_up(reader.take_async("key"), lambda: source.push(reader.address, "key", DATA))
    assert (reader.status("key"), reader.stats()["deliveries"]) == ("ready", 1)
    assert [event.kind for event in watch.poll()] == ["ready", "ready"]
    with pytest.raises(towline.InvalidArgument, match="the bytes differ"):
        source.push(reader.address, "key", DATA[::-1]).result()
    assert source.push(reader.address, "key", DATA).result() == {reader.address: "shared"}
    with pytest.raises(towline.InvalidArgument, match="has content"):
        reader.take("key", content="hash")
    assert same(reader.take("key"), DATA)
    assert reader.status("key") == "taken"


@pytest.mark.parametrize("into_out", [False, True])
def test_a_get_that_already_waits_steps_in(source, reader, into_out):
    first = reader.get_async(source.address, "key")
    source.put("key", DATA).result(PATIENCE)
    part = reader.get_async(source.address, "key", select=np.s_[:8])
    retry = reader.get_async(source.address, "key", out=np.zeros_like(DATA) if into_out else None)
    wait_for_stats(source, waiting_readers=2)
    give_up(first)
    assert same(retry.result(PATIENCE), DATA)
    wait_for_stats(source, waiting_readers=1)
    source.put("key", DATA[::-1])
    assert same(part.result(PATIENCE), DATA[::-1][:8])


def test_the_next_take_in_line_steps_in(source, reader):
    first, second = reader.take_async("key"), reader.take_async("key", content="hash")
    give_up(first, lambda: source.push(reader.address, "key", DATA, content="hash"))
    assert same(second.result(PATIENCE), DATA)


@pytest.mark.parametrize("cancel_first", [False, True])
def test_a_cancel_of_its_group_ends_a_delivery_that_is_left(source, reader, cancel_first):
    op = reader.take_async("key")
    source.push(reader.address, "key", DATA, group="request").result()
    block_until_done(op)
    if cancel_first:
        reader.cancel(group="request")
    give_up(op)
    assert reader.cancel(group="request") == (0 if cancel_first else 1)
    wait_for_stats(reader, deliveries=0, pool_bytes_used=0)


@pytest.mark.parametrize("verb", ["get", "take"])
def test_an_item_that_is_left_expires(source, make_node, verb):
    calls = Calls(verb, source, make_node(delivery_ttl=0.2))
    give_up(calls.start(), lambda: calls.send(DATA))
    wait_for_stats(calls.reader, pool_bytes_used=0)
    with pytest.raises(towline.NotFound if verb == "get" else towline.Expired):
        calls.receive(timeout=0)


def test_a_take_that_is_cancelled_while_it_copies_from_the_pool(source, reader):
    sent = pattern(16 * MIB)
    out = np.zeros(2 * sent.size, np.uint8)[::2]
    for _ in range(50):
        source.push(reader.address, "key", sent, copy=False).result()
        if reader.take_async("key", out=out).cancel():
            break
    else:
        pytest.fail("no take was caught in its copy")
    assert same(reader.take("key", timeout=0, out=out), sent)
    wait_for_stats(reader, deliveries=0, pool_bytes_used=0)


@pytest.mark.usefixtures("path")
@pytest.mark.parametrize("end", ["cancel", "timeout"])
def test_a_take_that_ends_while_a_push_lands_in_it(spawn, make_node, end):
    rank, sender = make_node(pool=MIB), spawn()
    hog = rank.empty(MIB, "uint8")
    sender.push(rank.address, "key", MIB, copy=False, timeout=600)
    wait_until(lambda: rank.status("key") == "waiting")
    sender.freeze()
    op = rank.take_async("key", out=np.zeros_like(DATA), timeout=0.2 if end == "timeout" else 600)
    if end == "cancel":
        assert rank.status("key") == "filling"
        op.cancel()
    with pytest.raises(towline.Cancelled if end == "cancel" else towline.Timeout):
        op.result()
    assert rank.status("key") == "waiting"
    del hog
    sender.thaw()
    assert sender.ranks("key") == {rank.address: "copied"}
    assert same(rank.take("key"), DATA)


def test_short_waits_on_a_busy_loop_lose_nothing(calls):
    count = 100

    def send_all():
        for number in range(count):
            time.sleep(number % 7 / 1000)
            while calls.verb == "take" and calls.reader.status("key") == "ready":
                time.sleep(0.001)
            with contextlib.suppress(towline.InvalidArgument):  # The last one was given back meanwhile.
                calls.send(number).result(PATIENCE)
                sent.append(number)

    async def other_work():
        while True:
            time.sleep(0.002)
            await asyncio.sleep(0)

    async def main():
        work, got = asyncio.create_task(other_work()), []
        while sender.is_alive():
            with contextlib.suppress(asyncio.TimeoutError):
                got.append(await asyncio.wait_for(calls.start(), 0.003))
        work.cancel()
        with contextlib.suppress(towline.NotFound):
            while True:
                got.append(calls.receive(timeout=0))
        return got

    sent, sender = [], threading.Thread(target=send_all)
    sender.start()
    assert asyncio.run(main()) == sent
    assert len(sent) > count // 4
