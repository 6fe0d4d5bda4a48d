"""Towline inside someone else's Python process: signals, fork, exit and what it leaves behind."""

import pytest

from support import run_script


def test_neither_torch_nor_numpy_is_needed():
    script = """
        import sys, towline
        node = towline.Node(pool="1MiB")
        node.put("key", {"raw": bytearray(b"abc")})
        print(bytes(node.get(node.address, "key")["raw"]), {"torch", "numpy"} & set(sys.modules))
    """
    assert run_script(script) == "b'abc' set()"


@pytest.mark.parametrize(
    "call",
    [
        "node.get(node.address, 'key')",
        "node.get_async(node.address, 'key').result()",
        "node.put('key', b'x')",
        "node.empty(1, 'uint8')",
    ],
)
def test_ctrl_c_cancels_the_call_first(call):
    script = f"""
        import os, signal, threading, time, towline
        signal.signal(signal.SIGINT, signal.default_int_handler)
        node = towline.Node(pool="1MiB")
        hog = node.empty(2**20, "uint8")

        def interrupt():
            while not (node.stats()["waiting_readers"] or node.stats()["pool_waiters"]):
                time.sleep(0.01)
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGINT)

        threading.Thread(target=interrupt).start()
        try:
            {call}
        except KeyboardInterrupt:
            print(node.stats()["gets"], node.stats()["pool_waiters"], node.stats()["errors"])
    """
    assert run_script(script) == "0 0 {'Cancelled': 1}"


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


@pytest.mark.parametrize("ending", ["source.close(); reader.close()", "del source, reader"])
def test_a_node_leaves_no_thread_file_or_mapping(path, ending):
    script = f"""
        import os, time, towline

        def held():
            threads, files = os.listdir("/proc/self/task"), os.listdir("/proc/self/fd")
            return len(threads), len(files), "memfd" in open("/proc/self/maps").read()

        towline.Node(pool=0).close()
        before = held()
        source, reader = (towline.Node(pool="16MiB", **{path.options}) for _ in range(2))
        source.put("key", bytes(2**23))
        reader.get(source.address, "key")
        {ending}
        while any(now > then for now, then in zip(held(), before)):
            time.sleep(0.01)
        print("clean")
    """
    assert run_script(script) == "clean"


def test_a_read_that_gets_no_thread_lands_nothing_later(path):
    script = f"""
        import ctypes, towline

        def set_default_stack(size):
            libc, attributes = ctypes.CDLL(None), ctypes.create_string_buffer(128)
            libc.pthread_attr_init(attributes)
            libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(size))
            assert libc.pthread_setattr_default_np(attributes) == 0

        source, reader = (towline.Node(pool="16MiB", **{path.options}) for _ in range(2))
        source.put("small", b"x")
        reader.get(source.address, "small")
        source.put("key", b"x" * 2**20, copy=False)
        first, second = bytearray(2**20), bytearray(2**20)

        set_default_stack(2**60)  # No thread can start.
        op = reader.get_async(source.address, "key", out=first)
        while not op.done():
            pass
        set_default_stack(2**23)

        reader.get(source.address, "key", out=second)
        print(reader.stats()["errors"], any(first), all(second))
    """
    assert run_script(script) == "{'Unavailable': 1} False True"
