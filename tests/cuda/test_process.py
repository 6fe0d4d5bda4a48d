"""Towline as a guest in a process: when it starts CUDA and pins memory, and how it forks and exits."""

import os

import pytest

import gpu
from agents import OnGpu
from support import MIB, SANITIZED, pattern, run_script, wait_until


def test_a_host_only_process_never_starts_cuda(peer):
    peer.put("key", OnGpu(pattern(MIB)))
    script = """
        import ctypes, sys, towline
        from support import MIB, pattern, same
        driver = ctypes.CDLL("libcuda.so.1")
        with towline.Node(pool="8MiB", transport="shm") as node:
            assert same(node.get(sys.argv[1], "key"), pattern(MIB))
            node.put("own", pattern(MIB))
            node.get(node.address, "own").record_stream(0)
            stats = node.stats()
        assert not stats["cuda"].startswith("unavailable")
        answer = driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int()))
        print(stats["pool_device"], stats["pool_pinned"], answer)
    """
    not_initialized = 3
    assert run_script(script, peer.address) == f"cpu False {not_initialized}"


def test_a_driver_that_is_started_but_has_no_context_gets_none():
    script = """
        import ctypes, towline
        from gpu_driver import call, device_count
        flags, active = ctypes.c_uint(), ctypes.c_int()
        device_count()
        node = towline.Node(pool="8MiB")
        call("cuDevicePrimaryCtxGetState", 0, ctypes.byref(flags), ctypes.byref(active))
        print(node.stats()["pool_pinned"], active.value)
    """
    assert run_script(script) == "False 0"


def test_the_default_stream_of_an_unused_gpu_makes_no_context_there():
    """torch names GPU 0 as the current one of any thread that has not chosen."""
    gpu.need_two_gpus()
    script = """
        import ctypes, towline
        from gpu_driver import call
        from types import SimpleNamespace
        with towline.Node(pool="8MiB", device="cuda:1"), towline.Node(pool="8MiB") as node:
            pinned = node.empty(8, "uint8")
            pinned.record_stream(SimpleNamespace(cuda_stream=0, device=SimpleNamespace(index=0)))
            node.put("key", pinned).cancel()
        flags, active = ctypes.c_uint(), ctypes.c_int()
        call("cuDevicePrimaryCtxGetState", 0, ctypes.byref(flags), ctypes.byref(active))
        print(active.value)
    """
    assert run_script(script) == "0"


def test_without_a_driver_the_reason_is_plain(monkeypatch, tmp_path):
    (tmp_path / "libcuda.so.1").touch()  # Hides the real one.
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=os.pathsep)
    script = """
        import towline
        node = towline.Node(pool="8MiB")
        node.put("key", b"host")
        assert bytes(node.get(node.address, "key")) == b"host"
        print(node.stats()["cuda"])
        try:
            towline.Node(device="cuda")
        except towline.Unavailable as error:
            print(error)
    """
    status, error = run_script(script).splitlines()
    assert status.startswith("unavailable: ")
    assert all("libcuda.so.1" in text and "NVIDIA's driver" in text for text in (status, error))


