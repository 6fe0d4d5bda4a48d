"""The prefiller's scheduler: it has blocks offered, and keeps them from reuse until their offer ends.

An offer is made in the step that completes the prompt, and so stands before the answer leaves. It holds its
blocks by references of its own, which outlast a preemption, a moving window and the request itself.
"""

import uuid
from typing import Any

from vllm.v1.request import RequestStatus

from towline._adapting import warn_once
from towline.integrations.vllm._messages import log
from towline.integrations.vllm._stats import Tally
from towline.integrations.vllm.kv import _params
from towline.integrations.vllm.kv._config import Config
from towline.integrations.vllm.kv._geometry import Geometry
from towline.integrations.vllm.kv._messages import Offer, Plan

_ANSWERED = RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED


class Holds:
    def __init__(self, config: Config, tally: Tally) -> None:
        self.manager: Any = None
        self.block_count = 0
        self._config, self._tally = config, tally
        # By their ids: the requests that have yet to be offered, and the offers of those that have not ended.
        self._prefilling: dict[str, Any] = {}
        self._offer_ids: dict[str, str] = {}
        self._blocks: dict[str, list[Any]] = {}
        self._withdrawals: list[str] = []

    @property
    def needs_steps(self) -> bool:
        return bool(self._blocks or self._withdrawals)

    def on_new_request(self, request: Any) -> None:
        if not _params.flag(request, "do_remote_decode"):
            return
        if self._config.produces:
            self._prefilling[request.request_id] = request
        else:
            warn_once("A request has do_remote_decode, but this instance's kv_role is kv_consumer", log)

    def add_to(self, plan: Plan, scheduled_tokens: dict[str, int]) -> None:
        plan.withdrawals, self._withdrawals = self._withdrawals, []
        for name, tokens in scheduled_tokens.items() if self._prefilling else ():
            request = self._prefilling.get(name)
            if request and request.num_computed_tokens + tokens >= request.num_prompt_tokens:
                plan.offers.append(self._hold(self._prefilling.pop(name)))

    def on_finished(self, request: Any, geometry: Geometry) -> dict[str, Any] | None:
        self._prefilling.pop(request.request_id, None)
        if (offer_id := self._offer_ids.pop(request.request_id, None)) is None:
            return None
        if request.status in _ANSWERED:
            return _params.answer(geometry.address, geometry.engine, offer_id)
        self.release(offer_id)
        return None

    def release(self, offer_id: str) -> None:
        """The workers withdraw the offer before any step can write to these blocks."""
        if (blocks := self._blocks.pop(offer_id, None)) is not None:
            self.manager.block_pool.free_blocks(reversed(blocks))
            self.block_count -= len(blocks)
            self._withdrawals.append(offer_id)

    def _hold(self, request: Any) -> Offer:
        early_id = _params.early_id_of(request)
        offer_id = early_id if early_id and early_id not in self._blocks else uuid.uuid4().hex
        tokens, all_blocks = (
            _params.tokens_to_move(request),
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
        self._offer_ids[request.request_id] = offer_id
        self._tally.add(offered=1)
        ids = [[block.block_id for block in blocks] for blocks in groups]
        return Offer(offer_id, _params.blocks_key(request, offer_id), ids, offer_id == early_id)
