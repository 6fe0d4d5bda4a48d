"""Arrays on a GPU, which other libraries take by DLPack."""

import ctypes
import functools
import threading
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpu_driver import LEGACY_STREAM, Stream, ask, call, on

Bytes = NDArray[np.uint8]

DLPACK_CUDA = 2
_NO_STREAM = -1
_VERSIONED_HEADER_BYTES = 32
_BOUNCE_BYTES = 4 << 20
_PINNED = _ON_A_DEVICE = _FILE_HANDLES = 1
_READ_AND_WRITE = 3


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("dtype", ctypes.c_uint32),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


def tensor_in(capsule: object) -> DLTensor:
    """Valid for as long as the capsule."""
    name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))(
        capsule
    )
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    start = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name)
    return DLTensor.from_address(start + (_VERSIONED_HEADER_BYTES if name == b"dltensor_versioned" else 0))


def _bytes_at(address: int, size: int) -> Bytes:
    interface = {"version": 3, "data": (address, False), "shape": (size,), "typestr": "|u1"}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


class _Bounce:
    """Pinned memory and a stream of its own, so that a copy through it waits for no other stream."""

    def __init__(self, device: int) -> None:
        self._lock = threading.Lock()
        self._stream = Stream(device)
        with on(device):
            self._pinned = _bytes_at(ask("cuMemHostAlloc", _BOUNCE_BYTES, 0), _BOUNCE_BYTES)

    def upload(self, address: int, data: Bytes) -> None:
        with self._lock:
            for at in range(0, data.size, _BOUNCE_BYTES):
                part = data[at : at + _BOUNCE_BYTES]
                self._pinned[: part.size] = part
                self._copy(address + at, self._pinned.ctypes.data, part.size)

    def download(self, address: int, size: int) -> Bytes:
        data = np.empty(size, np.uint8)
        with self._lock:
            for at in range(0, size, _BOUNCE_BYTES):
                part = data[at : at + _BOUNCE_BYTES]
                self._copy(self._pinned.ctypes.data, address + at, part.size)
                part[:] = self._pinned[: part.size]
        return data

    def _copy(self, to: int, source: int, size: int) -> None:
        self._stream.copy(to, source, size)
        self._stream.synchronize()


bounce = functools.cache(_Bounce)


class Allocation:
    """From cudaMalloc. It is freed only on request, because that waits for all the work on the GPU."""

    def __init__(self, size: int, device: int = 0) -> None:
        self.size, self.device = size, device
        with on(device):
            self.address = ask("cuMemAlloc_v2", max(size, 1))

    def write(self, data: Bytes) -> None:
        bounce(self.device).upload(self.address, data[: self.size])

    def read(self) -> Bytes:
        return bounce(self.device).download(self.address, self.size)

    def free(self) -> None:
        with on(self.device):
            call("cuMemFree_v2", self.address)


class _Location(ctypes.Structure):
    _fields_ = (("type", ctypes.c_int), ("device", ctypes.c_int))


class _PageProperties(ctypes.Structure):
    _fields_ = (
        ("type", ctypes.c_int),
        ("handle_types", ctypes.c_int),
        ("location", _Location),
        ("windows_only", ctypes.c_void_p),
        ("flags", ctypes.c_uint8 * 8),
    )


class _Access(ctypes.Structure):
    _fields_ = (("location", _Location), ("flags", ctypes.c_int))


class MappedAllocation(Allocation):
    """Addresses with one buffer after another mapped into them, as in torch's expandable segments and in
    vLLM's KV cache. The pages can be given up and replaced, as in vLLM's sleep mode."""

    def __init__(
        self, size: int, device: int = 0, *, shareable: bool = True, buffer_bytes: int = 4 << 20
    ) -> None:
        self.size, self.device = size, device
        self._shareable, self._buffer_bytes = shareable, buffer_bytes
        self.buffers = range(-(-max(size, 1) // buffer_bytes))
        self._awake: set[int] = set()
        with on(device):
            self.address = ask("cuMemAddressReserve", len(self.buffers) * buffer_bytes, 0, 0, 0)
        self.wake()

    def sleep(self, buffers: Iterable[int] | None = None) -> None:
        with on(self.device):
            for number in self._awake & set(self.buffers if buffers is None else buffers):
                call("cuMemUnmap", self.address + number * self._buffer_bytes, self._buffer_bytes)
                self._awake.remove(number)

    def wake(self) -> None:
        location = _Location(_ON_A_DEVICE, self.device)
        wanted = _PageProperties(_PINNED, _FILE_HANDLES if self._shareable else 0, location)
        with on(self.device):
            for number in sorted(set(self.buffers) - self._awake):
                span = self.address + number * self._buffer_bytes, self._buffer_bytes
                pages = ask("cuMemCreate", self._buffer_bytes, ctypes.byref(wanted), 0)
                call("cuMemMap", *span, 0, pages, 0)
                call("cuMemRelease", pages)
                call("cuMemSetAccess", *span, ctypes.byref(_Access(location, _READ_AND_WRITE)), 1)
                self._awake.add(number)

    def free(self) -> None:
        self.sleep()
        with on(self.device):
            call("cuMemAddressFree", self.address, len(self.buffers) * self._buffer_bytes)


ALLOCATORS: dict[str, Callable[[int, int], Allocation]] = {
    "allocated": Allocation,
    "mapped": MappedAllocation,
    "unshareable": functools.partial(MappedAllocation, shareable=False),
}


class Array:
    """A view of an allocation. Whoever takes it by DLPack is made to wait for the work on `stream`."""

    def __init__(self, allocation: Allocation, stream: Stream | None = None) -> None:
        self.allocation, self.stream = allocation, stream
        # NumPy keeps the shape and the strides and makes the capsules, but must never look at the elements.
        self._layout: NDArray[Any] = _bytes_at(allocation.address, allocation.size)

    @property
    def address(self) -> int:
        return self._layout.ctypes.data

    @property
    def nbytes(self) -> int:
        return self._layout.nbytes

    def __getitem__(self, index: slice | tuple[slice, ...]) -> "Array":
        return self._with(self._layout[index])

    def view(self, dtype: Any, shape: tuple[int, ...]) -> "Array":
        """For an array of contiguous bytes."""
        return self._with(np.ndarray(shape, dtype, self._layout))

    def reshape(self, *shape: int) -> "Array":
        return self._with(self._layout.reshape(shape))

    def transpose(self) -> "Array":
        return self._with(self._layout.transpose())

    def numpy(self) -> NDArray[Any]:
        """A copy on the host, which waits for no stream."""
        layout = self._layout
        offset = self.address - self.allocation.address if layout.size else 0
        return np.ndarray(layout.shape, layout.dtype, self.allocation.read(), offset, layout.strides)

    def __dlpack_device__(self) -> tuple[int, int]:
        return DLPACK_CUDA, self.allocation.device

    def __dlpack__(self, *, stream: int | None = None, max_version: tuple[int, int] | None = None) -> object:
        if stream == 0:
            raise ValueError("DLPack forbids stream=0, which is ambiguous")
        if self.stream is not None and stream != _NO_STREAM:
            self.stream.precede(stream or LEGACY_STREAM)
        capsule = self._layout.__dlpack__(max_version=max_version)
        tensor = tensor_in(capsule)
        tensor.device_type, tensor.device = self.__dlpack_device__()
        return capsule

    def _with(self, layout: NDArray[Any]) -> "Array":
        other = Array(self.allocation, self.stream)
        other._layout = layout
        return other
