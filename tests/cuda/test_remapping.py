"""A program may give its GPU addresses new pages at any time, as vLLM's sleep mode does. A transfer then has
the exact bytes or fails, and nothing keeps the old pages."""

import contextlib
import itertools
import threading
import time

import numpy as np
import pytest

import gpu
import towline
from agents import OnGpu
from paths import PATHS, routes
from support import KIB, MIB, PATIENCE, pattern, wait_until

pytestmark = pytest.mark.usefixtures("path")
SIZE = 10 * MIB
OLD, NEW = pattern(SIZE, 1), pattern(SIZE, 2)


@pytest.fixture(params=[name for name, path in PATHS.items() if path.memory != "allocated"])
def path(request):
    return PATHS[request.param]


def remap(array, data=NEW):
    array.allocation.sleep()
    gpu.wake_with(array, data)


def read(peer, node, source):
    node.put("key", source, copy=False)
    peer.start(node.address, "key")
    return peer.contents("key")


def test_a_source_is_read_from_its_new_pages(path, node, peer, place):
    source = place(OLD)
    for seed in range(3):
        remap(source, pattern(SIZE, seed))
        assert gpu.holds(read(peer, node, source), pattern(SIZE, seed))
    assert routes(peer) == {path.gpu_route: 3 * SIZE}


def test_a_destination_is_written_in_its_new_pages(node, peer, place):
    out = place(OLD)
    for seed in range(3):
        remap(out, gpu.host_canaries(SIZE))
        peer.put("key", OnGpu(pattern(SIZE, seed)))
        assert gpu.holds(node.get(peer.address, "key", out=out), pattern(SIZE, seed))


@pytest.mark.parametrize("replaced", [0, 2])
def test_one_buffer_of_several_is_replaced(node, peer, place, replaced):
    source = place(OLD)
    for data in OLD, NEW, OLD:
        source.allocation.sleep([replaced])
        gpu.wake_with(source, data)
        assert gpu.holds(read(peer, node, source), data)


def test_strides_may_step_over_addresses_without_pages(node, peer):
    cache = gpu.upload(pattern(12 * MIB).reshape(3, -1))
    cache.allocation.sleep([1])
    assert gpu.holds(read(peer, node, cache[::2]), pattern(12 * MIB).reshape(3, -1)[::2])
    with pytest.raises(towline.InvalidArgument, match="is gone"):
        node.put("whole", cache, copy=False)


@pytest.mark.parametrize("wakes", [False, True])
def test_an_offer_does_not_outlive_its_pages(node, peer, place, wakes):
    source = place(OLD)
    offer = node.put("key", source, copy=False)
    remap(source) if wakes else source.allocation.sleep()
    peer.start(node.address, "key")
    with pytest.raises(towline.Expired, match="is gone"):
        peer.result("key")
    with pytest.raises(towline.InvalidArgument, match="is gone"):
        offer.result(PATIENCE)


def test_sleeping_memory_is_refused_and_harms_no_other(node, peer, place):
    out = place(OLD)
    peer.put("key", OnGpu(NEW), readers=3)
    node.get(peer.address, "key", out=out)
    out.allocation.sleep()
    for call in (lambda: node.get(peer.address, "key", out=out)), (lambda: node.put("copy", out)):
        with pytest.raises(towline.InvalidArgument, match="is gone"):
            call()
    assert gpu.holds(node.get(peer.address, "key"), NEW)


def test_sleep_and_wake_under_reads_give_exact_bytes_or_an_error(node, peer, in_thread):
    """Each wake has other bytes, so a read that mixed old pages and new ones would show."""
    contents = [np.full(SIZE, value, np.uint8) for value in range(1, 5)]
    peer.put("key", OnGpu(contents[0]), readers=10**6)
    is_over, seen = threading.Event(), set()

    def keep_reading():
        while not is_over.is_set():
            with contextlib.suppress(towline.Error):
                found = gpu.download(node.get(peer.address, "key", timeout=PATIENCE))
                assert found.min() == found.max() > 0
                seen.add(int(found[0]))

    readers = [in_thread(keep_reading) for _ in range(2)]
    try:
        for last, content in itertools.pairwise(contents):
            wait_until(lambda last=last: last[0] in seen or any(reader.done() for reader in readers))
            peer.sleep("key")
            peer.wake("key", content)
            peer.put_again("key", readers=10**6)
    finally:
        is_over.set()
    for reader in readers:
        reader.result(PATIENCE)


