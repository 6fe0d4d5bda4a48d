"""The driver's slow or failing set-up calls, which must not break a promise."""

import time

import pytest

import gpu
import towline
from agents import OnGpu
from gpu import MOMENT
from paths import routes
from support import MIB, pattern, run_script, wait_for_stats, wait_until

pytestmark = gpu.needs_knobs
DATA = pattern(MIB)


def test_the_first_transfer_on_a_busy_gpu_times_out_cleanly_and_delays_no_other():
    script = """
        import gpu, pytest, towline
        from gpu_driver import Stream
        from support import MIB, pattern, same
        source, node = towline.Node(pool="8MiB"), towline.Node(pool="8MiB", threads=1)
        source.put("key", pattern(MIB), readers=3)
        out = gpu.canaries(2 * MIB, stream=Stream())[::2]
        with gpu.held(Stream()):
            with pytest.raises(towline.Timeout):
                node.get(source.address, "key", out=out, timeout=0.3)
            assert same(node.get(source.address, "key"), pattern(MIB))
        print(gpu.holds(node.get(source.address, "key", out=out), pattern(MIB)))
    """
    assert run_script(script) == "True"


def test_a_write_that_fails_while_its_source_is_being_mapped_lands_nothing(make_engine, spawn_engine):
    engine, target = make_engine(MC_TRANSFER_TIMEOUT=5), spawn_engine()
    ours, theirs = engine.hold_on_gpu(DATA), target.hold_on_gpu(gpu.host_canaries(MIB))
    target.turn("hang_imports", 1)
    assert engine.transfer_sync_write(target.address, ours, theirs, MIB) == -1
    target.turn("hang_imports", 0)
    assert engine.transfer_sync_write(target.address, ours, theirs, 1) == 0
    time.sleep(MOMENT)
    assert gpu.is_untouched(target.contents(theirs)[1:])


def test_an_import_that_has_failed_is_tried_again(node, peer):
    def read():
        peer.put("key", OnGpu(DATA), copy=True)
        assert gpu.holds(node.get(peer.address, "key"), DATA)
        return "cuda_ipc" in routes(node)

    with gpu.turned("refuse_imports"):
        assert not read()
    wait_until(read, pause=0.2)


def test_a_slot_stays_taken_while_no_event_can_be_made(node, stream):
    tensor = node.empty(MIB, "uint8")
    tensor.record_stream(stream)
    with gpu.turned("refuse_events"):
        del tensor
        with pytest.raises(towline.PoolFull):
            node.empty(32 * MIB, "uint8", timeout=MOMENT)
    wait_for_stats(node, pool_bytes_used=0)


def test_the_last_tensor_of_a_closed_node_does_not_wait_for_the_gpu(node, stream):
    tensor = node.empty(MIB, "uint8")
    node.close()
    taken = gpu.count("device_bytes")
    with gpu.held(stream):
        del tensor
    wait_until(lambda: gpu.count("device_bytes") <= taken - 32 * MIB)


def test_without_the_compiler_each_page_takes_a_plain_copy():
    script = """
        import logging, gpu, towline
        from support import KIB, pattern
        logging.disable()
        gpu.turn("no_compiler", 1)
        cache = pattern(256 * KIB).reshape(64, -1)
        with towline.Node(pool="2MiB", device="cuda") as node:
            kept = node.keep("content", towline.pages(gpu.upload(cache, memory="mapped"), [9, 3, 40]))
            print(gpu.holds(kept, cache[[9, 3, 40]]), gpu.count("launches"), node.stats()["cuda"])
    """
    printed = run_script(script)
    assert printed.startswith("True 0 ")
    assert "libnvidia-ptxjitcompiler" in printed
