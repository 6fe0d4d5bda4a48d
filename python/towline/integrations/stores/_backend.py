"""What each kind of store provides."""

import ctypes
from collections.abc import Generator, Mapping
from typing import Protocol, TypeAlias

import torch

Shape: TypeAlias = tuple[int, int]


class Rejected(Exception):
    """The store works, but not for this entry. Any other exception means that it is out of order."""


Found: TypeAlias = Generator[tuple[str, torch.Tensor | Rejected], None, None]


class Backend(Protocol):
    """One thread connects and reads, and another writes. Both may block, but not for ever."""

    def connect(self) -> None:
        """Returns once the store has answered."""

    def read(self, wanted: Mapping[str, Shape]) -> Found:
        """Yields the keys that are there, each with a tensor that nothing else will touch."""

    def write(self, key: str, tensor: torch.Tensor) -> None:
        """Stores a contiguous host tensor."""

    def close(self, timeout: float) -> None:
        """May be called while the two threads are blocked."""


def empty(shape: Shape, dtype: torch.dtype) -> torch.Tensor:
    try:
        return torch.empty(shape, dtype=dtype, device="cpu")
    except RuntimeError as error:
        raise Rejected(f"no memory for a tensor of shape {shape}") from error


def size_of(shape: Shape, dtype: torch.dtype) -> int:
    return shape[0] * shape[1] * dtype.itemsize


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """Valid while `tensor` lives. Torch has no buffer protocol, and NumPy has no bfloat16."""
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")
