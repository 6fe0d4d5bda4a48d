"""However and whenever Python exits, it does so promptly and silently."""

import signal

import pytest

from endless import ROUTES
from support import run_script, with_helpers


def test_exit_in_mid_transfer_is_clean(path):
    script = f"""
        import threading, towline
        source, reader = (towline.Node(pool="64MiB", **{path.options}) for _ in range(2))
        source.put("key", bytearray(2**24), readers=10**9, copy=False)
        busy = threading.Event()

        def read(key):
            while True:
                reader.get(source.address, key, out=bytearray(2**24), timeout=600)
                busy.set()

        for key in ("key", "key", "missing"):
            threading.Thread(target=read, args=(key,), daemon=True).start()
        print(busy.wait())
    """
    assert run_script(script) == "True"


@pytest.mark.parametrize(
    ("ending", "status", "route"),
    [
        ("pass", 0, "shm"),
        ("sys.exit(3)", 3, "ring"),
        ("1 / 0", 1, "tcp"),
        ("raise KeyboardInterrupt", -signal.SIGINT, "shm"),
    ],
)
def test_exit_with_daemon_threads_in_every_call_and_bytes_on_the_way(ending, status, route):
    script = f"""
        import atexit, asyncio

        # Runs after Towline's own.
        atexit.register(lambda: print(*(each.is_left_alone() for each in outs)))

        import towline, endless
        from blocking import CALLS, Standstill, await_sleep, start_in_thread
        from engines import Engine

        for thread in [start_in_thread(call, Standstill()) for call in CALLS.values()]:
            await_sleep(thread)
        # Equal transfers of one session move in turn.
        source, reader, other = (towline.Node(pool=0, peer_timeout=60, **{ROUTES[route]}) for _ in range(3))
        endless.offer(source)
        outs = [endless.Endless() for _ in range(3)]
        start_in_thread(lambda: reader.get(source.address, "endless", out=outs[0].array))
        start_in_thread(asyncio.run, other.get_async(source.address, "endless", out=outs[1].array))
        here, there = (Engine(dict(peer_timeout=60, **{ROUTES[route]})) for _ in range(2))
        call = here.hold(endless.Endless(filled=True).array), there.hold(outs[2].array), outs[2].size
        start_in_thread(here.transfer_sync_write, there.address, *call)
        for out in outs:
            out.await_bytes()
        sys.excepthook = lambda *error: None
        {ending}
    """
    assert run_script(with_helpers(script), status=status) == "True True True"


# Python ends a daemon thread by unwinding its stack, which here has frames of the extension on it.
@pytest.mark.parametrize(
    "call",
    [
        "import numpy; numpy.asarray = linger; node.empty(1, 'uint8').numpy()",
        "node.register(held := Slow(1)); held = node.put('key', held, copy=False); node.close()",
        "node.put('key', Slow(1), copy=False); node.cancel('key')",
    ],
    ids=["a view", "a registration's end", "an offer's end"],
)
def test_exit_while_a_daemon_thread_runs_python_inside_a_call(call):
    script = f"""
        import sys, threading, time, towline
        node, inside = towline.Node(pool="1MiB"), threading.Event()
        stuck = towline.Node(pool=0).put("key", b"")
        exiting = threading.Event()

        def linger(*arguments):
            inside.set()
            while True:
                time.sleep(0.001)

        class Slow(bytearray):
            __del__ = linger

        class Last:
            def __del__(self, sleep=time.sleep):
                sleep(0.1)

        def call():
            {call}

        # The courier is kept busy, or it might be the one to let go of the buffer.
        stuck.on_done(lambda: (exiting.set(), inside.wait()))
        stuck.cancel()
        exiting.wait()
        threading.Thread(target=call, daemon=True).start()
        print(inside.wait())
        sys.last = Last()
    """
    assert run_script(script) == "True"


def test_a_callback_learns_that_the_exit_has_cancelled_its_operation():
    script = """
        import towline
        op = towline.Node(pool=0).put("key", b"")

        def report():
            try:
                op.result()
            except towline.Cancelled as error:
                print(error)

        op.on_done(report)
    """
    assert "the node was closed" in run_script(script)


def test_nodes_share_one_wait_at_exit():
    """A second for each would exhaust the script's patience."""
    script = """
        import socket, towline
        mute = socket.create_server(("127.0.0.1", 0))
        nodes = [towline.Node(pool=0, peer_timeout=600) for _ in range(80)]
        ops = [node.push(mute.getsockname(), "key", b"", timeout=600) for node in nodes]
        print(sum(op.done() for op in ops))
    """
    assert run_script(script) == "0"


@pytest.mark.parametrize("handler", ["signal.default_int_handler", "lambda *_: 1 / 0"])
def test_a_signal_during_the_exit_still_closes_every_node(handler):
    script = f"""
        import atexit, signal, socket
        atexit.register(lambda: print([op.done() for op in ops]))
        import towline
        mute = socket.create_server(("127.0.0.1", 0))
        nodes = [towline.Node(pool=0, peer_timeout=600) for _ in range(3)]
        ops = [node.push(mute.getsockname(), "key", b"", timeout=600) for node in nodes]
        signal.signal(signal.SIGALRM, {handler})
        atexit.register(signal.setitimer, signal.ITIMER_REAL, 0.3)
    """
    assert run_script(script) == "[True, True, True]"


def test_a_node_that_is_made_during_the_exit_blocks_but_refuses_to_be_awaited():
    script = """
        import asyncio, atexit

        def last_words():
            node = towline.Node(pool="1MiB")
            node.put("key", "words")
            print(node.get(node.address, "key"))
            try:
                asyncio.run(node.take_async("absent"))
            except towline.Unavailable as error:
                print(error)

        atexit.register(last_words)
        import towline
        towline.Node(pool=0)
    """
    assert run_script(script).startswith("words\nPython is exiting")
