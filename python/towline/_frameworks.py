"""Finds the memory of a caller's tensor, and refuses one whose meaning is not all in that memory.

Neither torch nor NumPy is imported here. A caller who has their tensors has imported them.
"""

import functools
import mmap
import sys
from collections.abc import Callable
from typing import Any, TypeAlias

from towline import _core
from towline._errors import Error, InvalidArgument

Storage: TypeAlias = tuple[object, int, int]
"""A torch storage, its address and its size."""

Leaf: TypeAlias = tuple[str, object, str | None, _core.PageList | None, type, Storage | None, bool]
"""A tensor for the extension: (path, exporter, dtype, pages, type, storage, is_foreign).

The exporter is a `Tensor`, a DLPack capsule (bare or on a stream), or has the buffer protocol. A dtype
replaces the exporter's own. The type is the caller's, for errors. Foreign memory may have been unmapped
without its tensor knowing, so the extension asks the kernel about it.
"""

Conversion: TypeAlias = Callable[[], object]
_Memory: TypeAlias = tuple[object, str | None, Storage | None, bool, Conversion | None]

_DLPACK_CUDA = 2
_DLPACK_VERSION = 1, 1
_OWNING_TYPES = bytes, bytearray, _core.Tensor
_SMALL_BYTES = 64 << 10
_NUMPY_HOOKS = "__array_finalize__", "__array_function__", "__array_ufunc__"


class _Unfit(Exception):
    """Its text goes on from "an object of type ...", and ends with the cure."""


class _OnOtherDevice(_Unfit):
    pass


def is_numpy_scalar(value: object) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.generic) and not isinstance(value, str | bytes)


def is_tensor(value: object) -> bool:
    return hasattr(value, "__dlpack__") or _core.has_buffer(value) or type(value).__name__ == "PyCapsule"


def is_dtensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def local_shard(dtensor: Any) -> Any:
    with sys.modules["torch"].no_grad():
        shard = dtensor.to_local()
    return shard.wait() if hasattr(shard, "trigger_wait") else shard  # A collective may still be filling it.


def plain_number(name: str, scalar: Any) -> object:
    """The bool, int or float that a NumPy scalar holds."""
    check(name, scalar)
    number = scalar.item()
    if not isinstance(number, int | float):
        _core.refuse(name, type(scalar), "is no plain value; send its real and imaginary parts", False)
    return number


def leaf(
    name: str, value: Any, pages: _core.PageList | None, borrowed: bool
) -> tuple[Leaf, Conversion | None]:
    """Copies nothing. If there is a conversion, the leaf is good only for checks, and its result is sent.

    Memory that is `borrowed` is used in place, and so needs no conversion or is refused.
    """
    kind, numpy = type(value), sys.modules.get("numpy")
    try:
        if numpy is not None and kind is numpy.ndarray and _has_buffer_format(value.dtype):
            is_foreign = value.base is not None and _is_foreign(numpy.ndarray, value)
            return (name, value, None, pages, kind, None, is_foreign), None
        torch = sys.modules.get("torch")
        if torch is not None and isinstance(value, torch.Tensor):
            exporter, dtype, storage, is_foreign, conversion = _from_torch(torch, value, borrowed)
        else:
            exporter, dtype, storage, is_foreign, conversion = _from_other(numpy, torch, value, borrowed)
        return (name, exporter, dtype, pages, kind, storage, is_foreign), conversion
    except _Unfit as unfit:
        problem, is_device = str(unfit), isinstance(unfit, _OnOtherDevice)
    except Error:
        raise
    except Exception as error:  # Each library has errors of its own for this.
        problem = f"does not share its memory ({error}); convert it to a dense NumPy array or torch tensor"
        is_device = False
    _core.refuse(name, kind, problem, is_device)


def check(name: str, value: Any) -> None:
    """For an array or tensor whose elements Python is about to read: refuses one that would crash it."""
    numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
    is_numpy = (
        numpy is not None and isinstance(value, numpy.ndarray | numpy.generic) and value.dtype != object
    )
    is_torch = torch is not None and isinstance(value, torch.Tensor)
    if is_torch and is_dtensor(value):
        _core.refuse(name, type(value), "is spread over ranks; pass its .to_local() or .full_tensor()", False)
    if is_numpy or (is_torch and value.device.type in ("cpu", "cuda", "meta")):
        _core.checked(b"", [leaf(name, value, None, False)[0]])


