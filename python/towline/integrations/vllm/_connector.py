"""vLLM's calls, each passed to the half that it is meant for."""

from collections.abc import Callable
from typing import Any

import torch
from vllm.distributed.ec_transfer.ec_connector.base import ECConnectorBase, ECConnectorRole

from towline.integrations._counts import ENCODER, Tally
from towline.integrations.vllm._config import Config
from towline.integrations.vllm._leases import Claims
from towline.integrations.vllm._messages import Plan, Report
from towline.integrations.vllm._scheduler import Scheduler
from towline.integrations.vllm._stats import Stats
from towline.integrations.vllm._worker import Worker, is_first_stage


class TowlineECConnector(ECConnectorBase):  # type: ignore[misc]
    """vLLM makes one in the scheduler, and one in each worker."""

    def __init__(self, vllm_config: Any, role: Any) -> None:
        super().__init__(vllm_config, role)
        self._config = Config.of(vllm_config)
        self._tally = Tally(ENCODER, vllm_config)
        has_claims = role is ECConnectorRole.SCHEDULER and self._config.consumes
        self._scheduler = Scheduler(self._config, self._tally, Claims(self._config) if has_claims else None)
        self._worker: Worker | None = None

    # Both.

    def reset(self) -> None:
        self._scheduler.reset()
        if self._worker:
            self._worker.reset()

    def shutdown(self) -> None:
        self._scheduler.inputs.close()
        worker, self._worker = self._worker, None
        if worker:
            worker.close()

    def get_ec_connector_stats(self) -> Stats | None:
        counts = self._tally.take()
        return Stats(counts) if counts else None

    @classmethod
    def build_ec_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(data or {})

    # A worker.

    def start_worker_services(self) -> None:
        if self._worker is None and is_first_stage(self._config):
            self._worker = Worker(self._config, self._tally)

    def start_load_caches(self, encoder_cache: dict[str, torch.Tensor], **kwargs: Any) -> None:
        if self._worker:
            self._worker.begin_step(self._get_connector_metadata(), encoder_cache)

    # An encoder that is no consumer gets only this call, and loads what it found in the store here.
    start_save_caches = start_load_caches

    def save_caches(self, encoder_cache: dict[str, torch.Tensor], mm_hash: str, **kwargs: Any) -> None:
        if self._worker:
            self._worker.on_encoded(mm_hash, encoder_cache)

    def get_finished(self, finished_req_ids: set[str]) -> tuple[None, None]:
        if self._worker:
            self._worker.on_finished(finished_req_ids)
        return None, None

    def build_connector_worker_meta(self) -> Report | None:
        return self._worker.end_step() if self._worker else None

    # The scheduler.

    def bind_encoder_cache_query(self, query: Callable[[Any, int], int | None]) -> None:
        self._scheduler.inputs.cached_tokens = query

    def on_new_request(self, request: Any) -> None:
        self._scheduler.inputs.on_new_request(request)

    def ensure_cache_available(self, request: Any, num_computed_tokens: int) -> bool:
        return self._scheduler.is_ready(request, num_computed_tokens)

    def requires_encoder_cache_readmission(self, request: Any, input_id: int) -> bool:
        return self._scheduler.inputs.is_coming(request, input_id)

    def has_cache_item(self, identifier: str) -> bool:
        return self._scheduler.inputs.is_held(identifier)

    def update_state_after_alloc(self, request: Any, index: int) -> None:
        self._scheduler.inputs.on_allocated(request, index)

    def build_connector_meta(self, scheduler_output: Any) -> Plan:
        return self._scheduler.take_plan(scheduler_output)

    def update_connector_output(self, connector_output: Any) -> None:
        if report := connector_output.ec_connector_worker_meta:
            self._scheduler.on_report(report)

    def request_finished(self, request: Any) -> tuple[bool, dict[str, Any] | None]:
        return False, self._scheduler.on_finished(request)

    def take_unavailable_requests(self) -> set[str]:
        return self._scheduler.take_failed_requests()
