"""torch's own tensors, streams and graphs, which the test driver cannot carry."""

import contextlib

import pytest

import gpu
import towline
from agents import OnGpu
from gpu_driver import Stream
from paths import routes
from support import MIB, PATIENCE, pattern, run_script, wait_for_stats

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
    assert routes(peer) == {path.gpu_route: MIB}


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


@pytest.mark.usefixtures("torch")
def test_expandable_segments_are_staged(peer, monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    script = """
        import logging, sys, torch, towline
        from support import MIB, pattern
        logging.disable()
        node = towline.Node(pool=0, transport="shm")
        source = torch.tensor(pattern(30 * MIB)).cuda()
        node.register(source)
        node.push(sys.argv[1], "key", source, copy=False).result()
        print(node.stats()["cuda"])
    """
    peer.start_take_into("key", OnGpu(gpu.host_canaries(30 * MIB)))
    assert "expandable_segments" in run_script(script, peer.address)
    assert gpu.holds(peer.contents("key"), pattern(30 * MIB))
    assert routes(peer) == {"ring": 30 * MIB}


def test_a_change_to_cached_content_stays_with_its_view(torch, node):
    node.keep("content", torch.ones(4)).torch().mul_(7)
    assert node.lookup("content").torch(shared=True).tolist() == [1] * 4
