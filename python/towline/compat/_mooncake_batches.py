"""Asynchronous batches, by the ids that Mooncake's callers hold."""

import collections
import contextlib
import itertools
from collections.abc import Sequence

import towline
from towline import _core
from towline.compat._engine_node import EngineNode

DONE, RUNNING, FAILED, TIMED_OUT = 1, 0, -1, -2


class Batches:
    def __init__(self, engine_node: EngineNode) -> None:
        self._engine_node = engine_node
        self._ids = itertools.count(1)
        self._open: dict[int, _core.Op] = {}
        # With Mooncake a timeout does not spend the id.
        self._timed_out: collections.deque[int] = collections.deque(maxlen=65536)

    def submit(
        self,
        writes: bool,
        peer: str,
        here: Sequence[int],
        there: Sequence[int],
        lengths: Sequence[int],
        timeout: float,
    ) -> int:
        """The batch's id, or 0. As with Mooncake, a batch to a new peer waits for it to answer."""
        try:
            if not self._engine_node.raw.is_connected(peer):
                self._engine_node.raw.probe(peer, timeout)
            op = self._engine_node.raw.transfer_async(writes, peer, here, there, lengths, timeout)
        except towline.Error as error:
            self._engine_node.complain(error)
            return 0
        batch_id = next(self._ids)
        self._open[batch_id] = op
        return batch_id

    def status(self, batch_id: int) -> int:
        if batch_id not in self._open and batch_id in self._timed_out:
            return TIMED_OUT
        op = self._find(batch_id)
        if op is None:
            return FAILED
        error = self._failure(op, patience=0)
        if isinstance(error, towline.Pending):
            return RUNNING
        self._open.pop(batch_id, None)
        if isinstance(error, towline.Timeout):
            self._timed_out.append(batch_id)
            return TIMED_OUT
        return FAILED if error else DONE

    def wait(self, batch_ids: Sequence[int]) -> bool:
        """Whatever the result, all the batches have stopped and their ids are spent."""
        found = {batch_id: self._find(batch_id) for batch_id in batch_ids}
        ops = [op for op in found.values() if op]
        try:
            return len(ops) == len(found) and not any(map(self._failure, ops))
        finally:
            # All at once, as a write that goes on would renew the permit that the others wait out.
            with contextlib.suppress(towline.Unavailable):  # In a forked child.
                for op in ops:
                    op.cancel_async()
                for op in ops:
                    op.cancel()
            for batch_id in found:
                self._open.pop(batch_id, None)

    def _failure(self, op: _core.Op, patience: float | None = None) -> towline.Error | None:
        try:
            op.result(patience, False)
        except towline.Error as error:
            if not isinstance(error, towline.Pending):
                self._engine_node.complain(error)
            return error
        return None

    def _find(self, batch_id: int) -> _core.Op | None:
        op = self._open.get(batch_id)
        if op is None:
            self._engine_node.complain(f"the batch id {batch_id!r} is spent, or was never given out")
        return op
