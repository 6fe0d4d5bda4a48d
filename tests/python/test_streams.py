"""Streams of chunks, on every path."""

import asyncio
import gc
import logging
import threading
import time

import numpy as np
import pytest

import towline
from flight import CANARY, SIZE, Missed, until_caught
from processes import Agent, Buffer
from support import KIB, MIB, PATIENCE, pattern, received, same, wait_for_stats, wait_until

pytestmark = pytest.mark.usefixtures("path")

SIZES = [0, 1, 4 * KIB, 64 * KIB, 64 * KIB + 1, 3, 2 * MIB + 5, 9]
both_kinds = pytest.mark.parametrize("size", [KIB, MIB], ids=["small", "large"])


class Streamer(Agent):
    def open(self, key, sizes, **options):
        self.writer = self.node.open_stream(key)
        for seed, size in enumerate(sizes):
            self.writer.write(self._source(key, size, seed, options), **options)

    def abort(self, reason):
        self.writer.abort(reason)

    def follow(self, address, key):
        self.reader = self.node.read_stream(address, key)

    def next(self):
        return self.reader.read().numpy().copy()

    def start_read(self, buffer):
        self.ops["read"] = self.reader.read_async(out=self._lent(buffer.array))


def written(node, sizes, **options):
    with node.open_stream("key", **options) as writer:
        for seed, size in enumerate(sizes):
            writer.write(pattern(size, seed))
    return writer


def are_exact(chunks, sizes):
    chunks = list(chunks)
    return len(chunks) == len(sizes) and all(
        same(chunks[at], pattern(size, at)) for at, size in enumerate(sizes)
    )


@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize("checksum", [False, True])
def test_chunks_of_all_sizes_arrive_in_order(make_node, reader, copy, checksum):
    source, sent = make_node(checksum=checksum), [pattern(size, seed) for seed, size in enumerate(SIZES)]
    chunks = reader.read_stream(source.address, "key")
    with source.open_stream("key") as writer:
        writes = [writer.write(chunk, copy=copy) for chunk in sent]
    assert are_exact(chunks, SIZES)
    writer.op.result(PATIENCE)
    assert all(write.done() for write in writes)
    assert writer.op.readers() == [reader.address]
    for _ in range(2):
        with pytest.raises(EOFError):
            chunks.read()
    assert received(reader) == sum(source.stats()["bytes_sent"].values()) == sum(SIZES)
    assert reader.stats()["bytes_verified"] == checksum * sum(SIZES)
    chunks.close()
    for node in source, reader:
        wait_for_stats(node, streams=0, pool_bytes_used=0, errors={})


def test_a_chunk_is_any_data(source, reader):
    sent = [None, "text", {"codes": pattern(5), "step": 3, "raw": b"ab"}, (1.5, [pattern(MIB)]), {}]
    with source.open_stream("key") as writer:
        for chunk in sent:
            writer.write(chunk)
    nothing, text, small, large, empty = reader.read_stream(source.address, "key")
    assert (nothing, text, small["step"], small["raw"], large[0], empty) == (None, "text", 3, b"ab", 1.5, {})
    assert same(small["codes"], pattern(5))
    assert same(large[1][0], pattern(MIB))


def test_many_small_chunks_pass_a_narrow_window_and_take_no_room_in_a_pool(make_node):
    source, reader, count = make_node(pool=0), make_node(pool=0), 3000

    def write():
        with source.open_stream("key", window="16 KiB") as writer:
            for number in range(count):
                writer.write(np.full(3, number), timeout=PATIENCE)

    thread = threading.Thread(target=write)
    thread.start()
    kept = list(reader.read_stream(source.address, "key", timeout=PATIENCE))
    thread.join()
    assert [chunk.numpy().tolist() for chunk in kept] == [[number] * 3 for number in range(count)]


@both_kinds
def test_a_write_waits_while_the_window_is_unread(source, reader, size):
    writer, chunks = source.open_stream("key", window=3 * size), reader.read_stream(source.address, "key")
    for seed in range(3):
        writer.write(pattern(size, seed), timeout=0)
    with pytest.raises(towline.Timeout, match="are unread") as raised:
        writer.write(pattern(size, 9), timeout=0.05)
    assert raised.value.reason == "window_full"
    waiting = writer.write_async(pattern(size, 3))
    assert not waiting.done()
    first = chunks.read()
    waiting.result(PATIENCE)
    writer.close()
    assert are_exact([first, *chunks], [size] * 4)


