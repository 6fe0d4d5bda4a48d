"""What torch and NumPy need beyond DLPack and the buffer protocol. Neither is imported unless asked for."""

import importlib
import sys
from typing import Any

from towline import _core
from towline._errors import Error, InvalidArgument, Unavailable


def is_numpy_scalar(value: object) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.number | numpy.bool_)


def exporter(value: Any, *, borrowed: bool) -> tuple[object, str | None]:
    """An object that the core can read `value` from, and its dtype if that object cannot say.

    Unless `borrowed`, the object may be a copy.
    """
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    try:
        if numpy is not None and isinstance(value, numpy.ndarray | numpy.generic):
            if borrowed and not isinstance(value, numpy.ndarray):
                raise InvalidArgument("a NumPy scalar is read-only; use an array of shape ()")
            return _from_numpy(numpy.asarray(value), borrowed)
        if torch is not None and isinstance(value, torch.Tensor):
            return torch.to_dlpack(_plain_torch(value, borrowed)), None
        if isinstance(value, _core.Tensor) or not hasattr(value, "__dlpack__"):
            return value, None
        try:
            return value.__dlpack__(max_version=(1, 1)), None
        except TypeError:
            return value.__dlpack__(), None
    except Error:
        raise
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InvalidArgument(f"a {type(value).__name__} does not share its memory: {error}") from error


def _from_numpy(array: Any, borrowed: bool) -> tuple[object, str | None]:
    dtype = array.dtype
    if not dtype.isnative:
        if borrowed:
            raise InvalidArgument(
                f"an array of dtype {dtype.str} is big-endian, so it cannot be used in place"
            )
        return _from_numpy(array.astype(dtype.newbyteorder("=")), borrowed)
    if dtype.char in "?bhilqBHILQefdFD":
        return array, None
    # The types of ml_dtypes have neither DLPack nor a buffer format.
    return array.view(f"u{_core.item_size(dtype.name)}"), dtype.name


def _plain_torch(tensor: Any, borrowed: bool) -> Any:
    if not tensor.is_cpu:
        raise Unavailable(f"a tensor is on {tensor.device}, and Towline moves host memory only")
    # These views keep their sign in a flag, which DLPack drops.
    if tensor.is_conj() or tensor.is_neg():
        if borrowed:
            raise InvalidArgument("a conjugate or negated view cannot be used in place; resolve it first")
        tensor = tensor.resolve_conj().resolve_neg()
    return tensor.detach() if tensor.requires_grad else tensor


def _module(name: str, purpose: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise Unavailable(f"{purpose} needs the package {name}") from error


def to_numpy(tensor: _core.Tensor) -> Any:
    array = _module("numpy", "Tensor.numpy()").asarray(tensor)
    if array.dtype.name == tensor.dtype:
        return array
    dtype = getattr(_module("ml_dtypes", f"{tensor.dtype} in NumPy"), tensor.dtype, None)
    if dtype is None:
        raise InvalidArgument(f"NumPy has no dtype {tensor.dtype}")
    return array.view(dtype)


def to_torch(tensor: _core.Tensor) -> Any:
    return _module("torch", "Tensor.torch()").from_dlpack(tensor)
