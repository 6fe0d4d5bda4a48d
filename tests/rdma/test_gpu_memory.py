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
from support import KIB, MIB, pattern, same, wait_until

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
        environment = {
            "TEST_CUDA_PEER_MEMORY": {True: "1", False: "0"}.get(peer_memory, peer_memory),
            "TEST_CUDA_MISTAKES": str(mistakes),
        }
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


def test_writes_that_get_lost_fail_the_proof(spawn_on_gpu, make_node):
    source, reader = make_node(), spawn_on_gpu("astray")
    source.put("key", SENT[:MIB])
    reader.start(source.address, "key")
    assert same(reader.contents("key"), SENT[:MIB])
    assert "did not arrive" in reader.stats()["rdma"]


def test_sleep_and_wake_at_either_end_give_the_new_bytes(spawn_on_gpu):
    source, reader = (spawn_on_gpu(True, memory="mapped") for _ in range(2))
    source.put("key", OnGpu(pattern(MIB)))
    reader.start_into(source.address, "key", OnGpu(np.zeros(MIB, np.uint8)))
    reader.result("key")

    def read(seed):
        """Whether the keys of both ends were used."""
        before = reader.stats()["bytes_by_route"]["rdma"]
        source.put_again("key")
        reader.start_again(source.address, "key")
        reader.result("key")
        assert same(reader.destination("key"), pattern(MIB, seed))
        return reader.stats()["bytes_by_route"]["rdma"] > before

    for seed in 1, 2:
        for side, data in (source, pattern(MIB, seed)), (reader, np.zeros(MIB, np.uint8)):
            side.sleep("key")
            side.wake("key", data)
        wait_until(lambda seed=seed: read(seed))


@pytest.mark.parametrize("sleeper", ["source", "reader"])
@until_caught
def test_sleep_and_wake_under_a_read_give_exact_bytes_or_an_error(spawn_on_gpu, cable, sleeper):
    source, reader = (spawn_on_gpu(True, memory="mapped", **end(cable)) for end in (far, near))
    source.put("key", OnGpu(SENT), readers=2)
    reader.start_into(source.address, "key", OnGpu(np.zeros_like(SENT)))
    reader.result("key")
    with cable.holding():
        reader.start_again(source.address, "key")
        cable.catch(lambda: reader.done("key"))
        side = source if sleeper == "source" else reader
        side.sleep("key")
        side.wake("key", np.full_like(SENT, CANARY))
    try:
        reader.result("key")
    except towline.Error as error:
        assert "is gone" in str(error)  # noqa: PT017 - either ending is right.
    else:
        assert same(reader.destination("key"), SENT)


def test_a_neighbour_that_cannot_map_the_gpu_reads_through_the_nic(spawn_on_gpu):
    source, reader = (spawn_on_gpu(True, transport="auto") for _ in range(2))
    reader.turn("refuse_imports", 1)

    def read():
        source.put("key", OnGpu(SENT[:MIB]), copy=True)
        reader.start(source.address, "key")
        assert same(reader.contents("key"), SENT[:MIB])
        return "rdma_staged" in reader.stats()["bytes_by_route"]

    wait_until(read)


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
