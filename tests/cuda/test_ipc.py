"""What is exported to other processes, how long they keep it mapped, and what happens if they cannot."""

import logging
import time

import pytest

import gpu
import towline
from agents import OnGpu
from gpu_driver import Stream
from paths import routes
from support import MIB, pattern, wait_until

DATA = pattern(MIB)


def read_by(peer, node, source, **options):
    node.put("key", source, **{"copy": False, **options})
    peer.start(node.address, "key")
    return peer.contents("key")


def test_stats_count_it_as_a_transport(node, peer):
    read_by(peer, node, DATA, copy=True)
    assert peer.stats()["bytes_received"]["cuda_ipc"] == sum(peer.stats()["bytes_received"].values()) == MIB


def test_it_is_chosen_unasked(make_node, spawn):
    peer = spawn(transport="auto")
    assert gpu.holds(read_by(peer, make_node(transport="auto"), DATA, copy=True), DATA)
    assert routes(peer) == {"cuda_ipc": MIB}


@pytest.mark.parametrize("side", ["source", "reader"])
def test_isolate_on_either_side_prevents_it(make_node, spawn, side):
    peer = spawn(isolate=side == "reader")
    assert gpu.holds(read_by(peer, make_node(isolate=side == "source"), DATA, copy=True), DATA)
    assert routes(peer) == {"ring": MIB}


def test_only_what_is_registered_is_exported(node, peer):
    whole = gpu.upload(pattern(3 * MIB))
    middle = whole[MIB + 3 : 2 * MIB + 3]
    node.register(middle)
    assert gpu.holds(read_by(peer, node, middle), middle.numpy())
    assert routes(peer) == {"cuda_ipc": MIB}
    assert gpu.holds(read_by(peer, node, whole[:MIB]), DATA)
    node.unregister(middle)
    assert gpu.holds(read_by(peer, node, middle), middle.numpy())
    assert routes(peer) == {"cuda_ipc": MIB, "ring": 2 * MIB}


def test_memory_that_takes_the_address_of_freed_memory_is_mapped_afresh(node, peer):
    for seed in range(4):
        source = gpu.upload(pattern(4 * MIB, seed))
        node.register(source)
        assert gpu.holds(read_by(peer, node, source), pattern(4 * MIB, seed))
        node.unregister(source)
        gpu.free_all()
    assert routes(peer) == {"cuda_ipc": 16 * MIB}


def test_two_nodes_of_one_process_share_a_peer(make_node, peer):
    first, second = make_node(), make_node()
    peer.put("key", OnGpu(DATA), readers=3)
    for reader in first, second:
        assert gpu.holds(reader.get(peer.address, "key"), DATA)
    first.close()
    assert gpu.holds(second.get(peer.address, "key"), DATA)
    assert routes(second) == {"cuda_ipc": 2 * MIB}


@gpu.needs_knobs
class TestMappings:
    @pytest.fixture
    def mapped(self, node, peer):
        """The node has mapped the peer's pool, and the memory that it offers as "lent"."""
        wait_until(lambda: gpu.count("imports") == 0)
        for _ in range(3):
            peer.put("pooled", DATA, copy=True)
            node.get(peer.address, "pooled")
        peer.put("lent", OnGpu(DATA), readers=3)
        for _ in range(3):
            node.get(peer.address, "lent")
        assert gpu.count("imports") == 2

    @pytest.mark.usefixtures("mapped")
    @pytest.mark.parametrize("ending", ["the peer dies", "the peer closes", "the node closes"])
    def test_all_close_with_the_session(self, node, peer, ending):
        {"the peer dies": peer.kill, "the peer closes": lambda: peer.close(0), "the node closes": node.close}[
            ending
        ]()
        wait_until(lambda: gpu.count("imports") == 0)

    @pytest.mark.usefixtures("mapped")
    def test_one_closes_when_its_memory_is_unregistered(self, peer):
        peer.unregister("lent")
        wait_until(lambda: gpu.count("imports") == 1)

    @pytest.mark.usefixtures("mapped")
    @pytest.mark.parametrize("ending", ["unregisters", "dies"])
    def test_closing_one_on_a_busy_gpu_delays_nothing(self, node, peer, spawn, stream, ending):
        """The driver waits for all the work on the GPU before it unmaps."""
        other = spawn()
        other.put("key", OnGpu(DATA))
        out = gpu.canaries(MIB, stream=Stream())
        with gpu.held(stream):
            peer.kill() if ending == "dies" else peer.unregister("lent")
            time.sleep(gpu.MOMENT)
            assert gpu.holds(node.get(other.address, "key", out=out), DATA)
            assert gpu.holds(read_by(other, node, out, copy=True), DATA)

    def test_they_close_when_the_peer_falls_silent(self, make_node, peer):
        reader = make_node(peer_timeout=0.5)
        peer.put("key", OnGpu(DATA), readers=100)

        def has_read():
            try:
                return reader.get(peer.address, "key") is not None
            except (towline.PeerLost, towline.Expired):
                return False  # The machine is busy.

        wait_until(has_read)
        peer.freeze()
        wait_until(lambda: gpu.count("imports") == 0)


@gpu.needs_knobs
class TestStaging:
    def test_memory_that_cannot_be_exported(self, node, peer, caplog):
        with gpu.turned("unexportable"):
            source = gpu.upload(DATA)
        node.register(source)
        assert gpu.holds(read_by(peer, node, source), DATA)
        assert gpu.holds(read_by(peer, node, source, copy=True), DATA)
        assert routes(peer) == {"ring": MIB, "cuda_ipc": MIB}
        assert "cannot be exported" in node.stats()["cuda"]
        assert "expandable_segments" in node.stats()["cuda"]
        wait_until(lambda: "cannot be exported" in caplog.text)
        assert [record[:2] for record in caplog.record_tuples] == [("towline", logging.WARNING)]

    def test_a_pool_that_cannot_be_exported(self, make_node, peer):
        with gpu.turned("unexportable"):
            node = make_node()
        assert gpu.holds(read_by(peer, node, DATA, copy=True), DATA)
        assert routes(peer) == {"ring": MIB}
        assert "cannot be exported" in node.stats()["cuda"]

    def test_memory_that_cannot_be_imported(self, node, peer):
        peer.turn("refuse_imports", 1)
        for _ in range(2):
            assert gpu.holds(read_by(peer, node, DATA, copy=True), DATA)
        assert routes(peer) == {"ring": 2 * MIB}
        assert "CUDA_ERROR_PEER_ACCESS_UNSUPPORTED" in peer.stats()["peers"][node.address]["reason"]
