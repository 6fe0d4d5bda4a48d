"""A fork, whatever the other threads are doing, harms neither the parent nor the child."""

import pytest

from endless import ROUTES
from support import SANITIZED, run_script, with_helpers


def test_a_forked_child_gets_errors_and_harms_nothing():
    script = """
        import os, sys, towline
        node = towline.Node(pool="8MiB")
        tensor = node.empty(2**20, "uint8")
        op = node.put("key", b"x" * 2**20)
        if os.fork() == 0:
            for call in (node.stats, op.done, op.result, op.cancel, lambda: node.put("key", b"")):
                try:
                    call()
                except towline.Unavailable as error:
                    assert "forked" in str(error)
                else:
                    os._exit(1)
            address = node.address
            node.close()
            del node, tensor, op
            assert bytes(towline.Node(pool="8MiB").get(address, "key")) == b"x" * 2**20
            sys.exit(0)
        assert os.wait()[1] == 0
        op.result(30)
        print(node.stats()["pool_bytes_used"])
    """
    assert run_script(script) == str(2**20)


def test_a_forked_child_does_not_keep_the_port():
    script = """
        import os, towline
        node = towline.Node(pool=0)
        (started, tell), (wait, release) = os.pipe(), os.pipe()
        if os.fork() == 0:
            os.write(tell, b".")
            os.close(release)
            os.read(wait, 1)
            os._exit(0)
        os.read(started, 1)
        node.close()
        print(towline.Node(listen=node.address, pool=0).address == node.address)
    """
    assert run_script(script) == "True"


@pytest.mark.parametrize("route", ROUTES)
def test_a_fork_in_mid_transfer_with_threads_in_every_call(route):
    script = f"""
        import gc, logging, os, signal, towline, endless
        from blocking import CALLS, Standstill, await_sleep, start_in_thread

        logging.disable()
        standstills = [Standstill() for _ in CALLS]
        threads = [start_in_thread(*pair) for pair in zip(CALLS.values(), standstills)]
        for thread in threads:
            await_sleep(thread)
        source, reader = (towline.Node(pool=0, peer_timeout=60, **{ROUTES[route]}) for _ in range(2))
        endless.offer(source)
        out = endless.Endless()
        op = reader.get_async(source.address, "endless", out=out.array, timeout=600)
        out.await_bytes()

        if os.fork() == 0:
            signal.alarm(50)
            for (name, call), standstill in zip(CALLS.items(), standstills):
                try:
                    assert call(standstill) in (0, -1) and name.startswith("drop-in")
                except towline.Unavailable as error:
                    assert "forked" in str(error)
                standstill.close()
            del standstills, standstill, threads, source, reader, op, out
            gc.collect()
            sys.exit(0)

        assert os.wait()[1] == 0
        out.await_bytes()
        print(all(thread.is_alive() for thread in threads), op.cancel(), out.is_left_alone())
        for standstill in standstills:
            standstill.close()
    """
    assert run_script(with_helpers(script)) == "True True True"


@pytest.mark.skipif(SANITIZED, reason="the sanitizers' own allocators do not survive such a fork")
def test_children_of_a_busy_parent_can_use_nodes_of_their_own():
    script = """
        import asyncio, os, signal, threading, towline
        options = {"pool": "1MiB", "prefault": False, "peer_timeout": 60, "token": "secret"}
        source, data = towline.Node(**options), os.urandom(2**17)
        source.put("key", data, readers=10**9)
        busy = True

        async def visit():
            with towline.Node(**options) as node:
                return bytes(await node.get_async(source.address, "key")) == data

        def churn():
            while busy:
                assert asyncio.run(visit())

        asyncio.run(visit())  # A fork in the middle of an import is not Towline's to survive.
        threads = [threading.Thread(target=churn) for _ in range(3)]
        for thread in threads:
            thread.start()
        statuses = set()
        for _ in range(40):
            if os.fork() == 0:
                signal.alarm(40)
                os._exit(0 if asyncio.run(visit()) else 1)
            statuses.add(os.wait()[1])
        busy = False
        print(statuses)
    """
    assert run_script(script) == "{0}"


def test_a_child_does_not_keep_the_pools_of_its_parent_and_its_peers(spawn):
    peer = spawn()
    peer.offer("key", 2**20)
    script = f"""
        import os, towline
        node = towline.Node(pool=0, peer_timeout=60)
        node.get("{peer.address}", "key", out=bytearray(2**20))

        def pools():
            return open("/proc/self/maps").read().count("towline-pool")

        here = pools()
        os._exit(pools()) if os.fork() == 0 else print(here, os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert run_script(script) == "2 0"


def test_a_child_is_not_given_a_descriptor_that_it_has_closed():
    script = """
        import os, towline
        watch = towline.Node(pool=0).watch()
        if os.fork() == 0:
            try:
                print(watch.fileno())
            except towline.Unavailable as error:
                print(error)
        else:
            os.wait()
    """
    assert run_script(script) == "the watch belongs to the parent of this forked process"


def test_ctrl_c_works_in_a_child_that_another_thread_has_forked():
    script = """
        import os, signal, threading, towline
        towline.Node(pool=0).close()

        def fork():
            if os.fork() == 0:
                signal.signal(signal.SIGALRM, signal.default_int_handler)
                op = towline.Node(pool=0).take_async("absent", out=bytearray(1), timeout=50)
                try:
                    signal.setitimer(signal.ITIMER_REAL, 0.2)
                    op.result()
                except KeyboardInterrupt:
                    print(op.cancel(), flush=True)
                os._exit(0)
            os.wait()

        thread = threading.Thread(target=fork)
        thread.start()
        thread.join()
    """
    assert run_script(script) == "True"
