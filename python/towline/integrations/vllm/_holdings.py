"""The scheduler's account of the encoder outputs that workers hold for it.

An output counts as held when every rank has reported it, and a rank holds it until it is told to let go. So a
load cannot fail, whatever happens to the peer.
"""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from towline.integrations.vllm._messages import Arrival, Fetch, Plan, Report

# A push usually overtakes its request. After this long, one that nobody wants goes to the cache.
_UNWANTED_SECONDS = 2


@dataclass
class _Item:
    arrivals: dict[int, Arrival] = field(default_factory=dict)
    # By request, where that request would have it from.
    wanted_by: dict[str, Fetch] = field(default_factory=dict)
    # The request from whose encoder it is being fetched.
    asked_for: str | None = None


class Holdings:
    """`on_held` and `on_failed` get a request and a content, and the second also the cause."""

    def __init__(
        self,
        ranks: int,
        plan: Callable[[], Plan],
        on_held: Callable[[str, str], None],
        on_failed: Callable[[str, str, str | None], None],
    ) -> None:
        self._ranks = ranks
        self._plan = plan
        self._on_held = on_held
        self._on_failed = on_failed
        self._items: dict[str, _Item] = {}
        self._unwanted: dict[str, float] = {}
        # A report from before these steps speaks of what the workers have let go of since.
        self._released_at: dict[str, int] = {}

    def is_held(self, content: str) -> bool:
        item = self._items.get(content)
        return item is not None and len(item.arrivals) == self._ranks

    def arrivals(self, content: str) -> Collection[Arrival]:
        return self._items[content].arrivals.values()

    def want(self, request: str, fetch: Fetch) -> None:
        self._unwanted.pop(fetch.content, None)
        item = self._items.setdefault(fetch.content, _Item())
        if request in item.wanted_by:
            return
        item.wanted_by[request] = fetch
        if self.is_held(fetch.content):
            self._on_held(request, fetch.content)
        elif item.asked_for is None:
            item.asked_for = request
            self._plan().fetches.append(fetch)

    def let_go(self, request: str, content: str) -> None:
        item = self._items.get(content)
        if item is not None and request in item.wanted_by:
            del item.wanted_by[request]
            if not item.wanted_by:
                self._release(content)

    def on_report(self, report: Report) -> None:
        self._released_at = {name: step for name, step in self._released_at.items() if step > report.step}
        for arrival in report.arrivals:
            if arrival.content not in self._released_at:
                self._on_arrival(arrival)
        for content, cause in report.failures:
            item = self._items.get(content)
            if item and item.asked_for and content not in self._released_at and not self.is_held(content):
                self._release(content)
                if item.wanted_by.pop(item.asked_for, None) is not None:
                    self._on_failed(item.asked_for, content, cause)
                for request, fetch in item.wanted_by.items():  # They try their own encoders.
                    self.want(request, fetch)

    def release_unwanted(self, at_once: bool = False) -> None:
        now = time.monotonic()
        for content in [content for content, until in self._unwanted.items() if at_once or until < now]:
            self._release(content)

    def _on_arrival(self, arrival: Arrival) -> None:
        content = arrival.content
        if content not in self._items:
            self._items[content] = _Item()
            self._unwanted[content] = time.monotonic() + _UNWANTED_SECONDS
        item, was_held = self._items[content], self.is_held(content)
        item.arrivals[arrival.rank] = arrival
        if self.is_held(content) and not was_held:
            for request in list(item.wanted_by):
                self._on_held(request, content)

    def _release(self, content: str) -> None:
        plan = self._plan()
        del self._items[content]
        self._unwanted.pop(content, None)
        plan.fetches[:] = [fetch for fetch in plan.fetches if fetch.content != content]
        plan.releases.append(content)
        self._released_at[content] = plan.step
