"""Tensors of a pool on a GPU, and the arguments that name a GPU."""

import numpy as np
import pytest

import gpu
import towline
from gpu_driver import ask, device_count, on
from gpu_memory import bounce, tensor_in
from support import MIB, pattern


def test_a_tensor_describes_itself(node):
    tensor = node.empty((3, 5), "bfloat16")
    assert (tensor.device, tensor.__dlpack_device__()) == ("cuda:0", (2, 0))
    assert "cuda:0" in repr(tensor)
    capsule = tensor.__dlpack__(dl_device=(2, 0))
    exported = tensor_in(capsule)
    assert (exported.device_type, exported.device, exported.shape[: exported.ndim]) == (2, 0, [3, 5])
    assert gpu.address_of(tensor) % 256 == 0
    assert node.stats()["pool_device"] == "cuda:0"


def test_bytes_copies_to_the_host(node):
    for size in 0, 5, 9 * MIB + 1:
        assert bytes(node.keep(f"content{size}", pattern(size))) == pattern(size).tobytes()


def test_the_host_gets_no_view_of_it(node):
    tensor = node.empty(8, "uint8")
    with pytest.raises((BufferError, TypeError, towline.Error), match="cuda:0"):
        tensor.numpy()
    with pytest.raises((BufferError, TypeError, towline.Error)):
        memoryview(tensor)
    with pytest.raises((BufferError, towline.Error)):
        tensor.__dlpack__(dl_device=(1, 0), copy=False)
    with pytest.raises((BufferError, RuntimeError)):
        np.from_dlpack(tensor)


@pytest.mark.parametrize("stream", ["default", 1.5, -7, object()], ids=lambda value: type(value).__name__)
def test_what_is_no_stream_is_refused(node, stream):
    tensor = node.empty(8, "uint8")
    for record in tensor.record_stream, lambda value: tensor.__dlpack__(stream=value):
        with pytest.raises((TypeError, ValueError, BufferError, towline.InvalidArgument)):
            record(stream)


def test_out_must_match(node):
    node.put("key", gpu.upload(pattern(64)))
    for out in gpu.canaries(63), gpu.canaries(64, np.int8):
        with pytest.raises(towline.InvalidArgument):
            node.get(node.address, "key", out=out)
        assert gpu.is_untouched(out)


@pytest.mark.parametrize(("name", "device"), [("cuda", 0), (" CUDA:0 ", 0), ("cuda:1", 1)])
def test_names_of_devices(make_node, name, device):
    if device:
        gpu.need_two_gpus()
    with on(0):
        tensor = make_node(device=name).empty(1, "uint8")
    assert (tensor.device, tensor.__dlpack_device__()) == (f"cuda:{device}", (2, device))


def test_cuda_alone_means_the_current_gpu(make_node):
    gpu.need_two_gpus()
    with on(1):
        assert make_node(device="cuda").stats()["pool_device"] == "cuda:1"


def test_the_variable_names_a_device_too(make_node, monkeypatch):
    monkeypatch.setenv("TOWLINE_DEVICE", "cuda:0")
    assert make_node(device=None).stats()["pool_device"] == "cuda:0"


@pytest.mark.parametrize(
    "name", ["cuda:", "cuda:-1", "cuda:x", "cuda:0:0", "cuda0", "cuda:99999999999999999999"]
)
def test_a_malformed_device_is_refused(make_node, name):
    with pytest.raises(towline.InvalidArgument, match="device"):
        make_node(device=name)


def test_a_missing_gpu_names_the_cure(make_node):
    with pytest.raises(towline.Unavailable, match=f"no cuda:{device_count()}.*CUDA_VISIBLE_DEVICES"):
        make_node(device=f"cuda:{device_count()}")


def test_a_pool_too_large_for_the_gpu_names_the_cure(make_node):
    with pytest.raises(towline.Unavailable, match=r"out of memory.*lower pool"):
        make_node(pool="900GiB")


def test_calls_leave_the_context_of_their_thread_alone(make_node):
    def work():
        before = ask("cuCtxGetCurrent")
        node = make_node()
        node.put("key", gpu.upload(pattern(MIB))[::2])
        bytes(node.get(node.address, "key"))
        assert ask("cuCtxGetCurrent") == before

    work()
    with on(device_count() - 1):
        work()


def test_a_tensor_outlives_its_node(make_node):
    with towline.Node(pool="2MiB", device="cuda:0") as node:
        tensor = node.keep("content", pattern(MIB))
    del node
    make_node().put("squatter", pattern(MIB, 1))
    assert gpu.holds(tensor, pattern(MIB))


def test_each_export_of_cached_content_is_a_copy(node):
    tensor = node.keep("content", pattern(MIB))
    capsule = tensor.__dlpack__(stream=-1)
    bounce(0).upload(tensor_in(capsule).data, pattern(MIB, 1))
    assert gpu.holds(node.lookup("content"), pattern(MIB))
    assert tensor == pattern(MIB).tobytes()
    with pytest.raises(BufferError, match="shared=True"):
        tensor.__dlpack__(copy=False)


def test_numpy_makes_no_array_of_the_object_itself(node):
    with pytest.raises(towline.InvalidArgument, match="cuda:0"):
        np.asarray(node.empty(8, "uint8"))


def test_a_scalar_is_read_from_the_gpu(node):
    assert int(node.keep("content", np.int64(55))) == 55
