"""No byte of a write by address lands after its failure, wherever its target was stalled."""

import mmap
import random
import time

import numpy as np
import pytest

from engines import give_up, settle
from flight import CANARY
from page_faults import page_faults_held
from processes import Buffer
from support import KIB, MIB, pattern, run_script, same, wait_until, with_helpers

REGION = 8 * MIB
# A batch writes the region this often, so that a freeze always finds it under way.
LAPS = 4096


def late_bytes_after_freezes(make_engine, spawn_engine, targets, rounds):
    engine = make_engine()
    here = engine.hold_pattern(REGION)
    peers = [(spawn_engine(), Buffer(REGION)) for _ in range(targets)]
    places = [peer.hold_buffer(buffer) for peer, buffer in peers]
    late = []
    for _ in range(rounds):
        batches = []
        for (peer, buffer), there in zip(peers, places, strict=True):
            buffer.array[0] = 0
            pieces = [here] * LAPS, [there] * LAPS, [REGION] * LAPS
            batches.append(engine.batch_transfer_async_write(peer.address, *pieces))
            wait_until(buffer.array[:1].any, pause=0.001)
            time.sleep(random.uniform(0, 0.01))
            peer.freeze()
            assert engine.transfer_check_status(batches[-1]) == 0
        give_up(engine, *batches)
        for peer, buffer in peers:
            buffer.array[:] = CANARY
            peer.thaw()
        for peer, buffer in peers:
            settle(engine, peer)
            late.append(np.count_nonzero(buffer.array != CANARY))
    return late


def test_a_few_freezes(path, make_engine, spawn_engine):
    assert late_bytes_after_freezes(make_engine, spawn_engine, targets=6, rounds=1) == [0] * 6


@pytest.mark.slow
def test_200_freezes(path, make_engine, spawn_engine):
    assert late_bytes_after_freezes(make_engine, spawn_engine, targets=20, rounds=10) == [0] * 200


@pytest.mark.parametrize("size", [4 * KIB, REGION])
def test_a_long_page_fault(path, make_engine, size):
    engine, peer = make_engine(), make_engine()
    destination = np.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), np.uint8)
    ends = engine.hold_pattern(size), peer.hold(destination)
    with page_faults_held(destination) as wait_for_a_fault:
        batch = engine.transfer_submit_write(peer.address, *ends, size)
        assert wait_for_a_fault()
        give_up(engine, batch)
    settle(engine, peer)
    assert not destination.any()
    assert engine.transfer_sync_write(peer.address, *ends, size) == 0
    assert same(destination, pattern(size))


def test_a_target_that_can_have_no_timer_refuses_writes_and_serves_reads():
    code = """
        import logging, resource, sys, numpy as np
        from engines import Engine
        logging.basicConfig(stream=sys.stdout)
        resource.setrlimit(resource.RLIMIT_SIGPENDING, (0, 0))
        engine, peer, there = Engine({}), Engine({}), np.zeros(8, np.uint8)
        ends = engine.hold_pattern(8), peer.hold(there)
        assert engine.transfer_sync_write(peer.address, *ends, 8) == -1 and not there.any()
        assert engine.transfer_sync_read(peer.address, *ends, 8) == 0
    """
    assert "ulimit -i" in run_script(with_helpers(code))
