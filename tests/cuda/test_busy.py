"""Towline beside a model that keeps the GPU busy, and what a transfer asks of the driver and of the host."""

import numpy as np
import pytest

import gpu
import towline
from agents import OnGpu
from gpu_driver import on
from gpu_memory import Array, MappedAllocation, bounce
from paths import PATHS, routes
from support import MIB, PATIENCE, pattern, run_script, wait_until

DATA = pattern(MIB)
on_the_gpus = pytest.mark.parametrize(
    "path", [name for name, path in PATHS.items() if path.gpu_route.startswith("cuda")], indirect=True
)


@pytest.mark.parametrize("queues", ["1", None], ids=["one queue", "the default"])
def test_a_copy_that_queues_behind_the_model_times_out_and_never_lands(peer, monkeypatch, queues):
    """Work that is held back in every hardware queue stands for the model."""
    monkeypatch.delenv("TEST_CUDA_OWN_QUEUES", raising=False)
    monkeypatch.delenv("CUDA_DEVICE_MAX_CONNECTIONS", raising=False)
    if queues:
        monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", queues)
    peer.put("key", OnGpu(DATA), readers=9)
    script = """
        import contextlib, sys, gpu, towline
        from gpu_driver import Stream
        from support import MIB, pattern
        node, streams = towline.Node(pool=0), [Stream() for _ in range(16)]
        out, other = gpu.canaries(MIB), gpu.canaries(MIB)
        node.get(sys.argv[1], "key", out=other)
        with contextlib.ExitStack() as model:
            op = node.get_async(sys.argv[1], "late", out=out, timeout=1)
            node.get(sys.argv[1], "key", out=other)
            for stream in streams:
                model.enter_context(gpu.held(stream, awaits=False))
            node.push(sys.argv[1], "go", None).result()
            try:
                op.result()
            except towline.Error as error:
                print(type(error).__name__)
        node.get(sys.argv[1], "key", out=other)
        print(gpu.is_untouched(out), gpu.holds(out, pattern(MIB)))
    """
    peer.tell("put_when_told", "go", "late", OnGpu(DATA))
    found = run_script(script, peer.address).split()
    peer.answer()
    # A real GPU may let a stream of high priority pass.
    assert found == ["Timeout", "True", "False"] or (gpu.IS_REAL and found == ["False", "True"])


@gpu.needs_knobs
def test_a_copy_passes_a_hardware_queue_that_is_held_up(peer, monkeypatch):
    monkeypatch.delenv("TEST_CUDA_OWN_QUEUES")
    peer.put("key", OnGpu(DATA), readers=99)
    script = """
        import sys, gpu, towline
        from gpu_driver import Stream
        node = towline.Node(pool="8MiB", device="cuda")
        node.get(sys.argv[1], "key")
        for _ in range(8):
            with gpu.held(Stream()):
                node.get(sys.argv[1], "key", timeout=10)
    """
    run_script(script, peer.address)


def test_a_copy_gets_its_turn_in_a_queue_that_keeps_moving(monkeypatch):
    """The model always has two steps of 8 ms queued."""
    monkeypatch.delenv("TEST_CUDA_OWN_QUEUES", raising=False)
    monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1")
    script = """
        import ctypes, threading, towline
        from gpu_driver import Stream, call, on
        node, stream, is_over = towline.Node(pool="8MiB", device="cuda"), Stream(), threading.Event()
        node.put("key", bytes(4096), readers=5)
        libc, steps_done = ctypes.CDLL(None), (ctypes.c_uint64 * 8)()
        libc.sem_init(steps_done, 0, 2)
        def model():
            while libc.sem_wait(steps_done) == 0 and not is_over.is_set():
                with on(0):
                    call("cuLaunchHostFunc", stream.cuda_stream, libc.usleep, 8000)
                    call("cuLaunchHostFunc", stream.cuda_stream, libc.sem_post, steps_done)
        thread = threading.Thread(target=model)
        thread.start()
        try:
            for _ in range(5):
                node.get(node.address, "key", timeout=10)
        finally:
            is_over.set()
            thread.join()
            stream.synchronize()
    """
    run_script(script)


