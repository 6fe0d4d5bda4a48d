"""checksum=True, against bytes that are really damaged: on the wire, in a pool, and in the source."""

import contextlib
import ctypes
import threading

import numpy as np
import pytest

import towline
from flight import Flight, until_caught
from relay import Relay
from support import KIB, MIB, PATIENCE, pattern, same, wait_for_stats

SIZES = [4 * KIB, 3 * MIB + 5]
MARK = b"a byte of this is damaged on the way"


def marked(size):
    data = pattern(size)
    data[size // 2 :][: len(MARK)] = np.frombuffer(MARK, np.uint8)
    return data


@contextlib.contextmanager
def faulty_link(address):
    """Yields another way to `address`, which flips one bit of the first MARK that passes either way."""
    host, port = address.split(":")
    once = threading.Lock()

    def forward(source, sink, _answers):
        while data := source.recv(MIB):
            # Either half, as a read may end inside the mark.
            half = next((half for half in (MARK[:18], MARK[18:]) if half in data), None)
            if half and once.acquire(blocking=False):
                data = data.replace(half, bytes([half[0] ^ 1]) + half[1:], 1)
            sink.sendall(data)

    with contextlib.closing(Relay((host, int(port)), forward)) as relay:
        yield f"127.0.0.1:{relay.port}"


def pool_damager(node):
    """Gives a function that flips a bit of the first slot in the node's pool, which must be empty now."""
    byte = ctypes.c_uint8.from_address(node.empty(MIB, "uint8").numpy().ctypes.data + 1000)

    def damage():
        byte.value ^= 1

    return damage


@pytest.mark.parametrize("size", [0, *SIZES])
@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize("asks", ["source", "reader"])
def test_either_end_turns_it_on_and_sound_bytes_pass(path, make_node, size, copy, asks):
    source, reader = (make_node(checksum=asks == role) for role in ("source", "reader"))
    source.put("key", pattern(size), copy=copy)
    assert same(reader.get(source.address, "key"), pattern(size))
    source.push(reader.address, "key", pattern(size), copy=copy).result(PATIENCE)
    assert same(reader.take("key", out=np.zeros(size, np.uint8)), pattern(size))
    assert reader.stats()["bytes_verified"] == 2 * size


def test_it_is_off_by_default(source, reader):
    source.put("key", pattern(MIB))
    reader.get(source.address, "key")
    assert reader.stats()["bytes_verified"] == 0


def test_the_two_ends_may_lie_differently(path, make_node):
    source, reader = make_node(checksum=True), make_node()
    cache = pattern(6 * MIB).reshape(96, 256, 256)
    source.put("key", {"a": cache, "b": cache[::-1]})
    out = {name: np.zeros((40, 256, 256), np.uint8)[:, :, ::2] for name in "ba"}
    reader.get(source.address, "key", select=np.s_[list(range(80, 0, -2)), :, 64:192], out=out)
    assert np.array_equal(out["a"], cache[80:0:-2, :, 64:192])
    assert reader.stats()["bytes_verified"] == 2 * out["a"].size


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("checksum", [False, True])
def test_a_bit_that_flips_on_the_wire_fails_the_get_and_uses_up_no_reader(make_node, size, checksum):
    source, reader = make_node(transport="tcp"), make_node(transport="tcp", checksum=checksum)
    source.put("key", marked(size))
    with faulty_link(source.address) as address:
        if checksum:
            with pytest.raises(towline.Corrupt, match=f"from {address}: the checksum is"):
                reader.get(address, "key")
        assert same(reader.get(address, "key"), marked(size)) == checksum


@pytest.mark.parametrize("size", SIZES)
def test_a_damaged_push_fails_at_both_ends_and_is_not_cached(make_node, size):
    source, reader = make_node(transport="tcp", checksum=True), make_node(transport="tcp")
    take = reader.take_async("key")
    with faulty_link(reader.address) as address:
        for op in (source.push(address, "key", marked(size), content="content"), take):
            with pytest.raises(towline.Corrupt):
                op.result(PATIENCE)
    assert reader.lookup("content") is None
    wait_for_stats(reader, pool_bytes_used=0)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("asks", ["writer", "target"])
def test_a_damaged_write_by_address_fails_and_its_repetition_lands(make_engine, caplog, size, asks):
    writer, target = (make_engine(transport="tcp", checksum=asks == role) for role in ("writer", "target"))
    destination = np.zeros(size, np.uint8)
    pieces = writer.hold(marked(size)), target.hold(destination), size
    with faulty_link(target.address) as address:
        # A target that asks leaves an inline payload aside, so the damage may miss.
        if writer.transfer_sync_write(address, *pieces) != 0 or (size, asks) != (4 * KIB, "target"):
            assert "the checksum is" in caplog.text
            assert writer.transfer_sync_write(address, *pieces) == 0
    assert same(destination, marked(size))


@pytest.mark.parametrize("size", SIZES)
def test_damage_in_the_senders_pool(path, make_node, size):
    source, reader = make_node(checksum=True), make_node()
    damage = pool_damager(source)
    source.put("key", pattern(size))
    damage()
    with pytest.raises(towline.Corrupt):
        reader.get(source.address, "key")


@pytest.mark.parametrize("read", ["take", "store"])
def test_damage_in_the_receivers_pool_is_evicted(make_node, source, reader, read):
    rank = make_node(checksum=True, store=read == "store")
    damage = pool_damager(rank)
    source.push(rank.address, "key", pattern(MIB), content="content").result(PATIENCE)
    damage()
    out = np.zeros(MIB, np.uint8)
    with pytest.raises(towline.Corrupt):
        rank.take("key", out=out) if read == "take" else reader.get(rank.address, "content", out=out)
    wait_for_stats(rank, evictions=1)
    source.push(rank.address, "key", pattern(MIB), content="content").result(PATIENCE)
    assert same(rank.lookup("content"), pattern(MIB))


@until_caught
def test_a_source_that_its_caller_changes_in_mid_read(spawn, path):
    flight = Flight(spawn, reader={"checksum": True})
    flight.source.overwrite("big")
    flight.reader.thaw()
    flight.ends_in(towline.Corrupt)


@pytest.mark.parametrize("side", ["source", "reader"])
def test_a_cancel_in_mid_sum_frees_the_buffer(make_node, side):
    """The memory is unmapped right after the status, so a thread that still summed it would crash."""
    source, reader = make_node(), make_node(checksum=True)

    def cancels_in_mid_sum():
        data, out = np.ones(64 * MIB, np.uint8), np.zeros(64 * MIB, np.uint8)
        landed = out[64 * KIB - 1 :: 64 * KIB]
        put = source.put("key", data, copy=False)
        get = reader.get_async(source.address, "key", out=out)
        # The source sums between its lease and the first byte, and the reader after the last byte.
        while not (get.done() or (source.stats()["leases"] if side == "source" else landed.all())):
            pass
        is_caught = put.cancel() and not landed.any() if side == "source" else get.cancel()
        get.cancel()
        put.cancel()
        return is_caught

    for _ in range(3):
        assert any(cancels_in_mid_sum() for _ in range(20)), "the sum ended before the cancel each time"
    wait_for_stats(source, offers=0, leases=0, registered_bytes=0)
    wait_for_stats(reader, gets=0, registered_bytes=0)
