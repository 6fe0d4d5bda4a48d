"""The decoder's scheduler: it claims a request's offer on arrival, plans its load, and then releases it.

A claim is a read of an item that never becomes ready. So it needs no renewal, and ends when the decoder dies.
"""

import collections
import math
import time
from dataclasses import dataclass, field
from typing import Any

import msgspec
from vllm.v1.request import RequestStatus

import towline
from towline._adapting import open_client
from towline._text import printable
from towline.integrations._counts import Tally
from towline.integrations.vllm._messages import log
from towline.integrations.vllm._origin import Origin
from towline.integrations.vllm.kv import _params
from towline.integrations.vllm.kv._config import Config
from towline.integrations.vllm.kv._geometry import Geometry, check_fit
from towline.integrations.vllm.kv._messages import Load, Plan, Span
from towline.metrics import leave_out

_REMEMBERED_PREFILLERS = 1024
# A completion's samples share a reference, and arrive one by one.
_SECONDS_FOR_SAMPLES = 1


@dataclass
class _Claim:
    op: towline.Op
    # Those that sample several answers share one.
    requests: set[str] = field(default_factory=set)

    @property
    def is_lost(self) -> bool:
        return self.op.done()


@dataclass
class _Wish:
    """What a request wants of a prefiller."""

    reference: _params.Reference | None = None
    offer_id: str = ""
    # An early request gets no blocks until the prefiller has its own, or each could wait for the other.
    start: towline.Op | None = None
    # The prefiller's geometry: the read of it, and then itself, or why the load must fail.
    geometry: towline.Op | bytes | towline.Error = b""
    local_tokens: int = 0
    is_loading: bool = False


