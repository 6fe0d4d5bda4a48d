"""What tests do on a GPU. All but the knobs works on NVIDIA's driver and on the one in driver/."""

import contextlib
import ctypes
import gc
import os
import threading
import weakref

import numpy as np
import pytest

from gpu_driver import LEGACY_STREAM, Stream, call, device_count, library, on
from gpu_memory import ALLOCATORS, DLPACK_CUDA, Array, bounce, tensor_in
from support import PATIENCE

IS_REAL = os.environ.get("TEST_CUDA_REAL") == "1"
CANARY = 0xEE
# Long enough for a missing wait to show, as a rule. No correct run depends on it.
MOMENT = 0.05
_CAPTURE_GLOBAL = 0

needs_knobs = pytest.mark.skipif(IS_REAL, reason="needs the counters and faults of the test driver")
needs_a_real_gpu = pytest.mark.skipif(not IS_REAL, reason="needs a real GPU: run scripts/test gpu")

# The kind that `upload` takes, of those in ALLOCATORS. Each test's path sets it.
usual_memory = "allocated"

_allocations = []
_semaphores = []
_libc = ctypes.CDLL(None)


def need_two_gpus():
    if device_count() < 2:
        pytest.skip("needs two GPUs")


def upload(array, device=0, stream=None, memory=None):
    """A copy of a NumPy array, which lasts until `free_all`."""
    allocation = ALLOCATORS[memory or usual_memory](array.nbytes, device)
    _allocations.append(allocation)
    allocation.write(np.frombuffer(array.tobytes(), np.uint8))
    return Array(allocation, stream).view(array.dtype, array.shape)


def wake_with(array, data):
    """Gives mapped memory new pages wherever it sleeps, and fills it."""
    array.allocation.wake()
    array.allocation.write(data)


def canaries(shape, dtype=np.uint8, **where):
    return upload(host_canaries(shape, dtype), **where)


def host_canaries(shape, dtype=np.uint8):
    array = np.empty(shape, dtype)
    array.reshape(-1).view(np.uint8)[:] = CANARY
    return array


def free_all():
    while _allocations:
        _allocations.pop().free()


def lifeline(array):
    """A weak reference that lives until the array and all that DLPack made of it are gone."""
    return weakref.ref(array._layout)


def address_of(tensor, stream=-1):
    """Takes a contiguous tensor by DLPack, as a framework with that stream would."""
    capsule = tensor.__dlpack__(stream=stream)
    found = tensor_in(capsule)
    assert (found.device_type, found.device) == tensor.__dlpack_device__()
    return found.data + found.byte_offset


def download(tensor):
    """A tensor of any kind as a NumPy array. It asks nothing of Towline but the address."""
    if isinstance(tensor, np.ndarray):
        return tensor
    kind, device = tensor.__dlpack_device__()
    if isinstance(tensor, Array) or kind != DLPACK_CUDA:
        return tensor.numpy().copy()
    capsule = tensor.__dlpack__(stream=-1)  # It holds the copy that cached content is exported as.
    data = bounce(device).download(tensor_in(capsule).data, tensor.nbytes)
    return data.view(tensor.dtype).reshape(tensor.shape)


def holds(tensor, expected):
    found = download(tensor)
    return (found.dtype, found.shape) == (expected.dtype, expected.shape) and (
        found.tobytes() == expected.tobytes()
    )


def is_untouched(tensor):
    return bool((np.frombuffer(download(tensor).tobytes(), np.uint8) == CANARY).all())


@contextlib.contextmanager
def held(stream, awaits=True):
    """Work that is queued on the stream in this block runs after it. If it `awaits` that work, the block ends
    once it is done."""
    # A pool that was collected meanwhile would be freed, which waits for every stream.
    gc.collect()
    semaphore = (ctypes.c_uint64 * 8)()
    _semaphores.append(semaphore)
    _libc.sem_init(semaphore, 0, 0)
    with on(stream.device):
        call("cuLaunchHostFunc", stream.cuda_stream, _libc.sem_wait, semaphore)
    # A call that wrongly waits for the stream then fails its test, and does not hang it.
    rescue = threading.Timer(PATIENCE / 2, _libc.sem_post, [semaphore])
    rescue.start()
    try:
        yield
        assert rescue.is_alive(), "something waited for the stream that was held back"
    finally:
        rescue.cancel()
        _libc.sem_post(semaphore)
        if awaits:
            stream.synchronize()


@contextlib.contextmanager
def capturing(stream):
    """Captures a graph in the strictest mode, as torch does. Fails if the capture has been disturbed."""
    gc.collect()
    with on(stream.device):
        call("cuStreamBeginCapture_v2", stream.cuda_stream, _CAPTURE_GLOBAL)
    graph = ctypes.c_void_p()
    try:
        yield
    finally:
        with on(stream.device):
            call("cuStreamEndCapture", stream.cuda_stream, ctypes.byref(graph))
            call("cuGraphDestroy", graph)


def legacy_stream(device=0):
    return Stream(device, LEGACY_STREAM)


def count(name):
    """One of the test driver's counters, which driver/knobs.h lists."""
    get = library().test_cuda_get
    get.restype = ctypes.c_int64
    return get(name.encode())


def turn(name, value):
    library().test_cuda_set(name.encode(), ctypes.c_int64(value))


@contextlib.contextmanager
def turned(name, value=1):
    turn(name, value)
    try:
        yield
    finally:
        turn(name, 0)