class TestPinning:
    def test_at_once_in_a_process_with_a_context(self, make_node):
        assert make_node(device="cpu").stats()["pool_pinned"]

    @pytest.mark.parametrize(
        "call", ["put('key', array)", "get(node.address, 'host', out=array)", "register(array)"]
    )
    def test_else_with_the_first_cuda_tensor(self, call):
        script = f"""
            import gpu, towline
            from support import wait_for_stats
            node, bystander = towline.Node(pool="8MiB"), towline.Node(pool="8MiB")
            node.put("host", bytes(8))
            array = gpu.canaries(8)
            before = node.stats()["pool_pinned"]
            node.{call}
            wait_for_stats(node, pool_pinned=True)
            print(before, bystander.stats()["pool_pinned"])
        """
        assert run_script(script) == "False False"

    def test_by_default_not_before_the_pool_is_used(self, make_node):
        node = make_node(device="cpu", prefault=None)
        node.register(gpu.canaries(8))
        assert not node.stats()["pool_pinned"]
        node.put("key", gpu.canaries(8))
        wait_until(lambda: node.stats()["pool_pinned"])

    @gpu.needs_knobs
    def test_never_within_a_call_that_must_not_block(self):
        script = """
            import faulthandler, gpu, towline
            from support import PATIENCE, wait_for_stats
            faulthandler.dump_traceback_later(PATIENCE / 4, exit=True)
            node = towline.Node(pool="8MiB", prefault=False)
            with gpu.turned("hang_pinning"):
                node.get_async(node.address, "absent", out=gpu.canaries(8))
            wait_for_stats(node, pool_pinned=True)
        """
        run_script(script)

    @gpu.needs_knobs
    def test_all_memory_is_given_back(self):
        script = """
            import gpu, towline
            from support import MIB, pattern, wait_until
            source = gpu.upload(pattern(MIB))
            for device, counter in ("cpu", "registered_bytes"), ("cuda", "device_bytes"):
                with towline.Node(pool="64MiB", device=device, prefault=False) as node:
                    node.put("key", source[::2])
                    node.get(node.address, "key").record_stream(0)
                    assert gpu.count(counter) >= 64 * MIB
                del node
                wait_until(lambda: gpu.count(counter) < 64 * MIB)
        """
        run_script(script)

    @gpu.needs_knobs
    def test_a_pool_that_cannot_be_pinned_still_works(self, path, make_node, peer):
        with gpu.turned("refuse_pinning"):
            node = make_node(device="cpu")
            node.put("key", gpu.upload(pattern(6 * MIB))[::2], readers=2)
            peer.start(node.address, "key")
            assert gpu.holds(peer.contents("key"), pattern(6 * MIB)[::2])
            assert gpu.holds(node.get(node.address, "key", out=gpu.canaries(3 * MIB)), pattern(6 * MIB)[::2])
        assert not node.stats()["pool_pinned"]


@pytest.mark.skipif(SANITIZED, reason="ThreadSanitizer cannot start a thread in such a child")
def test_a_forked_child_gets_errors_and_harms_nothing():
    script = """
        import os, sys, gpu, towline
        from support import MIB, pattern
        node, pinned = towline.Node(pool="8MiB", device="cuda"), towline.Node(pool="8MiB")
        tensor = node.keep("content", pattern(MIB))
        tensor.record_stream(0)
        node.put("key", gpu.upload(pattern(MIB))[::2])
        if os.fork() == 0:
            for call in (lambda: towline.Node(device="cuda"), lambda: bytes(tensor)):
                try:
                    call()
                except towline.Unavailable as error:
                    assert "forked" in str(error), error
                else:
                    os._exit(1)
            address = node.address
            del node, pinned, tensor
            assert bytes(towline.Node(pool="8MiB").get(address, "key")) == pattern(MIB)[::2].tobytes()
            sys.exit(0)
        assert os.wait()[1] == 0
        assert gpu.holds(tensor, pattern(MIB))
    """
    run_script(script)


def test_a_child_that_is_forked_before_cuda_starts_can_use_it():
    script = """
        import os, towline
        towline.Node(pool="8MiB").stats()
        if os.fork() == 0:
            print(bytes(towline.Node(pool="8MiB", device="cuda").keep("content", b"child")), flush=True)
            os._exit(0)
        assert os.wait()[1] == 0
    """
    assert run_script(script) == "b'child'"


def test_exit_in_mid_transfer_is_clean(path, peer):
    peer.put("key", OnGpu(pattern(8 * MIB)), readers=10**9)
    script = f"""
        import logging, sys, gpu, towline
        logging.getLogger("towline").addFilter(lambda record: "Slow path" not in record.getMessage())
        node = towline.Node(pool="64MiB", device="cuda", **{path.options})
        tensor = node.get(sys.argv[1], "key")
        tensor.record_stream(0)
        node.put("own", gpu.canaries(64, stream=gpu.legacy_stream()), copy=False)
        reads = [node.get_async(sys.argv[1], "key") for _ in range(6)]
        reads[0].result()
    """
    run_script(script, peer.address)
