"""Prepared lists, and transfers."""

import os
import time

import numpy as np
from numpy.typing import ArrayLike, NDArray

import towline
from towline import _core
from towline.compat.nixl import _errors
from towline.compat.nixl._bindings import nixlXferTelemetry
from towline.compat.nixl._descs import Rows
from towline.compat.nixl._directory import NOTIFICATION, TIMEOUT_SECONDS, Directory
from towline.compat.nixl._errors import logged, nixlInvalidParamError, nixlNotFoundError
from towline.compat.nixl._metadata import Peer


def check_registered(peer: Peer, addresses: Rows, lengths: Rows) -> None:
    if missing := peer.regions.first_outside(addresses, lengths):
        raise logged(nixlNotFoundError, f"{missing} is not in the registered memory of {peer.name!r}")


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
        check_registered(peer, addresses, strides * (counts - np.uint64(1)) + lengths)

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
        "_note",
        "_op",
        "_peer",
        "_posted",
        "_started",
        "_transfer",
    )

    def __init__(
        self, directory: Directory, peer: Peer, transfer: _core.PreparedTransfer, count: int, message: bytes
    ) -> None:
        self._op: _core.Op | None = None
        self._directory, self._peer, self._count = directory, peer, count
        self._transfer: _core.PreparedTransfer | None = transfer
        self._note = (NOTIFICATION + directory.name.encode(), message) if message else None
        self._error: Exception | None = None
        self._started = self._posted = self._ended = 0

    def release(self) -> None:
        op, self._transfer = self._op, None
        if op is None:
            return
        op.cancel()
        self._op = None
        try:
            op.result(None, False)
        except towline.Unfenced as error:
            raise logged(_errors.nixlBackendError, error) from None
        except towline.Error:
            pass

    def __del__(self) -> None:
        # In a forked child the transfer is the parent's.
        if self._op is not None:
            try:
                self.release()
            except (towline.Error, _errors.nixlBackendError):
                return

    def _post(self, message: bytes) -> str:
        transfer, peer, directory = self._transfer, self._peer, self._directory
        if transfer is None:
            raise logged(nixlInvalidParamError, "the handle has been released")
        if self._op is not None and self._poll() == "PROC":
            raise logged(_errors.nixlRepostActiveError, "the handle's transfer has not ended")
        directory.check_current(peer)
        if message:
            self._note = NOTIFICATION + directory.name.encode(), message
        self._error, self._ended, self._started = None, 0, time.monotonic_ns()
        try:
            self._op = directory.raw.start(
                peer.address, peer.incarnation, transfer, self._note, TIMEOUT_SECONDS
            )
        except towline.Error as error:
            raise self._failure(error) from None
        finally:
            self._posted = time.monotonic_ns()
        if self._op is not None:
            return "PROC"
        self._ended = self._posted
        return "DONE"

    def _poll(self) -> str:
        op = self._op
        if op is None:
            return self._last_state()
        if not op.done():
            # Callers spin on this, and would keep a core from the threads that do the work.
            os.sched_yield()
            return "PROC"
        self._op, self._ended = None, time.monotonic_ns()
        try:
            op.result(None, False)
        except towline.Error as error:
            raise self._failure(error) from None
        return "DONE"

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
        self._error = _errors.translated(error)
        # One that has been raised would keep this handle alive through its traceback.
        return type(self._error)(*self._error.args)

    def _telemetry(self) -> nixlXferTelemetry:
        if self._poll() == "PROC":
            raise logged(_errors.nixlNotAllowedError, "the handle's transfer has not ended")
        assert self._transfer is not None
        posting, moving = (max((end - self._started) // 1000, 1) for end in (self._posted, self._ended))
        return nixlXferTelemetry(self._started // 1000, posting, moving, self._transfer.nbytes, self._count)
