"""Lists of descriptors: what callers make them of, and how they travel."""

import enum
import sys
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from towline.compat._log import log
from towline.compat.nixl._errors import logged, nixlMismatchError, nixlNotFoundError

Rows = NDArray[np.uint64]
"""Address, length and device, and in a strided list also stride and count."""


class nixl_mem_t(enum.IntEnum):
    DRAM_SEG = 0
    VRAM_SEG = 1
    BLK_SEG = 2
    OBJ_SEG = 3
    FILE_SEG = 4


MEMORY_TYPES = {
    "DRAM": nixl_mem_t.DRAM_SEG,
    "VRAM": nixl_mem_t.VRAM_SEG,
    "FILE": nixl_mem_t.FILE_SEG,
    "BLOCK": nixl_mem_t.BLK_SEG,
    "OBJ": nixl_mem_t.OBJ_SEG,
    "cpu": nixl_mem_t.DRAM_SEG,
    "cuda": nixl_mem_t.VRAM_SEG,
}


def rows_of(array: NDArray[Any], width: int) -> Rows:
    """A copy, as callers reuse their arrays."""
    if array.ndim != 2 or array.shape[1] != width or array.dtype not in (np.uint64, np.int64):
        raise ValueError(
            f"descs must be an N x {width} array of uint64 or int64, not {array.shape} of {array.dtype}"
        )
    return array.astype(np.uint64)


class DescList:
    width: ClassVar[int]

    def __init__(self, type: nixl_mem_t, descs: Any = 0, *, init_size: int = 0) -> None:
        self._type = nixl_mem_t(type)
        self._infos: list[bytes] = []
        if isinstance(descs, int):
            descs = np.zeros((descs or init_size, 3), np.uint64)
        if isinstance(descs, np.ndarray):
            self._rows = rows_of(descs, 3)
            self._infos = [b""] * (len(self._rows) if self.width == 4 else 0)
        else:
            self._rows, self._infos = self._split(descs)
        # What `addDesc` has been given since `rows` was last asked for.
        self._added: list[Rows] = []

    def _split(self, descs: Iterable[Any]) -> tuple[Rows, list[bytes]]:
        descs = list(descs)
        if set(map(type, descs)) - {tuple} and not all(isinstance(desc, tuple) for desc in descs):
            raise TypeError("each descriptor must be a tuple")
        if set(map(len, descs)) - {self.width}:
            raise ValueError(f"each descriptor must have {self.width} elements")
        numbers = descs if self.width == 3 else [desc[:3] for desc in descs]
        infos = [] if self.width == 3 else [as_bytes(desc[3]) for desc in descs]
        try:
            return np.array(numbers, np.uint64).reshape(-1, 3), infos
        except (OverflowError, ValueError) as error:
            raise TypeError(f"a descriptor's numbers must be from 0 to 2**64 - 1: {error}") from None

    @property
    def rows(self) -> Rows:
        if self._added:
            self._rows, self._added = np.concatenate([self._rows, *self._added]), []
        return self._rows

    def getType(self) -> nixl_mem_t:
        return self._type

    def descCount(self) -> int:
        return len(self._rows) + len(self._added)

    def isEmpty(self) -> bool:
        return self.descCount() == 0

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        return (*self.rows[index].tolist(), *([self._infos[index]] if self._infos else []))

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        return map(self.__getitem__, range(self.descCount()))

    def __setitem__(self, index: int, desc: tuple[Any, ...]) -> None:
        self.rows[index], infos = self._split([desc])
        if infos:
            self._infos[index] = infos[0]

    def addDesc(self, desc: tuple[Any, ...]) -> None:
        row, infos = self._split([desc])
        self._added.append(row)
        self._infos += infos

    append = addDesc

    def index(self, desc: tuple[Any, ...]) -> int:
        found = np.flatnonzero((self.rows == self._split([desc])[0]).all(axis=1))
        if not found.size:
            raise nixlNotFoundError(f"{desc} is not in the list")
        return int(found[0])

    def remDesc(self, index: int) -> None:
        self._rows = np.delete(self.rows, index, axis=0)
        if self._infos:
            del self._infos[index]

    def clear(self) -> None:
        self._rows, self._infos, self._added = self._rows[:0], [], []

    def print(self) -> None:
        print(self)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, DescList) or self.width != other.width:
            return NotImplemented
        return (self._type, self._infos) == (other._type, other._infos) and np.array_equal(
            self.rows, other.rows
        )

    __hash__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self.descCount()} in {self._type.name}>"


class nixlXferDList(DescList):
    width = 3


class nixlRegDList(DescList):
    width = 4

    def trim(self) -> nixlXferDList:
        return nixlXferDList(self._type, self.rows)


List = TypeVar("List", nixlXferDList, nixlRegDList)


def as_bytes(text: str | bytes) -> bytes:
    return text.encode() if isinstance(text, str) else bytes(memoryview(text))


def described(kind: type[List], descs: Any, mem_type: str | None) -> List | None:
    """What `get_xfer_descs` and `get_reg_descs` give: None for most bad input, whose cause is logged."""
    if isinstance(descs, kind):
        return descs
    torch = sys.modules.get("torch")
    if isinstance(descs, DescList):
        problem = f"this is a {type(descs).__name__}"
    elif torch is not None and (isinstance(descs, torch.Tensor) or isinstance(descs[0], torch.Tensor)):
        tensors = [descs] if isinstance(descs, torch.Tensor) else descs
        if all(one.is_contiguous() and one.device == tensors[0].device for one in tensors):
            rows = [(one.data_ptr(), one.nbytes, max(one.get_device(), 0)) for one in tensors]
            return kind(MEMORY_TYPES["DRAM" if tensors[0].is_cpu else "VRAM"], np.array(rows, np.uint64))
        problem = "the tensors must be contiguous, and lie on one device"
    elif not isinstance(descs, np.ndarray) and not isinstance(descs[0], tuple):
        problem = f"a {type(descs[0]).__name__} is no descriptor"
    elif mem_type is None:
        problem = "tuples and arrays need a mem_type"
    elif descs.shape[1:] == (3,) if isinstance(descs, np.ndarray) else len(descs[0]) == kind.width:
        return kind(MEMORY_TYPES[mem_type], descs)
    else:
        problem = f"it takes tuples of {kind.width} elements, or an N x 3 array"
    log.error("cannot make a %s: %s", kind.__name__, problem)
    return None


class _Serialized(msgspec.Struct, tag="towline-nixl-list/1"):
    width: int
    memory: nixl_mem_t
    rows: bytes
    infos: list[bytes]


def serialize(descs: DescList) -> bytes:
    if not isinstance(descs, DescList):
        raise TypeError(f"pass what get_xfer_descs or get_reg_descs gives, not a {type(descs).__name__}")
    return msgspec.msgpack.encode(
        _Serialized(descs.width, descs.getType(), descs.rows.tobytes(), descs._infos)
    )


def deserialize(data: bytes) -> DescList:
    try:
        found = msgspec.msgpack.decode(data, type=_Serialized)
        made = (nixlRegDList if found.width == 4 else nixlXferDList)(
            found.memory, np.frombuffer(found.rows, np.uint64).reshape(-1, 3)
        )
        if len(found.infos) != len(made._infos):
            raise ValueError("its columns differ in length")
    except (msgspec.DecodeError, ValueError) as error:
        cause = f"Towline has not serialized this ({error}); if NIXL has, both ends must switch"
        raise logged(nixlMismatchError, cause) from None
    made._infos = found.infos
    return made
