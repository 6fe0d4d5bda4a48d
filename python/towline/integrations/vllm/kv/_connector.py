"""vLLM's calls, each passed to the part that it is meant for."""

from typing import Any

import torch
from vllm.config.kv_transfer import KVCacheAccess
from vllm.distributed.kv_transfer.kv_connector.v1 import base, metrics
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from towline.integrations._counts import HELD_BLOCKS, KV, Tally
from towline.integrations.vllm._stats import Counts
from towline.integrations.vllm.kv._claims import Claims
from towline.integrations.vllm.kv._config import Config
from towline.integrations.vllm.kv._geometry import Geometry
from towline.integrations.vllm.kv._holds import Holds
from towline.integrations.vllm.kv._messages import Handshake, Plan, Report
from towline.integrations.vllm.kv._worker import Worker


class Stats(Counts, metrics.KVConnectorStats): ...  # type: ignore[misc]


class TowlineKVConnector(base.KVConnectorBase_V1, base.SupportsHMA):  # type: ignore[misc]
    """vLLM makes one in the scheduler, and one in each worker."""

    _cache_hit_source = CacheHitSource.P2P
    supports_transfer_polling = True

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._config = Config.of(vllm_config, kv_cache_config)
        self._tally = Tally(KV, vllm_config)
        self._tensors: dict[str, torch.Tensor] = {}
        self._worker: Worker | None = None
        self._geometry: Geometry
        if role is base.KVConnectorRole.SCHEDULER:
            self._holds, self._claims = Holds(self._config, self._tally), Claims(self._config, self._tally)
            self._tally.show(*HELD_BLOCKS, lambda: self._holds.block_count)

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> KVCacheAccess:
        """A neighbour can then map the cache. EXPORTS_FD would stop vLLM wherever that cannot extend."""
        return KVCacheAccess.REGISTERS | KVCacheAccess.LEGACY_IPC

    def shutdown(self) -> None:
        if self.role is base.KVConnectorRole.SCHEDULER:
            self._claims.close()
        worker, self._worker = self._worker, None
        if worker:
            worker.close()

    def get_kv_connector_stats(self) -> Stats | None:
        counts = self._tally.take()
        return Stats(counts) if counts else None

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(data or {})

    # A worker. Until its cache is ready, vLLM only warms up.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self._tensors = kv_caches

    def on_kv_cache_ready(self) -> None:
        self.shutdown()
        self._worker = Worker(self._config, self._tensors, self._tally)

    def get_handshake_metadata(self) -> Handshake | None:
        return Handshake(self._worker.geometry) if self._worker else None

    def unregister_kv_caches(self) -> None:
        if self._worker:
            self._worker.unregister()

    def restore_kv_caches(self) -> None:
        if self._worker:
            self._worker.register()

    def handle_preemptions(self, kv_connector_metadata: Plan) -> None:
        if self._worker:
            self._worker.sender.withdraw(kv_connector_metadata.withdrawals)

    def bind_connector_metadata(self, connector_metadata: Plan) -> None:
        """All starts before the forward pass, as a transfer waits for the work that is queued on the GPU."""
        super().bind_connector_metadata(connector_metadata)
        if self._worker:
            self._worker.sender.begin_step(connector_metadata.offers)
            for load in connector_metadata.loads:
                self._worker.receiver.start(load)
            for request in connector_metadata.aborted_loads:
                self._worker.receiver.abort(request)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """The loads are under way."""

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only once its load has ended."""

    def save_kv_layer(
        self, layer_name: str, kv_layer: torch.Tensor, attn_metadata: Any, **kwargs: Any
    ) -> None:
        if self._worker:
            self._worker.sender.on_layer_written(layer_name)

    def wait_for_save(self) -> None:
        if self._worker:
            self._worker.sender.end_step()

    def get_transfer_results(self, finished_req_ids: set[str]) -> base.KVConnectorTransferResults:
        return self._worker.receiver.poll() if self._worker else base.KVConnectorTransferResults()

    def build_connector_worker_meta(self) -> Report | None:
        if self._worker is None:
            return None
        report = Report(self._worker.sender.take_ended(), self._worker.receiver.take_unfenced())
        return report if report.ended or report.unfenced else None

    # The scheduler.

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        self._holds.manager = kv_cache_manager

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], Handshake]) -> None:
        self._geometry = metadata[0, 0].geometry

    def on_new_request(self, request: Any) -> None:
        self._holds.on_new_request(request)
        self._claims.on_new_request(request)

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        tokens = self._claims.count_tokens(request, num_computed_tokens, self._geometry)
        return tokens, bool(tokens)

    def get_loaded_kv_cache_group_ids(self, request: Any) -> tuple[int, ...]:
        return tuple(self._config.cache.transfer_group_ids)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._claims.on_allocated(request, blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Plan:
        plan = self._claims.take_plan()
        self._holds.add_to(plan, scheduler_output)
        return plan

    def update_connector_output(self, connector_output: Any) -> None:
        self._claims.on_loads_ended(
            connector_output.finished_recving or set(), connector_output.failed_recving
        )
        report = connector_output.kv_connector_worker_meta or Report([], [])
        for offer_id in report.ended:
            self._holds.release(offer_id)
        for request in report.unfenced:
            self._holds.keep_for_good(request)

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> tuple[bool, dict[str, Any] | None]:
        self._claims.on_finished(request)
        return False, self._holds.on_finished(request, self._geometry)

    request_finished = request_finished_all_groups

    def has_pending_push_work(self) -> bool:
        return self._holds.needs_steps or self._claims.needs_steps
