"""An encoder's first rank: it keeps each output for consumers to pull, and pushes it if one is named."""

import functools
import threading
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import torch

import towline
from towline.integrations._counts import Tally
from towline.integrations._devices import is_cuda, within_reach
from towline.integrations.vllm._config import Config
from towline.integrations.vllm._leases import Grants
from towline.integrations.vllm._messages import Send, SendReport, log
from towline.integrations.vllm._weights import Weights, content_of


@dataclass
class _Output:
    """Resident content, which `source` holds against eviction, or else other memory under an `offer`."""

    content: str
    source: object = None
    offer: towline.Op | None = None
    # By the key of each send that needs it.
    pushes: dict[str, towline.Op | None] = field(default_factory=dict)


class Sender:
    def __init__(self, node: towline.Node, config: Config, tally: Tally, weights: Weights) -> None:
        self._node = node
        self._weights = weights
        self._timeout = config.timeout
        self._tally = tally
        self._grants = Grants(node, config, tally, self._lose)
        self._pending: list[Send] = []
        self._keeper = ThreadPoolExecutor(1, "towline-keep")
        # Other threads use these too.
        self._lock = threading.Lock()
        self._outputs: dict[str, _Output] = {}
        self._report = SendReport(node.address)

    @property
    def holds_outputs(self) -> bool:
        return bool(self._outputs)

    def add(self, sends: Iterable[Send]) -> None:
        self._pending.extend(sends)

    def flush(self, cache: Mapping[str, torch.Tensor]) -> None:
        """Sends those that exist by now."""
        pending, self._pending = self._pending, []
        for send in pending:
            if send.identifier not in cache:
                self._pending.append(send)
                continue
            weights = self._weights.version_of(send.identifier)
            try:
                self._send(send, content_of(send.identifier, weights), cache[send.identifier])
            except towline.Error as error:
                if send.is_leased:
                    self._failed(send, error)
                elif isinstance(error, towline.PoolFull):
                    self._tally.add(pool_overflows=1)
                self._lose(send)
                self._free(send)
            else:
                self._report.sent[send.key] = weights

    def on_finished(self, requests: Collection[str]) -> None:
        for request in requests:
            self._grants.on_answered(request)
        for send in self._drop(requests):
            if send.is_leased:
                log.warning(
                    "Request %r has ended with no output for %r; an encoder needs --no-enable-prefix-caching",
                    send.request,
                    send.identifier,
                )

    def abort(self, requests: Collection[str]) -> None:
        self._drop(requests)
        for request in requests:
            self._grants.revoke(request)

    def take_report(self) -> SendReport | None:
        with self._lock:
            report, self._report = self._report, SendReport()
        report.pending = [send.key for send in self._pending]
        return None if report == SendReport() else report

    def drop_outputs(self) -> None:
        self._grants.revoke()
        self._keeper.submit(lambda: None).result()  # No earlier output may become resident afterwards.

    def close(self) -> None:
        self._keeper.shutdown(wait=False, cancel_futures=True)
        self._grants.close()
        with self._lock:
            offers = [output.offer for output in self._outputs.values() if output.offer]
        for offer in offers:
            offer.cancel()

    def _drop(self, requests: Collection[str]) -> list[Send]:
        dropped = [send for send in self._pending if send.request in requests]
        self._pending = [send for send in self._pending if send.request not in requests]
        for send in dropped:
            self._free(send)
        return dropped

    def _send(self, send: Send, content: str, tensor: torch.Tensor) -> None:
        if not send.is_leased:
            if self._node.lookup(content) is None:
                self._node.keep(content, within_reach(tensor), timeout=0)
            return self._free(send)
        with self._lock:
            output = self._outputs.setdefault(content, _Output(content))
            output.pushes[send.key] = None
        release = functools.partial(self._release, send, output)
        try:
            source = output.source if output.source is not None else self._place(output, send, tensor)
            push = self._push(send, content, source, tensor.nbytes) if send.consumer else None
            output.pushes[send.key] = push
            self._grants.grant(send, release, push)
        except towline.Error:
            release()
            raise

    def _place(self, output: _Output, send: Send, tensor: torch.Tensor) -> object:
        group = send.origin.group
        source = self._node.lookup(output.content, group=group)
        keep: Callable[[], None] | None = None
        try:
            # One that is only pulled waits for the GPU, as it must be resident when the encoder answers.
            if source is None and send.consumer and is_cuda(tensor.device.type):
                source = self._queue_copy(tensor)
                keep = functools.partial(self._keep, output, source, group)
            elif source is None:
                source = self._node.keep(output.content, within_reach(tensor), timeout=0, group=group)
        except towline.PoolFull:
            self._tally.add(pool_overflows=1)
            # vLLM's own tensor would keep its whole batch alive, in memory that vLLM takes to be free.
            source = tensor.detach().to("cpu", copy=True)
            output.offer = self._offer(output.content, source, group)
        output.source = source
        if keep:
            self._keeper.submit(keep)
        return source

    def _queue_copy(self, tensor: torch.Tensor) -> towline.Tensor:
        """A slot that the model's stream will fill before it can reuse `tensor`."""
        slot = self._node.empty(tensor.shape, tensor.dtype, timeout=0)
        slot.torch().copy_(tensor.detach(), non_blocking=True)
        slot.record_stream(torch.cuda.current_stream())
        return slot

    def _keep(self, output: _Output, slot: towline.Tensor, group: str | None) -> None:
        try:
            resident = self._node.keep(output.content, slot, timeout=0, group=group)
        except towline.Error:
            self._tally.add(pool_overflows=1)
            resident = None
        with self._lock:
            if output.pushes and resident is not None:
                output.source = resident
            elif output.pushes:
                output.offer = self._offer(output.content, slot, group)

    def _offer(self, content: str, source: object, group: str | None) -> towline.Op:
        return self._node.put(content, source, readers=None, ttl=None, copy=False, group=group)

    def _release(self, send: Send, output: _Output) -> None:
        with self._lock:
            ops = [output.pushes.pop(send.key)]
            if not output.pushes:
                ops.append(output.offer)
                output.source = output.offer = None
                del self._outputs[output.content]
        for op in filter(None, ops):
            op.cancel()
        self._free(send)

    def _lose(self, send: Send) -> None:
        with self._lock:
            self._report.failed.append(send.key)

    def _free(self, send: Send) -> None:
        with self._lock:
            self._report.freed.append(send.key)

    def _push(self, send: Send, content: str, source: object, size: int) -> towline.Op | None:
        """If it fails, the consumer pulls."""
        try:
            with send.origin.traced():
                push = self._node.push(
                    str(send.consumer),
                    send.key,
                    source,
                    content=content,
                    copy=False,
                    timeout=self._timeout,
                    group=send.origin.group,
                )
        except towline.Error as error:
            self._failed(send, error)
            return None
        push.on_done(functools.partial(self._pushed, send, push, size))
        return push

    def _pushed(self, send: Send, push: towline.Op, size: int) -> None:
        try:
            copies = list(push.result().values()).count("copied")
        except (towline.Cancelled, towline.PoolFull):  # A consumer that had no room pulls when it has.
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
