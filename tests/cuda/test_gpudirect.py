"""GPU memory and NICs, on the provider of benchmarks/idle_verbs: what Soft-RoCE cannot show. Both nodes are
in one process, as that provider needs."""

import ctypes
import logging
import os
import pathlib

import pytest

import gpu
import towline
from paths import routes
from processes import Remote
from support import MIB, PATIENCE, pattern, wait_until

pytestmark = gpu.needs_knobs
BUILD = pathlib.Path(__file__).parents[2] / os.environ.get("TOWLINE_BUILD_DIR", "build/dev")
SIZE = 6 * MIB


class TwoNodes:
    address = None

    def __init__(self, options):
        os.environ["TEST_CUDA_PEER_MEMORY"] = options["peer_memory"]
        self.provider = ctypes.CDLL(str(BUILD / "benchmarks/idle_verbs/libibverbs.so.1"))
        self.provider.idle_verbs_move_everything()
        gpu.turn("has_dma_buf", options.get("has_dma_buf", False))
        self.logged = []
        logging.getLogger("towline").addFilter(lambda record: self.logged.append(record.getMessage()))
        self.source, self.reader = (towline.Node(transport="rdma", pool=0) for _ in range(2))
        self.sent, self.out = (gpu.canaries(SIZE, memory=options.get("memory")) for _ in range(2))
        self.provider.idle_verbs_refuse_above(options.get("longest", 1 << 30))
        self.source.register(self.sent)
        self.reader.register(self.out)

    def move(self, seed=0, *, remaps=False):
        """Returns the route."""
        for array, data in (self.sent, pattern(SIZE, seed)), (self.out, gpu.host_canaries(SIZE)):
            if remaps:
                array.allocation.sleep()
                array.allocation.wake()
            array.allocation.write(data)
        before = routes(self.reader)
        self.source.put("key", self.sent, copy=False)
        assert gpu.holds(self.reader.get(self.source.address, "key", out=self.out), pattern(SIZE, seed))
        (route,) = (route for route, size in routes(self.reader).items() if size != before.get(route))
        return route

    def remap_under_a_read(self):
        def has_landed():
            return self.out.numpy()[0] != gpu.CANARY

        self.out.allocation.write(gpu.host_canaries(SIZE))
        self.source.put("key", self.sent, copy=False)
        self.provider.idle_verbs_hold_reports(1)
        op = self.reader.get_async(self.source.address, "key", out=self.out)
        wait_until(has_landed)
        self.out.allocation.sleep()
        self.out.allocation.wake()
        self.provider.idle_verbs_hold_reports(0)
        op.result(PATIENCE)

    def reset_under_a_read(self):
        self.sent.allocation.write(pattern(SIZE, 5))
        self.source.put("key", self.sent, copy=False)
        self.provider.idle_verbs_hold_reports(1)
        op = self.reader.get_async(self.source.address, "key", out=self.out)
        wait_until(lambda: self.out.numpy()[0] == pattern(1, 5)[0] and self.source.stats()["leases"])
        self.provider.idle_verbs_reset()
        self.warnings(2)
        self.provider.idle_verbs_hold_reports(0)
        assert gpu.holds(op.result(PATIENCE), pattern(SIZE, 5))

    def allow_registrations(self, longest=1 << 30):
        self.provider.idle_verbs_refuse_above(longest)

    def does_a_child_have_the_device(self):
        link = f"/proc/self/fd/{self.ask_provider('device_file')}"
        device = os.readlink(link)
        if (child := os.fork()) == 0:
            os._exit(os.path.lexists(link) and os.readlink(link) == device)
        return os.waitpid(child, 0)[1] != 0

    def warnings(self, count):
        wait_until(lambda: len(self.logged) >= count)
        return self.logged

    def ask_provider(self, function):
        return getattr(self.provider, f"idle_verbs_{function}")()

    def open_files(self):
        return str([os.path.realpath(file) for file in pathlib.Path("/proc/self/fd").iterdir()])


@pytest.fixture
def two_nodes(request):
    def start(peer_memory="1", **options):
        nodes = Remote(TwoNodes, peer_memory=peer_memory, **options)
        request.addfinalizer(nodes.kill)
        return nodes

    return start


@pytest.mark.parametrize("memory", ["allocated", "mapped"])
@pytest.mark.parametrize("has_dma_buf", [True, False])
def test_a_nic_gets_the_memory_by_dma_buf_where_there_is_one(two_nodes, has_dma_buf, memory):
    nodes = two_nodes(has_dma_buf=has_dma_buf, memory=memory)
    assert nodes.move() == "rdma"
    assert (nodes.ask_provider("dma_buf_bytes") >= 2 * SIZE) == has_dma_buf
    assert "dma-buf" not in nodes.open_files()
    assert nodes.warnings(0) == []


def test_a_nic_whose_writes_get_lost_fails_the_proof_and_is_not_given_the_gpu(two_nodes):
    nodes = two_nodes("astray")
    assert [nodes.move(seed) for seed in range(2)] == ["rdma_staged"] * 2
    assert len(warnings := nodes.warnings(2)) == 2, "one for each node"
    assert all("did not arrive" in text and "ACS" in text for text in warnings)


def test_memory_gets_its_keys_once_a_proof_that_had_failed_passes(two_nodes):
    nodes = two_nodes(longest=0)
    nodes.allow_registrations()
    assert "has failed a trial" in nodes.warnings(1)[0]
    assert "ACS" not in nodes.warnings(1)[0]
    wait_until(lambda: nodes.move() == "rdma", pause=0.2)


def test_memory_that_does_not_fit_the_bar_is_staged(two_nodes):
    nodes = two_nodes(longest=4 * MIB)
    assert nodes.move() == "rdma_staged"
    refusals = nodes.ask_provider("refusals")
    assert nodes.move(1) == "rdma_staged"
    assert nodes.ask_provider("refusals") == refusals
    assert len(warnings := nodes.warnings(2)) == 2, "one for each node"
    assert all("BAR1" in text for text in warnings)


def test_old_keys_are_not_used_while_there_are_no_new_ones(two_nodes):
    nodes = two_nodes(memory="mapped")
    nodes.move()
    nodes.allow_registrations(4 * MIB)
    assert nodes.move(1, remaps=True) == "rdma_staged"


def test_memory_with_new_pages_gets_new_keys(two_nodes):
    nodes = two_nodes(memory="mapped")
    nodes.move()
    nodes.move(1, remaps=True)
    wait_until(lambda: nodes.move(2) == "rdma")


def test_a_destination_that_gets_new_pages_under_a_read_fails_it(two_nodes):
    nodes = two_nodes(memory="mapped")
    nodes.move()
    with pytest.raises(towline.InvalidArgument, match="is gone"):
        nodes.remap_under_a_read()


def test_a_forked_child_does_not_keep_the_device_open(two_nodes):
    """The kernel would keep all that a killed parent had registered."""
    assert not two_nodes().does_a_child_have_the_device()


def test_a_device_that_was_reset_is_opened_again(two_nodes):
    nodes = two_nodes()
    nodes.move()
    nodes.reset_under_a_read()
    report, recovery = nodes.warnings(2)[:2]
    assert report == "idle0 reports: local catastrophic error"
    assert "has taken idle0 into use" in recovery
    wait_until(lambda: nodes.move(1) == "rdma")
    assert nodes.ask_provider("wrong_keys") == 0
