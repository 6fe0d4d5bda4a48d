"""The promise holds when a GPU is slow, hung or broken, and when a source goes away under a copy."""

import concurrent.futures
import contextlib
import gc

import numpy as np
import pytest

import gpu
import towline
from agents import OnGpu
from gpu import MOMENT
from paths import PATHS
from support import MIB, PATIENCE, pattern, wait_for_stats, wait_until

SIZE = 12 * MIB
ECC_UNCORRECTABLE = 214
GONE = towline.PeerLost, towline.Expired


def wait_for_a_copy():
    wait_until(lambda: gpu.count("hung") > 0)


def is_gone(lifeline):
    gc.collect()
    return lifeline() is None


def read_again(node, peer):
    """A whole read between the same two nodes. It follows whatever is left in their connections."""
    peer.put("again", OnGpu(pattern(2 * MIB, 9)))
    assert gpu.holds(node.get(peer.address, "again"), pattern(2 * MIB, 9))


class TestAFinalStatusFreesTheBuffer:
    def test_nothing_lands_after_a_cancel_at_any_moment(self, path, node, peer, place):
        out, canaries = place(gpu.host_canaries(SIZE)), gpu.host_canaries(SIZE)
        peer.put("key", OnGpu(pattern(SIZE)), readers=100)
        node.get(peer.address, "key", out=out)
        for head_start in 0, 0.0002, 0.001, 0.004:
            op = node.get_async(peer.address, "key", out=out)
            with contextlib.suppress(towline.Pending):
                op.result(head_start)
            op.cancel()
            out.allocation.write(canaries)
            read_again(node, peer)
            assert gpu.is_untouched(out)

    @gpu.needs_knobs
    @pytest.mark.parametrize("ending", ["cancel", "timeout", "death of the source"])
    def test_the_status_follows_every_copy_that_was_issued(self, path, node, peer, place, in_thread, ending):
        out = place(gpu.host_canaries(SIZE))
        peer.put("key", OnGpu(pattern(SIZE)))
        read_again(node, peer)
        # A busy machine may need longer to get as far as a copy.
        for timeout in [0.2, 2, 20] if ending == "timeout" else [PATIENCE]:
            with gpu.turned("hang"):
                op = node.get_async(peer.address, "key", out=out, timeout=timeout)
                wait_until(lambda op=op: gpu.count("hung") > 0 or op.done())
                if gpu.count("hung") == 0:
                    continue
                if ending == "cancel":
                    in_thread(op.cancel)
                elif ending == "death of the source":
                    peer.kill()
                with pytest.raises(towline.Pending):
                    op.result(2 * MOMENT + (timeout if ending == "timeout" else 0))
                gpu.turn("slow_microseconds", 5000)
                break
        try:
            with pytest.raises({"cancel": towline.Cancelled, "timeout": towline.Timeout}.get(ending, GONE)):
                op.result(PATIENCE)
            assert gpu.count("unfinished") == 0
        finally:
            gpu.turn("slow_microseconds", 0)
        out.allocation.write(gpu.host_canaries(SIZE))
        if ending != "death of the source":
            read_again(node, peer)
        assert gpu.is_untouched(out)

    @gpu.needs_knobs
    def test_a_cancelled_offer_follows_the_copies_that_stage_it(self, path, node, spawn, in_thread):
        reader = spawn(device="cpu")
        offer = node.put("key", gpu.upload(pattern(SIZE)), copy=False)
        with gpu.turned("hang"):
            reader.start(node.address, "key")
            wait_for_a_copy()
            cancel = in_thread(offer.cancel)
            assert not concurrent.futures.wait([cancel], MOMENT).done
        assert cancel.result(PATIENCE)
        assert gpu.count("unfinished") == 0

    @gpu.needs_knobs
    def test_a_hung_gpu_gives_unfenced_and_keeps_the_memory(self, make_node, spawn, in_thread):
        """All at once, as each takes the fence's whole deadline."""
        peer, tcp_peer = spawn(), spawn(**PATHS["tcp"].options)
        pooling, lending, blocking, putting = (make_node() for _ in range(4))
        over_tcp = make_node(**PATHS["tcp"].options)
        for source in peer, tcp_peer:
            source.put("key", OnGpu(pattern(MIB)), readers=100)
        reads = [(pooling, peer), (lending, peer), (blocking, peer), (over_tcp, tcp_peer)]
        for reader, source in reads:
            reader.get(source.address, "key")
        out = gpu.canaries(MIB)
        lifeline = gpu.lifeline(out)
        with gpu.turned("hang"):
            ops = [
                pooling.get_async(peer.address, "key"),
                lending.get_async(peer.address, "key", out=out),
                over_tcp.get_async(tcp_peer.address, "key"),
            ]
            calls = [
                in_thread(blocking.get, peer.address, "key", group="hung"),
                in_thread(putting.put, "key", gpu.upload(pattern(MIB)), timeout=4),
            ]
            wait_until(lambda: gpu.count("hung") >= len(ops) + len(calls))
            for op in ops:
                in_thread(op.cancel)
            in_thread(blocking.cancel, group="hung")
            for ended in *ops, *calls:
                with pytest.raises(towline.Unfenced):
                    ended.result(PATIENCE)
            ops.clear()
            del out
            assert not is_gone(lifeline)
            assert pooling.stats()["pool_bytes_used"] == putting.stats()["pool_bytes_used"] == MIB
            peer.put("host", pattern(MIB))
            assert gpu.holds(pooling.get(peer.address, "host", out=np.empty(MIB, np.uint8)), pattern(MIB))
        for node in pooling, over_tcp, blocking, putting:
            wait_for_stats(node, pool_bytes_used=0)
        wait_until(lambda: is_gone(lifeline))

    def test_a_source_is_let_go_when_its_offer_ends(self, path, node, peer):
        source = gpu.upload(pattern(MIB))
        lifeline = gpu.lifeline(source)
        offer = node.put("key", source, copy=False)
        del source
        assert lifeline() is not None
        peer.start(node.address, "key")
        offer.result(PATIENCE)
        wait_until(lambda: lifeline() is None)


