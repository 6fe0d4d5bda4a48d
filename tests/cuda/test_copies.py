"""Pickles and copies of tensors on a GPU."""

import copy
import pickle

import numpy as np
import pytest

import gpu
import towline
from support import MIB, pattern, run_script, same, wait_for_stats


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
@pytest.mark.parametrize("size", [0, 5, 9 * MIB + 1])
def test_a_copy_stays_on_the_gpu_and_frees_the_slot(node, duplicate, size):
    node.put("key", pattern(size))
    made = duplicate(node.get(node.address, "key"))
    wait_for_stats(node, pool_bytes_used=0)
    node.put("squatter", pattern(9 * MIB, 1))
    assert (made.device, len(made), bytes(made)) == ("cuda:0", size, pattern(size).tobytes())


def test_a_copy_of_resident_content_is_writable(node):
    made = copy.copy(node.keep("content", pattern(MIB)))
    node.put("key", pattern(MIB, 1))
    node.get(node.address, "key", out=made)
    assert gpu.holds(made, pattern(MIB, 1))
    assert gpu.holds(node.lookup("content"), pattern(MIB))


def test_a_pickle_opens_on_the_host_and_starts_no_cuda(node):
    sent = np.arange(6.0).reshape(2, 3)
    stored = pickle.dumps(node.keep("content", {"x": sent}))
    assert same(pickle.loads(stored)["x"], sent)
    script = """
        import pickle, sys
        tensor = pickle.loads(bytes.fromhex(sys.argv[1]))["x"]
        print(tensor.device, memoryview(tensor).tolist(), "libcuda" in open("/proc/self/maps").read())
    """
    assert run_script(script, stored.hex()) == f"cpu {sent.tolist()} False"


def test_to_numpy_names_the_tensor_that_is_on_a_gpu(node):
    with pytest.raises(towline.InvalidArgument, match='at "x": the tensor is on cuda:0'):
        towline.to_numpy({"x": node.empty(8, "uint8")})
