"""torch's own tensors, streams and graphs, which the test driver cannot carry."""

import contextlib
import importlib
import os
import threading
import time

import pytest

import gpu
import towline
from agents import GpuAgent, OnGpu
from gpu_driver import Stream
from paths import routes
from support import MIB, PATIENCE, pattern, wait_for_stats

pytestmark = gpu.needs_a_real_gpu


@pytest.fixture(scope="module")
def torch():
    module = pytest.importorskip("torch")
    if not module.cuda.is_available():
        pytest.skip("this torch cannot use the GPU")
    return module


@contextlib.contextmanager
def held_current_stream(torch):
    """Nothing in the block may load a kernel or allocate, as either can wait for the whole GPU."""
    torch.cuda.synchronize()
    side = torch.cuda.Stream()
    with torch.cuda.stream(side), gpu.held(Stream(handle=side.cuda_stream)):
        yield


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "int64"])
def test_a_round_trip(torch, node, dtype):
    source = torch.arange(6 * 40, device="cuda").reshape(6, 40).to(getattr(torch, dtype)).t()
    node.put("key", source, readers=2)
    out = node.get(node.address, "key", out=torch.empty_like(source))
    pooled = node.get(node.address, "key").torch()
    for tensor in out, pooled:
        assert (tensor.device, tensor.dtype) == (source.device, source.dtype)
        assert torch.equal(tensor.float(), source.float())


def test_an_empty_tensor(torch, node):
    node.put("key", torch.empty(0, 3, device="cuda"))
    received = node.get(node.address, "key").torch()
    assert (received.shape, received.is_cuda) == ((0, 3), True)


def test_a_pinned_tensor_waits_for_the_copy_into_it(torch, make_node):
    node = make_node(device="cpu")
    ones, pinned = torch.ones(MIB, device="cuda"), torch.zeros(MIB).pin_memory()
    with held_current_stream(torch):
        pinned.copy_(ones, non_blocking=True)
        node.put("key", pinned, copy=False)
        read = node.get_async(node.address, "key")
        with pytest.raises(towline.Pending):
            read.result(gpu.MOMENT)
    assert read.result(PATIENCE).torch().all()


def test_a_source_waits_for_the_current_stream(torch, path, node, peer):
    source, produced = torch.zeros(MIB, dtype=torch.uint8, device="cuda"), torch.tensor(pattern(MIB)).cuda()
    if path.registers:
        node.register(source)
    with held_current_stream(torch):
        source.copy_(produced)
        offer = node.put("key", source, copy=False)
        peer.start(node.address, "key")
        with pytest.raises(towline.Pending):
            offer.result(gpu.MOMENT)
    assert gpu.holds(peer.contents("key"), pattern(MIB))
    on_the_gpu = "cuda_ipc" if path.registers else "cuda_staged"
    assert routes(peer) == {on_the_gpu if path.gpu_route.startswith("cuda") else path.gpu_route: MIB}


def test_out_waits_for_the_current_stream(torch, node, peer):
    out, earlier = (torch.zeros(MIB, dtype=torch.uint8, device="cuda") for _ in range(2))
    peer.put("key", OnGpu(pattern(MIB)))
    with held_current_stream(torch):
        out.copy_(earlier)
        op = node.get_async(peer.address, "key", out=out)
        with pytest.raises(towline.Pending):
            op.result(gpu.MOMENT)
    assert gpu.holds(op.result(PATIENCE).cpu().numpy(), pattern(MIB))


def test_a_slot_waits_for_the_stream_that_took_it(torch, make_node):
    node, seen = make_node(pool="2MiB"), torch.zeros(MIB + 1, dtype=torch.uint8, device="cuda")
    node.put("key", pattern(MIB + 1), copy=False)
    tensor = node.get(node.address, "key")
    with held_current_stream(torch):
        seen.copy_(tensor.torch())
        del tensor
        with pytest.raises(towline.PoolFull):
            node.empty(MIB + 1, "uint8", timeout=gpu.MOMENT)
    wait_for_stats(node, pool_bytes_used=0)
    assert gpu.holds(seen.cpu().numpy(), pattern(MIB + 1))


