"""Tells autograd that an `out` has changed, so that a backward pass that saved it raises."""

import sys
from collections.abc import Callable
from typing import Any

from towline import _core, _frameworks, _nesting
from towline._errors import InvalidArgument, NotFound
from towline._op import Op


def _mark_changed(out: _nesting.Flat) -> None:
    torch = sys.modules["torch"]
    increment_version = torch.autograd.graph.increment_version
    for tensor in out.torch_tensors:
        increment_version(tensor)
        if type(tensor) is not torch.Tensor and _frameworks.is_dtensor(tensor):
            increment_version(_frameworks.local_shard(tensor))


def received(out: _nesting.Flat, receive: Callable[..., Any], *arguments: object) -> Any:
    """Calls `receive`, which may fill a part of `out` even if it fails."""
    may_have_written = True
    try:
        return receive(*arguments)
    except (InvalidArgument, NotFound):
        may_have_written = False
        raise
    finally:
        if may_have_written:
            _mark_changed(out)


def receiving(node: object, core: _core.Op, out: _nesting.Flat | None, join: _nesting.Join) -> Op:
    if out is None or not out.torch_tensors:
        return Op(node, core, join=join, out=out)
    return _OpIntoTorch(node, core, out, join)


class _OpIntoTorch(Op):
    """Marks `out` at the start, and once more before the caller can learn of the end.

    Any later would spoil a forward pass that has used the new values.
    """

    def __init__(self, node: object, core: _core.Op, out: _nesting.Flat, join: _nesting.Join) -> None:
        super().__init__(node, core, join=join, out=out)
        self._unmarked: _nesting.Flat | None = out
        _mark_changed(out)

    def done(self) -> bool:
        if not super().done():
            return False
        with self._lock:
            out, self._unmarked = self._unmarked, None
            if out is not None:
                _mark_changed(out)
        return True

    def result(self, timeout: float | None = None) -> Any:
        try:
            return super().result(timeout)
        finally:
            self.done()

    def cancel(self) -> bool:
        was_cancelled = super().cancel()
        self.done()
        return was_cancelled

    def on_done(self, callback: Callable[[], object]) -> None:
        super().on_done(lambda: self.done() and callback())