@gpu.needs_knobs
@pytest.mark.parametrize("ending", [towline.Timeout, towline.Cancelled])
def test_a_launch_that_has_not_started_is_recalled(path, node, peer, place, ending):
    out = place(gpu.host_canaries(MIB))
    peer.put("key", OnGpu(DATA), readers=9)
    node.get(peer.address, "key", out=place(DATA))
    with gpu.turned("busy"):
        op = node.get_async(
            peer.address, "key", out=out, timeout=0.3 if ending is towline.Timeout else PATIENCE
        )
        if ending is towline.Cancelled:
            wait_until(lambda: gpu.count("unfinished") > 0)
            op.cancel()
        with pytest.raises(ending):
            op.result(PATIENCE)
    wait_until(lambda: gpu.count("unfinished") == 0)
    assert gpu.is_untouched(out)


@gpu.needs_knobs
class TestCost:
    PAGES = 40_960

    @pytest.mark.parametrize("path", ["cuda_ipc", "mapped"], indirect=True)
    def test_many_pages_take_one_launch_and_a_few_calls(self, path, node, spawn):
        def counts():
            return np.array([[side.count(name) for name in ("launches", "calls")] for side in (gpu, peer)])

        peer, cache = spawn(), pattern(self.PAGES * 64).reshape(-1, 64)
        there, here = (np.random.default_rng(seed).permutation(self.PAGES) for seed in (1, 2))
        out = gpu.canaries(cache.shape)
        peer.put("key", OnGpu(cache), (there, 0), readers=99)
        node.get(peer.address, "key", out=towline.pages(out, here))
        assert np.array_equal(out.numpy()[here], cache[there])
        costs = []
        # As with a tensor of torch's: the thread has a context, and the tensor is on the current stream.
        with gpu.turned("instant"), on(0):
            for _ in range(8):
                before = counts()
                node.get(
                    peer.address,
                    "key",
                    out=towline.pages(out.__dlpack__(stream=-1, max_version=(1, 0)), here),
                )
                costs.append(counts() - before)
        # The calls that watch the buffers fall into some of the transfers.
        (launches, calls), at_the_source = np.min(costs, axis=0)
        assert (launches, *at_the_source) == (1, 0, 1)
        assert calls <= 10

    def test_a_few_pages_of_a_large_cache_touch_only_their_own_buffers(self, node, peer):
        cache, blocks = MappedAllocation(256 * MIB, buffer_bytes=2 * MIB), [255, 0, 7]
        for block in blocks:
            bounce(0).upload(cache.address + block * MIB, pattern(MIB, block))
        node.put("key", towline.pages(Array(cache).reshape(-1, MIB), blocks), copy=False)
        peer.start(node.address, "key")
        assert gpu.holds(peer.contents("key"), np.stack([pattern(MIB, block) for block in blocks]))
        assert (peer.count("imports"), routes(peer)) == (3, {"cuda_ipc": 3 * MIB})
        cache.free()

    @on_the_gpus
    def test_no_byte_between_gpus_touches_the_host(self, path, node, peer, place):
        """Half of each page's heads, as between unequal tensor-parallel sizes."""
        cache = pattern(12 * MIB).reshape(-1, 16, 8, 64)
        blocks = np.random.default_rng(1).permutation(len(cache))
        peer.put("key", OnGpu(cache, np.s_[:, :, :4]), (blocks, 0))
        out = place(gpu.host_canaries((len(cache), 16, 4, 64)))
        before = gpu.count("host_bytes"), peer.count("host_bytes")
        node.get(peer.address, "key", out=out)
        assert (gpu.count("host_bytes"), peer.count("host_bytes")) == before
        assert gpu.holds(out, cache[blocks, :, :4])
        assert routes(node) == {path.gpu_route: 6 * MIB}

    @pytest.mark.parametrize("path", ["unregistered", "isolated", "tcp"], indirect=True)
    def test_the_source_stages_further_chunks_while_the_first_has_yet_to_land(self, path, node, peer):
        peer.put("key", OnGpu(pattern(24 * MIB)))
        before = peer.count("launches")
        with gpu.turned("hang"):
            op = node.get_async(peer.address, "key")
            wait_until(lambda: gpu.count("hung") > 0 and peer.count("launches") > before + 1)
        assert gpu.holds(op.result(PATIENCE), pattern(24 * MIB))
