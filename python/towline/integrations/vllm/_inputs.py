"""The scheduler's half for what requests need: which may run, and what vLLM's cache is loaded with.

A request's outputs are fetched when it joins the queue, as room allows, and held until it ends, because vLLM
needs them again after a preemption. The lease at the encoder lasts until they are held.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from towline.integrations._counts import Tally
from towline.integrations.vllm._config import Config
from towline.integrations.vllm._holdings import Holdings
from towline.integrations.vllm._leases import Claims
from towline.integrations.vllm._messages import Fetch, Plan, Report, log
from towline.integrations.vllm._origin import Origin
from towline.integrations.vllm._params import Handle, announced, handle_of, has_entry
from towline.integrations.vllm._weights import content_of


@dataclass
class _Request:
    handles: dict[str, Handle | None] = field(default_factory=dict)
    # By identifier. One that is absent is left to vLLM, which encodes it here or fails the request.
    fetches: dict[str, Fetch] = field(default_factory=dict)
    identifiers: dict[str, str] = field(default_factory=dict)
    # vLLM has been told that it may run.
    is_admitted: bool = False


class Inputs:
    def __init__(self, config: Config, plan: Callable[[], Plan], tally: Tally, claims: Claims | None) -> None:
        self.cached_tokens: Callable[[Any, int], int | None] = lambda request, index: None
        self._config = config
        self._plan = plan
        self._tally = tally
        self._holdings = Holdings(config.ranks, plan, self._on_held, self._give_up)
        self._claims = claims
        self._requests: dict[str, _Request] = {}
        # vLLM asks whether a request is ready, and then about its items without naming it again.
        self._asked = _Request()
        self._not_started: set[str] = set()
        # The one queued request that does not wait for room. Later ones may fill the pool, and wait for it.
        self._first_in_line: str | None = None
        # vLLM's cache knows no versions of the weights. So this is the content that it has for an identifier,
        # and the content that admitted requests count on.
        self._loaded: dict[str, str] = {}
        self._readers: dict[str, dict[str, str]] = {}

    def on_new_request(self, request: Any) -> None:
        """Fetches now, as vLLM does not ask about a request far back in its queue."""
        state = self._state(request)
        for identifier in set(announced(request)) - state.handles.keys():  # These have other names here.
            handle = handle_of(request, identifier)
            self._claim_lease(handle)
            self._end_lease(handle)

    def is_ready(self, request: Any, computed_tokens: int) -> bool:
        name, state = request.request_id, self._state(request)
        self._asked = state
        if not state.is_admitted and any(self._is_read_otherwise(*item) for item in state.fetches.items()):
            return False
        lacking = {
            feature.identifier
            for index, feature in enumerate(request.mm_features)
            if feature.mm_position.offset + feature.mm_position.length > computed_tokens
            and not self._is_cached(request, index)
        }
        coming = [content for identifier in lacking if (content := self._await(name, identifier))]
        if coming and not state.is_admitted and self._first_in_line is None:
            self._first_in_line = name
        if state.is_admitted or self._first_in_line == name:
            self._plan().urgent.extend(coming)
        if coming:
            return False
        if not state.is_admitted:
            self._admit(name, state)
        for identifier in lacking & state.fetches.keys() & self._loaded.keys():
            content = state.fetches[identifier].content
            self._loaded[identifier] = self._plan().replacements[identifier] = content
        return True

    def is_coming(self, request: Any, index: int) -> bool:
        return self._await(request.request_id, request.mm_features[index].identifier) is not None

    def is_held(self, identifier: str) -> bool:
        fetch = self._asked.fetches.get(identifier)
        return fetch is not None and self._holdings.is_held(fetch.content)

    def on_allocated(self, request: Any, index: int) -> None:
        identifier = request.mm_features[index].identifier
        self._asked = self._state(request)
        self._loaded.pop(identifier, None)
        if self.is_held(identifier):
            content = self._asked.fetches[identifier].content
            self._loaded[identifier] = self._plan().loads[identifier] = content

    def on_finished(self, request: Any, aborted: bool) -> None:
        name = request.request_id
        state = self._requests.get(name, _Request())
        for identifier in list(state.fetches):
            self._let_go(name, identifier)
        if aborted:
            self._plan().cancelled_keys += [one.key for one in state.handles.values() if one and one.key]
        self._requests.pop(name, None)
        self._leave_line(name)

    def on_report(self, report: Report) -> None:
        self._holdings.on_report(report)

    def complete_plan(self, scheduler_output: Any) -> None:
        plan = self._plan()
        self._holdings.release_unwanted()
        for identifier in scheduler_output.free_encoder_mm_hashes:
            if identifier not in plan.loads:
                self._loaded.pop(identifier, None)
        for name in self._not_started.intersection(scheduler_output.num_scheduled_tokens):
            plan.in_use += [fetch.content for fetch in self._requests[name].fetches.values() if fetch.encoder]
            self._leave_line(name)

    def reset(self) -> None:
        """Requests keep their encoders' outputs. The store's are looked up anew, as weights may change."""
        self._loaded.clear()
        self._holdings.release_unwanted(at_once=True)
        for name, state in self._requests.items():
            for fetch in state.fetches.values():
                if fetch.encoder is None:
                    self._holdings.let_go(name, fetch.content)

    def close(self) -> None:
        if self._claims:
            self._claims.close()

    def _state(self, request: Any) -> _Request:
        """A streaming request may have more items than the last time."""
        state = self._requests.get(request.request_id)
        if state is None:
            state = self._requests[request.request_id] = _Request()
        for index, feature in enumerate(request.mm_features):
            if feature.identifier not in state.handles:
                self._add(request, index, state)
        return state

    def _add(self, request: Any, index: int, state: _Request) -> None:
        name, feature, config = request.request_id, request.mm_features[index], self._config
        identifier, tokens = feature.identifier, request.get_num_encoder_embeds(index)
        handle = state.handles[identifier] = handle_of(request, identifier) if config.consumes else None
        width = config.width(feature.modality)
        if handle:
            shape = tokens, width or handle.width or 0
            fetch = Fetch(
                content_of(identifier, handle.weights),
                shape,
                handle.key,
                handle.address,
                Origin.of(request, config.vllm),
            )
        elif config.has_store and width:
            fetch = Fetch(identifier, (tokens, width))
        else:
            if config.consumes and announced(request) and not has_entry(request, identifier):
                cause = "the encoder knows the item by another name; try the proxy's --no-rewrite"
                self._fall_back(name, identifier, cause)
            return
        state.fetches[identifier], state.identifiers[fetch.content] = fetch, identifier
        self._claim_lease(handle)
        if handle:
            self._holdings.want(name, fetch)

    def _is_cached(self, request: Any, index: int) -> bool:
        identifier = request.mm_features[index].identifier
        fetch = self._asked.fetches.get(identifier)
        is_other = fetch is not None and self._loaded.get(identifier, fetch.content) != fetch.content
        return not is_other and self.cached_tokens(request, index) is not None

    def _is_read_otherwise(self, identifier: str, fetch: Fetch) -> bool:
        return next(iter(self._readers.get(identifier, {}).values()), fetch.content) != fetch.content

    def _await(self, name: str, identifier: str) -> str | None:
        """The content, while it is on its way."""
        fetches = self._requests[name].fetches
        if identifier in fetches:
            self._holdings.want(name, fetches[identifier])
        fetch = fetches.get(identifier)  # What is held may not fit the request.
        return None if fetch is None or self._holdings.is_held(fetch.content) else fetch.content

    def _admit(self, name: str, state: _Request) -> None:
        state.is_admitted = True
        self._not_started.add(name)
        for identifier, fetch in state.fetches.items():
            self._readers.setdefault(identifier, {})[name] = fetch.content

    def _leave_line(self, name: str) -> None:
        self._not_started.discard(name)
        if self._first_in_line == name:
            self._first_in_line = None

    def _on_held(self, name: str, content: str) -> None:
        state = self._requests[name]
        identifier = state.identifiers[content]
        self._end_lease(state.handles[identifier])
        if cause := self._mismatch(state.fetches[identifier], state.handles[identifier]):
            self._give_up(name, content, cause)

    def _give_up(self, name: str, content: str, cause: str | None) -> None:
        identifier = self._requests[name].identifiers[content]
        self._let_go(name, identifier)
        if cause:
            self._fall_back(name, identifier, cause)

    def _let_go(self, name: str, identifier: str) -> None:
        state = self._requests[name]
        self._holdings.let_go(name, state.fetches.pop(identifier).content)
        self._end_lease(state.handles[identifier])
        readers = self._readers.get(identifier, {})
        if readers.pop(name, None) and not readers:
            del self._readers[identifier]

    def _claim_lease(self, handle: Handle | None) -> None:
        if self._claims and handle and handle.lease:
            self._claims.add(handle.address, handle.lease)

    def _end_lease(self, handle: Handle | None) -> None:
        if self._claims and handle and handle.lease:
            self._claims.end(handle.address, handle.lease)

    def _fall_back(self, name: str, identifier: str, cause: str) -> None:
        self._tally.add(fallbacks=1)
        log.warning(
            "Request %r cannot have the encoder's output for %r: %s. "
            "It is encoded here if the request has the media, and else the request fails",
            name,
            identifier,
            cause,
        )

    def _mismatch(self, fetch: Fetch, handle: Handle | None) -> str | None:
        model = self._config.vllm.model_config
        # A plain consumer does not know the width of its own encoder's outputs, which follows from this.
        if handle and handle.hidden_size not in (None, model.get_hidden_size()):
            return (
                f"its model has a hidden size of {handle.hidden_size}, and this one {model.get_hidden_size()}"
            )
        tokens, width = fetch.shape
        dtype = str(model.dtype).removeprefix("torch.")
        for arrival in self._holdings.arrivals(fetch.content):
            shape = (tokens, *((width,) if width else arrival.shape[-1:]))
            if (arrival.dtype, arrival.shape) != (dtype, shape):
                return f"it is {arrival.dtype}{list(arrival.shape)}, and the model needs {dtype}{list(shape)}"
        return None