def follow_record_stream() -> None:
    """torch's `record_stream` does nothing for memory that torch has not allocated, so a slot would return
    while a side stream still uses it. From now on that call also reaches the slot."""
    if (torch := sys.modules.get("torch")) is not None:
        _wrap_record_stream(torch.Tensor)


@functools.cache
def _wrap_record_stream(tensor_type: Any) -> None:
    own = tensor_type.record_stream

    @functools.wraps(own)
    def record_stream(self: Any, *arguments: object, **keywords: object) -> None:
        own(self, *arguments, **keywords)
        try:
            address = self.untyped_storage().data_ptr()
        except RuntimeError:  # A subclass that wraps other tensors has no storage.
            return
        _core.record_stream_at(address, *arguments, *keywords.values())

    tensor_type.record_stream = record_stream


def _from_other(numpy: Any, torch: Any, value: Any, borrowed: bool) -> _Memory:
    if numpy is not None and isinstance(value, numpy.ndarray | numpy.generic):
        return _from_numpy(numpy, value, borrowed)
    if isinstance(value, _core.Tensor) and value.device != "cpu" and _uses_cuda(torch):
        return _on_current_stream(torch, value, value.device), None, None, False, None
    if isinstance(value, _OWNING_TYPES):
        return value, None, None, False, None
    if hasattr(type(value), "__dataclass_fields__") and not is_tensor(value):
        raise _Unfit("is a dataclass that is not registered; call towline.register_type for it at both ends")
    return _from_dlpack(value, borrowed) if hasattr(value, "__dlpack__") else value, None, None, True, None


@functools.lru_cache
def _has_buffer_format(dtype: Any) -> bool:
    return dtype.isnative and dtype.char in "?bhilqBHILQefdFD"


@functools.cache
def _check_dtype(dtype: object) -> None:
    try:
        _core.item_size(str(dtype))
    except InvalidArgument as error:
        raise _Unfit(f"cannot be moved: {error}") from None


def _is_foreign(ndarray: type[Any], array: Any) -> bool:
    owner = array.base
    while isinstance(owner, ndarray):
        owner = owner.base
    if owner is None:
        return False
    if type(owner) is memoryview:
        # It keeps an mmap open. The file can still be cut short, but asking would slow a small call.
        kind = type(owner.obj)
        return array.nbytes > _SMALL_BYTES if kind is mmap.mmap else kind not in _OWNING_TYPES
    # NumPy's reference does not keep an mmap open, and other memory may have come to its address.
    if isinstance(owner, mmap.mmap) and owner.closed:
        raise _Unfit("lies in an mmap that has been closed; keep that open, or copy the array while it is")
    return True


def _from_numpy(numpy: Any, value: Any, borrowed: bool) -> _Memory:
    if isinstance(value, numpy.ndarray):
        _check_subclass(numpy, value)
    elif borrowed:
        raise _Unfit("cannot be used in place, as a NumPy scalar is read-only; use an array of shape ()")
    array = numpy.asarray(value)
    dtype, conversion = array.dtype, None
    _check_dtype(dtype.name)
    if not dtype.isnative:
        if borrowed:
            raise _Unfit(f"is big-endian, so it cannot be used in place; use astype({dtype.name!r})")
        conversion = functools.partial(_in_native_order, numpy, array)
    is_foreign = _is_foreign(numpy.ndarray, array)
    if _has_buffer_format(dtype):
        return array, None, None, is_foreign, None
    # The types of ml_dtypes have neither DLPack nor a buffer format.
    bits = array.view(f"u{dtype.itemsize}" if dtype.itemsize <= 8 else "D")
    return bits, dtype.name, None, is_foreign, conversion


def _check_subclass(numpy: Any, array: Any) -> None:
    kind = type(array)
    if kind is numpy.ndarray or kind is numpy.memmap:
        return
    if hasattr(array, "mask"):
        raise _Unfit("would lose its mask; send its .data and its .mask, or its .filled()")
    if getattr(array, "__dict__", None) or any(
        getattr(kind, hook) is not getattr(numpy.ndarray, hook) for hook in _NUMPY_HOOKS
    ):
        raise _Unfit("means more than its elements; pass numpy.asarray() of it if those are enough")


def span(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """The distance from the first element to the last, for strides that are not negative."""
    return sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))