def test_a_small_write_does_not_pass_one_that_is_being_copied(make_node, reader):
    source = make_node(pool="2MiB", receive_share=0)
    hog = source.empty(2 * MIB, "uint8")
    with source.open_stream("key") as writer:
        writer.write_async(pattern(MIB, 0))
        with pytest.raises(towline.Timeout, match="an earlier write"):
            writer.write(pattern(1, 9), timeout=0.01)
        writer.write_async(pattern(5, 1))
    del hog
    assert are_exact(reader.read_stream(source.address, "key"), [MIB, 5])


@pytest.mark.parametrize("then", ["write", "close", "was queued", "was seen"])
def test_a_failed_write_that_nobody_has_seen_leaves_no_gap(source, reader, then):
    writer, chunks = source.open_stream("key", window=1), reader.read_stream(source.address, "key")
    writer.write(pattern(5, 0))
    lost = writer.write_async(pattern(5, 9), timeout=0.05)
    if then == "was queued":
        writer.write_async(pattern(5, 1))
    wait_until(lost.done)
    if then == "was seen":
        with pytest.raises(towline.Timeout):
            lost.result()
    if then in ("write", "was seen"):
        writer.write_async(pattern(5, 1))
    writer.close()
    if then == "was seen":
        assert are_exact(chunks, [5, 5])
    else:
        with pytest.raises(towline.Cancelled, match="a write failed"):
            list(chunks)


def test_memory_that_is_lent_is_free_once_all_have_read_it(source, make_node):
    writer = source.open_stream("key", readers=2)
    write = writer.write(pattern(MIB), copy=False)
    readers = [make_node().read_stream(source.address, "key") for _ in range(2)]
    for chunks in readers:
        assert not write.done()
        assert not write.copied().done()
        assert same(chunks.read(), pattern(MIB))
    write.result(PATIENCE)
    assert source.stats()["pool_bytes_used"] == 0


def test_each_reader_gets_all_chunks_however_late_it_comes(source, make_node):
    writer, readers = written(source, SIZES, readers=3), [make_node() for _ in range(3)]
    for reader in readers:
        assert not writer.op.done()
        assert are_exact(reader.read_stream(source.address, "key"), SIZES)
        wait_until(lambda: reader.address in writer.op.readers())  # noqa: B023
    writer.op.result(PATIENCE)
    assert writer.op.readers() == [reader.address for reader in readers]
    with pytest.raises(towline.Timeout, match="already read"):
        readers[0].read_stream(source.address, "key", timeout=0.1).read()


