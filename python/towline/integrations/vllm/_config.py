"""The connector's settings, from vLLM's configuration."""

from dataclasses import dataclass
from typing import Any

from vllm.config.utils import hash_config

import towline
from towline import _core
from towline._variables import variable
from towline.integrations import _devices
from towline.integrations._settings import NODE_OPTIONS, checked, picked, seconds, size
from towline.integrations.stores import Namespace, SharedStore
from towline.integrations.vllm._ranks import has_several_schedulers

# These are named as for vLLM's own store, whose entries the second pair then finds.
_STORE_BOUNDS = ("store_max_pending_items", "store_max_pending_bytes")
_STORE_KEYS = ("embedding_model_identity", "embedding_cache_prefix")
_ACCESS = ("token", "token_file", "allow_anonymous", "encrypt")
_NAMES = ("timeout", "max_held_bytes", "store", *_STORE_BOUNDS, *_STORE_KEYS)
_DEFAULT_TIMEOUT = 60
_LONGEST_LEASE = 15
# For an encoder without a pool.
_DEFAULT_HELD_BYTES = "2GB"


@dataclass(frozen=True)
class Config:
    vllm: Any
    produces: bool
    consumes: bool
    pool: int
    has_gpu_pool: bool
    timeout: float
    max_held_bytes: int
    extra: dict[str, Any]

    @classmethod
    def of(cls, vllm_config: Any) -> "Config":
        transfer = vllm_config.ec_transfer_config
        extra = checked(transfer.ec_connector_extra_config, _NAMES, "TowlineECConnector")
        if extra.get("store") and not transfer.is_ec_producer:
            raise towline.InvalidArgument(
                "store is for encoders", reason="bad_setting", hint="remove it from this ec_consumer"
            )
        if vllm_config.model_config.is_encoder_decoder:
            raise towline.InvalidArgument(
                "vLLM uses no encoder-cache connector with an encoder-decoder model"
            )
        if has_several_schedulers(vllm_config.parallel_config):
            raise towline.InvalidArgument(
                "with external_launcher no scheduler hears from all ranks",
                reason="bad_setting",
                hint="use mp or ray",
            )
        pool = _core.parse_size(f"{transfer.ec_buffer_size:.0f}")
        max_held_bytes = size(extra.get("max_held_bytes", 2 * pool or _DEFAULT_HELD_BYTES), "max_held_bytes")
        if max_held_bytes == 0:
            raise towline.InvalidArgument("max_held_bytes must be above 0, or no request could run")
        return cls(
            vllm_config,
            transfer.is_ec_producer,
            transfer.is_ec_consumer,
            pool,
            _has_gpu_pool(transfer.ec_buffer_device, vllm_config.device_config.device_type),
            seconds(extra.get("timeout", _DEFAULT_TIMEOUT), "timeout"),
            max_held_bytes,
            extra,
        )

    @property
    def ranks(self) -> int:
        """The workers that run the encoder or read its outputs: those of the first pipeline stage."""
        parallel = self.vllm.parallel_config
        return int(parallel.tensor_parallel_size * parallel.prefill_context_parallel_size)

    @property
    def has_store(self) -> bool:
        return bool(self.extra.get("store"))

    @property
    def lease_seconds(self) -> float:
        """The silence after which a consumer that has claimed an output counts as gone."""
        return min(self.timeout, _LONGEST_LEASE)

    def width(self, modality: str) -> int | None:
        """That of an output. Only an encoder knows it."""
        width: int | None = self.vllm.ec_transfer_config.mm_encoder_output_widths.get(modality)
        return width

    def node_options(self, has_pool: bool) -> dict[str, Any]:
        """In a worker, whose own GPU is torch's current one."""
        return {
            "receive_share": None if self.consumes else 0,
            # The pool will be used. This way, ranks that do not fit a pod together fail at the start.
            "prefault": variable("TOWLINE_PREFAULT") or True,
            **picked(self.extra, NODE_OPTIONS),
            "pool": self.pool if has_pool else 0,
            "device": _devices.current_gpu() if has_pool and self.has_gpu_pool else "cpu",
        }

    def listen(self, rank: int) -> tuple[str, int]:
        transfer = self.vllm.ec_transfer_config
        offset = self.vllm.parallel_config.data_parallel_index * self.ranks + rank
        return transfer.ec_ip, transfer.ec_port and transfer.ec_port + offset

    def open_store(self) -> SharedStore | None:
        if not self.has_store:
            return None
        model = self.vllm.model_config
        namespace = Namespace(
            model=str(self.extra.get("embedding_model_identity") or model.model),
            revision=model.revision or "default",
            dtype=model.dtype,
            encoder=hash_config(model.multimodal_config) if model.multimodal_config else "encoder:default",
            prefix=str(self.extra.get("embedding_cache_prefix", "")),
        )
        bounds = {
            name.removeprefix("store_"): bound for name, bound in picked(self.extra, _STORE_BOUNDS).items()
        }
        return SharedStore(self.extra["store"], namespace, **picked(self.extra, _ACCESS), **bounds)


def _has_gpu_pool(ec_buffer_device: object, platform: str) -> bool:
    """vLLM's default is "cuda" on every platform."""
    wanted = str(ec_buffer_device or "cuda").strip().lower()
    if wanted not in ("cpu", "cuda", platform):
        raise towline.InvalidArgument(
            f"ec_buffer_device must be 'cpu', or 'cuda' for each rank's own GPU, not {ec_buffer_device!r}"
        )
    return wanted == "cuda" and _devices.is_cuda(platform)