def _in_native_order(numpy: Any, array: Any) -> object:
    """A view that repeats its elements, such as a broadcast, still does."""
    native, size = array.dtype.newbyteorder("="), array.itemsize
    flips = tuple(slice(None, None, -1 if stride < 0 else 1) for stride in array.strides)
    forward = array[(*flips, ...)]
    count = span(forward.shape, forward.strides) // size + 1
    if not 0 < count < array.size or any(stride % size for stride in forward.strides):
        return array.astype(native)
    as_strided = numpy.lib.stride_tricks.as_strided
    return as_strided(as_strided(forward, (count,), (size,)).astype(native), array.shape, forward.strides)[
        flips
    ]


def _from_dlpack(value: Any, borrowed: bool) -> object:
    kind, index = value.__dlpack_device__() if hasattr(value, "__dlpack_device__") else (None, 0)
    order = {"stream": _core.spare_stream(index)} if kind == _DLPACK_CUDA else {}
    newest: dict[str, object] = {"max_version": _DLPACK_VERSION}
    # A producer raises TypeError for the keywords that are newer than it is.
    for options in [{**newest, "copy": False}, newest] if borrowed else [newest]:
        try:
            capsule = value.__dlpack__(**options, **order)
            break
        except TypeError:
            pass
    else:
        capsule = value.__dlpack__(**order)
    return _core.OnStream(capsule, order["stream"], index) if order else capsule


def _from_torch(torch: Any, tensor: Any, borrowed: bool) -> _Memory:
    kind = type(tensor)
    if kind is not torch.Tensor and kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        if not is_dtensor(tensor):
            raise _Unfit("keeps its values elsewhere than in its own storage; pass its plain tensors")
        if any(placement.is_partial() for placement in tensor.placements):
            raise _Unfit(
                "has a Partial placement, so its shard holds only a term of each value; redistribute() it "
                "first, or pass its .to_local() if you want that term"
            )
        return _from_torch(torch, local_shard(tensor), borrowed)
    is_cpu = tensor.is_cpu
    if not (is_cpu or tensor.is_cuda):
        cure = "give it memory with to_empty()" if tensor.is_meta else "pass its .cpu()"
        raise _OnOtherDevice(f"is on {tensor.device}, and Towline moves host and CUDA memory only; {cure}")
    conversion = None
    # These views keep their sign in a flag, which DLPack drops.
    if tensor.is_conj() or tensor.is_neg():
        if borrowed:
            raise _Unfit("is a conjugate or negated view, so it cannot be used in place; resolve it first")
        conversion = functools.partial(_resolved, tensor.detach())
    try:
        storage = tensor.untyped_storage()
        held = storage, storage.data_ptr(), storage.nbytes()
        exporter = torch.to_dlpack(tensor)
    except (BufferError, RuntimeError) as error:
        raise _Unfit(f"does not share its memory; {_torch_cure(torch, tensor, error)}") from None
    if not is_cpu:
        exporter = _on_current_stream(torch, exporter, tensor.device)
    elif _uses_cuda(torch) and tensor.is_pinned():  # A copy to or from it may still be under way.
        exporter = _on_current_stream(torch, exporter, None)
    _check_dtype(tensor.dtype)  # DLPack would pass some off as others, such as uint4 as uint8.
    return exporter, None, held, not storage.resizable(), conversion


def _torch_cure(torch: Any, tensor: Any, error: Exception) -> str:
    if tensor.is_nested:
        return "it is nested, so pass its .unbind()"
    if tensor.is_quantized:
        return "it is quantized, so pass its .dequantize(), or its .int_repr() and scales"
    if tensor.layout != torch.strided:
        return f"its layout is {tensor.layout}, so pass its .to_dense()"
    return f"pass a plain dense tensor, outside of any torch.func transform ({error})"


def _resolved(tensor: Any) -> Any:
    """A view that repeats its elements, such as a broadcast, still does."""
    count = span(tensor.shape, tensor.stride()) + 1
    if not 0 < count < tensor.numel():
        return tensor.resolve_conj().resolve_neg()
    return _resolved(tensor.as_strided((count,), (1,))).as_strided(tensor.shape, tensor.stride())


def _uses_cuda(torch: Any) -> bool:
    return hasattr(torch, "cuda") and bool(torch.cuda.is_initialized())


def _on_current_stream(torch: Any, exporter: object, device: object) -> object:
    stream = torch.cuda.current_stream(device)
    return _core.OnStream(exporter, stream.cuda_stream, stream.device.index)