@both_kinds
def test_a_read_takes_out_select_and_only_and_keeps_its_chunk_if_it_fails(source, reader, size):
    sent = {"keys": pattern(size, 1).reshape(-1, 8), "values": pattern(size, 2).reshape(-1, 8), "layer": 7}
    with source.open_stream("key") as writer:
        for _ in range(3):
            writer.write(sent)
    chunks = reader.read_stream(source.address, "key")
    for wrong, words in [
        ({"out": {"keys": np.zeros(3)}}, "the item has"),
        ({"only": "valeus"}, 'the nearest is "values"'),
        ({"select": np.s_[:, 9]}, "out of range"),
    ]:
        with pytest.raises(towline.InvalidArgument, match=words):
            chunks.read(**wrong)
    out = {name: np.zeros((size // 8, 4), np.uint8) for name in ("keys", "values")}
    assert chunks.read(out=out, select=np.s_[:, 4:])["layer"] == 7
    assert same(out["values"], sent["values"][:, 4:])
    part = chunks.read(select={"keys": np.s_[1]})
    assert list(part) == ["keys", "layer"]
    assert same(part["keys"], sent["keys"][1])
    assert same(chunks.read()["keys"], sent["keys"])
    writer.op.result(PATIENCE)


def test_a_chunk_that_finds_no_room_stays(source, make_node):
    written(source, [2 * MIB])
    chunks = make_node(pool="1MiB").read_stream(source.address, "key")
    with pytest.raises(towline.PoolFull):
        chunks.read()
    assert same(chunks.read(out=np.zeros(2 * MIB, np.uint8)), pattern(2 * MIB))


@pytest.mark.parametrize("reader_comes", ["before", "after"])
@pytest.mark.parametrize("how", ["abort", "exception", "drop", "cancel"])
def test_a_reader_hears_why_a_stream_was_aborted(source, reader, how, reader_comes):
    writer = source.open_stream("key", group="request")
    write = writer.write(pattern(MIB), copy=False)
    if reader_comes == "before":
        chunks = reader.read_stream(source.address, "key")
        chunks.read()
    if how == "abort":
        writer.abort("out of memory")
        assert write.done()
        with pytest.raises(towline.Cancelled, match="out of memory"):
            writer.write(b"more")
    elif how == "exception":
        with pytest.raises(MemoryError), writer:
            raise MemoryError("out of memory")
    elif how == "drop":
        del writer
        gc.collect()
    else:
        assert source.cancel(group="request") == 1
    if reader_comes == "after":
        chunks = reader.read_stream(source.address, "key", timeout=10)
    words = {"drop": "dropped without a close", "cancel": "by the caller"}.get(how, "out of memory")
    with pytest.raises(towline.Cancelled, match=words) as raised:
        chunks.read()
    assert (raised.value.reason, raised.value.peer) == ("aborted", source.address)
    written(source, [5])
    assert are_exact(reader.read_stream(source.address, "key"), [5])


@pytest.mark.parametrize("fault", ["kill", "freeze", "close"])
def test_a_reader_hears_that_its_writer_has_gone(spawn, make_node, fault):
    writer = spawn(kind=Streamer)
    writer.open("key", [5, 6])
    chunks = make_node(peer_timeout=2).read_stream(writer.address, "key", timeout=600)
    first = chunks.read()
    writer.close(0) if fault == "close" else getattr(writer, fault)()
    assert are_exact([first, chunks.read()], [5, 6])
    with pytest.raises(towline.PeerLost, match=writer.address):
        chunks.read()


@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_a_reader_that_is_lost_holds_up_no_other(spawn, make_node, reader, fault):
    source, doomed = make_node(peer_timeout=2), spawn(kind=Streamer)
    writer = source.open_stream("key", readers=2, window=1)
    chunks = reader.read_stream(source.address, "key")
    doomed.follow(source.address, "key")
    writer.write(pattern(5, 0))
    assert same(doomed.next(), pattern(5, 0))
    getattr(doomed, fault)()
    for seed in 1, 2:
        writer.write_async(pattern(5, seed), timeout=600)
    writer.close()
    assert are_exact(chunks, [5] * 3)
    with pytest.raises(towline.PeerLost, match=doomed.address):
        writer.op.result(PATIENCE)
    assert writer.op.readers() == [reader.address]


def test_a_writer_hears_that_its_last_reader_has_left(source, reader):
    writer = source.open_stream("key", window=1)
    with reader.read_stream(source.address, "key") as chunks:
        writer.write(b"one")
        chunks.read()
    with pytest.raises(towline.Cancelled, match="closed"):
        chunks.read()
    with pytest.raises(towline.Cancelled, match=f"the reader at {reader.address} has gone after 1 chunk"):
        list(map(writer.write, [b"more"] * 3))


def test_a_reader_that_has_had_nothing_gives_its_place_to_another(source, reader):
    writer = source.open_stream("key")
    with reader.read_stream(source.address, "key", timeout=0.05) as chunks, pytest.raises(towline.Timeout):
        chunks.read()
    writer.write(pattern(5))
    writer.close()
    assert are_exact(reader.read_stream(source.address, "key"), [5])
    writer.op.result(PATIENCE)


def test_a_stream_waits_only_so_long_for_a_reader(make_node, reader):
    source = make_node(max_lease=0.3)
    with pytest.raises(towline.Expired, match="ttl"):
        written(source, [MIB], ttl=0.05).op.result(PATIENCE)
    writer, _idle = written(source, [MIB]), reader.read_stream(source.address, "key")
    with pytest.raises(towline.Expired, match="max_lease"):
        writer.op.result(PATIENCE)
    wait_for_stats(source, pool_bytes_used=0)


def test_a_place_that_is_given_up_after_the_ttl_is_not_waited_for(source, reader):
    chunks = reader.read_stream(source.address, "key")
    wait_for_stats(source, waiting_readers=1)
    writer = written(source, [5], ttl=0.01)
    time.sleep(0.05)
    chunks.close()
    with pytest.raises(towline.Cancelled, match="has gone after 0"):
        writer.op.result(PATIENCE)


@pytest.mark.parametrize("fault", ["cancel", "abort"])
@until_caught
def test_a_read_that_breaks_in_mid_chunk_lands_no_more(spawn, fault):
    writer, reader, buffer = spawn(kind=Streamer), spawn(kind=Streamer), Buffer(SIZE)
    writer.open("key", [SIZE], copy=False)
    reader.follow(writer.address, "key")
    reader.start_read(buffer)
    wait_until(lambda: buffer.array[0], pause=0)
    reader.freeze()
    if buffer.array[SIZE // 2]:
        raise Missed
    if fault == "abort":
        writer.abort("enough")
        writer.overwrite("key")
        reader.thaw()
    else:
        reader.tell("cancel", "read")
        reader.thaw()
        if not reader.answer():
            raise Missed
    with pytest.raises(towline.Cancelled, match="enough" if fault == "abort" else "caller"):
        reader.result("read")
    buffer.array[::-1] = CANARY
    wait_for_stats(reader, gets=0)
    wait_for_stats(writer, leases=0)
    assert buffer.array.min() == buffer.array.max() == CANARY
    if fault == "cancel":
        reader.start_read(buffer)
        reader.result("read")
        assert same(buffer.array, pattern(SIZE))


def test_asyncio_writes_and_reads(source, reader):
    async def write():
        async with source.open_stream("key", window=1) as writer:
            for seed, size in enumerate(SIZES):
                await writer.write_async(pattern(size, seed))
        await writer.op

    async def read():
        return [chunk async for chunk in reader.read_stream(source.address, "key")]

    async def both():
        return await asyncio.gather(write(), read())

    assert are_exact(asyncio.run(both())[1], SIZES)


@both_kinds
@pytest.mark.parametrize("has_out", [False, True])
def test_chunks_whose_tasks_were_cancelled_stay_in_order(source, reader, size, has_out):
    written(source, [size] * 3)
    chunks = reader.read_stream(source.address, "key")

    async def give_up():
        reads = [chunks.read_async(out=np.zeros(size, np.uint8) if has_out else None) for _ in range(2)]
        wait_until(reads[-1].done)
        tasks = [asyncio.ensure_future(read) for read in reads]
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)

    asyncio.run(give_up())
    assert are_exact(chunks, [size] * 3)


@pytest.mark.parametrize("is_in_time", [True, False])
def test_a_write_whose_task_is_cancelled_can_be_repeated_or_aborts_the_stream(source, reader, is_in_time):
    writer, chunks = (
        source.open_stream("key", window=1 if is_in_time else MIB),
        reader.read_stream(source.address, "key"),
    )
    writer.write(pattern(5, 0))

    async def give_up():
        task = asyncio.ensure_future(writer.write_async(pattern(5, 1)))
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(give_up())
    if is_in_time:
        writer.write_async(pattern(5, 1))
        writer.close()
        assert are_exact(chunks, [5, 5])
    else:
        with pytest.raises(towline.Cancelled, match="a task was cancelled"):
            writer.write(pattern(5, 1))


def test_a_key_has_one_writer_and_one_kind(source, reader):
    writer, put = source.open_stream("key"), source.put("item", b"x")
    for call, words in [
        (lambda: source.open_stream("key"), "already has a stream"),
        (lambda: source.put("key", b"x"), "already has a stream"),
        (lambda: source.put("key", b"x", copy=False).result(), "already has a stream"),
        (lambda: source.open_stream("item"), "already has an offer"),
        (lambda: reader.get(source.address, "key"), "read it with read_stream"),
        (lambda: reader.describe(source.address, "key"), "read it with read_stream"),
        (reader.read_stream(source.address, "item").read, "read it with get"),
        (lambda: source.open_stream("other", readers=0), "1 to 1024 readers"),
        (lambda: source.open_stream("other", window="wide"), "window"),
        (lambda: source.open_stream("other", window=0), "1 byte or more"),
        (lambda: writer.write(object()), "neither a tensor"),
        (lambda: writer.write(b"x", timeout=-1), "timeout"),
    ]:
        with pytest.raises(towline.InvalidArgument, match=words):
            call()
    writer.write(pattern(5, 0))
    writer.write(pattern(6, 1))
    writer.close()
    for write in writer.write, writer.write_async:
        with pytest.raises(towline.InvalidArgument, match="has been closed"):
            write(b"late")
    earlier = reader.read_stream(source.address, "key")
    first = earlier.read()
    written(source, [7])
    assert are_exact(reader.read_stream(source.address, "key"), [7])
    assert are_exact([first, *earlier], [5, 6])
    assert not put.done()


def test_a_node_that_closes_lets_its_readers_finish_or_warns(make_node, reader, caplog):
    for patience in PATIENCE, 0:
        source = make_node()
        written(source, [5, MIB])
        chunks = reader.read_stream(source.address, "key")
        first = chunks.read()
        closing = threading.Thread(target=source.close, args=(patience,))
        with caplog.at_level(logging.WARNING, "towline"):
            closing.start()
            if patience:
                assert are_exact([first, *chunks], [5, MIB])
            closing.join()
            if not patience:
                wait_until(lambda: "not read to its end" in caplog.text)
                with pytest.raises(towline.PeerLost):
                    chunks.read()
