"""Finds the tensors in a .safetensors or .npy file, and reads them. It needs the extra `files`."""

import contextlib
import math
import os
import stat
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import safetensors

from towline import InvalidArgument, _core, _limits
from towline._text import counted, shortened
from towline.cli.stored import Stored

_CHUNK_BYTES = 1 << 20
_MAX_BYTES = 2**56
_OTHER_FORMATS = {
    b"version https://git-lfs": "a Git LFS pointer, not the data; fetch that with 'git lfs pull'",
    b"PK\x03\x04": "a zip archive, such as .npz or a torch checkpoint; save a .safetensors or .npy file",
    b"\x1f\x8b\x08": "compressed with gzip; unpack it first",
    b"GGUF": "a GGUF model, not a .safetensors or .npy file",
}
_SAFETENSORS_DTYPES = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": "float4_e2m1fn_x2",
}
# By NumPy's letter for a kind of dtype.
_OTHER_KINDS = {
    "O": "pickled Python objects, which Towline never loads",
    "S": "strings",
    "U": "strings",
    "M": "dates",
    "m": "time spans",
    "V": "untyped bytes, which is how NumPy saves bfloat16 and float8; .safetensors keeps those types",
}


class Contents(NamedTuple):
    tensors: list[Stored]
    notes: list[str]  # Where the tensors differ from what a reader of the file would expect.


class _BadFile(Exception):
    """Says what is wrong with a file, but not which file."""


def describe(path: str) -> Contents:
    """Reads and checks the header. The content tells the format, whatever the suffix."""
    with _reading(path), open(path, "rb") as file:
        size, start = os.fstat(file.fileno()).st_size, file.read(256)
        if not start:
            raise _BadFile("it is empty")
        if start.startswith(np.lib.format.MAGIC_PREFIX):
            return _npy(file, size, os.fsencode(os.path.basename(path)).decode(errors="backslashreplace"))
        if start[8:].lstrip().startswith(b"{"):  # That format has no magic number, only a length and JSON.
            return _safetensors(path, size)
        for magic, what in _OTHER_FORMATS.items():
            if start.startswith(magic):
                raise _BadFile(f"it is {what}")
        raise _BadFile(f"it is neither a .safetensors nor a .npy file: it starts with {start[:16]!r}")


def chunks(path: str, tensor: Stored) -> Iterator[bytes]:
    """The tensor's bytes in this machine's byte order, a bounded number at a time.

    They are read as plain bytes, because safetensors cannot give float8 or float4 without torch.
    """
    with _reading(path), open(path, "rb") as file:
        file.seek(tensor.offset)
        for left in range(tensor.nbytes, 0, -_CHUNK_BYTES):
            wanted = min(left, _CHUNK_BYTES)
            chunk = file.read(wanted)
            if len(chunk) < wanted:
                raise _BadFile("it was truncated while it was being read")
            yield np.frombuffer(chunk, tensor.dtype).byteswap().tobytes() if tensor.is_swapped else chunk


@contextlib.contextmanager
def _reading(path: str) -> Iterator[None]:
    """Puts the file's name on whatever goes wrong."""
    try:
        mode = os.stat(path).st_mode  # Before opening, which for a pipe waits for a writer.
        if stat.S_ISDIR(mode):
            raise _BadFile("it is a directory; name a .safetensors or .npy file")
        if not stat.S_ISREG(mode):
            raise _BadFile("it is a pipe, socket or device, not a regular file")
        yield
    except (_BadFile, OSError) as error:
        raise InvalidArgument(f"cannot read '{path}': {getattr(error, 'strerror', None) or error}") from None


def _safetensors(path: str, size: int) -> Contents:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            slices = {name: file.get_slice(name) for name in file.offset_keys()}
            described = [(name, one.get_dtype(), one.get_shape()) for name, one in slices.items()]
    except safetensors.SafetensorError as error:
        raise _BadFile(
            f"it is truncated or damaged (safetensors says: {shortened(str(error), 200)})"
        ) from None
    if not described:
        raise _BadFile("it holds no tensors")
    # The library has checked that the tensors follow each other without a gap, up to the end of the file.
    tensors, end = [], size
    for name, code, shape in reversed(described):
        title = f"the tensor '{shortened(name)}'"
        if code not in _SAFETENSORS_DTYPES:
            raise _BadFile(f"{title} has the dtype {code}, which Towline does not move")
        if code == "F4":  # The file counts 4-bit numbers; Towline, like torch, counts pairs of them.
            if not shape or shape[-1] % 2:
                raise _BadFile(f"{title} holds 4-bit numbers, and its rows are not whole bytes")
            shape[-1] //= 2
        _check_shape(shape, title)
        dtype = _SAFETENSORS_DTYPES[code]
        end -= math.prod(shape) * _core.item_size(dtype)
        tensors.append(Stored(name, dtype, tuple(shape), end))
    return Contents(tensors[::-1], [])


def _npy(file: BinaryIO, size: int, name: str) -> Contents:
    shape, is_fortran, dtype = _npy_header(file)
    if dtype.names is not None:
        raise _BadFile("its array has a structured dtype; save each field as an array of its own")
    if dtype.kind not in "biufc" or dtype.type in (np.longdouble, np.clongdouble):
        kind = _OTHER_KINDS.get(dtype.kind, "elements of a type that Towline does not move")
        raise _BadFile(f"its dtype '{dtype.str}' holds {kind}")
    _check_shape(shape, "its array")
    notes = []
    if is_fortran and len(shape) > 1:
        shape = shape[::-1]
        notes.append("The array is in Fortran order, so it moves as its transpose, which has the same bytes.")
    if not dtype.isnative:
        notes.append("The array's elements are converted to this host's byte order.")
    tensor = Stored(name, dtype.name, shape, file.tell(), not dtype.isnative)
    end = tensor.offset + tensor.nbytes
    if size < end:
        raise _BadFile(f"it is truncated: it has {size:,} bytes, and its array would end at byte {end:,}")
    if size > end:
        notes.append(
            f"Like numpy.load, the demo leaves out {counted(size - end, 'byte')} after the first array."
        )
    return Contents([tensor], notes)


def _npy_header(file: BinaryIO) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Not `np.load` with `mmap_mode`, which crashes the process on some damaged shapes."""
    file.seek(0)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # NumPy warns of a file that Python 2 wrote.
            major, minor = np.lib.format.read_magic(file)
            if major == 1:
                return np.lib.format.read_array_header_1_0(file)
            if major in (2, 3):  # They differ only in how the names of fields are encoded.
                return np.lib.format.read_array_header_2_0(file)
    except Exception as error:  # NumPy passes on whatever Python's parser raises for the header.
        said = shortened(str(error), 200) or type(error).__name__
        raise _BadFile(f"its header is truncated or damaged (NumPy says: {said})") from None
    raise _BadFile(f"its .npy version is {major}.{minor}, and Towline reads versions 1 to 3")


def _check_shape(shape: Sequence[int], owner: str) -> None:
    if any(type(extent) is not int or extent < 0 for extent in shape):
        raise _BadFile(f"the shape of {owner} is not a list of whole numbers from 0 up")
    if len(shape) > _limits.DIMENSIONS:
        raise _BadFile(f"{owner} has {len(shape)} dimensions; the limit is {_limits.DIMENSIONS}")
    if math.prod(max(extent, 1) for extent in shape) > _MAX_BYTES:
        raise _BadFile(f"the shape of {owner} is too large for any memory")
