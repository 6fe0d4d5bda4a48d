"""The thread that writes to a store, and the bounds on what waits for it."""

import threading
from dataclasses import dataclass
from typing import Any

import torch

from towline.integrations.stores._backend import Backend, Rejected
from towline.integrations.stores._reader import Reader
from towline.integrations.stores._report import Report


@dataclass
class _Entry:
    tensor: torch.Tensor
    ready: Any  # For a tensor on a device: the event that follows the work that fills it.
    storage: tuple[torch.device, int]
    storage_bytes: int


class Publisher:
    def __init__(self, backend: Backend, reader: Reader, report: Report, items: int, size: int) -> None:
        self._backend = backend
        self._reader = reader
        self._report = report
        self._max_items = items
        self._max_bytes = size
        self._changed = threading.Condition()
        self._pending: dict[str, _Entry] = {}  # The first is being written.
        self._closed = False
        self.thread = threading.Thread(target=self._run, name="towline-store-write", daemon=True)
        self.thread.start()

    def add(self, key: str, tensor: torch.Tensor) -> bool:
        storage = tensor.untyped_storage()
        name = tensor.device, storage.data_ptr()
        entry = _Entry(tensor.detach(), _record_event(tensor), name, storage.nbytes())
        with self._changed:
            if self._closed or key in self._pending or not self._reader.may_work:
                return False
            entries = [*self._pending.values(), entry]
            if len(entries) <= self._max_items and _charge(entries) <= self._max_bytes:
                self._pending[key] = entry
                self._changed.notify_all()
                return True
        bounds = f"{self._max_items} items and {self._max_bytes} bytes"
        self._report.say("is not given an entry", f"{key!r}: at most {bounds} may be pending")
        return False

    def stats(self) -> dict[str, int]:
        with self._changed:
            return {"pending": len(self._pending), "pending_bytes": _charge(list(self._pending.values()))}

    def drain(self, timeout: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._pending, timeout)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._report.count("dropped", len(self._pending))
            self._pending.clear()
            self._changed.notify_all()

    def _run(self) -> None:
        self._reader.await_start()
        while self._publish_one():
            pass

    def _publish_one(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._pending or self._closed)
            if self._closed:
                return False
            key, entry = next(iter(self._pending.items()))
        written = self._reader.is_up and self._write(key, entry)
        with self._changed:
            if self._pending.pop(key, None):
                self._report.count("published" if written else "dropped")
            self._changed.notify_all()
        return True

    def _write(self, key: str, entry: _Entry) -> bool:
        try:
            self._backend.write(key, _on_host(entry))
        except Rejected as error:
            self._report.error("did not take an entry", f"{key!r}: {error}")
        except Exception as error:
            self._reader.fail("has failed", error)
        else:
            return True
        return False


def _charge(entries: list[_Entry]) -> int:
    """A view keeps all of its storage alive, and views of one storage do so once."""
    return sum({entry.storage: entry.storage_bytes for entry in entries}.values())


def _record_event(tensor: torch.Tensor) -> Any:
    if tensor.device.type == "cpu":
        return None
    return torch.get_device_module(tensor.device).current_stream(tensor.device).record_event()


def _on_host(entry: _Entry) -> torch.Tensor:
    tensor = entry.tensor
    try:
        if entry.ready is not None:
            entry.ready.synchronize()
            device = torch.get_device_module(tensor.device)
            # On the default stream the copy would queue behind the model's later work, and hold that up.
            with device.stream(device.Stream(tensor.device)):
                tensor = tensor.cpu()
        return tensor.contiguous()
    except Exception as error:
        raise Rejected(f"it cannot be copied to the host: {error}") from error
