"""The last reference to anything may go at any time, on any thread."""

import gc
import sys
import threading
import weakref

import pytest

import endless
import towline
from endless import ROUTES, Endless
from support import MIB, PATIENCE, pattern, same, wait_for_stats, wait_until

SMALL = {"pool": "8MiB", "prefault": False, "peer_timeout": 60}


class Array(bytearray):
    """Takes attributes, as a torch tensor does."""


def is_collected(reference):
    gc.collect()
    return reference() is None


@pytest.mark.parametrize("route", ROUTES)
def test_a_read_holds_both_buffers_for_as_long_as_it_runs_and_no_longer(make_node, route):
    source, reader = make_node(**ROUTES[route]), make_node(**ROUTES[route])
    data, out = Endless(filled=True), Endless()
    source.put("key", data.array, copy=False)
    reader.get_async(source.address, "key", out=out.array, timeout=600)
    held = weakref.ref(data.array), weakref.ref(out.array)
    del data.array, out.array
    out.await_bytes()
    assert not any(map(is_collected, held))
    assert source.cancel("key") == 1
    reader.cancel("key")
    wait_until(lambda: not any(reference() is not None for reference in held))


def by_del(box):
    box.clear()


def in_a_cycle(box):
    cycle = [box.pop()]
    cycle.append(cycle)
    del cycle
    gc.collect()


def on_another_thread(box):
    thread = threading.Thread(target=in_a_cycle, args=(box,))
    thread.start()
    thread.join()


def in_a_callback(box):
    dropped = threading.Event()
    op = box[0].put("other", b"")
    op.on_done(lambda: (ready.wait(), in_a_cycle(box), dropped.set()))
    ready = threading.Event()
    op.cancel()
    del op
    ready.set()
    assert dropped.wait(PATIENCE)


@pytest.mark.parametrize(
    ("drop", "route"),
    [
        *((by_del, route) for route in ROUTES),
        (in_a_cycle, "ring"),
        (on_another_thread, "shm"),
        (in_a_callback, "tcp"),
    ],
)
def test_no_byte_lands_after_the_reader_is_collected(make_node, drop, route):
    source, box, out = make_node(**ROUTES[route]), [towline.Node(**SMALL, **ROUTES[route])], Endless()
    endless.offer(source)
    box[0].get_async(source.address, "endless", out=out.array)
    out.await_bytes()
    drop(box)
    assert out.is_left_alone()
    wait_for_stats(source, leases=0, sessions=0)


@pytest.mark.parametrize("route", ROUTES)
def test_a_source_that_is_collected_fails_its_reader_and_lets_its_buffer_go(make_node, route):
    source, reader = towline.Node(**SMALL, **ROUTES[route]), make_node(**ROUTES[route])
    data, out = Endless(filled=True), Endless()
    offer = source.put("key", data.array, copy=False)
    op = reader.get_async(source.address, "key", out=out.array, timeout=600)
    held = weakref.ref(data.array)
    del source, data
    out.await_bytes()
    assert not op.done(), "an Op keeps its node open"
    del offer
    assert held() is None
    with pytest.raises((towline.Expired, towline.PeerLost)):
        op.result()
    assert out.is_left_alone()


def test_a_dropped_tensor_keeps_its_slot_while_it_is_offered_or_filled(spawn, make_node):
    source, node = spawn(transport="tcp"), make_node()
    source.offer("first", MIB)
    node.get(source.address, "first")
    source.offer("key", 8 * MIB)
    source.freeze()
    node.get_async(source.address, "key", out=node.empty(8 * MIB, "uint8"))
    tensor = node.empty(4 * MIB, "uint8")
    tensor.numpy()[:] = pattern(4 * MIB)
    node.put("offered", tensor, copy=False)
    del tensor
    gc.collect()
    assert node.stats()["pool_bytes_used"] == 12 * MIB
    source.thaw()
    assert same(source.read(node.address, "offered"), pattern(4 * MIB))
    source.result("key")
    wait_for_stats(node, pool_bytes_used=0)


@pytest.mark.parametrize("name", ["get", "take"])
@pytest.mark.parametrize("is_late", [False, True])
def test_a_cycle_through_out_and_its_finished_op_is_collected(source, name, is_late):
    reader, out = towline.Node(**SMALL), Array(MIB)

    def send():
        source.put("key", pattern(MIB)) if name == "get" else source.push(reader.address, "key", pattern(MIB))

    if not is_late:
        send()
        wait_until(lambda: name == "get" or reader.status("key") == "ready")
    out.op = (
        reader.get_async(source.address, "key", out=out)
        if name == "get"
        else reader.take_async("key", out=out)
    )
    if is_late:
        send()
    wait_until(out.op.done)
    assert out == pattern(MIB).tobytes()
    held = weakref.ref(out)
    del out
    assert any(threading.Event().wait(0.05) or is_collected(held) for _ in range(100))


def test_a_finaliser_of_a_source_may_call_the_node(source, reader):
    class Talkative(bytearray):
        def __del__(self):
            source.put("last words", self[:3])

    source.put("key", Talkative(b"abc" * MIB), copy=False)
    reader.get(source.address, "key")
    assert bytes(reader.get(source.address, "last words")) == b"abc"


def test_a_callback_that_refers_to_its_op_is_let_go(source):
    op = source.put("key", b"")
    op.on_done(op.done)
    held = weakref.ref(op)
    del op
    assert not is_collected(held)
    source.cancel("key")
    wait_until(lambda: held() is None)


def test_a_node_that_is_collected_waits_for_its_threads_without_the_gil():
    def lets_another_thread_run():
        node, turns, go = towline.Node(pool="8MiB"), [], threading.Event()
        thread = threading.Thread(target=lambda: (go.wait(), turns.append(1)))
        thread.start()
        go.set()
        del node
        ran = bool(turns)
        thread.join()
        return ran

    interval = sys.getswitchinterval()
    sys.setswitchinterval(PATIENCE)
    try:
        assert any(lets_another_thread_run() for _ in range(200))
    finally:
        sys.setswitchinterval(interval)