def test_a_graph_refuses_a_transfer_and_survives(torch, node):
    tensor, graph = torch.zeros(8, device="cuda").add_(1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        tensor.add_(1)
        with pytest.raises(towline.InvalidArgument, match="captur"):
            node.put("key", tensor)
    graph.replay()
    assert tensor.tolist() == [2] * 8


def test_a_slot_waits_for_a_side_stream_that_torch_is_told_of(torch, make_node):
    node, seen = make_node(pool="2MiB"), torch.zeros(MIB + 1, dtype=torch.uint8, device="cuda")
    node.put("key", pattern(MIB + 1), copy=False)
    view = node.get(node.address, "key").torch()[:]
    with held_current_stream(torch):
        seen.copy_(view)
        view.record_stream(torch.cuda.current_stream())
        del view
        with pytest.raises(towline.PoolFull):
            node.empty(MIB + 1, "uint8", timeout=gpu.MOMENT)
    assert gpu.holds(seen.cpu().numpy(), pattern(MIB + 1))


def test_a_change_to_cached_content_stays_with_its_view(torch, node):
    node.keep("content", torch.ones(4)).torch().mul_(7)
    assert node.lookup("content").torch(shared=True).tolist() == [1] * 4


class TorchAgent(GpuAgent):
    """Its tensors come from torch's allocator."""

    def __init__(self, options):
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = options.pop("allocator", "")
        self.torch = importlib.import_module("torch")
        super().__init__(options)

    def offer_words(self, key, seed, counts, **options):
        """In the place of the last ones, whose memory goes back to the driver."""
        self.withdraw()
        self.tensors = [words(self.torch, seed + number, count) for number, count in enumerate(counts)]
        if self.registers:
            self.node.register(self.tensors)
        self.ops[key] = self.node.put(key, self.tensors, copy=False, **options)

    def withdraw(self):
        while self.ops:
            self.ops.popitem()[1].cancel()
        if (tensors := vars(self).pop("tensors", None)) and self.registers:
            self.node.unregister(tensors)
        del tensors
        self.torch.cuda.empty_cache()

    def has_words(self, address, key, seed, count):
        (tensor,) = self.node.get(address, key)
        return self.torch.equal(tensor.torch(), words(self.torch, seed, count))


def words(torch, seed, count):
    return torch.arange(count, device="cuda").add_(seed << 40)


@pytest.fixture(
    params=[
        ("", True, "cuda_ipc"),
        ("", False, "cuda_staged"),
        ("expandable_segments:True", False, "cuda_ipc"),
    ],
    ids=["registered", "unregistered", "expandable"],
)
def torch_peer(request, torch, spawn):
    """And the route that its tensors take."""
    allocator, registers, route = request.param
    return spawn(kind=TorchAgent, allocator=allocator, registers=registers), route


def test_memory_that_is_freed_and_made_again(torch, node, torch_peer):
    """Small tensors share one block of the allocator, and the large one spans several buffers."""
    (peer, route), counts = torch_peer, [*[16_384] * 40, 8 * MIB]
    out = [words(torch, 0, count) for count in counts]
    for seed in range(100, 600, 100):
        peer.offer_words("key", seed, counts)
        node.get(peer.address, "key", out=out)
        assert all(torch.equal(one, words(torch, seed + at, len(one))) for at, one in enumerate(out))
    assert routes(node).keys() == {route}


def test_a_source_that_is_killed_under_a_copy_leaves_the_context_whole(torch, node, torch_peer):
    (peer, _), count = torch_peer, 128 * MIB
    out = words(torch, 0, count)
    peer.offer_words("key", 1, [count], readers=10**6)
    node.get(peer.address, "key", out=[out])
    op = node.get_async(peer.address, "key", out=[out], timeout=2)
    peer.kill()
    with contextlib.suppress(towline.Error):
        op.result(PATIENCE)
    out.zero_()
    time.sleep(gpu.MOMENT)
    assert not out.any()


def test_peers_read_and_are_read_while_graphs_are_captured(torch, node, torch_peer, in_thread):
    """As at the start of vLLM. Each round maps new memory and unmaps old."""
    (peer, _), tensor, is_over = torch_peer, torch.zeros(8, device="cuda").add_(1), threading.Event()
    node.put("ours", [words(torch, 7, MIB)], copy=False, readers=10**6)

    def keep_moving():
        while not is_over.is_set():
            assert peer.has_words(node.address, "ours", 7, MIB)
            peer.offer_words("theirs", 1, [MIB])
            node.get(peer.address, "theirs")

    moving = in_thread(keep_moving)
    try:
        for _ in range(10):
            with torch.cuda.graph(torch.cuda.CUDAGraph()):
                tensor.add_(1)
                time.sleep(gpu.MOMENT)
    finally:
        is_over.set()
    moving.result(PATIENCE)
