"""Turns a stage's payload into a Towline item, and back.

An object arrives as from vllm-omni's own connectors, as it takes their MessagePack serializer, which
unpickles nothing. Its tensors travel beside the message, so that they are not copied into it.
"""

from typing import Any

import torch
from msgspec import msgpack
from vllm_omni.distributed.omni_connectors.utils.serialization import OmniMsgpackDecoder, OmniMsgpackEncoder

from towline import InvalidArgument, Tensor
from towline.integrations._devices import within_reach

_TENSOR = 1
_encode_other = OmniMsgpackEncoder().encoder.enc_hook


class Buffer:
    """Packed KV, in the form that vllm-omni's KV manager reads in place. It would copy a host tensor."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor: torch.Tensor | None = tensor

    @property
    def tensor(self) -> torch.Tensor:
        if (tensor := self._tensor) is None:
            raise InvalidArgument("the buffer has been released")
        return tensor

    def release(self) -> None:
        """Gives the room back to the pool. A view that is still held keeps it, and stays intact."""
        self._tensor = None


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


def unpack(item: Any, *, is_crowded: bool, is_plain_host: bool, is_kv: bool) -> tuple[Any, int]:
    """The payload, and its size in bytes. Its tensors are views of the pool where that is safe."""
    if is_kv and (packed := _packed(item)) is not None:
        return Buffer(_lone(packed, is_crowded, is_plain_host)), packed.nbytes
    if isinstance(item, Tensor):
        return _lone(item, is_crowded, is_plain_host), item.nbytes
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


def _packed(item: Any) -> Tensor | None:
    """The KV manager sends `bytes` from the host, and a flat tensor of bytes from an accelerator."""
    if isinstance(item, Tensor):
        return item if item.dtype == "uint8" and len(item.shape) == 1 else None
    packed: Tensor | None = item.get("bytes")
    return packed


def _lone(tensor: Tensor, is_crowded: bool, is_plain_host: bool) -> torch.Tensor:
    if not is_plain_host and tensor.device == "cpu":  # The slot must outlast a queued copy to the GPU.
        tensor.record_stream(torch.cuda.current_stream())
    view: torch.Tensor = tensor.torch()
    return _finished(view.clone()) if is_crowded else view


def _sendable(tensor: torch.Tensor | Tensor) -> torch.Tensor | Tensor:
    # The node would give the GPU's queued work only `put_timeout`.
    return tensor if isinstance(tensor, Tensor) else _finished(within_reach(tensor))


def _finished(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_cpu:
        torch.cuda.current_stream(tensor.device).synchronize()
    return tensor
