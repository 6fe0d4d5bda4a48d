"""The program of the sender and of each receiver: one node, which does what it is asked."""

import hashlib
import os
import time
from collections.abc import Iterator
from typing import Any

import towline
from towline.cli.demo import messages
from towline.cli.demo.messages import Fingerprint

_CHUNK_BYTES = 1 << 20
_ZEROS = memoryview(bytes(_CHUNK_BYTES))
_PATIENCE_SECONDS = 30


class _Worker:
    node: towline.Node
    _data: object
    _offer: towline.Op

    def answer(self, request: messages.Request) -> messages.Reply:
        match request:
            case messages.Start(options):
                self.node = towline.Node(**options)
                return messages.Started(self.node.address)
            case messages.Load():
                return self._load(request)
            case messages.Put(key, readers):
                self._offer = self.node.put(key, self._data, readers=readers, copy=False)
                return messages.Done()
            case messages.Settle():
                self._offer.result(_PATIENCE_SECONDS)
                del self._offer
                return messages.Done()
            case messages.Get():
                return self._get(request)

    def _load(self, request: messages.Load) -> messages.Loaded:
        self._data = None
        self._wait_for_empty_pool()
        tensors = {}
        fingerprints = {}
        for place, stored in request.item.tensors.items():
            if request.path is None:
                chunks = _noise(stored.nbytes)
            else:
                from towline.cli import files  # noqa: PLC0415 - it needs an extra.

                chunks = files.chunks(os.fsdecode(request.path), stored)
            tensors[place] = self.node.empty(stored.shape, stored.dtype)
            fingerprints[place] = Fingerprint(stored.dtype, stored.shape, _fill(tensors[place], chunks))
        self._data = _nested(tensors)
        return messages.Loaded(fingerprints)

    def _get(self, request: messages.Get) -> messages.Got:
        self._wait_for_empty_pool()
        start = time.perf_counter()
        data = self.node.get(request.address, request.key, timeout=_PATIENCE_SECONDS)
        seconds = time.perf_counter() - start
        fingerprints = {
            place: Fingerprint(tensor.dtype, tensor.shape, _digest_and_wipe(tensor))
            for place, tensor in _flattened(data, ())
        }
        path = self.node.stats()["peers"].get(request.address)
        if path is None:
            raise towline.PeerLost(f"{request.address} was lost just after a get")
        return messages.Got(fingerprints, seconds, path["transport"], path["reason"])

    def _wait_for_empty_pool(self) -> None:
        """Slots return in the background, and an item that lands beside the last one may not fit."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while self.node.stats()["pool_bytes_used"]:
            if time.monotonic() > deadline:
                raise towline.PoolFull(f"the last item still holds the pool after {_PATIENCE_SECONDS} s")
            time.sleep(0.001)


def _bytes_of(tensor: towline.Tensor) -> memoryview:
    # A view with a zero in its shape cannot be cast.
    return memoryview(tensor).cast("B") if tensor.nbytes else memoryview(bytearray())


def _noise(size: int) -> Iterator[bytes]:
    return (os.urandom(min(left, _CHUNK_BYTES)) for left in range(size, 0, -_CHUNK_BYTES))


def _fill(tensor: towline.Tensor, chunks: Iterator[bytes]) -> str:
    """Returns the digest of the chunks, not of the pool, so that the check covers the sender's memory too."""
    digest = hashlib.sha256()
    rest = _bytes_of(tensor)
    for chunk in chunks:
        digest.update(chunk)
        rest[: len(chunk)] = chunk
        rest = rest[len(chunk) :]
    return digest.hexdigest()


def _digest_and_wipe(tensor: towline.Tensor) -> str:
    """The next round lands in the same slot, where these bytes would hide any that it failed to write."""
    digest = hashlib.sha256()
    view = _bytes_of(tensor)
    for start in range(0, len(view), _CHUNK_BYTES):
        chunk = view[start : start + _CHUNK_BYTES]
        digest.update(chunk)
        chunk[:] = _ZEROS[: len(chunk)]
    return digest.hexdigest()


def _nested(tensors: dict[str, towline.Tensor]) -> object:
    if "" in tensors:
        return tensors[""]
    root: dict[str, Any] = {}
    for place, tensor in tensors.items():
        *parents, last = place.split("/")
        branch = root
        for key in parents:
            branch = branch.setdefault(key, {})
        branch[last] = tensor
    return root


def _flattened(data: Any, keys: tuple[str, ...]) -> Iterator[tuple[str, towline.Tensor]]:
    if isinstance(data, dict):
        for key, part in data.items():
            yield from _flattened(part, (*keys, key))
    else:
        yield "/".join(keys), data


_worker = _Worker()


def answer(request: messages.Request) -> messages.Reply:
    return _worker.answer(request)
