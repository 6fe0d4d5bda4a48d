"""The connector's settings, and what it refuses at the start."""

from dataclasses import dataclass
from typing import Any

from vllm.v1.core.single_type_kv_cache_manager import (
    ChunkedLocalAttentionManager,
    FullAttentionManager,
    SlidingWindowManager,
)

import towline
from towline.integrations._settings import NODE_OPTIONS, checked, picked, seconds
from towline.integrations.vllm._ranks import has_several_schedulers

_DEFAULT_SECONDS = {"claim_timeout": 30, "prefill_timeout": 120}
_NAMES = (*_DEFAULT_SECONDS, "model_identity")
# Each keeps a token's KV in the block that its position gives.
_MANAGERS = FullAttentionManager, SlidingWindowManager, ChunkedLocalAttentionManager


@dataclass(frozen=True)
class Config:
    vllm: Any
    cache: Any
    produces: bool
    consumes: bool
    claim_timeout: float
    prefill_timeout: float
    model: str
    node_options: dict[str, Any]

    @classmethod
    def of(cls, vllm_config: Any, kv_cache_config: Any) -> "Config":
        transfer, model = vllm_config.kv_transfer_config, vllm_config.model_config
        extra = checked(transfer.kv_connector_extra_config, _NAMES, "TowlineKVConnector")
        if lack := _not_covered(vllm_config.parallel_config, kv_cache_config):
            hint = "keep NixlConnector, and start vLLM with towline run"
            raise towline.InvalidArgument(
                f"TowlineKVConnector does not cover {lack}", reason="bad_setting", hint=hint
            )
        claim, prefill = (seconds(extra.get(name, usual), name) for name, usual in _DEFAULT_SECONDS.items())
        return cls(
            vllm_config,
            kv_cache_config,
            transfer.is_kv_producer,
            transfer.is_kv_consumer,
            claim,
            prefill,
            str(extra.get("model_identity") or "@".join(filter(None, [model.model, model.revision]))),
            {**picked(extra, NODE_OPTIONS), "pool": 0, "device": "cpu"},
        )

    @property
    def tokens_left_out(self) -> int:
        """The decoder computes a prompt's last token, and those whose KV a drafter has yet to settle."""
        return 1 + int(self.vllm.num_reprefillable_tokens)

    def tokens_to_move(self, request: Any) -> int:
        return max(int(request.num_prompt_tokens) - self.tokens_left_out, 0)


def _not_covered(parallel: Any, cache: Any) -> str | None:
    if max(parallel.decode_context_parallel_size, parallel.prefill_context_parallel_size) > 1:
        return "context parallelism"
    if has_several_schedulers(parallel):
        return "external_launcher, with which no scheduler hears from all ranks"
    if cache.has_mamba_layers:
        return "Mamba's layers"
    for group in cache.transfer_groups:
        if group.host_resident or not issubclass(group.manager_cls, _MANAGERS):
            return f"the caches of {group.manager_cls.__name__}"
    return None
