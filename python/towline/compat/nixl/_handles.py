"""Prepared lists, and transfers."""

import contextlib
import threading
import time

import numpy as np
from numpy.typing import ArrayLike, NDArray

import towline
from towline import _core
from towline._adapting import warn_once
from towline.compat._log import log
from towline.compat.nixl import _errors
from towline.compat.nixl._bindings import nixlXferTelemetry
from towline.compat.nixl._descs import Rows
from towline.compat.nixl._directory import TIMEOUT_SECONDS, Directory
from towline.compat.nixl._errors import logged, nixlInvalidParamError, nixlNotFoundError
from towline.compat.nixl._metadata import Peer

_SPINNING_NANOSECONDS, _HELPING_SECONDS = 20_000, 0.001


class nixl_prepped_dlist_handle:
    def __init__(self, directory: Directory, peer: Peer, is_local: bool, rows: Rows) -> None:
        self._directory, self._peer, self._is_local = directory, peer, is_local
        addresses, lengths, _, *repeats = np.ascontiguousarray(rows.T)
        strides, counts = repeats or (lengths, np.ones_like(lengths))
        if not len(rows):
            raise logged(nixlInvalidParamError, "the list is empty")
        if (is_wrong := (counts == 0) | ((counts > 1) & (strides < lengths))).any():
            cause = f"row {is_wrong.argmax()} has no piece, or a stride that is less than its length"
            raise logged(nixlNotFoundError, cause)
        try:
            self._list: _core.PreparedList | None = directory.raw.prepare(addresses, lengths, strides, counts)
        except towline.Error as error:
            raise _errors.translated(error) from None
        directory.check_registered(peer, addresses, strides * (counts - np.uint64(1)) + lengths)

    def release(self) -> None:
        self._list = None

    def _usable(self, directory: Directory, is_local: bool) -> _core.PreparedList:
        if self._list is None or self._directory is not directory or self._is_local != is_local:
            side = "local" if is_local else "remote"
            raise logged(
                nixlInvalidParamError, f"the {side} list has been released, or was prepared for another use"
            )
        return self._list


def indices_of(given: ArrayLike) -> NDArray[np.uint32]:
    indices = np.asarray(given)
    if indices.ndim != 1 or not indices.size or indices.dtype.kind not in "iu":
        raise logged(nixlInvalidParamError, "the indices must be a list of integers that is not empty")
    if indices.min() < 0 or indices.max() >= 2**32:
        raise logged(nixlInvalidParamError, f"the indices run from {indices.min()} to {indices.max()}")
    return indices.astype(np.uint32)


class nixl_xfer_handle:
    """Once it is released or collected, or has failed, no byte of it lands."""

    __slots__ = (
        "__weakref__",
        "_count",
        "_directory",
        "_ended",
        "_error",
        "_is_unfenced",
        "_lock",
        "_note",
        "_op",
        "_peer",
        "_polled",
        "_posted",
        "_started",
        "_transfer",
    )

    def __init__(
        self, directory: Directory, peer: Peer, transfer: _core.PreparedTransfer, count: int, message: bytes
    ) -> None:
        self._op: _core.Op | None = None
        self._lock, self._is_unfenced = threading.RLock(), False
        self._directory, self._peer, self._count = directory, peer, count
        self._transfer: _core.PreparedTransfer | None = transfer
        self._note = directory.notification(message) if message else None
        self._error: Exception | None = None
        self._started = self._polled = self._posted = self._ended = 0

    def release(self) -> None:
        """It raises, each time, if a copy could not be stopped, so that callers keep their memory."""
        with self._lock:
            self._transfer = None
            if (op := self._op) is not None:
                op.cancel()
                try:
                    op.result(None, False)
                except towline.Error as error:
                    self._is_unfenced = isinstance(error, towline.Unfenced)
                self._op = None
            if self._is_unfenced:
                raise logged(
                    _errors.nixlBackendError, "a copy could not be stopped, so its memory is not free"
                )

    def __del__(self) -> None:
        # In a forked child the transfer is the parent's.
        with contextlib.suppress(towline.Error, _errors.nixlBackendError):
            if self._op is not None and not self._op.done():
                warn_once(
                    "A transfer was stopped, as its handle was dropped. Keep each until it is DONE", log
                )
                self.release()

    def _post(self, message: bytes) -> str:
        with self._lock:
            transfer, peer, directory = self._transfer, self._peer, self._directory
            if transfer is None:
                raise logged(nixlInvalidParamError, "the handle has been released")
            if self._is_unfenced or (self._op is not None and self._poll() == "PROC"):
                raise logged(_errors.nixlRepostActiveError, "the handle's transfer has not ended")
            directory.check_current(peer)
            if message:
                self._note = directory.notification(message)
            self._error, self._ended, self._started = None, 0, time.monotonic_ns()
            try:
                self._op = directory.raw.start(
                    peer.address, peer.incarnation, transfer, self._note, TIMEOUT_SECONDS
                )
            except towline.Error as error:
                raise self._failure(error) from None
            finally:
                self._polled = self._posted = time.monotonic_ns()
            if self._op is not None:
                return "PROC"
            self._ended = self._posted
            return "DONE"

    def _poll(self) -> str:
        op = self._op
        if op is not None and not op.done() and not self._ends_soon(op):
            return "PROC"
        with self._lock:
            if self._op is not op:
                return self._poll()
            if op is None:
                return self._last_state()
            try:
                op.result(None, False)
            except towline.Error as error:
                raise self._failure(error) from None
            self._op, self._ended = None, time.monotonic_ns()
            return "DONE"

    def _ends_soon(self, op: _core.Op) -> bool:
        """A caller that spins would keep a core from the copy, so it helps with that for a moment instead."""
        if time.monotonic_ns() - self._polled < _SPINNING_NANOSECONDS:
            with contextlib.suppress(towline.Error):
                op.result(_HELPING_SECONDS, False)
        self._polled = time.monotonic_ns()
        return op.done()

    def _last_state(self) -> str:
        if self._transfer is None:
            raise logged(nixlInvalidParamError, "the handle has been released")
        if self._error is not None:
            raise type(self._error)(*self._error.args)
        if not self._started:
            raise logged(_errors.nixlNotPostedError, "the handle has not been posted")
        return "DONE"

    def _failure(self, error: towline.Error) -> Exception:
        if _errors.is_disconnect(error):
            self._directory.forget(self._peer)
        self._is_unfenced = isinstance(error, towline.Unfenced)
        self._error, self._op = _errors.translated(error, self._peer.name), None
        # One that has been raised would keep this handle alive through its traceback.
        return type(self._error)(*self._error.args)

    def _telemetry(self) -> nixlXferTelemetry:
        if self._poll() == "PROC":
            raise logged(_errors.nixlNotAllowedError, "the handle's transfer has not ended")
        assert self._transfer is not None
        posting, moving = (max((end - self._started) // 1000, 1) for end in (self._posted, self._ended))
        return nixlXferTelemetry(self._started // 1000, posting, moving, self._transfer.nbytes, self._count)
