"""GPU memory over RDMA, on the test driver of tests/cuda. Only spawned processes load it."""

import ctypes
import os
import pathlib

import numpy as np
import pytest

import towline
from agents import GpuAgent, OnGpu
from fabric import far, is_untouched, near
from flight import CANARY, until_caught
from support import KIB, MIB, pattern, same

DRIVER = pathlib.Path(os.environ.get("TOWLINE_BUILD_DIR", "build/dev"), "tests/cuda/driver/libcuda.so.1")
SENT = pattern(5 * MIB)
both_ways = pytest.mark.parametrize("peer_memory", [True, False], ids=["direct", "staged"])


class WithGpu(GpuAgent):
    def __init__(self, options):
        os.environ.update(options.pop("environment"))
        ctypes.CDLL(str(DRIVER.resolve()))
        super().__init__(options)

    def destination(self, key):
        (whole,) = self._wholes[key]
        return whole.numpy().copy()


@pytest.fixture
def spawn_on_gpu(spawn, tmp_path):
    """With `peer_memory` a device can register GPU memory, as with nvidia-peermem."""
    mistakes = tmp_path / "mistakes"
    mistakes.touch()

    def spawn_on_gpu(peer_memory, **options):
        environment = {"TEST_CUDA_PEER_MEMORY": str(int(peer_memory)), "TEST_CUDA_MISTAKES": str(mistakes)}
        return spawn(
            kind=WithGpu, environment=environment, device="cuda:0", pool="8MiB", registers=True, **options
        )

    yield spawn_on_gpu
    assert not mistakes.read_text()


@pytest.mark.parametrize(
    ("at_source", "at_reader"), [(True, True), (True, False), (False, True), (False, False)]
)
def test_pools_and_scattered_pages(spawn_on_gpu, at_source, at_reader):
    source, reader = spawn_on_gpu(at_source), spawn_on_gpu(at_reader)
    source.put("pool", OnGpu(SENT), copy=True)
    reader.start(source.address, "pool")
    assert same(reader.contents("pool"), SENT)

    cache, blocks = SENT.reshape(-1, 16 * KIB), np.arange(0, 320, 5)[::-1]
    source.put("pages", OnGpu(cache), pages=(blocks, 0))
    reader.start_into(source.address, "pages", OnGpu(np.zeros((128, 16 * KIB), np.uint8), np.s_[::2]))
    reader.result("pages")
    landed = reader.destination("pages")
    assert same(landed[::2], cache[blocks])
    assert not landed[1::2].any()

    assert reader.stats()["bytes_by_route"] == {"rdma" if at_source else "rdma_staged": 6 * MIB}
    for node, is_direct in ((source, at_source), (reader, at_reader)):
        assert node.stats()["rdma"].startswith("available")
        assert ("nvidia-peermem" in node.stats()["rdma"]) != is_direct


@both_ways
def test_to_and_from_a_host_without_a_gpu(spawn_on_gpu, make_node, peer_memory):
    gpu, host = spawn_on_gpu(peer_memory), make_node()
    gpu.deliver(host.address, "down", OnGpu(SENT))
    assert same(host.take("down"), SENT)
    host.put("up", SENT)
    gpu.start(host.address, "up")
    assert same(gpu.contents("up"), SENT)


@both_ways
@until_caught
def test_no_byte_lands_after_a_cancel(spawn_on_gpu, make_node, cable, peer_memory):
    source, reader = make_node(**far(cable)), spawn_on_gpu(peer_memory, **near(cable))
    source.put("key", SENT, readers=3)
    canaries = OnGpu(np.full_like(SENT, CANARY))
    reader.start_into(source.address, "key", canaries)
    reader.result("key")
    with cable.holding():
        reader.start_into(source.address, "key", canaries)
        cable.catch(lambda: reader.done("key"))
        assert reader.cancel("key")
        with pytest.raises(towline.Cancelled):
            reader.result("key")
        assert reader.stats()["rdma_reads_abandoned"] > 0
    assert is_untouched(reader.destination("key"))
    reader.start(source.address, "key")
    assert same(reader.contents("key"), SENT)
