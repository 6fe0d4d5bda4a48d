"""Turns a stage's payload into a Towline item, and back.

An object arrives as from vllm-omni's own connectors, as it takes their MessagePack serializer, which
unpickles nothing. Its tensors travel beside the message, so that they are not copied into it.
"""

from typing import Any

import torch
from msgspec import msgpack
from vllm_omni.distributed.omni_connectors.utils.serialization import OmniMsgpackDecoder, OmniMsgpackEncoder

from towline import Tensor

_TENSOR = 1
_encode_other = OmniMsgpackEncoder().encoder.enc_hook


def pack(data: object) -> tuple[object, int]:
    """The item, and its size in bytes."""
    if isinstance(data, torch.Tensor | Tensor):
        return _on_host(data), data.nbytes
    if isinstance(data, bytes | bytearray | memoryview):
        view = memoryview(data)
        return {"bytes": view}, view.nbytes
    tensors: list[torch.Tensor | Tensor] = []

    def encode(value: object) -> object:
        if not isinstance(value, torch.Tensor | Tensor):
            return _encode_other(value)
        tensors.append(_on_host(value))
        return msgpack.Ext(_TENSOR, (len(tensors) - 1).to_bytes(4, "little"))

    message = msgpack.encode(data, enc_hook=encode)
    size = len(message) + sum(tensor.nbytes for tensor in tensors)
    return {"message": memoryview(message), "tensors": tensors}, size


def unpack(item: Any, *, detach: bool) -> tuple[Any, int]:
    """The payload, and its size in bytes. Its tensors are views of the pool, unless `detach`."""

    def to_torch(tensor: Tensor) -> Any:
        return tensor.torch().clone() if detach else tensor.torch()

    if isinstance(item, Tensor):
        return to_torch(item), item.nbytes
    if "bytes" in item:
        return bytes(item["bytes"]), item["bytes"].nbytes
    message, tensors = item["message"], item["tensors"]
    decoder = OmniMsgpackDecoder()
    decoder.decoder = msgpack.Decoder(
        ext_hook=lambda _, index: to_torch(tensors[int.from_bytes(index, "little")])
    )
    return decoder.decode(memoryview(message)), message.nbytes + sum(tensor.nbytes for tensor in tensors)


def _on_host(tensor: torch.Tensor | Tensor) -> torch.Tensor | Tensor:
    return tensor if isinstance(tensor, Tensor) or tensor.is_cpu else tensor.detach().cpu()
