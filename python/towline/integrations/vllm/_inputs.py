"""The scheduler's account of the encoder outputs that workers hold for it.

An item is scheduled as a load only when every rank has reported that it holds it, and a rank holds it until
it is told to let go. So a load cannot fail, whatever happens to the peer.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from towline.integrations.vllm._config import Config
from towline.integrations.vllm._messages import Arrival, Fetch, Plan, Report, log
from towline.integrations.vllm._params import handle_of, has_handles
from towline.integrations.vllm._stats import Tally

# A push usually overtakes its request. After this long, one that nobody has claimed goes to the cache.
_UNCLAIMED_SECONDS = 2
# Past their own deadline, the workers have this long to report on a fetch.
_REPORT_SECONDS = 15


@dataclass
class _Item:
    arrivals: dict[int, Arrival] = field(default_factory=dict)
    wanted_by: set[str] = field(default_factory=set)
    # The request from whose encoder it is being fetched.
    asked_for: str | None = None
    deadline: float = math.inf


class Inputs:
    def __init__(self, config: Config, plan: Callable[[], Plan], tally: Tally) -> None:
        self.cached_tokens: Callable[[Any, int], int | None] = lambda request, index: None
        self._config = config
        self._plan = plan
        self._tally = tally
        self._items: dict[str, _Item] = {}
        self._unclaimed: dict[str, float] = {}
        # By request, the identifiers that are left to vLLM: it encodes them here, or fails the request.
        self._given_up: dict[str, set[str]] = {}
        # A report from before these steps speaks of what the workers have let go of since.
        self._released_at: dict[str, int] = {}
        self._reset_at = 0

    def is_ready(self, request: Any, computed_tokens: int) -> bool:
        """Starts to fetch all that the request lacks."""
        features = request.mm_features
        lacking = {
            feature.identifier: index
            for index, feature in enumerate(features)
            if feature.mm_position.offset + feature.mm_position.length > computed_tokens
            and self.cached_tokens(request, index) is None
        }
        for feature in features:
            if feature.identifier not in lacking:
                self._unclaim(request.request_id, feature.identifier)
        secured = [self.secure(request, index) for index in lacking.values()]
        return all(secured)

    def secure(self, request: Any, index: int) -> bool:
        """False while the item is on its way."""
        name, identifier = request.request_id, request.mm_features[index].identifier
        if self.is_held(identifier):
            self._claim(name, identifier)
            if cause := self._mismatch(request, index):
                self._give_up(name, identifier, cause)
            return True
        if identifier in self._given_up.get(name, ()):
            return True
        item = self._items.get(identifier)
        if item is None or item.asked_for is None:
            fetch = self._fetch_of(request, index)
            if fetch is None:
                return True
            self._plan().fetches.append(fetch)
            item = self._claim(name, identifier)
            item.asked_for, item.deadline = name, time.monotonic() + self._config.timeout + _REPORT_SECONDS
        self._claim(name, identifier)
        return False

    def is_held(self, identifier: str) -> bool:
        item = self._items.get(identifier)
        return item is not None and len(item.arrivals) == self._config.ranks

    def on_allocated(self, request: Any, index: int) -> None:
        if self.is_held(identifier := request.mm_features[index].identifier):
            self._plan().loads.append(identifier)
            self._release(identifier)  # From now on, other requests find it in vLLM's own cache.

    def on_finished(self, request: Any, aborted: bool) -> None:
        self._given_up.pop(request.request_id, None)
        for feature in request.mm_features:
            self._unclaim(request.request_id, feature.identifier)
            handle = handle_of(request, feature.identifier) if aborted and self._config.consumes else None
            if handle and handle.key:
                self._plan().cancelled_keys.append(handle.key)

    def on_report(self, report: Report) -> None:
        if report.step < self._reset_at:
            return
        self._released_at = {name: step for name, step in self._released_at.items() if step > report.step}
        for arrival in report.arrivals:
            if arrival.identifier in self._released_at:
                continue
            if arrival.identifier not in self._items:
                self._items[arrival.identifier] = _Item()
                self._unclaimed[arrival.identifier] = time.monotonic() + _UNCLAIMED_SECONDS
            self._items[arrival.identifier].arrivals[arrival.rank] = arrival
        for identifier, cause in report.failures:
            item = self._items.get(identifier)
            if item and item.asked_for and identifier not in self._released_at:
                self._give_up(item.asked_for, identifier, cause)

    def complete_plan(self) -> None:
        now = time.monotonic()
        for identifier in [identifier for identifier, until in self._unclaimed.items() if until < now]:
            self._release(identifier)
        coming = {
            identifier: item for identifier, item in self._items.items() if not self.is_held(identifier)
        }
        for identifier, item in coming.items():
            if item.asked_for and item.deadline < now:
                self._give_up(item.asked_for, identifier, "not all ranks have reported on it")
        waiting = set().union(*(item.wanted_by for item in coming.values()))
        self._plan().is_stuck = bool(waiting) and all(
            item.wanted_by <= waiting for item in self._items.values()
        )

    def reset(self) -> None:
        """The workers have dropped all that they held. Requests that still wait will ask again."""
        self._items.clear()
        self._unclaimed.clear()
        self._plan().fetches.clear()
        self._plan().drops_store = True
        self._reset_at = self._plan().step

    def _claim(self, name: str, identifier: str) -> _Item:
        self._unclaimed.pop(identifier, None)
        item = self._items.setdefault(identifier, _Item())
        item.wanted_by.add(name)
        return item

    def _unclaim(self, name: str, identifier: str) -> None:
        item = self._items.get(identifier)
        if item is not None and name in item.wanted_by:
            item.wanted_by.remove(name)
            if not item.wanted_by:
                self._release(identifier)

    def _release(self, identifier: str) -> None:
        plan = self._plan()
        del self._items[identifier]
        self._unclaimed.pop(identifier, None)
        plan.fetches[:] = [fetch for fetch in plan.fetches if fetch.identifier != identifier]
        plan.releases.append(identifier)
        self._released_at[identifier] = plan.step

    def _give_up(self, name: str, identifier: str, cause: str | None) -> None:
        """Other requests that wait for the item will try their own encoders."""
        if name in self._items[identifier].wanted_by:
            self._leave_to_vllm(name, identifier, cause)
        self._release(identifier)

    def _leave_to_vllm(self, name: str, identifier: str, cause: str | None) -> None:
        given_up = self._given_up.setdefault(name, set())
        is_news = identifier not in given_up
        given_up.add(identifier)
        if cause and is_news:
            self._tally.add(fallbacks=1)
            log.warning(
                "Request %r cannot have the encoder's output for %r: %s. "
                "It is encoded here if the request has the media, and else the request fails",
                name,
                identifier,
                cause,
            )

    def _fetch_of(self, request: Any, index: int) -> Fetch | None:
        feature = request.mm_features[index]
        handle = handle_of(request, feature.identifier) if self._config.consumes else None
        if handle:
            return Fetch(feature.identifier, handle.key, handle.address)
        width = self._width(feature.modality)
        if self._config.has_store and width:
            return Fetch(feature.identifier, stored_shape=(request.get_num_encoder_embeds(index), width))
        if self._config.consumes and has_handles(request):
            cause = "the encoder knows the item by another name; try the proxy's --no-rewrite"
            self._leave_to_vllm(request.request_id, feature.identifier, cause)
        return None

    def _mismatch(self, request: Any, index: int) -> str | None:
        feature = request.mm_features[index]
        handle = handle_of(request, feature.identifier)
        model = self._config.vllm.model_config
        # A plain consumer does not know the width of its own encoder's outputs, which follows from this.
        if handle and handle.hidden_size not in (None, model.get_hidden_size()):
            return (
                f"its model has a hidden size of {handle.hidden_size}, and this one {model.get_hidden_size()}"
            )
        width = self._width(feature.modality) or (handle and handle.width)
        dtype = str(model.dtype).removeprefix("torch.")
        for arrival in self._items[feature.identifier].arrivals.values():
            shape = (request.get_num_encoder_embeds(index), *((width,) if width else arrival.shape[-1:]))
            if (arrival.dtype, arrival.shape) != (dtype, shape):
                return f"it is {arrival.dtype}{list(arrival.shape)}, and the model needs {dtype}{list(shape)}"
        return None

    def _width(self, modality: str) -> int | None:
        """Only an encoder knows it."""
        width: int | None = self._config.vllm.ec_transfer_config.mm_encoder_output_widths.get(modality)
        return width
