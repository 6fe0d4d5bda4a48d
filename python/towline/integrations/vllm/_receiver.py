"""A rank that gets hold of encoder outputs, and gives them to the model when the scheduler says so."""

import contextlib
import time
from collections.abc import Collection, MutableMapping
from concurrent.futures import Future, ThreadPoolExecutor

import torch

import towline
from towline.integrations._devices import is_cuda
from towline.integrations.stores import SharedStore
from towline.integrations.vllm._config import Config
from towline.integrations.vllm._fetching import Fetching
from towline.integrations.vllm._messages import Arrival, Failure, Fetch, Plan, Report, log
from towline.integrations.vllm._stats import Tally

# A lookup counts as a miss after this, however long it has queued behind others.
_LOOKUP_SECONDS = 3
_STORE_COUNTS = ("hits", "misses", "errors", "published", "dropped")


class Receiver:
    def __init__(self, node: towline.Node, rank: int, config: Config, tally: Tally) -> None:
        self.store: SharedStore | None = config.open_store()
        self._node = node
        self._rank = rank
        self._config = config
        self._tally = tally
        self._events = node.watch()
        self._lookups = ThreadPoolExecutor(1, "towline-lookup")
        self._held: dict[str, torch.Tensor] = {}
        self._asked: list[Fetch] = []
        self._fetching: dict[str, Fetching] = {}
        self._looking: dict[str, tuple[Future[dict[str, torch.Tensor]], float]] = {}
        # Those that are views of the pool, among the held and in vLLM's cache.
        self._held_views: dict[str, towline.Tensor] = {}
        self._model_views: set[str] = set()

    def carry_out(self, plan: Plan, cache: MutableMapping[str, torch.Tensor]) -> None:
        if plan.drops_store and self.store:
            log.warning("The store is off until a restart, as it cannot tell the new weights from the old")
            self.store.close(timeout=0)
            self.store = None
        self._model_views &= cache.keys()
        for identifier in plan.loads:
            if identifier in self._held:  # Only a reset can have dropped it.
                cache[identifier] = self._load(identifier)
        for identifier in plan.releases:
            self._held.pop(identifier, None)
            self._held_views.pop(identifier, None)
            self._stop(identifier)
        for key in plan.cancelled_keys:
            with contextlib.suppress(towline.InvalidArgument):  # It came from a client.
                self._node.cancel(key)
        self._asked = plan.fetches
        if (self._model_views or plan.is_stuck) and self._node.stats()["pool_waiters"]:
            # vLLM frees its cache only to make room there. Held outputs stay if one is about to be used,
            # which is what slows the encoders down.
            self._copy_out(self._model_views, cache)
            self._model_views.clear()
            if plan.is_stuck:
                self._copy_out(self._held_views, self._held)
                self._held_views.clear()

    def poll(self, report: Report) -> None:
        """Never waits."""
        self._take_pushes(report)
        self._start(report)
        for identifier, fetching in list(self._fetching.items()):
            try:
                if (item := fetching.poll()) is not None:
                    self._hold(identifier, item, report, "pulled")
            except towline.Error as error:
                self._fail(identifier, f"{type(error).__name__}: {error}", report)
        for identifier, (lookup, deadline) in list(self._looking.items()):
            if lookup.done() and not lookup.cancelled() and identifier in lookup.result():
                self._hold(identifier, lookup.result()[identifier], report, None)
            elif lookup.done() or time.monotonic() > deadline:
                lookup.cancel()
                self._fail(identifier, None, report)
        if self.store:
            totals = self.store.stats()
            self._tally.follow({f"store_{name}": totals[name] for name in _STORE_COUNTS})

    def reset(self) -> None:
        self._held.clear()
        self._held_views.clear()
        for identifier in [*self._fetching, *self._looking]:
            self._stop(identifier)

    def close(self) -> None:
        self.reset()
        self._lookups.shutdown(wait=False, cancel_futures=True)
        if self.store:
            self.store.close()

    def _load(self, identifier: str) -> torch.Tensor:
        """The output on the model's device: the pool's own tensor, if the pool is there."""
        held, view = self._held[identifier], self._held_views.get(identifier)
        target = self._config.vllm.device_config
        on_gpu = is_cuda(target.device_type)
        loaded = held.to(target.device, non_blocking=on_gpu)
        if view is not None and on_gpu:
            # The slot must outlast the copy out of it, or the model's kernels.
            view.record_stream(torch.cuda.current_stream())
        if view is not None and loaded is held:
            self._model_views.add(identifier)
        return loaded

    def _take_pushes(self, report: Report) -> None:
        for event in self._events.poll():
            if event.kind == "evicted":
                self._tally.add(evictions=1)
            if event.kind != "ready" or event.key is None:
                continue
            # By its content, which a reset has made unknown if the push is from before that.
            if event.content and (item := self._node.lookup(event.content)) is not None:
                self._hold(event.content, item, report, "received")
            with contextlib.suppress(towline.Error):
                self._node.take(event.key, timeout=0)

    def _start(self, report: Report) -> None:
        shapes = {}
        for fetch in self._asked:
            identifier = fetch.identifier
            try:
                item = self._held[identifier] if identifier in self._held else self._node.lookup(identifier)
            except towline.InvalidArgument as error:
                self._fail(identifier, str(error), report)
                continue
            if item is not None:
                self._hold(identifier, item, report, None if identifier in self._held else "resident_hits")
            elif fetch.encoder is not None:
                self._fetching[identifier] = Fetching(self._node, fetch, self._config.timeout)
            elif fetch.stored_shape and self.store:
                shapes[identifier] = fetch.stored_shape
            else:
                self._fail(identifier, None, report)
        self._asked = []
        if shapes and self.store:
            lookup = self._lookups.submit(self.store.load, shapes)
            self._looking.update(dict.fromkeys(shapes, (lookup, time.monotonic() + _LOOKUP_SECONDS)))

    def _hold(self, identifier: str, item: object, report: Report, counter: str | None) -> None:
        tensor = item.torch() if isinstance(item, towline.Tensor) else item
        if not isinstance(tensor, torch.Tensor):
            return self._fail(identifier, "what came is not one tensor", report)
        self._stop(identifier)
        self._held[identifier] = tensor
        if isinstance(item, towline.Tensor):
            self._held_views[identifier] = item
        dtype = str(tensor.dtype).removeprefix("torch.")
        report.arrivals.append(Arrival(self._rank, identifier, tuple(tensor.shape), dtype))
        if counter:
            self._tally.add(**{counter: 1})

    def _fail(self, identifier: str, cause: str | None, report: Report) -> None:
        self._stop(identifier)
        report.failures.append(Failure(identifier, cause))

    def _stop(self, identifier: str) -> None:
        self._looking.pop(identifier, None)
        if fetching := self._fetching.pop(identifier, None):
            fetching.cancel()

    def _copy_out(self, views: Collection[str], tensors: MutableMapping[str, torch.Tensor]) -> None:
        for identifier in views:
            tensors[identifier] = tensors[identifier].clone()
        self._tally.add(copies=len(views))
