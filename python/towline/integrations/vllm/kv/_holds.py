"""The scheduler's hold on blocks: it has a prefill's blocks offered, and keeps them until that ends.

An offer is made in the step that completes the prompt, and so stands before the answer leaves. It holds its
blocks by references of its own, which outlast a moving window and the request itself.
"""

import uuid
from dataclasses import dataclass
from typing import Any

from vllm.v1.request import RequestStatus

from towline._adapting import warn_once
from towline._text import printable
from towline.integrations._counts import Tally
from towline.integrations.vllm._messages import log
from towline.integrations.vllm._origin import Origin
from towline.integrations.vllm.kv import _params
from towline.integrations.vllm.kv._config import Config
from towline.integrations.vllm.kv._geometry import Geometry
from towline.integrations.vllm.kv._messages import Offer, Plan

_ANSWERED = RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED


@dataclass
class _Prefill:
    """A request that has not ended."""

    request: Any
    offer: Offer | None = None
    is_offered: bool = False
    preemptions: int = 0


class Holds:
    def __init__(self, config: Config, tally: Tally) -> None:
        self.manager: Any = None
        self.block_count = 0
        self._config, self._tally = config, tally
        self._prefills: dict[str, _Prefill] = {}
        self._blocks: dict[str, list[Any]] = {}
        self._offers: list[Offer] = []
        self._secret = uuid.uuid4()
        self._withdrawals: list[str] = []
        # Another connector's load may turn out to have failed once the step that used it has run.
        self._doubts_steps = False

    @property
    def needs_steps(self) -> bool:
        return bool(self._blocks or self._withdrawals)

    def on_new_request(self, request: Any) -> None:
        if not _params.flag(request, "do_remote_decode"):
            return
        if self._config.produces:
            self._prefills[request.request_id] = _Prefill(request)
        else:
            warn_once("A request has do_remote_decode, but this instance's kv_role is kv_consumer", log)

    def add_to(self, plan: Plan, step: Any) -> None:
        self._doubts_steps |= step.has_sync_kv_loads
        # vLLM also preempts a request whose blocks are wrong.
        for name in step.preempted_req_ids or ():
            self._undo_if_preempted(self._prefills.get(name))
        for name, tokens in step.num_scheduled_tokens.items() if self._prefills else ():
            self._undo_if_preempted(prefill := self._prefills.get(name))
            if prefill is None or prefill.offer:
                continue
            if prefill.request.num_computed_tokens + tokens >= prefill.request.num_prompt_tokens:
                self._complete(prefill)
        plan.offers = [offer for offer in self._offers if offer.id in self._blocks]
        plan.withdrawals, self._withdrawals, self._offers = self._withdrawals, [], []

    def on_finished(self, request: Any, geometry: Geometry) -> dict[str, Any] | None:
        self._undo_if_preempted(prefill := self._prefills.pop(request.request_id, None))
        if prefill is None or prefill.offer is None:
            return None
        if request.status not in _ANSWERED:
            self.release(prefill.offer.id)
            return None
        self._offer(prefill)
        return _params.answer(geometry.address, geometry.engine, prefill.offer.id)

    def release(self, offer_id: str) -> None:
        """The workers withdraw the offer before any step can write to these blocks."""
        if (blocks := self._blocks.pop(offer_id, None)) is not None:
            self.manager.block_pool.free_blocks(reversed(blocks))
            self.block_count -= len(blocks)
            self._withdrawals.append(offer_id)

    def keep_for_good(self, request: str) -> None:
        log.critical("A copy could not be stopped, so the blocks of %s stay out of use", printable(request))
        for blocks in self.manager.get_blocks(request).blocks:
            self.manager.block_pool.touch(blocks)

    def _offer(self, prefill: _Prefill) -> None:
        if prefill.offer and not prefill.is_offered:
            prefill.is_offered = True
            self._offers.append(prefill.offer)
            self._tally.add(offered=1)

    def _undo_if_preempted(self, prefill: _Prefill | None) -> None:
        if prefill and prefill.offer and prefill.preemptions != prefill.request.num_preemptions:
            self.release(prefill.offer.id)
            prefill.offer, prefill.is_offered = None, False

    def _complete(self, prefill: _Prefill) -> None:
        request, early_id = prefill.request, _params.early_id_of(prefill.request)
        # An answer has one reference for all samples, so they share an offer.
        completion = _params.completion_of(request.request_id)
        offer_id = early_id or (uuid.uuid5(self._secret, completion) if completion else uuid.uuid4()).hex
        prefill.preemptions, prefill.is_offered = request.num_preemptions, offer_id in self._blocks
        blocks = [] if prefill.is_offered else self._hold(request, offer_id)
        key, origin = _params.blocks_key(request, offer_id), Origin.of(request, self._config.vllm)
        prefill.offer = Offer(offer_id, key, blocks, bool(early_id), origin)
        # An early decoder would read before the answer confirms the step.
        if not (early_id and self._doubts_steps):
            self._offer(prefill)

    def _hold(self, request: Any, offer_id: str) -> list[list[int]]:
        tokens, all_blocks = (
            self._config.tokens_to_move(request),
            self.manager.get_blocks(request.request_id).blocks,
        )
        groups = []
        for group in self._config.cache.transfer_group_ids:
            manager = self.manager.coordinator.single_type_managers[group]
            first, end = (
                manager.get_num_skipped_tokens(tokens) // manager.block_size,
                -(-tokens // manager.block_size),
            )
            groups.append([block for block in all_blocks[group][first:end] if not block.is_null])
        held = self._blocks[offer_id] = [block for blocks in groups for block in blocks]
        self.manager.block_pool.touch(held)
        self.block_count += len(held)
        return [[block.block_id for block in blocks] for blocks in groups]