class Claims:
    def __init__(self, config: Config, tally: Tally) -> None:
        self._config, self._tally = config, tally
        self._node = open_client(**config.node_options | {"threads": 1}) if config.consumes else None
        if self._node:
            leave_out(self._node)
        self._wishes: dict[str, _Wish] = {}
        self._claims: dict[tuple[str, str], _Claim] = {}
        # By the address and the engine's id, those that fit this instance.
        self._geometries: collections.OrderedDict[tuple[str, str | None], bytes] = collections.OrderedDict()
        self._plan = Plan()
        # Samples that have let go, each with the time at which its claim may end.
        self._lingering: collections.deque[tuple[float, str, _Wish]] = collections.deque()

    @property
    def needs_steps(self) -> bool:
        return bool(self._lingering)

    def on_new_request(self, request: Any) -> None:
        if not _params.flag(request, "do_remote_prefill"):
            return
        wish = self._wishes[request.request_id] = _Wish()
        try:
            if self._node is None:
                raise towline.InvalidArgument("it has do_remote_prefill, but the kv_role is kv_producer")
            reference = _params.reference_of(request)
            address, offer_id = reference.address, _params.offer_id_of(request, reference)
            if (address, offer_id) not in self._claims:
                timeout, key = math.inf if reference.is_early else 0, _params.claim_key(offer_id)
                op = self._node.get_async(address, key, timeout=timeout, out=bytearray(1))
                self._claims[address, offer_id] = _Claim(op)
            self._claims[address, offer_id].requests.add(request.request_id)
            wish.reference, wish.offer_id = reference, offer_id
            known = self._geometries.get((address, reference.remote_engine_id))
            wish.geometry = known or self._node.get_async(address, _params.GEOMETRY_KEY, timeout=0)
            if reference.is_early:
                timeout = self._config.prefill_timeout
                wish.start = self._node.get_async(address, _params.start_key(offer_id), timeout=timeout)
        except towline.Error as error:
            wish.geometry = error

    def count_tokens(self, request: Any, local_tokens: int, own: Geometry) -> int | None:
        """Those to load, or None while it is not known whether the prefiller fits and has begun."""
        wish, tokens = (
            self._wishes.get(request.request_id),
            self._config.tokens_to_move(request) - local_tokens,
        )
        if wish is None or wish.is_loading or tokens <= 0:
            return 0
        if isinstance(wish.geometry, towline.Op) and wish.reference:
            if not wish.geometry.done():
                return None
            try:
                wish.geometry = self._accept(wish.geometry, wish.reference, own)
            except towline.Error as error:
                wish.geometry = error.with_traceback(None)
        if wish.start and not wish.start.done() and isinstance(wish.geometry, bytes):
            return None
        wish.local_tokens = local_tokens
        return tokens

    def on_allocated(self, request: Any, blocks: Any, tokens: int) -> None:
        wish = self._wishes.get(request.request_id)
        if wish is None or wish.is_loading:
            return
        # A request that is preempted later computes its prompt itself.
        request.kv_transfer_params["do_remote_prefill"] = False
        if not tokens:
            return self.release(request.request_id)
        wish.is_loading = True
        try:
            self._plan.loads.append(self._load(request, wish, blocks.blocks, tokens))
        except towline.Error as error:
            log.error(
                "The KV cache of %s cannot be loaded: %s",
                printable(request.request_id),
                printable(str(error)),
            )
            self._plan.loads.append(Load(request.request_id))
        return None

    def on_loads_ended(self, requests: set[str], failed: set[str]) -> None:
        for name in requests & self._wishes.keys():
            self._tally.add(**{"failed" if name in failed else "loaded": 1})
            self.release(name)

    def on_finished(self, request: Any) -> None:
        name = request.request_id
        if name in self._wishes and self._wishes[name].is_loading:
            # vLLM fails a request before it tells of the end of its load.
            if request.status == RequestStatus.FINISHED_ERROR:
                self._tally.add(failed=1)
            self._plan.aborted_loads.append(name)
        self.release(name)

    def take_plan(self) -> Plan:
        while self._lingering and self._lingering[0][0] <= time.monotonic():
            self._end_claim(*self._lingering.popleft()[1:])
        plan, self._plan = self._plan, Plan()
        return plan

    def release(self, name: str) -> None:
        if (wish := self._wishes.pop(name, None)) is None:
            return
        if wish.start:
            wish.start.cancel_async()
        if _params.completion_of(name):
            self._lingering.append((time.monotonic() + _SECONDS_FOR_SAMPLES, name, wish))
        else:
            self._end_claim(name, wish)

    def close(self) -> None:
        if self._node:
            self._node.close(timeout=0)

    def _end_claim(self, name: str, wish: _Wish) -> None:
        address = wish.reference.address if wish.reference else ""
        if self._node is None or (claim := self._claims.get((address, wish.offer_id))) is None:
            return
        claim.requests.discard(name)
        if not claim.requests:
            del self._claims[address, wish.offer_id]
            # If the claim ended first, the prefiller would count this decoder as lost.
            told = self._node.cancel_async(_params.claim_key(wish.offer_id), at=address, timeout=0)
            told.on_done(claim.op.cancel_async)

    def _load(self, request: Any, wish: _Wish, all_blocks: Any, tokens: int) -> Load:
        if isinstance(wish.geometry, towline.Error):
            raise wish.geometry
        reference, geometry = wish.reference, wish.geometry
        assert reference is not None
        assert isinstance(geometry, bytes)
        if wish.start:
            wish.start.result()
        if (claim := self._claims[reference.address, wish.offer_id]).is_lost:
            try:
                claim.op.result()
            except towline.Error as error:
                cause = f"the prefiller no longer holds its blocks ({error})"
                raise towline.Expired(cause) from None
        spans, cache = [], self._config.cache
        for index, group in zip(cache.transfer_group_ids, cache.transfer_groups, strict=True):
            size = group.block_size
            end, offered_end = (
                -(-last // size)
                for last in (wish.local_tokens + tokens, self._config.tokens_to_move(request))
            )
            blocks = all_blocks[index][wish.local_tokens // size : end]
            spans.append(Span([block.block_id for block in blocks if not block.is_null], offered_end - end))
        key, origin = _params.blocks_key(request, wish.offer_id), Origin.of(request, self._config.vllm)
        return Load(request.request_id, key, geometry, spans, reference.is_early, origin)

    def _accept(self, read: towline.Op, reference: _params.Reference, own: Geometry) -> bytes:
        try:
            theirs = msgspec.convert(read.result(), Geometry)
        except (towline.Error, msgspec.ValidationError) as error:
            if isinstance(error, towline.Error) and error.reason not in ("key_not_offered", "foreign_peer"):
                raise
            cause = f"{reference.address} is not the first rank of a prefiller with this connector ({error})"
            raise towline.Refused(cause) from None
        if reference.remote_engine_id not in (None, theirs.engine):
            raise towline.Expired(f"the prefiller at {reference.address} has restarted since it answered")
        check_fit(own, theirs)
        encoded = self._geometries[reference.address, theirs.engine] = msgspec.msgpack.encode(theirs)
        if len(self._geometries) > _REMEMBERED_PREFILLERS:
            self._geometries.popitem(last=False)
        return encoded