def test_the_drop_in_goes_on_after_a_sleep_without_registering_again(make_engine, spawn_engine):
    engine, target = make_engine(), spawn_engine()
    ours, theirs = engine.hold_on_gpu(OLD), target.hold_on_gpu(gpu.host_canaries(SIZE))
    assert engine.transfer_sync_write(target.address, ours, theirs, SIZE) == 0
    for side, address, data in (engine, ours, NEW), (target, theirs, gpu.host_canaries(SIZE)):
        side.sleep(address)
        assert engine.transfer_sync_write(target.address, ours, theirs, SIZE) == -1
        side.wake(address, data)
    assert engine.transfer_sync_write(target.address, ours, theirs, SIZE) == 0
    assert gpu.holds(target.contents(theirs), NEW)


@gpu.needs_knobs
class TestUnderACopy:
    @pytest.fixture(autouse=True)
    def _unmap_at_once(self):
        with gpu.turned("unmap_at_once"):
            yield

    def test_a_destination_that_sleeps_fails_the_read_and_not_the_gpu(self, node, peer, place):
        out = place(OLD[: 64 * KIB])
        peer.put("key", OnGpu(NEW[: 64 * KIB]), readers=3)
        with gpu.turned("hang"):
            op = node.get_async(peer.address, "key", out=out)
            wait_until(lambda: gpu.count("hung") > 0)
            out.allocation.sleep()
        with pytest.raises(towline.InvalidArgument, match="is gone"):
            op.result(PATIENCE)
        assert gpu.holds(node.get(peer.address, "key"), NEW[: 64 * KIB])

    def test_a_source_that_sleeps_gives_its_old_bytes(self, node, place, in_thread):
        source = place(OLD[: 64 * KIB])
        with gpu.turned("hang"):
            kept = in_thread(node.keep, "content", source)
            wait_until(lambda: gpu.count("hung") > 0)
            source.allocation.sleep()
        assert gpu.holds(kept.result(PATIENCE), OLD[: 64 * KIB])


@gpu.needs_knobs
class TestOldPages:
    def test_go_back_while_their_neighbours_stay_in_use(self, node, place):
        def have_gone_back():
            node.put("neighbour", source[8 * MIB : 8 * MIB + 1]).cancel()
            return gpu.count("device_bytes") <= taken - 8 * MIB

        source = place(OLD)
        node.put("all", source).cancel()
        taken = gpu.count("device_bytes")
        source.allocation.sleep([0, 1])
        wait_until(have_gone_back)

    def test_are_unmapped_by_the_reader(self, path, node, peer, place):
        if path.gpu_route != "cuda_ipc":
            pytest.skip("the reader does not map them")
        source = place(OLD)
        with in_use(node, source):
            read(peer, node, source)
            assert peer.count("imports") == 3
            source.allocation.sleep([2])
            wait_until(lambda: peer.count("imports") == 0)


@contextlib.contextmanager
def in_use(node, array):
    """Registered memory is never let go for being idle."""
    node.register(array)
    yield
    node.unregister(array)


@gpu.needs_knobs
@pytest.mark.parametrize("path", ["isolated"], indirect=True)
def test_allocated_memory_that_is_freed_between_two_chunks_fails_the_read_and_not_the_gpu(node, peer):
    node.put("key", gpu.upload(OLD), copy=False)
    peer.turn("hang", 1)
    peer.start(node.address, "key")
    wait_until(lambda: peer.count("hung") > 0)
    time.sleep(4 * gpu.MOMENT)  # For the chunks that are staged ahead.
    gpu.free_all()
    peer.turn("hang", 0)
    with pytest.raises(towline.Expired, match="is gone"):
        peer.result("key")
    assert gpu.holds(node.keep("content", NEW), NEW)
