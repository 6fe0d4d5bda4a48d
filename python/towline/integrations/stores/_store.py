"""The store as its callers see it: a cache that may forget or refuse anything, and never raises."""

import atexit
import math
import os
import time
from collections.abc import Mapping
from typing import Any

import torch

from towline import InvalidArgument, _arguments
from towline.integrations import _settings
from towline.integrations.stores import _url
from towline.integrations.stores._backend import Backend, Shape
from towline.integrations.stores._mooncake import MooncakeBackend
from towline.integrations.stores._namespace import Namespace
from towline.integrations.stores._publisher import Publisher
from towline.integrations.stores._reader import Reader
from towline.integrations.stores._redis import RedisBackend
from towline.integrations.stores._report import Report
from towline.integrations.stores._towline import TowlineBackend

# How much longer than a caller the background threads wait, before they give a connection up.
_GRACE_SECONDS = 10
_EXIT_DRAIN_SECONDS = 1
_JOIN_SECONDS = 0.5


class SharedStore:
    """Encoder outputs by identifier. Any thread may call any method.

    Raises InvalidArgument for a wrong URL or bound, and Unavailable if the URL's client is not installed.
    The store itself need not be up. The last four options are for `towline store`, and are those of a Node.
    """

    def __init__(
        self,
        url: str,
        namespace: Namespace,
        *,
        timeout: float = 2,
        max_pending_items: int = 32,
        max_pending_bytes: int | str = "2GiB",
        token: str | None = None,
        token_file: str | os.PathLike[str] | None = None,
        allow_anonymous: bool | None = None,
        encrypt: bool | None = None,
    ) -> None:
        self._namespace = namespace
        self._timeout = _arguments.seconds(timeout, "timeout")
        if not 0 < self._timeout <= 3600:
            raise InvalidArgument(f"the store's timeout must be above 0 and at most 3600 s, not {timeout}")
        items = _arguments.integer(max_pending_items, "max_pending_items")
        if items < 0:
            raise InvalidArgument(f"max_pending_items must not be negative, and is {items}")
        size = _settings.size(max_pending_bytes, "max_pending_bytes")
        if not isinstance(namespace.dtype, torch.dtype):
            raise InvalidArgument(f"the namespace's dtype must be torch's, not {namespace.dtype!r}")

        location = _url.parse(url)
        self._report = Report(location.name, location.secrets)
        access = {
            "token": token,
            "token_file": token_file,
            "allow_anonymous": allow_anonymous,
            "encrypt": encrypt,
        }
        self._backend = _open(location, namespace.dtype, self._timeout + _GRACE_SECONDS, access)
        self._reader = Reader(self._backend, self._report)
        self._publisher = Publisher(self._backend, self._reader, self._report, items, size)
        self._pid = os.getpid()
        atexit.register(self._close_at_exit)

    def load(self, wanted: Mapping[str, tuple[int, int]]) -> dict[str, torch.Tensor]:
        """Takes (tokens, width) by identifier, and returns the hits within `timeout`, as host tensors."""
        identifiers: dict[str, str] = {}
        shapes: dict[str, Shape] = {}
        for identifier, shape in wanted.items():
            try:
                key = self._namespace.key(identifier)
                shapes[key] = _shape(shape)
                identifiers[key] = identifier
            except InvalidArgument as error:
                self._report.error("is not asked for an entry", f"{identifier!r}: {error}")
        hits = self._reader.read(shapes, self._timeout) if shapes else {}
        self._report.count("hits", len(hits))
        self._report.count("misses", len(wanted) - len(hits))
        return {identifiers[key]: tensor for key, tensor in hits.items()}

    def publish(self, identifier: str, tensor: torch.Tensor) -> bool:
        """Queues a copy of `tensor`, which the caller may then reuse. False if it is dropped instead."""
        try:
            _shape(tensor.shape)
            if tensor.dtype != self._namespace.dtype:
                raise InvalidArgument(f"it is {tensor.dtype}, and the namespace {self._namespace.dtype}")
            if self._publisher.add(self._namespace.key(identifier), tensor):
                return True
        except Exception as error:
            self._report.error("is not given a wrong entry", f"{identifier!r}: {error}")
        self._report.count("dropped")
        return False

    def stats(self) -> dict[str, int]:
        # In this order, an entry that is no longer pending has been counted.
        return {**self._publisher.stats(), **self._report.counts(), "available": int(self._reader.is_up)}

    def close(self, timeout: float = 5) -> None:
        """Gives what is pending `timeout`, and drops the rest. Tensors stay valid."""
        if os.getpid() != self._pid:
            return  # A forked child shares its parent's sockets, and has none of its threads.
        timeout = min(max(timeout, 0), 3600)
        deadline = time.monotonic() + timeout
        atexit.unregister(self._close_at_exit)
        self._publisher.drain(timeout)
        self._publisher.close()
        self._reader.close()
        self._backend.close(max(deadline - time.monotonic(), 0))
        for thread in (self._reader.thread, self._publisher.thread):
            thread.join(_JOIN_SECONDS)

    def _close_at_exit(self) -> None:
        self.close(_EXIT_DRAIN_SECONDS)


def _open(url: _url.Url, dtype: torch.dtype, timeout: float, access: Mapping[str, Any]) -> Backend:
    if url.scheme == "towline":
        return TowlineBackend(url, dtype, timeout, access)
    if url.scheme == "mooncake":
        return MooncakeBackend(url, dtype, timeout)
    return RedisBackend(url, dtype, timeout)


def _shape(value: object) -> Shape:
    shape = _arguments.shape(value)
    if len(shape) != 2 or min(shape) < 1 or math.prod(shape) >= 2**48:
        raise InvalidArgument(f"its shape must be (tokens, width), not {tuple(shape)}")
    return shape[0], shape[1]
