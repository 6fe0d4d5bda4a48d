"""A prefiller's worker: it offers blocks in place, and lets each layer be read once that is written."""

import collections
import functools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import torch

import towline
from towline._adapting import warn_once
from towline.integrations._counts import Tally
from towline.integrations._devices import current_gpu, is_cuda
from towline.integrations.vllm._messages import log
from towline.integrations.vllm.kv import _params
from towline.integrations.vllm.kv._cache import Cache
from towline.integrations.vllm.kv._config import Config
from towline.integrations.vllm.kv._messages import Offer

_ALL = 2**62


@dataclass
class _Growth:
    """One group's item, while its step runs."""

    op: towline.Op
    # The layers that have not been written, each with its bytes in the item.
    layers: collections.deque[tuple[str, int]] = field(default_factory=collections.deque)
    ready: int = 0


class Sender:
    def __init__(
        self, node: towline.Node, cache: Cache, config: Config, tally: Tally, is_first: bool
    ) -> None:
        self._node, self._cache, self._config, self._tally, self._is_first = (
            node,
            cache,
            config,
            tally,
            is_first,
        )
        self._ops: dict[str, list[towline.Op]] = {}
        self._claims: dict[str, towline.Op] = {}
        self._new: list[Offer] = []
        self._growing: list[_Growth] = []
        self._written: set[str] = set()
        # Micro-batches pass each layer in turn, so its first pass does not complete it.
        self._follows_layers = not config.vllm.parallel_config.use_ubatching
        on_gpu = is_cuda(config.vllm.device_config.device_type)
        # A new thread would otherwise make a context on the first GPU.
        choose_gpu = functools.partial(torch.cuda.set_device, current_gpu()) if on_gpu else None
        self._waiter = ThreadPoolExecutor(1, "towline-layers", choose_gpu) if on_gpu else None

    def withdraw(self, offer_ids: list[str]) -> None:
        """Waits for no reader. One that is still under way fails."""
        for offer_id in offer_ids:
            self._claims.pop(offer_id, None)
            for op in self._ops.pop(offer_id, ()):
                op.cancel()

    def begin_step(self, offers: list[Offer]) -> None:
        for offer in offers:
            ops = self._ops[offer.id] = []
            for group, (tensors, blocks) in enumerate(zip(self._cache.groups, offer.blocks, strict=True)):
                if not (tensors and blocks):
                    continue
                data, key = towline.pages(tensors, blocks), f"{offer.key}/{group}"
                with offer.origin.traced():
                    ops.append(
                        self._node.put(
                            key, data, readers=None, ttl=None, copy=False, ready=0, group=offer.origin.group
                        )
                    )
                self._growing.append(growth := _Growth(ops[-1]))
                for name, tensor in tensors.items() if offer.is_early and self._follows_layers else ():
                    growth.layers.append(
                        (self._cache.views[name].layer, len(blocks) * tensor.nbytes // len(tensor))
                    )
            if offer.is_early and self._is_first:
                ops.append(
                    self._node.put(_params.start_key(offer.id), None, readers=None, ttl=None, copy=False)
                )
        self._new += offers

    def on_layer_written(self, layer: str) -> None:
        if not self._growing:
            return
        self._written.add(layer)
        marks = {}
        for growth in self._growing:
            while growth.layers and growth.layers[0][0] in self._written:
                growth.ready += growth.layers.popleft()[1]
                marks[growth.op] = growth.ready
        self._mark(marks)

    def end_step(self) -> None:
        """A full CUDA graph skips the layers' hooks, so all that is left becomes ready here."""
        self._mark({growth.op: _ALL for growth in self._growing})
        for offer in self._new if self._is_first else ():
            self._await_claim(offer)
        self._new, self._growing, self._written = [], [], set()

    def take_ended(self) -> list[str]:
        ended = [offer_id for offer_id, claim in self._claims.items() if claim.done()]
        for offer_id in ended:
            try:
                self._claims.pop(offer_id).result()
            except towline.Error as error:
                # An early decoder's cancel may have come before the offer, and the end of its claim after.
                if self._node.status(_params.claim_key(offer_id)) == "cancelled":
                    self._tally.add(released=1)
                else:
                    self._on_lost(error)
        return ended

    def close(self) -> None:
        if self._waiter:
            self._waiter.shutdown(wait=False, cancel_futures=True)

    def _await_claim(self, offer: Offer) -> None:
        key, ttl = _params.claim_key(offer.id), self._config.claim_timeout
        claim = self._node.put(key, bytearray(1), readers=None, ttl=ttl, copy=False, ready=0, retries=False)
        self._claims[offer.id] = claim
        self._ops[offer.id].append(claim)
        # A decoder that was asked at the same time may have let go already.
        if offer.is_early and self._node.status(key) == "cancelled":
            claim.cancel()

    def _on_lost(self, error: towline.Error) -> None:
        if error.reason == "ttl_passed":
            self._tally.add(unclaimed=1)
            cause = "claim_timeout passed, and no decoder came. It may have died, or cannot reach this rank"
        else:
            self._tally.add(abandoned=1)
            cause = "their decoder died, or kept the request in its queue for longer than max_lease"
        warn_once(f"Blocks were freed unread: {cause}. The metrics count further cases", log)

    def _mark(self, marks: dict[towline.Op, int]) -> None:
        """On a GPU, the work that writes these bytes has only been queued."""
        if marks and self._waiter:
            written = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
            written.record()
            self._waiter.submit(_set_ready, marks, written)
        else:
            _set_ready(marks, None)


def _set_ready(marks: dict[towline.Op, int], written: torch.cuda.Event | None) -> None:
    try:
        if written is not None:
            written.synchronize()
    except RuntimeError as error:
        log.error("Blocks cannot be offered, as the GPU has failed: %s", error)
        for op in marks:
            op.cancel_async()
        return
    for op, size in marks.items():
        op.set_ready(size)
