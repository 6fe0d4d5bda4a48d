"""An entry's bytes in Redis, as docs/integrations/store.md has them. Every release must read version 1."""

import struct
import zlib

import torch

from towline.integrations.stores._backend import Rejected, Shape, bytes_of, empty

_MAGIC = b"TOWL"
_VERSION = 1
_FRONT = struct.Struct("<4sII")  # Magic, version, and the checksum of the key and of all that follows.
_LAYOUT = struct.Struct("<20sQQ")  # Dtype, tokens, width.
HEADER_BYTES = _FRONT.size + _LAYOUT.size


def encode(key: str, tensor: torch.Tensor) -> bytes:
    layout, rows = _layout((tensor.shape[0], tensor.shape[1]), tensor.dtype), bytes_of(tensor)
    return b"".join((_FRONT.pack(_MAGIC, _VERSION, _checksum(key, layout, rows)), layout, rows))


def decode(key: str, value: bytes, shape: Shape, dtype: torch.dtype) -> torch.Tensor:
    tensor = empty(shape, dtype)
    if len(value) != HEADER_BYTES + tensor.nbytes:
        raise Rejected(f"it has {len(value)} bytes, not {HEADER_BYTES + tensor.nbytes}")
    magic, version, checksum = _FRONT.unpack_from(value)
    layout, rows = value[_FRONT.size : HEADER_BYTES], memoryview(value)[HEADER_BYTES:]
    if magic != _MAGIC:
        raise Rejected("Towline did not write it")
    if version != _VERSION:
        raise Rejected(f"it has version {version}, which this release does not know")
    if checksum != _checksum(key, layout, rows):
        raise Rejected("its checksum is wrong")
    if layout != _layout(shape, dtype):
        raise Rejected(f"it is not {dtype} of shape {shape}")
    bytes_of(tensor)[:] = rows
    return tensor


def _layout(shape: Shape, dtype: torch.dtype) -> bytes:
    return _LAYOUT.pack(str(dtype).removeprefix("torch.").encode(), *shape)


def _checksum(key: str, layout: bytes, rows: memoryview) -> int:
    return zlib.crc32(rows, zlib.crc32(key.encode() + layout))