@gpu.needs_knobs
class TestDoneMeansExact:
    def test_a_source_that_is_withdrawn_under_a_copy(self, path, make_node, spawn):
        # Larger than what any path reads ahead.
        size = SIZE if path.gpu_route == "cuda_ipc" else 96 * MIB
        node, peer = make_node(pool=size), spawn()
        peer.put("key", OnGpu(pattern(size)))
        with gpu.turned("hang"):
            op = node.get_async(peer.address, "key")
            wait_for_a_copy()
            assert peer.cancel("key")
            peer.scribble("key")
        with pytest.raises(towline.Expired):
            op.result(PATIENCE)
        read_again(node, peer)

    def test_a_mapped_source_is_confirmed_after_its_last_byte(self, path, node, peer):
        if path.gpu_route != "cuda_ipc":
            pytest.skip("the source checks the lease itself")
        peer.put("key", OnGpu(pattern(SIZE)))
        with gpu.turned("hang"):
            op = node.get_async(peer.address, "key")
            wait_for_a_copy()
            peer.end_leases_unannounced()
        with pytest.raises(towline.Expired):
            op.result(PATIENCE)

    def test_a_source_that_is_replaced_and_whose_slot_is_reused(self, node, peer):
        peer.put("key", pattern(SIZE), copy=True)
        with gpu.turned("hang"):
            op = node.get_async(peer.address, "key")
            wait_for_a_copy()
            peer.put("key", pattern(SIZE, 1), copy=True)
            wait_for_stats(peer, pool_bytes_used=SIZE)
            peer.put("squatter", pattern(SIZE, 2), copy=True)
        with pytest.raises(towline.Expired):
            op.result(PATIENCE)
        assert gpu.holds(node.get(peer.address, "key"), pattern(SIZE, 1))


@gpu.needs_knobs
class TestABrokenGpu:
    def test_of_the_reader_fails_its_reads_with_the_cause(self, path, node, peer, place):
        offer = node.put("key", place(pattern(MIB)), copy=False)
        peer.turn("fault", ECC_UNCORRECTABLE)
        for _ in range(2):
            peer.start(node.address, "key")
            with pytest.raises(towline.Unavailable, match="ECC"):
                peer.result("key")
        wait_for_stats(peer, pool_bytes_used=0)
        peer.start_into(node.address, "key", np.empty(MIB, np.uint8))
        assert gpu.holds(peer.contents("key"), pattern(MIB))
        offer.result(PATIENCE)

    def test_of_the_source_fails_the_read_and_the_put(self, path, make_node, peer):
        node = make_node(device="cpu")
        peer.put("key", OnGpu(pattern(MIB)))
        peer.turn("fault", ECC_UNCORRECTABLE)
        with pytest.raises(towline.Error) as failure:
            node.get(peer.address, "key", timeout=PATIENCE)
        assert not isinstance(failure.value, towline.Timeout)
        with pytest.raises(towline.Unavailable, match="ECC"):
            peer.put("pooled", pattern(MIB), copy=True)
        wait_for_stats(peer, pool_bytes_used=0)
        peer.put("host", pattern(MIB))
        assert gpu.holds(node.get(peer.address, "host"), pattern(MIB))
