"""The thread that writes to a store, and the bounds on what waits for it."""

import threading
from dataclasses import dataclass
from typing import Any

import torch

from towline import InvalidArgument
from towline._frameworks import span
from towline.integrations.stores._backend import Backend, Rejected
from towline.integrations.stores._reader import Reader
from towline.integrations.stores._report import Report


@dataclass
class _Snapshot:
    """A contiguous copy, on the device of the original."""

    tensor: torch.Tensor
    ready: Any  # On a device: the event that follows the copy.


class Publisher:
    def __init__(self, backend: Backend, reader: Reader, report: Report, items: int, size: int) -> None:
        self._backend = backend
        self._reader = reader
        self._report = report
        self._max_items = items
        self._max_bytes = size
        self._changed = threading.Condition()
        self._pending: dict[str, int] = {}  # The bytes of each entry, from before it is copied.
        self._queue: dict[str, _Snapshot] = {}  # Those that have been copied. The first is being written.
        self._closed = False
        self.thread = threading.Thread(target=self._run, name="towline-store-write", daemon=True)
        self.thread.start()

    def add(self, key: str, tensor: torch.Tensor) -> bool:
        _check_storage(tensor)
        if not self._reserve(key, tensor.nbytes):
            return False
        snapshot = None
        try:
            snapshot = _take_snapshot(tensor)
        finally:
            with self._changed:
                if snapshot is None or self._closed:
                    self._pending.pop(key, None)
                else:
                    self._queue[key] = snapshot
                self._changed.notify_all()
        return True

    def stats(self) -> dict[str, int]:
        with self._changed:
            return {"pending": len(self._pending), "pending_bytes": sum(self._pending.values())}

    def drain(self, timeout: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._pending, timeout)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._report.count("dropped", len(self._pending))
            self._pending.clear()
            self._queue.clear()
            self._changed.notify_all()

    def _reserve(self, key: str, size: int) -> bool:
        with self._changed:
            if self._closed or key in self._pending or not self._reader.may_work:
                return False
            if len(self._pending) < self._max_items and sum(self._pending.values(), size) <= self._max_bytes:
                self._pending[key] = size
                return True
        bounds = f"{self._max_items} items and {self._max_bytes} bytes"
        self._report.say("is not given an entry", f"{key!r}: at most {bounds} may be pending")
        return False

    def _run(self) -> None:
        self._reader.await_start()
        while self._publish_one():
            pass

    def _publish_one(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._closed)
            if self._closed:
                return False
            key, snapshot = next(iter(self._queue.items()))
        written = self._reader.is_up and self._write(key, snapshot)
        with self._changed:
            if self._queue.pop(key, None):
                del self._pending[key]
                self._report.count("published" if written else "dropped")
            self._changed.notify_all()
        return True

    def _write(self, key: str, snapshot: _Snapshot) -> bool:
        try:
            self._backend.write(key, _on_host(snapshot))
        except Rejected as error:
            self._report.error("did not take an entry", f"{key!r}: {error}")
        except Exception as error:
            self._reader.fail("has failed", error)
        else:
            return True
        return False


def _check_storage(tensor: torch.Tensor) -> None:
    """A copy would keep a wrapper's type, and would read past the end of a storage that is too short."""
    kind = type(tensor)
    if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise InvalidArgument(f"a {kind.__name__} has no storage of its own", hint="pass a plain tensor")
    last = tensor.storage_offset() + span(tensor.shape, tensor.stride())
    if last * tensor.itemsize >= tensor.untyped_storage().nbytes():
        raise InvalidArgument("its storage has been freed or shrunk")


def _take_snapshot(tensor: torch.Tensor) -> _Snapshot:
    """On a device the copy is only queued, ahead of whatever the caller queues next."""
    device = tensor.device
    stream = None if device.type == "cpu" else torch.get_device_module(device).current_stream(device)
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=device).copy_(tensor.detach())
    return _Snapshot(copy, None if stream is None else stream.record_event())


def _on_host(snapshot: _Snapshot) -> torch.Tensor:
    tensor = snapshot.tensor
    if snapshot.ready is None:
        return tensor
    try:
        snapshot.ready.synchronize()
        device = torch.get_device_module(tensor.device)
        # On the default stream the copy would queue behind the model's later work, and hold that up.
        with device.stream(device.Stream(tensor.device)):
            return tensor.cpu()
    except Exception as error:
        raise Rejected(f"it cannot be copied to the host: {error}") from error
