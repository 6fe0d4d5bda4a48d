"""Towline inside someone else's Python process: what it needs, and what it leaves behind."""

import pytest

from support import SANITIZED, run_script


def test_neither_torch_nor_numpy_is_needed():
    script = """
        import sys, towline
        node = towline.Node(pool="1MiB")
        node.put("key", {"raw": bytearray(b"abc")})
        print(bytes(node.get(node.address, "key")["raw"]), {"torch", "numpy"} & set(sys.modules))
    """
    assert run_script(script) == "b'abc' set()"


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
        import ctypes, logging, towline

        logging.disable()

        def set_default_stack(size):
            libc, attributes = ctypes.CDLL(None), ctypes.create_string_buffer(128)
            libc.pthread_attr_init(attributes)
            libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(size))
            assert libc.pthread_setattr_default_np(attributes) == 0

        source, reader = (towline.Node(pool="16MiB", **{path.options}) for _ in range(2))
        source.put("key", b"x" * 2**20, copy=False)
        first, second = bytearray(2**20), bytearray(2**20)

        set_default_stack(2**60)  # No thread can start.
        source.put("small", b"x")
        reader.get(source.address, "small")
        op = reader.get_async(source.address, "key", out=first)
        while not op.done():
            pass
        set_default_stack(2**23)

        reader.get(source.address, "key", out=second)
        print(reader.stats()["errors"], any(first), all(second))
    """
    assert run_script(script) == "{'Unavailable': 1} False True"


def test_a_first_transfer_waits_for_no_import(path):
    script = f"""
        import sys, towline
        source, reader = (towline.Node(pool="16MiB", **{path.options}) for _ in range(2))
        before = set(sys.modules)
        source.put("key", bytes(2**20))
        reader.get(source.address, "key")
        print(set(sys.modules) - before, "logging" in before)
    """
    assert run_script(script) == "set() True"


def test_an_openssl_that_cannot_prove_the_token_fails_at_the_start(tmp_path):
    (tmp_path / "openssl.cnf").write_text(
        "openssl_conf = top\n[top]\nalg_section = a\n[a]\ndefault_properties = provider=absent\n"
    )
    script = """
        import towline
        try:
            towline.Node(pool=0)
        except towline.Unavailable as error:
            print(error)
    """
    printed = run_script(script, prefix=["env", f"OPENSSL_CONF={tmp_path}/openssl.cnf"])
    assert "OpenSSL cannot compute HMAC-SHA256" in printed


@pytest.mark.skipif(SANITIZED, reason="a sanitizer ends the process when an allocation fails")
def test_calls_with_an_exhausted_heap_raise_and_later_work():
    script = """
        import contextlib, ctypes, resource, towline

        libc = ctypes.CDLL(None)
        libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
        libc.mallopt(-8, 1)  # M_ARENA_MAX, or another thread's arena would have room.
        source, reader = towline.Node(pool="1MiB"), towline.Node(pool="1MiB")
        key, many, hoard = "k" * 4000, [1] * 2**21, (ctypes.c_void_p * 2**16)()
        source.put(key, b"data")
        raw = reader._core.raw()
        calls = lambda: reader.get(source.address, key), lambda: raw.expose(many, many)
        failures = [None] * len(calls)

        size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (size + 2**25, resource.RLIM_INFINITY))
        with contextlib.suppress(MemoryError):
            for at in range(len(hoard)):
                hoard[at] = libc.malloc(2048)
        for at, call in enumerate(calls):
            try:
                call()
            except (towline.Unavailable, MemoryError):
                failures[at] = "raised"
        for block in hoard:
            libc.free(block)
        print(*failures, bytes(reader.get(source.address, key)))
    """
    assert run_script(script) == "raised raised b'data'"
