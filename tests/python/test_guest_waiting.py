"""A call that waits holds neither the GIL nor a core, and Ctrl-C leaves nothing of it under way."""

import contextlib
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import endless
import towline
from blocking import CALLS, Standstill, await_sleep, start_in_thread
from endless import ROUTES, Endless
from support import MIB, PATIENCE, wait_for_stats, wait_until

MAIN = threading.main_thread()


@pytest.fixture
def standstill():
    with contextlib.closing(Standstill()) as made:
        yield made


@contextlib.contextmanager
def ctrl_c(once):
    """Expects the block to end by a Ctrl-C, which comes when `once` returns on another thread."""

    def press():
        try:
            once()
        finally:
            signal.pthread_kill(MAIN.ident, signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    presser = threading.Thread(target=press)
    try:
        with pytest.raises(KeyboardInterrupt):  # noqa: PT012 - the press may come at any time after the start.
            presser.start()
            yield
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        presser.join()
        signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("name", CALLS)
def test_a_call_sleeps_without_the_gil_until_ctrl_c_ends_its_work(standstill, name):
    shares = []

    def measure():
        await_sleep(MAIN)
        cpu, wall = time.process_time(), time.monotonic()
        time.sleep(0.1)
        shares.append((time.process_time() - cpu) / (time.monotonic() - wall))

    with ctrl_c(measure):
        CALLS[name](standstill)
    assert standstill.work_under_way() == {}
    assert shares[0] < 0.25, "a share of a core, which a busy machine can only lower"


@pytest.mark.parametrize("name", ["get", "result of a put"])
def test_other_threads_than_the_main_one_do_not_wake_to_look_for_signals(standstill, name):
    thread = start_in_thread(CALLS[name], standstill)
    await_sleep(thread)
    status = Path(f"/proc/self/task/{thread.native_id}/status")

    def sleeps_through():
        before = status.read_text().partition("voluntary_ctxt_switches")[2]
        time.sleep(0.2)
        return status.read_text().partition("voluntary_ctxt_switches")[2] == before

    assert any(sleeps_through() for _ in range(10))
    standstill.close()
    thread.join()
    assert isinstance(thread.errors[0], towline.Cancelled)


def test_a_close_with_less_patience_cuts_another_short(standstill):
    thread = start_in_thread(CALLS["close"], standstill)
    await_sleep(thread)
    hasty = start_in_thread(standstill.node.close, 0)
    for each in hasty, thread:
        each.join(PATIENCE)
        assert not each.is_alive()
    assert standstill.work_under_way() == {}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", ["get", "result", "close"])
def test_no_byte_lands_after_ctrl_c(make_node, route, name):
    source, reader, out = make_node(**ROUTES[route]), make_node(**ROUTES[route]), Endless()
    endless.offer(source)
    call = source.address, "endless"
    if name != "get":
        op = reader.get_async(*call, out=out.array)
        out.await_bytes()
    calls = {
        "get": lambda: reader.get(*call, out=out.array),
        "result": lambda: op.result(),
        "close": lambda: reader.close(PATIENCE),
    }
    with ctrl_c(lambda: (await_call(), out.await_bytes())):
        calls[name]()
    assert out.is_left_alone()
    assert reader.stats()["errors"] == {"Cancelled": 1}
    wait_for_stats(source, leases=0)


def await_call():
    wait_until(lambda: sys._current_frames()[MAIN.ident].f_globals["__name__"].startswith("towline"))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", ["read", "write", "batches"])
def test_no_byte_of_the_drop_in_lands_after_ctrl_c(make_engine, route, name):
    here, there = make_engine(**ROUTES[route]), make_engine(**ROUTES[route])
    source, out = Endless(filled=True), Endless()
    mine, theirs = (out, source) if name == "read" else (source, out)
    call = there.address, here.hold(mine.array), there.hold(theirs.array), Endless.size
    half = Endless.size // 2
    starts = (0, half) if name == "batches" else ()
    batches = [here.transfer_submit_write(call[0], call[1], call[2] + start, half) for start in starts]
    calls = {
        "read": lambda: here.transfer_sync_read(*call),
        "write": lambda: here.transfer_sync_write(*call),
        "batches": lambda: here.get_batch_transfer_status(batches),
    }
    with ctrl_c(lambda: (await_call(), out.await_bytes())):
        calls[name]()
    assert out.is_left_alone()
    assert here.stats()["gets"] == there.stats()["gets"] == 0


class Interrupted(Exception):
    pass


def interrupt_inside(call, seconds):
    """Whether a signal's handler ran, and raised, in the last line of the package that `call` ran."""
    inside = []

    def handler(number, frame):
        inside.append(frame.f_globals["__name__"] in ("towline._node", "towline._op"))
        if inside[0]:
            raise Interrupted

    def press():
        time.sleep(seconds)
        signal.pthread_kill(MAIN.ident, signal.SIGUSR1)

    # The other thread can then run only while this one is in a call that has let go of the GIL.
    interval, before = sys.getswitchinterval(), signal.signal(signal.SIGUSR1, handler)
    sys.setswitchinterval(PATIENCE)
    presser = threading.Thread(target=press)
    try:
        presser.start()
        with contextlib.suppress(Interrupted, towline.Pending):
            call()
        presser.join()
        return inside[0]
    finally:
        sys.setswitchinterval(interval)
        signal.signal(signal.SIGUSR1, before)


def test_ctrl_c_in_a_short_wait_cancels_too(reader):
    op = reader.take_async("absent", timeout=10 * PATIENCE)
    wait_until(lambda: interrupt_inside(lambda: op.result(0.04), 0.01))
    with pytest.raises(towline.Cancelled):
        op.result(0)


@pytest.mark.parametrize("name", ["put", "push"])
def test_ctrl_c_in_a_short_copy_leaves_no_offer_that_nobody_can_cancel(standstill, make_node, name):
    node, data = make_node(), np.ones(16 * MIB, np.uint8)
    start = node.put if name == "put" else lambda *item: node.push(standstill.mute, *item)

    def is_interrupted():
        node.cancel("key")
        return interrupt_inside(lambda: start("key", data), 0.0005)

    wait_until(is_interrupted)
    assert [node.stats()[kind] for kind in ("offers", "pushes", "pool_bytes_used")] == [0, 0, 0]


def test_a_callback_never_runs_in_a_call_where_it_would_swallow_ctrl_c(source):
    threads, gate = [], threading.Event()
    first, second = (source.put(key, b"") for key in "ab")
    first.on_done(lambda: (threads.append(threading.current_thread()), gate.wait(PATIENCE)))
    second.on_done(lambda: threads.append(threading.current_thread()))
    first.cancel()
    wait_until(lambda: threads)
    source.cancel("b")
    gate.set()
    wait_until(lambda: len(threads) == 2)
    assert MAIN not in threads


def test_a_signal_handler_may_close_the_node_of_the_call_that_it_interrupts(standstill):
    before = signal.signal(signal.SIGUSR1, lambda *_: standstill.node.close(0))
    try:
        thread = start_in_thread(lambda: (await_sleep(MAIN), signal.pthread_kill(MAIN.ident, signal.SIGUSR1)))
        with pytest.raises(towline.Cancelled, match="closed"):
            CALLS["get"](standstill)
        thread.join()
    finally:
        signal.signal(signal.SIGUSR1, before)
