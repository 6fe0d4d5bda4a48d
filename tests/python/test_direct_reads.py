"""A small read by address from a peer on this host needs no help from that peer, and keeps the promises."""

import numpy as np
import pytest

from support import KIB, pattern, same, wait_until

SIZE = 4 * KIB


def direct_bytes(engine):
    return engine._engine_node.stats()["bytes_by_route"].get("attach", 0)


def read_until_direct(reader, peer, here, there):
    """The first reads of a region go through its owner."""
    before = direct_bytes(reader)

    def is_direct():
        assert reader.transfer_sync_read(peer, here, there, SIZE) == 0
        return direct_bytes(reader) > before

    wait_until(is_direct)


def test_a_frozen_peer_is_read(make_engine, spawn_engine):
    reader, target, out = make_engine(), spawn_engine(), np.zeros(2 * SIZE, np.uint8)
    peer, here, there = target.address, reader.hold(out), target.hold_pattern(4 * SIZE)
    read_until_direct(reader, peer, here, there)
    target.freeze()
    pieces = [here + SIZE, here], [there + 100, there + 3 * SIZE], [SIZE, SIZE]
    assert reader.batch_transfer_sync_read(peer, *pieces) == 0
    assert same(out, np.concatenate([pattern(4 * SIZE)[3 * SIZE :], pattern(4 * SIZE)[100 : 100 + SIZE]]))


def test_nothing_is_read_of_a_region_once_it_is_unregistered(make_engine):
    reader, target = make_engine(), make_engine()
    out, data = np.zeros(SIZE, np.uint8), pattern(SIZE)
    here, there, other = reader.hold(out), target.hold(data), target.hold_pattern(SIZE)
    read_until_direct(reader, target.address, here, there)
    assert target.unregister_memory(there) == 0
    out[:] = 0
    assert reader.transfer_sync_read(target.address, here, there, SIZE) == -1
    assert not out.any()
    read_until_direct(reader, target.address, here, other)
    assert reader.transfer_sync_read(target.address, here, there, SIZE) == -1


@pytest.mark.parametrize("end", ["here", "there"])
def test_a_read_past_the_end_of_either_region_moves_nothing(make_engine, end):
    reader, target, out = make_engine(), make_engine(), np.zeros(2 * SIZE, np.uint8)
    here, there = reader.hold(out[:SIZE]), target.hold(pattern(2 * SIZE)[:SIZE])
    read_until_direct(reader, target.address, here, there)
    out[:] = 0
    assert (
        reader.transfer_sync_read(target.address, here + (end == "here"), there + (end == "there"), SIZE)
        == -1
    )
    assert not out.any()


@pytest.mark.parametrize("end", ["close", "kill"])
def test_a_peer_that_has_gone_is_not_read(make_engine, spawn_engine, end):
    reader, target = make_engine(), spawn_engine()
    peer, here, there = target.address, reader.hold(np.zeros(SIZE, np.uint8)), target.hold_pattern(SIZE)
    read_until_direct(reader, peer, here, there)
    target.close() if end == "close" else target.kill()
    assert reader.transfer_sync_read(peer, here, there, SIZE) == -1


def test_the_source_hears_how_much_was_read(make_engine):
    reader, target = make_engine(peer_timeout=1), make_engine()
    read_until_direct(
        reader, target.address, reader.hold(np.zeros(SIZE, np.uint8)), target.hold_pattern(SIZE)
    )
    received = reader._engine_node.stats()["bytes_received"]["shm"]
    wait_until(lambda: target._engine_node.stats()["bytes_sent"]["shm"] == received)


@pytest.mark.parametrize("at_source", [False, True])
@pytest.mark.parametrize("setting", ["isolate", "checksum"])
def test_settings_that_need_the_source_rule_it_out(make_engine, setting, at_source):
    plain, strict = make_engine(), make_engine(**{setting: True})
    reader, target = (plain, strict) if at_source else (strict, plain)
    here, there = reader.hold(np.zeros(SIZE, np.uint8)), target.hold_pattern(SIZE)
    for _ in range(20):
        assert reader.transfer_sync_read(target.address, here, there, SIZE) == 0
    assert direct_bytes(reader) == 0
