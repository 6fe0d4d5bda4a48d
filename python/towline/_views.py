"""What a `Tensor` becomes in NumPy, in torch and in Python's own operators. The extension calls these."""

import importlib
import math
import operator
import sys
from collections.abc import Callable
from typing import Any

from towline._core import Tensor
from towline._errors import InvalidArgument, Unavailable

_NUMPY_KINDS = ("bool", "int", "uint", "float16", "float32", "float64", "complex64", "complex128")


def module(name: str, purpose: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise Unavailable(f"{purpose} needs the package {name}") from error


def to_numpy(tensor: Tensor) -> Any:
    if tensor.device != "cpu":
        raise InvalidArgument(f"the tensor is on {tensor.device}", hint="use torch(), DLPack or bytes()")
    if tensor.dtype.startswith(_NUMPY_KINDS):
        return module("numpy", "Tensor.numpy()").asarray(memoryview(tensor))
    return _from_bytes(tensor, memoryview(tensor))


def _from_bytes(tensor: Tensor, memory: memoryview | bytes) -> Any:
    dtype: object = tensor.dtype
    if not tensor.dtype.startswith(_NUMPY_KINDS):
        dtype = getattr(module("ml_dtypes", f"{tensor.dtype} in NumPy"), tensor.dtype, None)
    if dtype is None:
        raise InvalidArgument(f"NumPy has no dtype {tensor.dtype}", hint="use torch()")
    return module("numpy", "Tensor.numpy()").frombuffer(memory, dtype).reshape(tensor.shape)


def to_array(tensor: Tensor, dtype: object, copy: bool | None) -> Any:
    array = to_numpy(tensor)
    return array.astype(array.dtype if dtype is None else dtype, copy=bool(copy))


def to_torch(tensor: Tensor) -> Any:
    return module("torch", "Tensor.torch()").from_dlpack(tensor)


def to_torch_copy(tensor: Tensor) -> Any:
    return to_torch(tensor).clone()


def _values(tensor: Tensor) -> Any:
    """A NumPy array for reading, wherever the tensor lies."""
    return to_numpy(tensor) if tensor.device == "cpu" else _from_bytes(tensor, bytes(tensor))


def _is_bytes(tensor: Tensor) -> bool:
    return tensor.dtype == "uint8" and len(tensor.shape) == 1


def _number(tensor: Tensor) -> Any:
    # One byte may have been sent as b"0", which is true, and whose int() is 0.
    if math.prod(tensor.shape) != 1 or _is_bytes(tensor):
        raise TypeError(f"{tensor!r} is not a single number; use its numpy() or torch(), or `is None`")
    return _values(tensor).item()


def to_bool(tensor: Tensor) -> bool:
    return bool(_number(tensor))


def to_int(tensor: Tensor) -> int:
    return int(_number(tensor))


def to_float(tensor: Tensor) -> float:
    return float(_number(tensor))


def to_complex(tensor: Tensor) -> complex:
    return complex(_number(tensor))


def to_text(tensor: Tensor, style: str | None = None) -> str:
    """A scalar reads as its number, since it may go into a key or a name."""
    shown = repr(tensor) if tensor.shape else _values(tensor)[()]
    return str(shown) if style is None else format(shown, style)


def equal(tensor: Tensor, other: object) -> Any:
    return _compare(operator.eq, tensor, other)


def unequal(tensor: Tensor, other: object) -> Any:
    return _compare(operator.ne, tensor, other)


def _compare(comparison: Callable[[Any, Any], Any], tensor: Tensor, other: object) -> Any:
    """Element by element, as arrays do; but as a whole with bytes, which a tensor may have been sent as."""
    if other is None or isinstance(other, str):
        return NotImplemented
    if isinstance(other, bytes | bytearray):
        return comparison(bytes(tensor) if _is_bytes(tensor) else None, other)
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(other, torch.Tensor):
        return comparison(to_torch(tensor), other)
    return comparison(_values(tensor), _values(other) if isinstance(other, Tensor) else other)
