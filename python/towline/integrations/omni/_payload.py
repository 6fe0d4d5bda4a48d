"""Turns a stage's payload into a Towline item, and back.

An object arrives as from vllm-omni's own connectors, as it takes their MessagePack serializer, which
unpickles nothing. Its tensors travel beside the message, so that they are not copied into it.
"""

from typing import Any

import torch
from msgspec import msgpack
from vllm_omni.distributed.omni_connectors.utils.serialization import OmniMsgpackDecoder, OmniMsgpackEncoder

from towline import Tensor
from towline.integrations._devices import within_reach

_TENSOR = 1
_encode_other = OmniMsgpackEncoder().encoder.enc_hook


def pack(data: object) -> tuple[object, int]:
    """The item, and its size in bytes."""
    if isinstance(data, torch.Tensor | Tensor):
        return _sendable(data), data.nbytes
    if isinstance(data, bytes | bytearray | memoryview):
        view = memoryview(data)
        return {"bytes": view}, view.nbytes
    tensors: list[torch.Tensor | Tensor] = []

    def encode(value: object) -> object:
        if not isinstance(value, torch.Tensor | Tensor):
            return _encode_other(value)
        tensors.append(_sendable(value))
        return msgpack.Ext(_TENSOR, (len(tensors) - 1).to_bytes(4, "little"))

    message = msgpack.encode(data, enc_hook=encode)
    size = len(message) + sum(tensor.nbytes for tensor in tensors)
    return {"message": memoryview(message), "tensors": tensors}, size


def unpack(item: Any, *, is_crowded: bool, is_plain_host: bool) -> tuple[Any, int]:
    """The payload, and its size in bytes. Its tensors are views of the pool where that is safe."""
    if isinstance(item, Tensor):
        if not is_plain_host and item.device == "cpu":  # The slot must outlast a queued copy to the GPU.
            item.record_stream(torch.cuda.current_stream())
        return _finished(item.torch().clone()) if is_crowded else item.torch(), item.nbytes
    if "bytes" in item:
        return bytes(item["bytes"]), item["bytes"].nbytes
    message, tensors = item["message"], item["tensors"]
    # Stages expect an object's tensors on the host, and drop them as soon as they have queued a copy to the
    # GPU. From pinned memory that copy would run after the slot had returned.
    copy = is_crowded or not is_plain_host
    decoder = OmniMsgpackDecoder()
    decoder.decoder = msgpack.Decoder(
        ext_hook=lambda _, index: tensors[int.from_bytes(index, "little")].torch().to("cpu", copy=copy)
    )
    payload = decoder.decode(memoryview(message) if message.device == "cpu" else bytes(message))
    return payload, message.nbytes + sum(tensor.nbytes for tensor in tensors)


def _sendable(tensor: torch.Tensor | Tensor) -> torch.Tensor | Tensor:
    # The node would give the GPU's queued work only `put_timeout`.
    return tensor if isinstance(tensor, Tensor) else _finished(within_reach(tensor))


def _finished(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_cpu:
        torch.cuda.current_stream(tensor.device).synchronize()
    return tensor
