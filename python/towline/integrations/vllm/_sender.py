"""An encoder's first rank: it keeps each output for consumers to pull, and pushes it if one is named."""

import contextlib
import functools
import sys
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor

import torch

import towline
from towline.integrations._devices import is_cuda, within_reach
from towline.integrations.vllm._messages import Send, log
from towline.integrations.vllm._stats import Tally


class Sender:
    def __init__(self, node: towline.Node, timeout: float, tally: Tally) -> None:
        self._node = node
        self._timeout = timeout
        self._tally = tally
        self._pending: list[Send] = []
        self._lent: dict[str, towline.Op] = {}
        self._keeper = ThreadPoolExecutor(1, "towline-keep")

    def add(self, sends: Iterable[Send]) -> None:
        self._pending.extend(sends)

    def flush(self, outputs: Mapping[str, torch.Tensor]) -> None:
        """Sends those that exist by now."""
        pending, self._pending = self._pending, []
        for send in pending:
            if send.identifier not in outputs:
                self._pending.append(send)
                continue
            try:
                self._send(send, outputs[send.identifier])
            except towline.Error as error:
                self._failed(send, error)

    def on_finished(self, requests: Collection[str]) -> None:
        for send in self._drop(requests):
            if send.consumer:
                log.warning(
                    "Request %r has ended with no output for %r; an encoder needs --no-enable-prefix-caching",
                    send.request,
                    send.identifier,
                )

    def abort(self, requests: Collection[str]) -> None:
        self._drop(requests)
        for request in requests:
            with contextlib.suppress(towline.InvalidArgument):  # A client may choose its id.
                self._node.cancel(group=request)

    def reset(self) -> None:
        self._keeper.submit(lambda: None).result()  # No earlier output may become resident afterwards.
        for offer in self._lent.values():
            offer.cancel()
        self._lent.clear()

    def close(self) -> None:
        self._keeper.shutdown(wait=False, cancel_futures=True)

    def _drop(self, requests: Collection[str]) -> list[Send]:
        dropped = [send for send in self._pending if send.request in requests]
        self._pending = [send for send in self._pending if send.request not in requests]
        return dropped

    def _send(self, send: Send, output: torch.Tensor) -> None:
        source = self._node.lookup(send.identifier)
        # One that is only pulled has to wait for the GPU, as it must be resident when the encoder answers.
        if source is None and send.consumer and is_cuda(output.device.type):
            source = self._queue_copy(send.identifier, output)
        if source is None:
            source = self._make_readable(send.identifier, within_reach(output))
        if send.consumer:
            push = self._node.push(
                send.consumer,
                send.key,
                source,
                content=send.identifier,
                copy=False,
                timeout=self._timeout,
                group=send.request,
            )
            push.on_done(functools.partial(self._pushed, send, push, output.nbytes))

    def _queue_copy(self, identifier: str, output: torch.Tensor) -> towline.Tensor | None:
        """A slot that the model's stream will fill before it can reuse `output`. None if there is no room."""
        try:
            slot = self._node.empty(output.shape, output.dtype, timeout=0)
        except towline.PoolFull:
            return None
        slot.torch().copy_(output.detach(), non_blocking=True)
        slot.record_stream(torch.cuda.current_stream())
        self._keeper.submit(self._keep, identifier, slot)
        return slot

    def _keep(self, identifier: str, slot: towline.Tensor) -> None:
        try:
            self._node.keep(identifier, slot, timeout=0)
        except towline.PoolFull:
            self._tally.add(pool_overflows=1)
        except towline.Error as error:
            log.warning("%r is pushed, but cannot be pulled: %s: %s", identifier, type(error).__name__, error)

    def _make_readable(self, identifier: str, output: torch.Tensor) -> object:
        try:
            return self._node.keep(identifier, output, timeout=0)
        except towline.PoolFull:
            self._tally.add(pool_overflows=1)
        # Slow consumers hold the whole pool. The engine cannot wait for them, so it lends its own tensor.
        self._lent = {name: offer for name, offer in self._lent.items() if not offer.done()}
        if identifier not in self._lent:
            self._lent[identifier] = self._node.put(
                identifier, output, readers=sys.maxsize, ttl=self._timeout, copy=False
            )
        return output

    def _pushed(self, send: Send, push: towline.Op, size: int) -> None:
        try:
            copies = list(push.result().values()).count("copied")
        except towline.Cancelled:
            self._tally.add(pushes_cancelled=1)
        except towline.Error as error:
            self._failed(send, error)
        else:
            self._tally.add(pushes=1, bytes_pushed=copies * size)

    def _failed(self, send: Send, error: towline.Error) -> None:
        self._tally.add(pushes_failed=1)
        log.warning(
            "Request %r could not send %r: %s: %s", send.request, send.identifier, type(error).__name__, error
        )
