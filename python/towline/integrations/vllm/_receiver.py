"""A rank that gets hold of encoder outputs, and gives them to the model when the scheduler says so."""

import contextlib
import functools
import time
from collections.abc import MutableMapping
from concurrent.futures import Future, ThreadPoolExecutor

import torch

import towline
from towline._adapting import peek
from towline.integrations._counts import Tally
from towline.integrations._devices import is_cuda
from towline.integrations.stores import SharedStore
from towline.integrations.vllm._config import Config
from towline.integrations.vllm._fetching import Fetching
from towline.integrations.vllm._messages import Arrival, Failure, Fetch, Plan, Report
from towline.integrations.vllm._weights import content_of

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
        self._plan = Plan()
        # By content.
        self._held: dict[str, torch.Tensor] = {}
        self._fetching: dict[str, Fetching] = {}
        # The lookup, the name in the store, and the deadline.
        self._looking: dict[str, tuple[Future[dict[str, torch.Tensor]], str, float]] = {}
        self._in_use: set[str] = set()
        # Those that are views of the pool, among the held and in vLLM's cache.
        self._held_views: dict[str, towline.Tensor] = {}
        self._model_views: set[str] = set()
        if self.store:
            tally.follow(functools.partial(_counts_of, self.store))

    @property
    def contents(self) -> set[str]:
        """What is held, or being looked up in the store."""
        return self._held.keys() | self._looking.keys()

    def carry_out(self, plan: Plan, cache: MutableMapping[str, torch.Tensor]) -> None:
        self._plan = plan
        self._model_views &= cache.keys()
        replacements = {name: content for name, content in plan.replacements.items() if name in cache}
        for identifier, content in (replacements | plan.loads).items():
            cache[identifier] = self._load(identifier, content)
        for content in plan.releases:
            self._held.pop(content, None)
            self._held_views.pop(content, None)
            self._in_use.discard(content)
            self._stop(content)
        self._in_use.update(plan.in_use)
        for key in plan.cancelled_keys:
            with contextlib.suppress(towline.InvalidArgument):  # It came from a client.
                self._node.cancel(key)
        in_use = self._in_use & self._held_views.keys()
        if (self._model_views or in_use) and self._node.stats()["pool_waiters"]:
            self._make_room(in_use, cache)

    def poll(self, report: Report, weights: str) -> None:
        """Never waits. `weights` is the version of this instance's own."""
        self._take_pushes(report)
        self._start(self._plan.fetches, report, weights)
        for content in self._fetching.keys() & self._plan.urgent:
            self._fetching[content].hurry()
        self._plan = Plan()
        for content, fetching in list(self._fetching.items()):
            try:
                if (item := fetching.poll()) is not None:
                    self._hold(content, item, report, "pulled")
            except towline.Error as error:
                self._fail(content, f"{type(error).__name__}: {error}", report)
        for content, (lookup, name, deadline) in list(self._looking.items()):
            if lookup.done() and not lookup.cancelled() and name in lookup.result():
                self._hold(content, lookup.result()[name], report, None)
            elif lookup.done() or time.monotonic() > deadline:
                lookup.cancel()
                self._fail(content, None, report)

    def close(self) -> None:
        self._held.clear()
        self._held_views.clear()
        for content in list(self._fetching):
            self._stop(content)
        self._lookups.shutdown(wait=False, cancel_futures=True)
        if self.store:
            self.store.close()

    def _load(self, identifier: str, content: str) -> torch.Tensor:
        """The output on the model's device: the pool's own tensor, if the pool is there."""
        loaded = self._copy(content, self._config.vllm.device_config.device, always=False)
        if content in self._held_views and loaded is self._held[content]:
            self._model_views.add(identifier)
        return loaded

    def _copy(self, content: str, device: torch.device, always: bool) -> torch.Tensor:
        on_gpu = is_cuda(self._config.vllm.device_config.device_type)
        copy = self._held[content].to(device, non_blocking=on_gpu, copy=always)
        if on_gpu and content in self._held_views:
            # The slot must outlast the copy out of it, or the model's kernels.
            self._held_views[content].record_stream(torch.cuda.current_stream())
        return copy

    def _make_room(self, in_use: set[str], cache: MutableMapping[str, torch.Tensor]) -> None:
        """The outputs of queued requests stay, which is what slows the encoders down."""
        for identifier in self._model_views:  # vLLM frees its cache only to make room there.
            cache[identifier] = cache[identifier].clone()
        for content in in_use:
            self._held[content] = self._copy(content, torch.device("cpu"), always=True)
            del self._held_views[content]
        self._tally.add(copies=len(self._model_views) + len(in_use))
        self._model_views.clear()

    def _take_pushes(self, report: Report) -> None:
        for event in self._events.poll():
            if event.kind == "evicted":
                self._tally.add(evictions=1)
            if event.kind != "ready" or event.key is None:
                continue
            # By its content, which a reset has made unknown if the push is from before that.
            if event.content and (item := peek(self._node, event.content)) is not None:
                self._hold(event.content, item, report, "received")
            with contextlib.suppress(towline.Error):
                self._node.take(event.key, timeout=0)

    def _start(self, fetches: list[Fetch], report: Report, weights: str) -> None:
        stored = {}
        for fetch in fetches:
            content = fetch.content
            name = content if fetch.encoder is not None else content_of(content, weights)
            # A push is a hit or a miss of its own.
            find = functools.partial(peek, self._node) if fetch.key else self._node.lookup
            try:
                item = self._held[content] if content in self._held else find(name, group=fetch.origin.group)
                # It has arrived since the events were read, and counts as received with the next of them.
                is_pushed = item is not None and fetch.key and self._node.status(fetch.key) == "ready"
            except towline.InvalidArgument as error:
                self._fail(content, str(error), report)
                continue
            if item is not None:
                self._hold(
                    content, item, report, None if content in self._held or is_pushed else "resident_hits"
                )
            elif fetch.encoder is not None:
                self._fetching[content] = Fetching(self._node, fetch, self._config)
            else:
                stored[name] = fetch
        if stored and self.store:
            lookup = self._lookups.submit(self.store.load, {name: one.shape for name, one in stored.items()})
            deadline = time.monotonic() + _LOOKUP_SECONDS
            self._looking.update({one.content: (lookup, name, deadline) for name, one in stored.items()})

    def _hold(self, content: str, item: object, report: Report, counter: str | None) -> None:
        # For a GPU a private view would be a copy, or not pinned. vLLM only reads it.
        on_gpu = is_cuda(self._config.vllm.device_config.device_type)
        tensor = item.torch(shared=on_gpu) if isinstance(item, towline.Tensor) else item
        if not isinstance(tensor, torch.Tensor):
            return self._fail(content, "what came is not one tensor", report)
        self._stop(content)
        if content not in self._held and isinstance(item, towline.Tensor):
            self._held_views[content] = item
        tensor = self._held.setdefault(content, tensor)
        dtype = str(tensor.dtype).removeprefix("torch.")
        report.arrivals.append(Arrival(self._rank, content, tuple(tensor.shape), dtype))
        if counter:
            self._tally.add(**{counter: 1})

    def _fail(self, content: str, cause: str | None, report: Report) -> None:
        self._stop(content)
        report.failures.append(Failure(content, cause))

    def _stop(self, content: str) -> None:
        self._looking.pop(content, None)
        if fetching := self._fetching.pop(content, None):
            fetching.cancel()


def _counts_of(store: SharedStore) -> dict[str, int]:
    totals = store.stats()
    return {f"store_{name}": totals[name] for name in _STORE_COUNTS}
