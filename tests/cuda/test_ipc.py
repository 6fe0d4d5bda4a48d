"""What is exported to other processes, how long they keep it mapped, and what happens if they cannot."""

import contextlib
import logging
import os
import time

import pytest

import gpu
import towline
from agents import OnGpu
from gpu_driver import Stream
from paths import routes
from support import MIB, PATIENCE, fallbacks, pattern, run_script, wait_until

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
    assert (routes(peer), fallbacks(peer)) == ({"ring": MIB}, {})


def test_of_allocated_memory_only_what_is_registered_is_exported(node, peer):
    whole = gpu.upload(pattern(3 * MIB))
    middle = whole[MIB + 3 : 2 * MIB + 3]
    node.register(middle)
    assert gpu.holds(read_by(peer, node, middle), middle.numpy())
    assert routes(peer) == {"cuda_ipc": MIB}
    assert gpu.holds(read_by(peer, node, whole[:MIB]), DATA)
    node.unregister(middle)
    assert gpu.holds(read_by(peer, node, middle), middle.numpy())
    assert routes(peer) == {"cuda_ipc": MIB, "cuda_staged": 2 * MIB}


def test_memory_that_takes_the_address_of_freed_memory_is_mapped_afresh(node, peer):
    for seed in range(4):
        source = gpu.upload(pattern(4 * MIB, seed))
        node.register(source)
        assert gpu.holds(read_by(peer, node, source), pattern(4 * MIB, seed))
        node.unregister(source)
        gpu.free_all()
    assert routes(peer) == {"cuda_ipc": 16 * MIB}


def test_each_stretch_of_an_item_takes_its_own_route(node, peer):
    parts = [pattern(size * MIB, size) for size in (1, 2, 4, 8)]
    allocated, mapped = gpu.upload(parts[2]), gpu.upload(parts[3], memory="mapped")
    node.register(allocated)
    node.put("key", [parts[0], gpu.upload(parts[1]), allocated, mapped], copy=False)
    peer.start(node.address, "key")
    assert all(map(gpu.holds, peer.all_contents("key"), parts))
    assert routes(peer) == {"ring": MIB, "cuda_staged": 2 * MIB, "cuda_ipc": 12 * MIB}
    assert fallbacks(peer) == {"extra_gpu_copy": 2 * MIB}
    assert "register()" in peer.stats()["fallbacks"]["extra_gpu_copy"]["detail"]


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
    def test_unregister_returns_once_the_reader_has_closed_its_own(self, peer, stream):
        with gpu.held(stream):
            peer.tell("unregister", "lent")
            time.sleep(gpu.MOMENT)
            assert not peer.has_answered()
        peer.answer()
        assert gpu.count("imports") == 1

    def test_unregister_does_not_wait_long_for_a_frozen_reader(self, node, peer, caplog):
        source = gpu.upload(DATA)
        node.register(source)
        read_by(peer, node, source)
        peer.freeze()
        node.unregister(source)
        assert peer.address in node.stats()["peers"]
        wait_until(lambda: "a reader has not unmapped" in caplog.text)

    def test_those_of_mapped_memory_are_read_only(self, node, peer):
        read_by(peer, node, gpu.upload(DATA, memory="mapped"))
        read_by(peer, node, DATA, copy=True)
        assert (peer.count("imports"), peer.count("writable_imports")) == (2, 0)

    def test_that_of_a_cache_outlasts_the_unregistering_of_its_neighbour(self, node, peer):
        whole = gpu.upload(pattern(2 * MIB), memory="mapped")
        node.register([whole[:MIB], whole[MIB:]])
        read_by(peer, node, whole[:MIB])
        for part, imports in (whole[MIB:], 1), (whole[:MIB], 0):
            node.unregister(part)
            wait_until(lambda imports=imports: peer.count("imports") == imports)

    @pytest.mark.slow
    def test_that_of_idle_memory_closes(self, node, peer):
        read_by(peer, node, gpu.upload(DATA, memory="mapped"))
        wait_until(lambda: peer.count("imports") == 0, pause=0.2)

    def test_a_read_goes_on_when_mapped_memory_loses_its_process(self, node, peer):
        peer.put("key", OnGpu(DATA, memory="mapped"))
        with gpu.turned("hang"):
            op = node.get_async(peer.address, "key")
            wait_until(lambda: gpu.count("hung") > 0)
            peer.kill()
        with contextlib.suppress(towline.PeerLost):
            assert gpu.holds(op.result(PATIENCE), DATA)
        assert gpu.holds(node.keep("content", DATA), DATA)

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
class TestTheNextRoute:
    @pytest.mark.parametrize(("memory", "cure"), [("allocated", "cudaMallocAsync"), ("unshareable", "vLLM")])
    def test_for_memory_that_cannot_be_exported(self, node, peer, caplog, memory, cure):
        with gpu.turned("unexportable"):
            sources = [gpu.upload(DATA, memory=memory) for _ in range(2)]
        for source in sources:
            node.register(source)
            assert gpu.holds(read_by(peer, node, source), DATA)
        assert routes(peer) == {"cuda_staged": 2 * MIB}
        assert cure in node.stats()["cuda"]
        wait_until(lambda: cure in caplog.text)
        assert [record[:2] for record in caplog.record_tuples] == [("towline", logging.WARNING)]

    def test_for_a_gpu_without_room_for_a_ring(self, node, peer, caplog):
        peer.put("key", OnGpu(DATA, memory="unshareable"), readers=2)
        peer.turn("refuse_memory", 1)
        for _ in range(2):
            assert gpu.holds(node.get(peer.address, "key"), DATA)
        assert routes(node) == {"ring": 2 * MIB}
        wait_until(lambda: "out of memory" in caplog.text)
        assert len(caplog.records) == 1
        assert node.stats()["fallbacks"]["gpu_through_host"] == {
            "bytes": 2 * MIB,
            "detail": caplog.messages[0],
        }

    def test_for_a_driver_without_the_calls_that_map_memory(self, node, monkeypatch):
        folder = os.environ["LD_LIBRARY_PATH"].split(os.pathsep)[0]
        monkeypatch.setenv("LD_LIBRARY_PATH", f"{folder}/old")
        node.put("theirs", DATA)
        script = """
            import logging, sys, gpu, towline
            from paths import routes
            from support import MIB, pattern, wait_until
            warnings = []
            logging.getLogger("towline").addFilter(lambda record: warnings.append(record.getMessage()))
            with towline.Node(pool="8MiB", device="cuda") as node:
                node.push(sys.argv[1], "ours", pattern(MIB)).result()
                assert gpu.holds(node.get(sys.argv[1], "theirs"), pattern(MIB))
                wait_until(lambda: warnings)
                print(routes(node), *warnings, sep="\\n")
        """
        route, warning = run_script(script, node.address).splitlines()
        assert (route, routes(node)) == (str({"ring": MIB}), {"cuda_ipc": MIB})
        assert "cuMem" in warning
        assert gpu.holds(node.take("ours"), DATA)

    def test_for_a_gpu_that_the_reader_cannot_see(self, node, peer):
        peer.turn("refuse_imports", 1)
        for _ in range(2):
            assert gpu.holds(read_by(peer, node, DATA, copy=True), DATA)
        assert routes(peer) == {"ring": 2 * MIB}
        assert "CUDA_VISIBLE_DEVICES" in peer.stats()["peers"][node.address]["reason"]
