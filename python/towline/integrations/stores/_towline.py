"""The client of `towline store`."""

import contextlib
import uuid
from collections.abc import Mapping
from typing import Any

import torch

import towline
from towline._adapting import open_client
from towline.integrations.stores._backend import Found, Rejected, Shape, empty
from towline.integrations.stores._url import Url


class TowlineBackend:
    def __init__(self, url: Url, dtype: torch.dtype, timeout: float, access: Mapping[str, Any]) -> None:
        url.allow_only_an_address()
        url.allow_only(())
        if not (url.parts.hostname and url.parts.port):
            raise towline.InvalidArgument(
                "the store's URL needs a host and a port, as in towline://host:7100", reason="bad_setting"
            )
        self._address = url.address
        self._dtype = dtype
        self._timeout = timeout
        # An entry lies in the store for long and serves many requests, so its checksum is worth the time.
        self._node = open_client(checksum=True, **access)

    def connect(self) -> None:
        with contextlib.suppress(towline.NotFound):
            self._finish(self._node.get_async(self._address, f"probe/{uuid.uuid4()}", timeout=0))

    def read(self, wanted: Mapping[str, Shape]) -> Found:
        ops: dict[str, towline.Op] = {}
        try:
            for key, shape in wanted.items():
                try:
                    out = empty(shape, self._dtype)
                    ops[key] = self._node.get_async(self._address, key, out=out, timeout=0)
                except (Rejected, towline.InvalidArgument) as error:
                    yield key, Rejected(error)
            for key, op in ops.items():
                try:
                    yield key, self._finish(op)
                except towline.NotFound:
                    pass
                except (towline.InvalidArgument, towline.Expired, towline.Corrupt) as error:
                    yield key, Rejected(error)
        finally:
            for op in ops.values():
                op.cancel()

    def write(self, key: str, tensor: torch.Tensor) -> None:
        try:
            delivery = str(uuid.uuid4())
            self._finish(self._node.push(self._address, delivery, tensor, content=key, copy=False, timeout=0))
        except (towline.PoolFull, towline.InvalidArgument, towline.Corrupt) as error:
            raise Rejected(error) from error

    def close(self, timeout: float) -> None:
        self._node.close(timeout=0)

    def _finish(self, op: towline.Op) -> Any:
        try:
            return op.result(self._timeout)
        except towline.Pending:
            op.cancel()
            raise towline.Timeout(f"no answer within {self._timeout:g} s", reason="no_answer") from None
